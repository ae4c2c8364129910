"""Keeps two agents from shipping the same writes, each from its own master.

The lease is stored with the data, so after a failover the old master and the new one each have a copy, and
the writes just before the promotion are in both streams. So an agent that starts at one master first waits
until the site's other agents have left any other. One that was frozen could not be asked, and on waking it
ships nothing until it has looked up the master again.
"""

import asyncio
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager, suppress

from rreplay.agent.context import Context
from rreplay.agent.survey import Survey
from rreplay.core.frames import Position, shard_of
from rreplay.core.holdings import furthest
from rreplay.link import CallError

_CALL = "rivals.leave"
_TICK_S = 0.25
_FROZEN_S = 2.0  # a little less than it takes the others to give up on a link
_POLL_S = 0.02
_PATIENCE_S = 60.0  # with an agent that goes on asking a Sentinel which is cut off from the others


class Rivals:
    def __init__(self, context: Context, survey: Survey) -> None:
        self._context, self._survey = context, survey
        self._claims: dict[str, str] = {}  # by shard, the replication id of the master that is being tailed
        self._ticked_at, self._woke_at = time.monotonic(), 0.0
        context.mesh.serve(_CALL, self._serve)

    async def run(self) -> None:
        while True:
            self._woke_at, self._ticked_at = self.awake_since(), time.monotonic()
            await asyncio.sleep(_TICK_S)

    def awake_since(self) -> float:
        now = time.monotonic()
        return now if now - self._ticked_at > _FROZEN_S else self._woke_at

    @contextmanager
    def claiming(self, shard: str, replication_id: str) -> Iterator[None]:
        self._claims[shard] = replication_id
        try:
            yield
        finally:
            del self._claims[shard]

    async def await_departure(self, shard: str) -> Position:
        """Returns how far the other agents' rings of this shard go."""
        mesh, site, heads = self._context.mesh, self._context.config.site, []
        for agent in set(mesh.agents(site)) - {self._context.agent_id}:
            with suppress(CallError, TimeoutError):
                call = mesh.call(site, _CALL, (shard, self._claims[shard]), agent)
                async with asyncio.timeout(_PATIENCE_S), aclosing(call):
                    heads += [position async for position in call]
        return furthest(heads)

    async def _serve(self, site: str, request: tuple[str, str]) -> AsyncGenerator[Position, None]:
        backlog, (shard, replication_id) = self._context.backlog, request
        if site == self._context.config.site:
            while self._is_elsewhere(shard, replication_id):
                await asyncio.sleep(_POLL_S)
            yield {o: backlog.last(o) for o in backlog.origins() if shard_of(o) == f"{site}/{shard}"}

    def _is_elsewhere(self, shard: str, replication_id: str) -> bool:
        tail = self._survey.tails.get(shard)
        tailed = tail.capture.replication_id if tail else replication_id
        return {tailed, self._claims.get(shard, replication_id)} != {replication_id}
