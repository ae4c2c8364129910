"""Fetching frames from any reachable agent, when no neighbour has them or the disk damaged them."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from functools import partial
from typing import Any

import msgspec

from rreplay.backlog import Backlog
from rreplay.core.frames import Frame, FrameError, Origin, site_of
from rreplay.core.sites.topology import NodeId
from rreplay.link.calls import CallError, Calls
from rreplay.link.connection import TICK_S
from rreplay.link.feed import offer
from rreplay.link.intake import Intake
from rreplay.link.knowledge import Knowledge
from rreplay.link.messages import MAX_SEQ, Lack
from rreplay.link.network import MAX_RETRY_S

SETTLE_S = MAX_RETRY_S + TICK_S  # by then, links that are coming up have been dialled
_FETCH = "mesh.frames"
_MAX_AT_ONCE = 8
_LOST_RETRY_S = 10.0

log = logging.getLogger(__name__)


class _Request(msgspec.Struct):
    origin: Origin
    seq: int
    or_later: bool
    via: list[str]  # the sites that the replies pass


class Recovery:
    def __init__(self, backlog: Backlog, knowledge: Knowledge, intake: Intake, calls: Calls) -> None:
        self.lost: dict[tuple[Origin, int], float] = {}  # damaged, and no agent had it at this time
        self.tasks: asyncio.TaskGroup | None = None
        self._backlog = backlog
        self._knowledge = knowledge
        self._intake = intake
        self._calls = calls
        self._running: set[tuple[str, Origin]] = set()
        self._slots = asyncio.Semaphore(_MAX_AT_ONCE)
        calls.handlers[_FETCH] = self._serve

    def recover(self, origin: Origin) -> None:
        self._start(self._catch_up, origin)

    def mend(self, origin: Origin) -> None:
        self._start(self._mend, origin)

    def tick(self) -> None:
        self.lost = {key: at for key, at in self.lost.items() if key in self._backlog.damaged}
        for origin in {origin for origin, _ in self._backlog.damaged}:
            self.mend(origin)

    def _start(self, job: Callable[[Origin], Awaitable[None]], origin: Origin) -> None:
        async def run() -> None:
            try:
                async with self._slots:
                    await job(origin)
            finally:
                self._running.remove(name)

        name = job.__name__, origin
        if self.tasks and name not in self._running:
            self._running.add(name)
            self.tasks.create_task(run())

    async def _catch_up(self, origin: Origin) -> None:
        backlog = self._backlog
        last = backlog.last(origin)

        def take(frame: Frame) -> bool:
            return frame.seq == backlog.last(origin) + 1 and self._intake.store(frame)

        def take_after_gap(frame: Frame) -> bool:
            if backlog.last(origin) != last or frame.seq <= last + 1:
                return take(frame)
            log.warning("no reachable agent holds frames %d to %d of %r", last + 1, frame.seq - 1, origin)
            self._intake.counts["gaps_accepted"] += 1
            return self._intake.store(frame)

        offers = await self._ask_everyone(origin, last + 1, take, lambda: backlog.last(origin) > last)
        erased = bool(offers)
        for _, holder in sorted(offers or (), key=lambda offer: offer[0]):
            answer = await self._fetch(holder, origin, last + 1, take_after_gap, or_later=True)
            erased = erased and answer is not None and answer.why == "gone"
            if backlog.last(origin) > last or answer is None or answer.why == "barred":
                break
        # An origin that has ended sends no later frame to show the gap.
        if offers and erased and backlog.last(origin) == last:
            with suppress(OSError):
                backlog.skip(origin, min(offers)[0] - 1)
        if backlog.last(origin) > last:
            self._intake.choose(origin)

    async def _mend(self, origin: Origin) -> None:
        backlog = self._backlog

        def take(frame: Frame) -> bool:
            try:
                backlog.mend(self._intake.visited(frame))
            except OSError:
                return False
            self._intake.counts["frames_mended"] += 1
            return backlog.get(origin, frame.seq + 1) is None and (origin, frame.seq + 1) in backlog.damaged

        def mended(key: tuple[Origin, int]) -> bool:
            return key not in backlog.damaged

        for key in sorted(key for key in backlog.damaged if key[0] == origin):
            if key in self.lost and time.monotonic() - self.lost[key] < _LOST_RETRY_S:
                continue
            offers = await self._ask_everyone(origin, key[1], take, partial(mended, key))
            if offers is not None and not self._may_return(origin):
                self.lost[key] = time.monotonic()
                self._knowledge.changed.set()

    async def _ask_everyone(
        self, origin: Origin, seq: int, take: Callable[[Frame], bool], done: Callable[[], bool]
    ) -> list[tuple[int, NodeId]] | None:
        """If it is certain that no reachable agent can give `seq`: who offers which later one."""
        topology = self._knowledge.topology
        certain = time.monotonic() - self._knowledge.reshaped_at > SETTLE_S
        offers = []
        for holder in list(topology.routes)[1:]:  # the first is this agent
            if done():
                return None
            lack = await self._fetch(holder, origin, seq, take, or_later=False)
            if lack is None or lack.why == "barred" or (lack.why == "cut" and self._may_return(origin)):
                certain = False
            elif lack.resume < MAX_SEQ:
                offers.append((lack.resume, holder))
        return offers if certain and not done() and topology is self._knowledge.topology else None

    def _may_return(self, origin: Origin) -> bool:
        topology = self._knowledge.topology
        return site_of(origin) in topology.sites - topology.live_sites

    async def _fetch(
        self, holder: NodeId, origin: Origin, seq: int, take: Callable[[Frame], bool], or_later: bool
    ) -> Lack | None:
        """Hand frames to `take` while it wants more. Returns why the holder stopped, if it said."""
        topology = self._knowledge.topology
        route = topology.routes.get(holder)
        if route is None:
            return None
        request = _Request(origin, seq, or_later, [topology.nodes[name].site for name in route[:-1]])
        try:
            async with aclosing(self._calls.call(route, _FETCH, request)) as replies:
                async for reply in replies:
                    if not isinstance(reply, bytes):
                        return msgspec.convert(reply, Lack)
                    frame = self._intake.open(reply)
                    if frame.origin != origin or not take(frame):
                        break
        except (FrameError, msgspec.ValidationError):
            self._intake.counts["corrupt_fetches"] += 1
        except CallError as error:
            log.debug("cannot fetch frames of %r from %s: %s", origin, holder, error)
        return None

    async def _serve(self, receiver: str, raw: Any) -> AsyncGenerator[bytes | Lack, None]:
        request = msgspec.convert(raw, _Request)
        origin, seq, skipping = request.origin, request.seq, request.or_later
        topology = self._knowledge.topology
        due = topology.leads_to(topology.site, receiver) or topology.leads_to(site_of(origin), receiver)
        # Asked last of all, for a forgotten site: no agent has the parts that were cut here.
        lossy = request.or_later and site_of(origin) in self._knowledge.forgotten
        while due and (
            answer := offer(self._backlog, self._knowledge, origin, seq, receiver, request.via, lossy)
        ):
            if isinstance(answer, bytes):
                yield answer
                seq, skipping = seq + 1, False
            elif skipping and answer.why == "gone":
                seq = answer.resume
            else:
                yield answer
                return
        withheld = due and seq <= self._backlog.last(origin)
        yield Lack(origin, MAX_SEQ, "barred" if withheld else "gone")
