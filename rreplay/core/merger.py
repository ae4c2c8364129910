"""Decides what one shard's Redis runs next.

The caller's duties, in order and with one batch in flight at a time: `plan`; run the batch; read the
stream through its echo; pass the frames that it sealed to `enter_local`; `finish`. While Redis
refuses a batch, bare seals and `enter_local` may go on, and the same batch is sent again.
"""

from collections import Counter
from collections.abc import Callable, Iterator

from rreplay.core.ahead import Ahead
from rreplay.core.batch import Batch, Reply
from rreplay.core.clock import HybridClock
from rreplay.core.coalesce import Folds, can_fold, repeats_much
from rreplay.core.contests import Contests
from rreplay.core.effects import names_of
from rreplay.core.frames import Command, Frame, Origin, Position, shard_of, site_of, unpacked_size
from rreplay.core.guards import Guard, guards_for, length_in
from rreplay.core.history import History
from rreplay.core.inbox import as_ran, in_order
from rreplay.core.ledger import Ledger, Server
from rreplay.core.pops import popped_beyond_one
from rreplay.core.rewind import Half
from rreplay.core.selection import Selection, Selector
from rreplay.core.steps import Moment
from rreplay.core.sweeping import Walk
from rreplay.core.window import Frames, Rows, Window
from rreplay.core.writes import Conflict, Key

BATCH_COMMANDS = 5000
BATCH_BYTES = 1024 * 1024


