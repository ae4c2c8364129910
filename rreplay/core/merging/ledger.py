"""Keeps account of what has run at one shard: it enters frames in the window, and their contended writes
in histories, and says what is left of a remote frame to run."""

import re
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter

from rreplay.core.effects import NEED_HISTORY, OWN_PREFIX, READS_OTHER_KEYS, Kind, names_of
from rreplay.core.frames import Command, Frame, Position, Run, shard_of, site_of
from rreplay.core.keys.canonical import by_order
from rreplay.core.keys.history import History
from rreplay.core.keys.miscounts import FALLIBLE
from rreplay.core.keys.registers import are_registers, decide
from rreplay.core.merging.batch import Batch, Reply
from rreplay.core.merging.coalesce import by_key
from rreplay.core.merging.contests import Contests
from rreplay.core.merging.inbox import as_ran
from rreplay.core.merging.pops import counted_pop, growth, pop_of, pushed_unseen
from rreplay.core.merging.selection import NOTHING, Selection, Selector, Sweep
from rreplay.core.merging.sweeping import Walk
from rreplay.core.merging.window import Frames, Rows, Window
from rreplay.core.writes import Conflict, Key, Stamp, Write

_SPECIAL = NEED_HISTORY | READS_OTHER_KEYS
_ORDER_ERRORS = re.compile(
    rb"WRONGTYPE|NOGROUP|BUSYGROUP|not an integer|not a valid|overflow|NaN|no such key"
    rb"|(?<!DB index is )out of range|key to exist|smaller than|key is missing"
)
"""On a contended key these come from running in the wrong order, which the merge rule mends."""
_EXPIRED_HERE = re.compile(rb"key is missing|has expired here")

_key = itemgetter(1)


@dataclass
class Server:
    databases: int = 16
    eviction: str = "noeviction"  # the policy in force: none without a memory limit

    def lacks(self, db: int) -> bool:
        """Redis tells of other missing databases itself, but a Cluster may be sent a whole one."""
        return db > 0 and self.databases == 1


