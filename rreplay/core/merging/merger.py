"""Decides what one shard's Redis runs next.

The caller's duties, in order and with one batch in flight at a time: `plan`; run the batch; read the
stream through its echo; pass the frames that it sealed to `enter_local`; `finish`. While Redis
refuses a batch, bare seals and `enter_local` may go on, and the same batch is sent again.
"""

from collections.abc import Callable, Iterator

from rreplay.core.clock import HybridClock
from rreplay.core.effects import names_of
from rreplay.core.frames import Command, Frame, Origin, Position, shard_of, site_of, unpacked_size
from rreplay.core.keys.steps import Moment
from rreplay.core.merging.ahead import Ahead
from rreplay.core.merging.batch import Batch, Reply
from rreplay.core.merging.coalesce import Folds, can_fold, repeats_much
from rreplay.core.merging.contests import Contests
from rreplay.core.merging.guards import Guard, guards_for, length_in
from rreplay.core.merging.inbox import in_order
from rreplay.core.merging.ledger import Ledger, Server
from rreplay.core.merging.pops import popped_beyond_one
from rreplay.core.merging.selection import Selection, Selector
from rreplay.core.merging.sweeping import Walk
from rreplay.core.merging.window import Frames, Rows, Window
from rreplay.core.tailing.rewind import Half
from rreplay.core.writes import Key

BATCH_COMMANDS = 5000
BATCH_BYTES = 1024 * 1024