class Merger(Ledger):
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
        super().__init__(floor, frames, selector, rows, server)
        self.origin = origin
        self.stable: Position = dict(floor)
        self.blocked: dict[Origin, str] = {}
        self.pulls: Position = {}  # frames that only a full sync can apply
        self.paused = False  # no remote frame is taken
        self.holds: Callable[[Origin], bool] = lambda _: False  # nor any of these origins'
        self.limit: Position | None = None  # no other site's frame beyond this is taken
        self.halves: list[Half] = []  # frames of which a failover kept the start
        self.folds = True  # false where every write must be named in `Batch.causes`
        self._rows = rows
        self._frames, self._clock = frames, clock
        self._shard = shard_of(origin)
        self._staged: list[tuple[Frame, Selection]] = []
        self._ahead = Ahead(selector)
        self._guards: dict[Key, Guard] = {}
        self._probes: dict[Key, bytes] = {}
        self._failures: list[tuple[int, Command]] = []
        self._is_behind, self._staged_bytes = False, 0

    @property
    def handled(self) -> Position:
        return self.contests.handled(self.applied)

    @property
    def restart_floor(self) -> Position:
        floors = [self.contests.oldest_floor(), *(walk.floor for walk in self._walks)]
        return min(floors, key=lambda floor: floor.timestamp).position

    @property
    def has_work(self) -> bool:
        """Whether to plan again at once."""
        return bool(
            self._failures
            or self._staged
            or self._walks
            or (self.contests.can_retire and not self._awaits_half)
        )

    def rebuilding(self, applied: Position, wall_us: int, logged: Position | None = None) -> Iterator[None]:
        """Goes over the frames that ran before a restart, one at a time. Their exact order is lost.

        It reports only the conflicts of frames after `logged`.
        """
        self._now_ms, self._rebuilding, unlogged = wall_us // 1000, True, list[Conflict]()
        for origin in applied:
            start = min(applied[origin], max(self.applied.get(origin, 0), self._frames.first(origin) - 1))
            self.applied[origin] = self.window.head[origin] = self.window.floor.position[origin] = start
        for frame in as_ran(self._frames, dict(self.applied), applied, self._shard):
            self._clock.pass_own(frame.timestamp)
            self._reopen(frame)  # the stored floor may be from before this frame reopened it
            if shard_of(frame.origin) == self._shard:
                self._enter_ran(frame)
            elif selection := self._if_needed(frame):
                self._sweep_histories(selection.sweeps, ran=False)
                self._enter(frame, selection, None if self._has_run(frame) else Batch())
            if logged is not None and frame.seq > logged.get(frame.origin, 0):
                unlogged += self.conflicts
            self.conflicts = []
            self.window.enter(frame)
            self.applied[frame.origin] = frame.seq
            self.contests.land()
            self._derived = []
            yield
        self._rebuilding = False
        self.applied.update(applied)
        self.window.head.update(applied)
        self._derived, self.conflicts, self.homeless = [], unlogged, Counter()
        for history in self.contests.unsettled.values():
            history.unsure, history.ran_before = True, {}

    def advance(self, stable: Position) -> None:
        self.stable = stable
        self.window.advance(stable)

    def enter_local(self, frames: list[Frame]) -> None:
        for frame in frames:
            self._clock.pass_own(frame.timestamp)
            self.window.unreleased[frame.origin, frame.seq] = frame
            self._enter_ran(frame)
        if frames and any(guard.counts for guard in self._guards.values()):
            self._probes = {}  # a length counts only with just the pushes before it

    def plan(self, wall_us: int) -> Batch:
        batch, self._now_ms = Batch(), wall_us // 1000
        while self._failures:
            batch.notes.add(*self._failures.pop())
        if not self._awaits_half:
            moment = Moment(self._shard, self._now_ms, self.stable, self.window.floor)
            self.contests.plan(batch, moment, wall_us)
        if not (self._staged or self._is_held(wall_us) or self._take_folded(batch, wall_us)):
            self._stage(wall_us)
        if self._walks:
            self._walk(batch)
        elif self._staged and self._is_probed(batch):
            self._take_staged(batch)
            if not self._is_held(wall_us) and self._guards:
                self._stage(wall_us)  # a queue's next frames are probed on the way
            else:
                self._guards = {}
                self._catch_up(batch, wall_us)
        if not self._walks:
            for (db, key), guard in self._guards.items():
                batch.probes.add(db, guard.probe(key))
        self._probes = {}
        self.contests.note_strays(batch, self.applied)
        if not (batch.writes or batch.probes or batch.notes):
            # Nothing for Redis: the next seal will record the new position.
            self.applied.update(batch.advanced)
            batch.advanced, self._in_flight = {}, []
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
        for (db, key), deadline, spared in reply.renewed:
            self._history(db, key).withdraw(deadline, spared)
        for db, key in reply.refused:
            self._history(db, key).refuse()
        for db, key in reply.disordered:
            self._history(db, key).disordered = True
        for db, key in reply.survived:
            self._history(db, key).outlived = True
        for (db, key), exists in reply.mismatched.items():
            self._mismatch(self._history(db, key), exists)
        for (db, key), (content, fingerprint) in reply.contents.items():
            history = self._history(db, key)
            history.content, history.fingerprint = content, fingerprint
        if reply.scanned:
            self._walks[0].scanned(*reply.scanned)
        self._failures += reply.failures
        self.contests.land()
        self.applied.update(batch.advanced)
        self._probes, self._in_flight, self._derived = reply.probes, [], []

    def snapshot(self, db: int, keys: list[bytes]) -> None:
        """Ship these keys as they are here, once they are settled."""
        self.contests.load(db, keys, self.applied)
        for key in keys:
            self._history(db, key).owes_snapshot = True

    def fetch(self, db: int, keys: list[bytes]) -> None:
        """The copies here are wrong: ask the other sites for them."""
        self.contests.load(db, keys, self.applied)
        for key in keys:
            self._history(db, key).lacking = True

    def jump(self, applied: Position) -> None:
        """Redis now holds exactly these frames. A later frame that is concurrent reopens the window."""
        self._rows.clear()
        old, self.window = self.window, Window(applied, self._frames, self.selector, self._rows)
        self.window.unreleased, self.window.reaches = old.unreleased, old.reaches
        self.applied, self.stable = dict(applied), dict(applied)
        self.contests = Contests(self.window)
        self._staged, self._in_flight, self._derived = [], [], []
        self._guards, self._probes, self.blocked = {}, {}, {}
        self._walks.clear()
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
            if not self._staged or self._guards or self._walks:
                break
            self._take_staged(batch)
        batch.frames[:0] = folds.runs()

    def _may_fold_ahead(self, frame: Frame) -> bool:
        is_foreign = site_of(frame.origin) != site_of(self.origin)
        return self.folds and is_foreign and not self.halves and self._is_uncontended(frame)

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
            or any(self.server.lacks(db) for db, _ in folded.runs)
        ):
            self._ahead.clear()
            return False
        for frame in frames:
            self._in_flight.append(frame)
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
            self.paused or bool(self._walks) or (self.contests.is_crowded(wall_us) and not self._awaits_half)
        )

    def _mismatch(self, history: History, exists: bool) -> None:
        if history.contender or history.lacking or not history.in_step or history.failures:
            history.must_check = True  # too early to tell
            return
        self.contests.counts["mismatch"] += 1
        if exists and self.server.eviction == "noeviction":
            history.owes_snapshot = True
        else:
            history.lacking = True

    def _until(self) -> Position:
        """How far each origin with waiting frames may be taken."""
        head, frames = self.window.head, self._frames
        until = {
            o: last
            for o in frames.origins()
            if o != self.origin and (last := frames.last(o)) > head.get(o, 0) and not self.holds(o)
        }
        until |= {o: seq - 1 for o, seq in self.pulls.items() if o in until and seq > head.get(o, 0)}
        if self.limit is None:
            return until
        site, limit = site_of(self.origin), self.limit
        return {o: last if site_of(o) == site else min(last, limit.get(o, 0)) for o, last in until.items()}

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
            selection = self.selector.select(frame)
            if self._must_pull(frame, selection):
                self.pulls[frame.origin], self.blocked[frame.origin] = frame.seq, "gap"
                break
            if selection.sweeps and self._staged:
                break
            self._staged.append((frame, selection))
            commands += sum(len(run[1]) + popped_beyond_one(run[1]) for run in selection.runs) + 1
            size += unpacked_size(frame)
            if selection.sweeps and not self._has_run(frame):
                self._sweep_histories(selection.sweeps, ran=False)
                self._walks += [Walk(s, self.server.databases, self.window.floor) for s in selection.sweeps]
            self._is_behind = commands >= BATCH_COMMANDS or size >= BATCH_BYTES
            if selection.sweeps or self._is_behind:
                break
        self._staged_bytes = size
        runs = (
            run for frame, selection in self._staged if not self._has_run(frame) for run in selection.runs
        )
        can_count = not self.halves and not any(self._has_run(frame) for frame, _ in self._staged)
        self._guards = guards_for((run for run in runs if not self.server.lacks(run[0])), can_count)

    def _must_pull(self, frame: Frame, selection: Selection) -> bool:
        if all(part.plain for part in frame.parts) or site_of(frame.origin) == site_of(self.origin):
            return False
        return any(b"@pull" in names_of(run) for db, run in selection.runs if not self.server.lacks(db))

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
            self._in_flight.append(frame)
            self._reopen(frame)
            for half in self.halves:
                if (half.origin, half.seq) == (frame.origin, frame.seq):
                    selection = self._finish_begun(frame, selection, half.has_run(frame), batch)
            if lengths:
                selection = self._with_exact_pops(frame, selection, lengths)
            self._enter(frame, selection, None if self._has_run(frame) else batch)
            self.window.enter(frame)
            batch.advanced[frame.origin] = frame.seq

    def _reopen(self, frame: Frame) -> None:
        floor = self.window.floor
        self.window.reopen(frame)
        if self.window.floor is not floor:
            self.contests.reopen()

    def _walk(self, batch: Batch) -> None:
        walk = self._walks[0]
        db, keys = walk.step(batch)
        stamp = walk.sweep.stamp
        if shard_of(stamp.origin) == self._shard:
            # A swap: the peers have emptied both databases, and get what is in them now.
            plain = [key for key in keys if not self.contests.get(db, key)]
            self.snapshot(db, [key for key in keys if self.contests.get(db, key)])
            batch.notes.extend_run(db, [[b"@snap", key] for key in plain])
        elif keys:
            deletes = [[b"del", key] for key in keys]
            unseen = self.window.unseen_by(stamp)
            self.contests.load(db, self.window.contended(unseen, db, deletes) if unseen else (), self.applied)
            deletes = [c for c in deletes if not self.contests.get(db, c[1])]
            batch.frames.extend_run(db, deletes)
            batch.causes.append((stamp, db, deletes))
        if walk.finished and not batch.probes:
            self._walks.popleft()
