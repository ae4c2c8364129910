"""`ship_after_replicas`: finds how far local replicas have got. The mesh sends other sites no more."""

import asyncio
from collections.abc import Mapping
from contextlib import closing, suppress

from rreplay.agent.context import Context
from rreplay.agent.feature import Feature
from rreplay.agent.shard.term import Term
from rreplay.store.connection import Connection, RedisError
from rreplay.store.shard import replica_offsets

_IDLE_S = 0.5
_RETRY_S = 0.02
_WAIT_MS = 200


class Holdback(Feature):
    def __init__(self, context: Context, terms: Mapping[str, Term]) -> None:
        super().__init__(context, terms)
        self._online: dict[str, int] = {}  # replicas, by shard

    async def attend(self, term: Term) -> None:
        while True:
            if self.context.config.ship_after_replicas:
                with closing(await Connection.open(term.master.node)) as connection:
                    await self._follow_replicas(term, connection)
            await asyncio.sleep(_IDLE_S)

    def problems(self) -> list[str]:
        needed = self.context.config.ship_after_replicas
        return [
            f"ship_after_replicas is {needed} but Redis at {term.master.node} has {online} online, "
            "so writes wait at this site; start a replica or lower the setting"
            for shard, term in self.terms.items()
            if (online := self._online.get(shard, needed)) < needed
        ]

    async def _follow_replicas(self, term: Term, connection: Connection) -> None:
        progress = asyncio.Event()
        term.on_progress.append(progress.set)
        while self.context.config.ship_after_replicas:
            progress.clear()
            position, offset = dict(term.merger.applied), term.tail.capture.offset
            if position != term.extras.get("replicated"):
                while not await self._is_replicated(term, connection, offset):
                    await asyncio.sleep(_RETRY_S)
                term.extras["replicated"] = position
                term.publish()
            with suppress(TimeoutError):
                await asyncio.wait_for(progress.wait(), _IDLE_S)
        term.on_progress.remove(progress.set)
        term.extras.pop("replicated", None)

    async def _is_replicated(self, term: Term, connection: Connection, offset: int) -> bool:
        needed = self.context.config.ship_after_replicas
        if self._online.get(term.master.shard, 0) >= needed:
            # Replicas speak once a second unless WAIT asks, and WAIT asks only after a write of its own.
            with suppress(RedisError):
                await connection.call("HMSET", term.tail.shard.own_key, "asked", 1)
            await connection.call("WAIT", needed, _WAIT_MS)
        # WAIT's own answer counts agents too.
        offsets = replica_offsets(await connection.info("replication"))
        self._online[term.master.shard] = len(offsets)
        return sum(reached >= offset for reached in offsets) >= needed