class Ledger:
    def __init__(
        self, floor: Position, frames: Frames, selector: Selector, rows: Rows, server: Server
    ) -> None:
        self.selector = selector
        self.applied: Position = dict(floor)
        self.window = Window(floor, frames, selector, rows)
        self.contests = Contests(self.window)
        self.conflicts: list[Conflict] = []
        self.homeless: Counter[tuple[str, int]] = Counter()  # writes by site, to databases that are not here
        self.server = server
        self._frames, self._rows = frames, rows
        self.in_flight: list[Frame] = []
        self._derived: list[tuple[int, bytes, list[bytes]]] = []
        self.walks: deque[Walk] = deque()
        self.now_ms = 0
        self._rebuilding = False  # going over frames that have run, so what was decided then is unknown

    def _history(self, db: int, key: bytes) -> History:
        self.contests.load(db, (key,), self.applied)
        history = self.contests.histories[db][key]
        self.contests.touch(history)
        return history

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
        self._rows.clear()
        old, self.window = self.window, Window(applied, self._frames, self.selector, self._rows)
        self.window.unreleased, self.window.reaches = old.unreleased, old.reaches
        self.applied, self.contests = dict(applied), Contests(self.window)
        self.in_flight, self._derived = [], []
        self.walks.clear()

    def rebuilding(self, applied: Position, shard: str, logged: Position | None) -> Iterator[Frame]:
        """Enters the frames that ran before a restart, and yields each. Their exact order is lost."""
        self._rebuilding, unlogged = True, list[Conflict]()
        for origin in applied:
            start = min(applied[origin], max(self.applied.get(origin, 0), self._frames.first(origin) - 1))
            self.applied[origin] = start
            self.window.begin_after(origin, start)
        for frame in as_ran(self._frames, dict(self.applied), applied, shard):
            self.reopen(frame)  # the stored floor may be from before this frame reopened it
            if shard_of(frame.origin) == shard:
                self.enter_ran(frame)
            elif selection := self._if_needed(frame):
                self.sweep_histories(selection.sweeps, ran=False)
                self.enter(frame, selection, None if site_of(frame.origin) == site_of(shard) else Batch())
            if logged is not None and frame.seq > logged.get(frame.origin, 0):
                unlogged += self.conflicts
            self.conflicts = []
            self.window.enter(frame)
            self.applied[frame.origin] = frame.seq
            self.contests.land()
            self._derived = []
            yield frame
        self._rebuilding = False
        self.applied.update(applied)
        self.window.head.update(applied)
        self._derived, self.conflicts, self.homeless = [], unlogged, Counter()
        for history in self.contests.unsettled.values():
            history.unsure, history.expiry.ran_before = True, {}
            history.lacking = history.lacking or history.is_unanswered(site_of(shard))

    def reopen(self, frame: Frame) -> None:
        floor = self.window.floor
        self.window.reopen(frame)
        if self.window.floor is not floor:
            self.contests.reopen()

    def land(self, batch: Batch, reply: Reply) -> None:
        """The batch in flight has run."""
        for (db, key), deadline, spared in reply.renewed:
            self._history(db, key).withdraw(deadline, spared)
        for db, key in reply.refused:
            self._history(db, key).refuse()
        for (db, key), content in reply.wiped.items():
            if history := self.contests.get(db, key):
                history.wipe(content)
        for db, key in reply.disordered:
            self._history(db, key).queue.disordered = True
        for db, key in reply.survived:
            self._history(db, key).expiry.outlived = True
        for (db, key), exists in reply.mismatched.items():
            self._mismatch(self._history(db, key), exists)
        for (db, key), (content, fingerprint) in reply.contents.items():
            history = self._history(db, key)
            history.content, history.fingerprint = content, fingerprint
        if reply.scanned:
            self.walks[0].scanned(*reply.scanned)
        self.contests.land()
        self.applied.update(batch.advanced)
        self.in_flight, self._derived = [], []

    def _mismatch(self, history: History, exists: bool) -> None:
        disputed = history.contender or history.has_census or not history.queue.in_step
        if disputed or history.lacking or history.failures:
            history.must_check = True  # too early to tell
            return
        self.contests.counts["mismatch"] += 1
        if exists and self.server.eviction == "noeviction":
            history.owes_snapshot = True
        else:
            history.lacking = True

    def finish_begun(self, frame: Frame, selection: Selection, ran: Counter[Key], batch: Batch) -> Selection:
        """Runs the rest on the keys that have part of the frame, and returns what concerns the others."""
        begun, stamp = set(ran), Stamp.of(frame)
        runs: list[Run] = [
            (db, [c for c in commands if (db, c[1]) in begun]) for db, commands in selection.runs
        ]
        self.enter(frame, Selection(runs, []), None)
        for db, commands in runs:
            for index, command in enumerate(commands):
                ran[db, command[1]] -= 1
                if history := self.contests.get(db, command[1]):
                    history.unsure = True
                if ran[db, command[1]] >= 0:
                    continue
                write = stamp.write(index, command)
                if history and (write.kind is Kind.TAKE or write.name == b"@give"):
                    history.skip(write)  # another element may be in that place by now
                else:
                    batch.frames.add(db, command)
        runs = [(db, [c for c in commands if (db, c[1]) not in begun]) for db, commands in selection.runs]
        return Selection(runs, selection.sweeps)

    def with_exact_pops(self, frame: Frame, selection: Selection, lengths: dict[Key, int]) -> Selection:
        """`lengths` are of the lists concerned, and follow the frame's commands."""
        runs: list[Run] = []
        for db, commands in selection.runs:
            keys = {key for other, key in lengths if other == db}
            exact = list(commands) if keys else []
            beyond = self._pushed_unseen(frame, db, [c for c in exact if c[1] in keys and pop_of(c)])
            for index, command in enumerate(exact):
                if (key := command[1]) not in keys:
                    continue
                if pop := pop_of(command):
                    count = min(pop[1], lengths[db, key] - beyond[key])
                    if count < (1 if counted_pop(command) else pop[1]):
                        # The origin took more than it could have.
                        self._history(db, key).queue.in_step = False
                        continue
                    exact[index] = [b"@pop", key, pop[0], b"%d" % count]
                lengths[db, key] += growth(exact[index])
            runs.append((db, exact if beyond else commands))
        return Selection(runs, selection.sweeps)

    def _pushed_unseen(self, frame: Frame, db: int, pops: list[Command]) -> dict[bytes, int]:
        new = [pop for pop in pops if not self.contests.get(db, pop[1])]
        if new and (unseen := self.window.unseen_by(frame)):
            self.contests.load(db, self.window.contended(unseen, db, new), self.applied)
        histories = {key: self.contests.get(db, key) for key in map(_key, pops)}
        return {key: pushed_unseen(h.writes, Stamp.of(frame)) if h else 0 for key, h in histories.items()}

    def _refuse_database(self, frame: Frame, db: int, commands: Sequence[Command]) -> None:
        stamp, error = Stamp.of(frame), b"this Redis has only database 0"
        writes = [stamp.write(index, command) for index, command in enumerate(commands)]
        refused = [
            Conflict(db, w.command[1], "refused", w, None, error) for w in writes if w.kind is not Kind.SIGNAL
        ]
        self.conflicts += refused
        self.homeless[site_of(frame.origin), db] += len(refused)

    def is_uncontended(self, frame: Frame) -> bool:
        return not (self.contests or self.window.sweeps or self._derived or self.window.unseen_by(frame))

    def _if_needed(self, frame: Frame) -> Selection | None:
        """A frame that has run is opened only if it may concern a contended key."""
        plain = all(part.plain for part in frame.parts)
        selection = NOTHING if plain and self.is_uncontended(frame) else self.selector.select(frame)
        return selection if selection.runs or selection.sweeps else None

    def enter_ran(self, frame: Frame) -> None:
        if selection := self._if_needed(frame):
            self.sweep_histories(selection.sweeps, ran=True)
            swaps = [sweep for sweep in selection.sweeps if sweep.name == b"@fetch"]
            self.walks += [Walk(swap, self.server.databases, self.window.floor) for swap in swaps]
            # First, so that the histories which it makes get this frame's writes too.
            for db, commands in selection.runs if self._derived else ():
                self._spoil_derived(db, set(map(_key, commands)))
            self.enter(frame, selection, None)
        self.window.enter(frame)
        self.applied[frame.origin] = frame.seq

    def _spoil_derived(self, db: int, changed: set[bytes]) -> None:
        """A local write got in before the batch, so what the batch made from that key is wrong."""
        for other_db, key, sources in self._derived:
            if other_db == db and not changed.isdisjoint(sources):
                self._history(db, key).lacking = True
                changed.add(key)

    def sweep_histories(self, sweeps: list[Sweep], ran: bool) -> None:
        for sweep in sweeps:
            for db, commands in (run for f in self.in_flight if ran for run in self.selector.select(f).runs):
                if sweep.has_database(db):
                    keys = {key for key in map(_key, commands) if not key.startswith(OWN_PREFIX)}
                    self.contests.load(db, keys, self.applied)
                    self._spoil_derived(db, {source for _, _, sources in self._derived for source in sources})
            for db, histories in self.contests.histories.items():
                for key, history in histories.items():
                    if write := sweep.write(db, key):
                        history.add(write, self.conflicts)
                        history.ran += [write] if ran else []
                        self.contests.touch(history)
            self.window.sweeps.append(sweep)

    def enter(self, frame: Frame, selection: Selection, batch: Batch | None) -> None:
        """Record a frame's writes on contended keys. With a batch, also add what should run."""
        unseen = self.window.unseen_by(frame)
        for db, commands in selection.runs:
            if self.server.lacks(db):
                if batch is not None:
                    self._refuse_database(frame, db, commands)
                continue
            names = names_of(commands)
            if b"@evicted" in names and batch is not None and not self.server.eviction.startswith("allkeys"):
                commands = self._without_evictions(commands)
            contended = self._contended(frame, unseen, db, commands)
            if not names.isdisjoint(_SPECIAL):
                contended |= self._special_keys(db, commands, contended, batch is None)
            if contended:
                decides = batch is not None and not self._rebuilding and names.isdisjoint(_SPECIAL)
                commands = self._enter_contended(
                    Stamp.of(frame), db, commands, contended, batch is None, decides
                )
            if batch is not None and commands:
                batch.frames.extend_run(db, commands)
                batch.causes.append((frame, db, commands))
                if not names.isdisjoint(READS_OTHER_KEYS):
                    self._derived += [(db, c[1], c[2]) for c in commands if c[0] in READS_OTHER_KEYS]

    def _contended(self, frame: Frame, unseen: Position, db: int, commands: Sequence[Command]) -> set[bytes]:
        known: set[bytes] = set()
        if histories := self.contests.histories.get(db):
            keys = set(map(_key, commands))
            known = histories.keys() & keys
            if len(known) == len(keys) and names_of(commands).isdisjoint(READS_OTHER_KEYS):
                return known  # as a busy queue's are, so the window needs no index
        concurrent = self.window.contended(unseen, db, commands) if unseen else ()
        return known.union(concurrent, self.window.swept(frame, db, commands))

    def _without_evictions(self, commands: Sequence[Command]) -> list[Command]:
        """A volatile policy could evict only keys with a deadline. Under none, `@failed` does nothing."""
        if self.server.eviction.startswith("volatile"):
            return [[b"@evicted", c[1], b"volatile"] if c[0] == b"@evicted" else c for c in commands]
        return [[b"@failed", c[1]] if c[0] == b"@evicted" else c for c in commands]

    def _special_keys(
        self, db: int, commands: Sequence[Command], contended: set[bytes], ran: bool
    ) -> set[bytes]:
        keys: set[bytes] = set()
        for command in commands:
            name, key = command[:2]
            if name in READS_OTHER_KEYS:
                if any(s in contended or s in keys or self.contests.get(db, s) for s in command[2]):
                    keys.add(key)
            elif name in NEED_HISTORY and name != (b"@fetch" if ran else b"@failed"):
                keys.add(key)
        return keys

    def _enter_contended(
        self, stamp: Stamp, db: int, commands: Sequence[Command], keys: set[bytes], ran: bool, decides: bool
    ) -> list[Command]:
        histories = self.contests.histories.setdefault(db, {})
        result: list[Command | None] = [None if command[1] in keys else command for command in commands]
        grouped = by_key(enumerate(commands), keys)
        new = [key for key in keys if key not in histories]
        earlier = self.window.writes(db, new) if new else {}
        for key in [key for key in new if are_registers(earlier[key], grouped[key])] if decides else ():
            writes = earlier.pop(key)
            for index, command in grouped.pop(key):
                result[index] = decide(db, write := stamp.write(index, command), writes, self.conflicts)
            if write.kind is Kind.ASSIGN and any(other.order > write.order for other in writes):
                self.contests.check_later(db, key, max(writes, key=by_order))
        self.contests.start(db, earlier, self.applied)
        for key, placed in grouped.items():
            history = histories[key]
            self.contests.touch(history)
            for index, command in placed:
                write = stamp.write(index, self.window.kept(command))
                history.add(write, self.conflicts)
                sources = command[2] if command[0] in READS_OTHER_KEYS else ()
                doubtful = any(source in histories for source in sources)
                if ran:
                    self._record_own(history, write, doubtful)
                    continue
                if write.kind is Kind.CENSUS and site_of(write.origin) == self.selector.opener.site:
                    history.queue.astray = True  # it is of a master that this one has replaced
                if write.kind is Kind.CENSUS or command[0] in (b"@want", b"@expired"):
                    self.contests.unanswered.setdefault((db, key), dict(self.applied))
                if not doubtful:
                    admitted = history.admit(write, self.now_ms)
                    result[index] = command if admitted is write.command else admitted
                elif write.kind is Kind.ADD:  # a merge, which would take in another copy of its source here
                    history.must_check = True
        return [command for command in result if command]

    def _record_own(self, history: History, write: Write, doubtful: bool) -> None:
        history.owes_snapshot = history.owes_snapshot or doubtful
        if write.name == b"@failed":
            name, error = write.command[2:4]
            of_order = name != b"@derive" and _ORDER_ERRORS.search(error)
            if not (history.contender and of_order):
                history.lacking = True
                # A rebuild meets this before the write that failed, so a replay may well succeed.
                history.failures += not (self._rebuilding and of_order)
                refused = next((w for w in reversed(history.in_flight) if w.name == name), write)
                if not _EXPIRED_HERE.search(error):
                    self.conflicts.append(Conflict(history.db, history.key, "refused", refused, None, error))
            elif name == b"@expire":
                history.expiry.found_no_key = True
            elif name in FALLIBLE and b"WRONGTYPE" not in error:  # a clash of types is logged as one
                history.miscounts.append(write)
        elif write.kind not in (Kind.SIGNAL, Kind.CENSUS):
            history.ran_own(write)
            if write.kind is Kind.SNAPSHOT and history.gave_up_ms:
                history.lacking, history.gave_up_ms = False, 0
            history.lacking = history.lacking or history.outran_renewal(write)
