"""Keeps two agents from shipping the same writes, each from its own master.

The lease is stored with the data, so after a failover the old master and the new one each have a copy, and
the writes just before the promotion are in both streams. So an agent that starts at one master first waits
until the site's other agents have left any other. One that was frozen could not be asked, and on waking it
ships nothing until it has looked up the master again. One that was down, or has lost its master, offers none
of its last frames until the master has a seal that says whether another agent has shipped their writes.
"""

import asyncio
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager, suppress

from rreplay.agent.context import Context
from rreplay.agent.shard.saved_seal import SavedSeal
from rreplay.agent.shard.survey import Survey
from rreplay.core.frames import Position, shard_of
from rreplay.core.seals import Seal
from rreplay.core.sites.holdings import furthest
from rreplay.core.tailing.rewind import overlaps_of
from rreplay.link import CallError

_CALL = "rivals.leave"
_TICK_S = 0.25
_FROZEN_S = 2.0  # a little less than it takes the others to give up on a link
_POLL_S = 0.02
_WITHHELD_S = 30.0  # then this site's Redis is taken to be gone, and other sites need the frames
_PATIENCE_S = 60.0  # with an agent that goes on asking a Sentinel which is cut off from the others


class Rivals:
    def __init__(self, context: Context, survey: Survey) -> None:
        self._context, self._survey = context, survey
        self._claims: dict[str, str] = {}  # by shard, the replication id of the master that is being tailed
        self._ticked_at, self._woke_at = time.monotonic(), 0.0
        self._withheld: dict[str, Position] = {}  # by shard, the first such frame of each epoch
        self._withheld_at: dict[str, float] = {}
        for directory in context.config.data_dir.glob("shards/*/"):
            self.withhold(directory.name, SavedSeal(directory).load())
        context.mesh.serve(_CALL, self._serve)

    def withhold(self, shard: str, seal: Seal | None) -> None:
        """The frames after a seal of this agent's, since the next master may have their writes unsealed."""
        context = self._context
        site, nodes = context.config.site, context.mesh.topology.nodes.values()
        has_rival = any(node.site == site and node.agent != context.agent_id for node in nodes)
        if has_rival and seal and seal.holder == context.agent_id and shard not in self._withheld:
            own = {
                seal.origin,
                *(o for o in context.backlog.origins() if shard_of(o) == shard_of(seal.origin)),
            }
            self._withheld[shard] = {origin: seal.applied.get(origin, 0) + 1 for origin in own}
            self._withheld_at[shard] = time.monotonic()
            context.mesh.withhold(furthest(self._withheld.values()))

    def release(self, shard: str, seal: Seal | None) -> None:
        """The seal is the one that the shard's master has now."""
        if shard not in self._withheld:
            return
        backlog = self._context.backlog
        for overlap in overlaps_of(seal.facts) if seal else ():
            for origin, first in self._withheld[shard].items():
                for seq in range(first, backlog.last(origin) + 1):
                    frame = backlog.get(origin, seq)
                    if frame and (rest := overlap.taken_out_of(frame)) is not frame:
                        backlog.rewrite(rest)
        del self._withheld[shard], self._withheld_at[shard]
        self._context.mesh.withhold(furthest(self._withheld.values()))

    async def run(self) -> None:
        while True:
            for shard in [s for s, at in self._withheld_at.items() if time.monotonic() - at > _WITHHELD_S]:
                self.release(shard, None)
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
