"""One spell as a shard's lease holder: the loop that seals local writes and applies remote ones."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from rreplay.agent.context import Context, wall_us
from rreplay.agent.shard.diagnosis import JOIN, NEW, RECOVERY, REFILL
from rreplay.agent.shard.tail import Reopen, Tail
from rreplay.agent.sync import refill
from rreplay.core.frames import Command, FrameError, Position, site_of
from rreplay.core.merging.batch import Batch
from rreplay.core.merging.merger import Merger
from rreplay.core.sites.reports import Report
from rreplay.core.sites.stability import Stability
from rreplay.core.writes import Key
from rreplay.errors import UserError
from rreplay.repair.standing import EMPTIED
from rreplay.store.connection import RedisError
from rreplay.store.shard import eviction_policy
from rreplay.store.topology import Master

_TICK_S = 1.0
_REPORT_S = 0.05
_RETRY_S = 0.2
_FOLD_WAIT_S = 0.01
_CHECKPOINT_BYTES = 4096  # an idle shard's stream grows too, and the smallest backlog is 16 KB
_SPILL_AFTER_US = 5_000_000
_SPILL_WHILE_LINKED_AFTER_US = 20_000_000  # a site that is only behind needs the CPU to catch up
_SPILL_COMMANDS = 3000
_PASSING = ("OOM", "NOREPLICAS", "MISCONF", "BUSY", "LOADING", "CLUSTERDOWN", "NOPERM")

log = logging.getLogger(__name__)


def _noting(notes: Sequence[tuple[int, Command]]) -> Batch:
    batch = Batch()
    for db, note in notes:
        batch.notes.add(db, note)
    return batch


class Term:
    def __init__(
        self, context: Context, master: Master, tail: Tail, merger: Merger, wake: asyncio.Event
    ) -> None:
        self.master, self.tail, self.merger = master, tail, merger
        self.phase = "live"
        self.synced = True  # false until the first sync is done
        self.refusal: str | None = None  # why Redis is not taking remote writes
        self.stability = Stability(context.config.site, master.shard)
        self.restart_floor = merger.restart_floor
        self.frozen = False  # the data here is not what the merger thinks, so it may neither apply nor mend
        self.awaits_frames = True  # false once no agent could supply one that the window lacked
        self.extras: dict[str, Any] = {}  # further fields of the report
        self.before_batch: list[Callable[[Batch], None]] = []  # may add to a newly planned batch
        self.on_progress: list[Callable[[], None]] = []  # after a batch, or when a position has moved
        self.after_batch: list[Callable[[], None]] = []  # after every seal, once the merger knows of it
        self.alarm = asyncio.Event()  # set when Redis was emptied, or frames are missing for good
        self.flushes = 0  # that emptied Redis and did not replicate
        self._jobs: deque[tuple[Callable[[], Batch], asyncio.Future[None]]] = deque()
        self._ended = False
        self._context, self._wake = context, wake
        self._refused: Batch | None = None
        self._retry_at = self._tick_at = self._report_at = 0.0
        self._reported: Report | None = None
        self._news = True
        self._checkpointed = 0
        self._folding: asyncio.Handle | None = None
        self._owes_failures = False  # the next batch records them; until then a report would claim too much

    def wake(self) -> None:
        self._wake.set()

    def on_reports(self) -> None:
        if self.merger.window.floor.position != self.merger.window.head or self.merger.contests:
            self._news = True
        self.wake()

    async def submit(self, build: Callable[[], Batch] = Batch) -> None:
        """Run a batch of the caller's, between the merger's. It is built anew each time that it is tried."""
        await self.enqueue(build)

    def enqueue(self, build: Callable[[], Batch]) -> asyncio.Future[None]:
        """`submit`, for a caller with work to do meanwhile."""
        if self._ended:
            raise ConnectionError(f"this agent no longer tails {self.master.node}")
        done = asyncio.get_running_loop().create_future()
        self._jobs.append((build, done))
        self.wake()
        return done

    async def note(self, notes: Sequence[tuple[int, Command]], flushes: int) -> None:
        """Put these in the shard's own frames, unless `flushes` has risen by then."""
        if notes:
            await self.submit(lambda: _noting(notes if self.flushes == flushes else ()))

    async def snapshot(self, keys: Collection[Key], if_present: bool = False) -> None:
        """Ship these keys as they are here; a missing one is shipped as a delete, unless `if_present`."""
        flushes = self.flushes  # a flush that gets in first must not reach the other sites

        def build() -> Batch:
            batch = Batch()
            for db, key in keys if self.flushes == flushes else ():
                if self.merger.contests.get(db, key):
                    self.merger.ledger.snapshot(db, [key])
                else:
                    batch.notes.add(db, [b"@snap", key, b"if present"] if if_present else [b"@snap", key])
            return batch

        if keys:
            await self.submit(build)

    def jump(self, applied: Position) -> None:
        """Redis now holds exactly these frames. For a submitted job to call."""
        self.merger.jump(applied)
        self.restart_floor, self._refused, self._news = self.merger.restart_floor, None, True

    async def run(self) -> None:
        try:
            await self._loop()
        finally:
            self._ended = True
            for _, done in self._jobs:
                if not done.done():
                    done.set_exception(ConnectionError(f"this agent no longer tails {self.master.node}"))

    async def _loop(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            self._wake.clear()
            self.tail.check()
            self._note_flush()
            busy = bool(self._jobs) and await self._run_job()
            busy = await self._cycle() or busy
            busy = await self._housekeeping() or busy
            if busy:
                await asyncio.sleep(0)
            else:
                timer = loop.call_later(self._idle_s(), self._wake.set)
                await self._wake.wait()
                timer.cancel()

    def _idle_s(self) -> float:
        now, due_us = time.monotonic(), self.merger.contests.next_due_us
        waits = [self._tick_at - now]
        if self._news:
            waits.append(self._report_at - now)
        if self.refusal:
            waits.append(self._retry_at - now)
        elif due_us is not None and not self.frozen:
            waits.append((due_us - wall_us()) / 1e6)
        return max(0.001, min(waits))

    def _note_flush(self) -> None:
        capture, facts = self.tail.capture, self.tail.facts
        if capture.chunker.emptied:
            capture.chunker.emptied, self.frozen = False, True
            self.flushes += 1
            facts.pop(refill.FACT, None)
            self.phase = EMPTIED  # at once, or it could serve as a donor
            if facts.get(RECOVERY) not in (NEW, JOIN):
                facts[RECOVERY] = REFILL
            self.alarm.set()

    async def _run_job(self) -> bool:
        build, done = self._jobs[0]
        if not done.done():
            batch = build()
            if batch.writes and time.monotonic() < self._retry_at:
                return False
            try:
                reply = await self.tail.seal(
                    batch, self.master.slots, self.merger.applied, self.restart_floor
                )
            except RedisError as error:
                self._wait_out(error)
                await asyncio.sleep(_RETRY_S)
                return False
            self._enter_sealed()
            if reply.failures:  # as notes they take the same way as the script's
                self._jobs[0] = partial(_noting, reply.failures), done
                self._ran()
                return True
            self.refusal, self._news = self.refusal if self._refused else None, True
            self._ran()
        self._jobs.popleft()
        if not done.done():
            done.set_result(None)
        return True

    def _log_conflicts(self) -> None:
        """Before the next seal, since a restart looks for them only after its `seen`."""
        if self.merger.ledger.conflicts:
            conflicts, self.merger.ledger.conflicts = self.merger.ledger.conflicts, []
            self._context.conflicts.add(conflicts)

    def _ran(self) -> None:
        self._log_conflicts()
        self._note_flush()
        for callback in self.after_batch:
            callback()

    async def _cycle(self) -> bool:
        """Run at most one batch. True if there may be more to do at once."""
        merger, before = self.merger, dict(self.merger.applied)
        if self.frozen:
            batch = Batch()
        elif self._refused is None:
            batch = merger.plan(wall_us())
            if merger.window.has_hole and self.awaits_frames:
                self._log_conflicts()
                raise Reopen  # the next term waits for the frame
            for extend in self.before_batch:
                extend(batch)
            if merger.blocked and "gap" in merger.blocked.values():
                self.alarm.set()
        else:
            batch = self._refused if time.monotonic() >= self._retry_at else Batch()
        if batch:
            ran = await self._apply(batch)
        elif ran := self.tail.needs_seal:
            ran = await self._seal()
        moved = merger.applied != before
        self._news = self._news or moved
        self._log_conflicts()
        if ran or moved:
            for callback in self.on_progress:
                callback()
        return ran or moved or self._can_plan

    @property
    def _can_plan(self) -> bool:
        return self.merger.has_work and self._refused is None and not self.frozen

    async def _apply(self, batch: Batch) -> bool:
        merger = self.merger
        self._fold_after(_FOLD_WAIT_S)
        try:
            reply = await self.tail.seal(batch, self.master.slots, merger.applied, self.restart_floor)
        except RedisError as error:
            self._wait_out(error)
            self._refused = batch
            return False
        finally:
            self._stop_folding()
        self._enter_sealed()
        merger.finish(batch, reply)
        self._log_refused_functions(batch)
        self._owes_failures = bool(reply.failures)
        self._context.counts["commands_applied"] += sum(len(commands) for _, commands in batch.frames)
        if self.refusal:
            log.info("Redis at %s takes writes again", self.master.node)
        self._refused = self.refusal = None
        self._ran()
        return True

    def _log_refused_functions(self, batch: Batch) -> None:
        while errors := self.tail.shard.function_errors:
            call, error = errors.pop()
            self._context.counts["functions_refused"] += 1
            log.error("Redis at %s refused a function: %r", self.master.node, error)
            self.merger.ledger.conflicts += batch.refused_function(call, error)

    def _fold_after(self, seconds: float) -> None:
        self._folding = asyncio.get_running_loop().call_later(seconds, self._fold)

    def _fold(self) -> None:
        with suppress(UserError, FrameError):  # the merger meets the same frame next, and says so
            self._fold_after(0 if self.merger.fold_ahead() else _FOLD_WAIT_S)

    def _stop_folding(self) -> None:
        if self._folding:
            self._folding.cancel()

    async def _seal(self) -> bool:
        try:
            await self.tail.seal_often(self.master.slots, self.merger.applied, self.restart_floor)
        except RedisError as error:
            self._wait_out(error)
            await asyncio.sleep(_RETRY_S)
            return False
        self._enter_sealed()
        self.refusal = self.refusal if self._refused or self._jobs else None
        self._ran()
        return True

    def _wait_out(self, error: RedisError) -> None:
        if error.code not in _PASSING:
            raise error
        if self.refusal is None:
            log.warning("Redis at %s refuses writes, which wait and are retried: %s", self.master.node, error)
        self._context.counts["batches_refused"] += 1
        self.refusal, self._retry_at = str(error), time.monotonic() + _RETRY_S

    def _enter_sealed(self) -> None:
        merger, backlog = self.merger, self._context.backlog
        self._checkpointed = self.tail.capture.offset
        merger.enter_local(self.tail.take_frames())
        for origin, seq in list(merger.window.unreleased):
            if seq <= backlog.last(origin):
                del merger.window.unreleased[origin, seq]

    async def _housekeeping(self) -> bool:
        now, merger = time.monotonic(), self.merger
        if now >= self._tick_at:
            self._tick_at, self._news, self._reported = now + _TICK_S, True, None
            await self._tick()
        if not self._news or now < self._report_at:
            return False
        self._news, self._report_at = False, now + _REPORT_S
        mesh = self._context.mesh
        self.publish()
        merger.advance(self.stability.stable(mesh.reports(), mesh.sites(), merger.applied, merger.handled))
        # While a site is away, the window is indexed bit by bit, so that its return stalls nothing.
        linked = self.stability.held_by is None or mesh.reachable(self.stability.held_by)
        age_us = _SPILL_WHILE_LINKED_AFTER_US if linked else _SPILL_AFTER_US
        if merger.window.write_rows(self._context.clock.now(wall_us()) - age_us, _SPILL_COMMANDS):
            self._news, self._report_at = True, now + _REPORT_S / 5
        return self._can_plan

    def publish(self) -> None:
        if not self._owes_failures and (report := self.report()) != self._reported:
            self._reported = report
            self._context.mesh.publish(report)

    async def _tick(self) -> None:
        tail, shard = self.tail, self.tail.shard
        info = await shard.info("replication", "stats", "memory")
        self.merger.ledger.server.eviction = eviction_policy(info)
        await tail.judge.tick(info)
        self._context.counts.update(self.merger.contests.counts)
        self.merger.contests.counts.clear()
        self.restart_floor, seal = self.merger.restart_floor, tail.last_seal
        stale = not seal or (seal.floor, seal.applied) != (self.restart_floor, self.merger.applied)
        try:
            if (
                stale
                or tail.capture.offset - self._checkpointed > _CHECKPOINT_BYTES
                or not await shard.renew()
            ):
                # The second seal stores the checkpoint that the first one makes.
                _ = await self._seal() and await self._seal()
        except RedisError as error:
            self._wait_out(error)

    def report(self) -> Report:
        merger, origin = self.merger, self.tail.origin
        return Report(
            site_of(origin),
            self.master.shard,
            self.master.slots,
            origin,
            merger.applied.get(origin, 0),
            dict(merger.applied),
            dict(merger.handled),
            str(self.master.node),
            self._context.agent_id,
            self.phase,
            **self.extras,
        )