class Merger:
    def __init__(
        self,
        origin: Origin,
        floor: Position,
        frames: Frames,
        selector: Selector,
        rows: Rows,
        clock: HybridClock,
        server: Server,
    ) -> None:
        self.ledger = Ledger(floor, frames, selector, rows, server)
        self.origin = origin
        self.stable: Position = dict(floor)
        self.blocked: dict[Origin, str] = {}
        self.pulls: Position = {}  # frames that only a full sync can apply
        self.paused = False  # no remote frame is taken
        self.holds: Callable[[Origin], bool] = lambda _: False  # nor any of these origins'
        self.limit: Position | None = None  # no other site's frame beyond this is taken
        self.halves: list[Half] = []  # frames of which a failover kept the start
        self.folds = True  # false where every write must be named in `Batch.causes`
        self._frames, self._clock = frames, clock
        self._shard = shard_of(origin)
        self._staged: list[tuple[Frame, Selection]] = []
        self._ahead = Ahead(selector)
        self._guards: dict[Key, Guard] = {}
        self._probes: dict[Key, bytes] = {}
        self._failures: list[tuple[int, Command]] = []
        self._is_behind, self._staged_bytes = False, 0

    @property
    def applied(self) -> Position:
        return self.ledger.applied

    @property
    def window(self) -> Window:
        return self.ledger.window

    @property
    def contests(self) -> Contests:
        return self.ledger.contests

    @property
    def handled(self) -> Position:
        return self.contests.handled(self.applied)

    @property
    def restart_floor(self) -> Position:
        floors = [self.contests.oldest_floor(), *(walk.floor for walk in self.ledger.walks)]
        return min(floors, key=lambda floor: floor.timestamp).position

    @property
    def has_work(self) -> bool:
        """Whether to plan again at once."""
        return bool(
            self._failures
            or self._staged
            or self.ledger.walks
            or (self.contests.can_retire and not self._awaits_half)
        )

    def rebuilding(self, applied: Position, wall_us: int, logged: Position | None = None) -> Iterator[None]:
        """Goes over the window after a restart, a frame at a time. It reports conflicts after `logged`."""
        self.ledger.now_ms = wall_us // 1000
        for frame in self.ledger.rebuilding(applied, self._shard, logged):
            self._clock.pass_own(frame.timestamp)
            yield

    def advance(self, stable: Position) -> None:
        self.stable = stable
        self.window.advance(stable)

    def enter_local(self, frames: list[Frame]) -> None:
        for frame in frames:
            self._clock.pass_own(frame.timestamp)
            self.window.unreleased[frame.origin, frame.seq] = frame
            self.ledger.enter_ran(frame)
        if frames and any(guard.counts for guard in self._guards.values()):
            self._probes = {}  # a length counts only with just the pushes before it

    def plan(self, wall_us: int) -> Batch:
        batch, self.ledger.now_ms = Batch(), wall_us // 1000
        while self._failures:
            batch.notes.add(*self._failures.pop())
        if not self._awaits_half:
            moment = Moment(self._shard, self.ledger.now_ms, self.stable, self.window.floor)
            self.ledger.conflicts += self.contests.plan(batch, moment, wall_us)
        if not (self._staged or self._is_held(wall_us) or self._take_folded(batch, wall_us)):
            self._stage(wall_us)
        if self.ledger.walks:
            self._walk(batch)
        elif self._staged and self._is_probed(batch):
            self._take_staged(batch)
            if not self._is_held(wall_us) and self._guards:
                self._stage(wall_us)  # a queue's next frames are probed on the way
            else:
                self._guards = {}
                self._catch_up(batch, wall_us)
        if not self.ledger.walks:
            for (db, key), guard in self._guards.items():
                batch.probes.add(db, guard.probe(key))
        self._probes = {}
        self.contests.note_strays(batch, self.applied)
        if not (batch.writes or batch.probes or batch.notes):
            # Nothing for Redis: the next seal will record the new position.
            self.applied.update(batch.advanced)
            batch.advanced, self.ledger.in_flight = {}, []
        return batch

    def fold_ahead(self) -> bool:
        """Work for while a batch is in flight, a frame at a time. False if there is none now."""
        wanted = self._ahead.wanted(self.window.head, self._until())
        frame = wanted and self._frames.get(*wanted)
        if not frame or self._staged or not self._may_fold_ahead(frame):
            return False
        self._ahead.add(frame)
        return True

    def finish(self, batch: Batch, reply: Reply) -> None:
        self.ledger.land(batch, reply)
        self.window.seen_by[self.origin] = dict(self.applied)
        self._failures += reply.failures
        self._probes = reply.probes

    def jump(self, applied: Position) -> None:
        """Redis now holds exactly these frames. A later frame that is concurrent reopens the window."""
        self.ledger.jump(applied)
        self.stable, self._staged = dict(applied), []
        self._guards, self._probes, self.blocked = {}, {}, {}
        self._ahead.clear()

    def _catch_up(self, batch: Batch, wall_us: int) -> None:
        """Far behind on keys that repeat, one batch takes as many frames as fold into a bounded size."""
        if not self._is_behind or not self.folds or not repeats_much(*(run[1] for run in batch.frames)):
            return
        folds = Folds()
        while all(can_fold(commands) for _, commands in batch.frames):
            folds.add(batch.frames, self._staged_bytes)
            batch.frames.clear()
            batch.causes.clear()
            if folds.is_full or len(self.contests) > 1000:
                break
            self._stage(wall_us)
            if not self._staged or self._guards or self.ledger.walks:
                break
            self._take_staged(batch)
        batch.frames[:0] = folds.runs()

    def _may_fold_ahead(self, frame: Frame) -> bool:
        is_foreign = site_of(frame.origin) != site_of(self.origin)
        return self.folds and is_foreign and not self.halves and self.ledger.is_uncontended(frame)

    def _take_folded(self, batch: Batch, wall_us: int) -> bool:
        """Frames that meet nothing here need no look at their commands, so their fold can stand in."""
        if not (folded := self._ahead.take(self.window.head)):
            return False
        end = min(folded.end, self._until().get(folded.origin, 0))
        frames = list(self._waiting({folded.origin: end}, wall_us))
        if (
            len(frames) < folded.end - folded.start
            or not all(map(self._may_fold_ahead, frames))
            or self.window.missed_by(frames[0])
            or any(self.ledger.server.lacks(db) for db, _ in folded.runs)
        ):
            self._ahead.clear()
            return False
        for frame in frames:
            self.ledger.in_flight.append(frame)
            self.window.enter(frame)
        batch.frames += folded.runs
        batch.advanced[folded.origin] = folded.end
        return True

    @property
    def _awaits_half(self) -> bool:
        """Redis holds writes that no history has yet, and a mend would take them for strays."""
        return any(half.seq > self.applied.get(half.origin, 0) for half in self.halves)

    def _is_held(self, wall_us: int) -> bool:
        return (
            self.paused
            or bool(self.ledger.walks)
            or (self.contests.is_crowded(wall_us) and not self._awaits_half)
        )

    def _until(self) -> Position:
        """How far each origin with waiting frames may be taken."""
        head, frames = self.window.head, self._frames
        until = {
            o: last
            for o in frames.origins()
            if o != self.origin and (last := frames.last(o)) > head.get(o, 0) and not self.holds(o)
        }
        until |= {o: seq - 1 for o, seq in self.pulls.items() if o in until and seq > head.get(o, 0)}
        if self._awaits_half:
            until = self._up_to_half(until)
        if self.limit is None:
            return until
        site, limit = site_of(self.origin), self.limit
        return {o: last if site_of(o) == site else min(last, limit.get(o, 0)) for o, last in until.items()}

    def _up_to_half(self, until: Position) -> Position:
        """It goes first whatever its time, or a remote pop could take an element that it has pushed."""
        awaited = (half for half in self.halves if half.seq > self.applied.get(half.origin, 0))
        frames = filter(None, (self._frames.get(half.origin, half.seq) for half in awaited))
        if (first := min(frames, key=lambda frame: frame.timestamp, default=None)) is None:
            return until
        needed = first.seen | {first.origin: first.seq}
        return {origin: min(last, needed.get(origin, 0)) for origin, last in until.items()}

    def _waiting(self, until: Position, wall_us: int) -> Iterator[Frame]:
        return in_order(
            self._frames,
            self.window.head,
            until,
            self.blocked,
            lambda f: self._clock.observe(f.timestamp, wall_us),
        )

    def _stage(self, wall_us: int) -> None:
        self.pulls = {o: seq for o, seq in self.pulls.items() if seq > self.window.head.get(o, 0)}
        self.blocked, self._guards, commands, size = dict.fromkeys(self.pulls, "gap"), {}, 0, 0
        for frame in self._waiting(self._until(), wall_us):
            selection = self.ledger.selector.select(frame)
            if self._must_pull(frame, selection):
                self.pulls[frame.origin], self.blocked[frame.origin] = frame.seq, "gap"
                break
            if selection.sweeps and self._staged:
                break
            self._staged.append((frame, selection))
            commands += sum(len(run[1]) + popped_beyond_one(run[1]) for run in selection.runs) + 1
            size += unpacked_size(frame)
            if selection.sweeps and not self._has_run(frame):
                self.ledger.sweep_histories(selection.sweeps, ran=False)
                self.ledger.walks += [
                    Walk(s, self.ledger.server.databases, self.window.floor) for s in selection.sweeps
                ]
            self._is_behind = commands >= BATCH_COMMANDS or size >= BATCH_BYTES
            if selection.sweeps or self._is_behind:
                break
        self._staged_bytes = size
        runs = (
            run for frame, selection in self._staged if not self._has_run(frame) for run in selection.runs
        )
        can_count = not self.halves and not any(self._has_run(frame) for frame, _ in self._staged)
        self._guards = guards_for((run for run in runs if not self.ledger.server.lacks(run[0])), can_count)

    def _must_pull(self, frame: Frame, selection: Selection) -> bool:
        if all(part.plain for part in frame.parts) or site_of(frame.origin) == site_of(self.origin):
            return False
        return any(
            b"@pull" in names_of(run) for db, run in selection.runs if not self.ledger.server.lacks(db)
        )

    def _has_run(self, frame: Frame) -> bool:
        """Another shard of this site wrote it, so any slots that it shares came here with its effects."""
        return site_of(frame.origin) == site_of(self.origin) and shard_of(frame.origin) != self._shard

    def _is_probed(self, batch: Batch) -> bool:
        mended = ((db, command[1]) for db, commands in batch.mends for command in commands)
        counted = {key for key, guard in self._guards.items() if guard.counts}
        return self._guards.keys() <= self._probes.keys() and (not counted or counted.isdisjoint(mended))

    def _take_staged(self, batch: Batch) -> None:
        for (db, key), guard in self._guards.items():
            batch.guards.add(db, guard.check(key, self._probes[db, key]))
        lengths = {key: length_in(self._probes[key]) for key, guard in self._guards.items() if guard.counts}
        staged, self._staged = self._staged, []
        for frame, selection in staged:
            self.ledger.in_flight.append(frame)
            self.ledger.reopen(frame)
            for half in self.halves:
                if (half.origin, half.seq) == (frame.origin, frame.seq):
                    selection = self.ledger.finish_begun(frame, selection, half.has_run(frame), batch)
            if lengths:
                selection = self.ledger.with_exact_pops(frame, selection, lengths)
            self.ledger.enter(frame, selection, None if self._has_run(frame) else batch)
            self.window.enter(frame)
            batch.advanced[frame.origin] = frame.seq

    def _walk(self, batch: Batch) -> None:
        walk = self.ledger.walks[0]
        db, keys = walk.step(batch)
        stamp = walk.sweep.stamp
        if shard_of(stamp.origin) == self._shard:
            # A swap: the peers have emptied both databases, and get what is in them now.
            plain = [key for key in keys if not self.contests.get(db, key)]
            self.ledger.snapshot(db, [key for key in keys if self.contests.get(db, key)])
            batch.notes.extend_run(db, [[b"@snap", key] for key in plain])
        elif keys:
            deletes = [[b"del", key] for key in keys]
            unseen = self.window.unseen_by(stamp)
            self.contests.load(db, self.window.contended(unseen, db, deletes) if unseen else (), self.applied)
            deletes = [c for c in deletes if not self.contests.get(db, c[1])]
            batch.frames.extend_run(db, deletes)
            batch.causes.append((stamp, db, deletes))
        if walk.finished and not batch.probes:
            self.ledger.walks.popleft()
