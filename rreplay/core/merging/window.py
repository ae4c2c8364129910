"""The frames that are not yet stable, and two ways to find a key in them.

The frames themselves stay in the rings, and nothing is indexed until something is concurrent.
Sets of keys in memory say which keys of a frame are contended. Only those keys' writes are then
read, from rows on disk.
"""

import bisect
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from operator import attrgetter, itemgetter
from typing import Protocol

from rreplay.core.effects import NO_KEY, READS_OTHER_KEYS, names_of
from rreplay.core.frames import ALL_SLOTS, Command, Frame, Origin, Position, SlotRanges, site_of
from rreplay.core.merging.coalesce import Placed, by_key
from rreplay.core.merging.recent import ANY, RecentKeys, Written
from rreplay.core.merging.selection import NOTHING, Selection, Selector, Sweep
from rreplay.core.sites.holdings import furthest
from rreplay.core.slots import shared_slots
from rreplay.core.writes import Floor, Stamp, Write

_READ_COMMANDS = 1_000_000  # about a second's work, and a tenth of what their rows would take
_LONG_PUSH = 32
_RECOVERY_REACH_US, _RECOVERY_STEP_US = 15_000_000, 5_000_000
_PUSHES = frozenset({b"lpush", b"LPUSH", b"rpush", b"RPUSH"})
_KEYLESS = frozenset({b"@function", b"@run"})
_CLASSES = {
    spelling: b"incr" if name == b"incrby" else name
    for name in (b"incr", b"incrby", b"hincrby", b"sadd", b"@expired", b"@hexpired")
    for spelling in (name, name.upper())
}
"""Writes of one of these classes commute with each other, so they are not even looked at."""

_key = itemgetter(1)


class Frames(Protocol):
    def origins(self) -> Iterable[Origin]: ...
    def first(self, origin: Origin) -> int: ...
    def last(self, origin: Origin) -> int: ...
    def get(self, origin: Origin, seq: int) -> Frame | None: ...


class Rows(Protocol):
    def add(self, stamp: Stamp, db: int, commands: Sequence[Command]) -> None: ...
    def find(self, db: int, keys: Collection[bytes]) -> Iterator[tuple[bytes, Stamp, list[Placed] | None]]:
        """None stands for commands that were too large to copy."""

    def spilled(self, command: Command) -> Command:
        """A stand-in that can be read like the command, but not run."""

    def forget(self, timestamp: int) -> None: ...
    def clear(self) -> None: ...


def _keys_of(commands: Sequence[Command], with_sources: bool) -> Written:
    """The keys that are written, by class."""
    names = names_of(commands)
    if len(classes := {_CLASSES.get(name, ANY) for name in names}) == 1:
        keys = {classes.pop(): set(map(_key, commands))}
    else:
        keys = {each: set() for each in classes}
        adders = {name: keys[_CLASSES.get(name, ANY)].add for name in names}
        for command in commands:
            adders[command[0]](command[1])
    if with_sources and not names.isdisjoint(READS_OTHER_KEYS):
        keys[ANY].update(source for c in commands if c[0] in READS_OTHER_KEYS for source in c[2])
    keys.get(ANY, set()).discard(NO_KEY)
    return keys


def _slots_touched(frame: Frame) -> SlotRanges:
    """A function or a module's command without a key concerns every shard."""
    keyed = all(part.names and part.plain and _KEYLESS.isdisjoint(part.names) for part in frame.parts)
    return frame.slots if keyed else ALL_SLOTS


class Window:
    def __init__(self, floor: Position, frames: Frames, selector: Selector, rows: Rows) -> None:
        self.floor = Floor(0, dict(floor))
        self.head: Position = dict(floor)
        self._stable: Position = dict(floor)  # above the floor too, histories rely on it
        self.sweeps: list[Sweep] = []
        self.has_hole = False  # a frame was damaged or had not come, so histories may lack its writes
        self.unreleased: dict[tuple[Origin, int], Frame] = {}  # own frames that are not in the ring yet
        self.reaches: Callable[[Origin, str], bool] = lambda *_: True  # false against a one-way link
        self._frames, self._selector, self._rows = frames, selector, rows
        self._recent: dict[Origin, RecentKeys] = {}
        self._slots: dict[Origin, tuple[SlotRanges, int]] = {}  # of each one's frames after some number
        self.seen_by: dict[Origin, Position] = {}  # what each one's next frame will have seen, at least
        self._asked: tuple[Sequence[Command], Written] | None = None  # in the last call of `contended`
        self._in_rows: Position = {}
        self._newest_us = 0
        self._position_long_before = lru_cache(64)(
            lambda before_us: self._position_at(before_us, {}, self.head)
        )

    def begin_after(self, origin: Origin, seq: int) -> None:
        self.head[origin] = self.floor.position[origin] = self._stable[origin] = seq

    def frame(self, origin: Origin, seq: int) -> Frame | None:
        return self.unreleased.get((origin, seq)) or self._frames.get(origin, seq)

    def select(self, frame: Frame) -> Selection:
        return self._selector.select(frame)

    def enter(self, frame: Frame) -> None:
        self.head[frame.origin], self.seen_by[frame.origin] = frame.seq, frame.seen
        slots = _slots_touched(frame)
        if frame.origin not in self._slots or self._slots[frame.origin][0] != slots:
            self._slots[frame.origin] = slots, frame.seq - 1
        self._newest_us = max(self._newest_us, frame.timestamp)
        asked, self._asked = self._asked, None
        recent = self._recent.get(frame.origin)
        # Its keys are at hand now, and a concurrent frame's will very likely be held against them.
        if asked and recent and recent.end == frame.seq - 1:
            runs = self._selector.select(frame).runs
            if len(runs) == 1 and runs[0][1] is asked[0]:
                recent.forget(self._seen_by_writers(frame.origin))
                recent.add(frame.seq, [(runs[0][0], asked[1])])

    def _seen_by_writers(self, origin: Origin) -> int:
        """The origins that are writing will ask only about that one's later frames."""
        floor = self.floor.position
        writing = (o for o in self.seen_by if o != origin and self.head.get(o, 0) > floor.get(o, 0))
        return min((self.seen_by[other].get(origin, 0) for other in writing), default=0)

    def unseen_by(self, frame: Frame | Stamp) -> Position:
        """The origins with frames here that this one is concurrent with, and where those begin."""
        seen, floor = frame.seen, self.floor.position
        return {
            origin: start
            for origin, head in self.head.items()
            if origin != frame.origin
            and head > (start := max(seen.get(origin, 0), floor.get(origin, 0)))
            and not (isinstance(frame, Frame) and self._lies_apart(frame, origin, start))
        }

    def _lies_apart(self, frame: Frame, origin: Origin, start: int) -> bool:
        """Whether that origin's frames after `start` are all in other slots, as another shard's are."""
        slots, since = self._slots.get(origin, (ALL_SLOTS, 0))
        return since <= start and slots != ALL_SLOTS and not shared_slots(slots, _slots_touched(frame))

    def contended(self, unseen: Position, db: int, commands: Sequence[Command]) -> set[bytes]:
        written = _keys_of(commands, with_sources=True)
        self._asked = (commands, written) if names_of(commands).isdisjoint(READS_OTHER_KEYS) else None
        found: set[bytes] = set()
        on_disk: Position = {}
        for origin, start in unseen.items():
            recent = self._recent_keys(origin, start)
            if start < recent.start:
                on_disk[origin] = start
            found.update(recent.clashing(db, written, start))
        if on_disk:
            self.write_rows()
            for ours, keys in written.items():
                for key, stamp, placed in self._rows.find(db, keys - found):
                    commutes = placed and all(_CLASSES.get(command[0]) == ours for _, command in placed)
                    if stamp.seq > on_disk.get(stamp.origin, stamp.seq) and not commutes:
                        found.add(key)
        return found

    def swept(self, frame: Frame, db: int, commands: Sequence[Command]) -> set[bytes]:
        """The keys that a concurrent flush or swap writes too."""
        sweeps = [
            sweep
            for sweep in self.sweeps
            if sweep.has_database(db) and not Stamp.of(frame).has_seen({sweep.stamp.origin: sweep.stamp.seq})
        ]
        keys = set().union(*_keys_of(commands, with_sources=True).values()) if sweeps else ()
        return {key for key in keys if any(sweep.concerns(db, key) for sweep in sweeps)}

    def writes(self, db: int, keys: Collection[bytes]) -> dict[bytes, list[Write]]:
        self.write_rows()
        found = {key: [w for sweep in self.sweeps if (w := sweep.write(db, key))] for key in keys}
        floor = self.floor.position
        for key, stamp, placed in self._rows.find(db, keys):
            if stamp.seq > floor.get(stamp.origin, 0):
                if placed is None:
                    commands = dict(self._selection(stamp.origin, stamp.seq).runs).get(db, [])
                    placed = by_key(enumerate(commands), (key,)).get(key, [])
                found[key] += [stamp.write(index, self.kept(command)) for index, command in placed]
        return found

    def kept(self, command: Command) -> Command:
        """For a history. A long push's elements are seldom looked at, and would fill the memory."""
        return self._rows.spilled(command) if len(command) > _LONG_PUSH and command[0] in _PUSHES else command

    def write_rows(self, before_us: int | None = None, at_most: int | None = None) -> bool:
        """Index frames on disk. True if the limit on commands left some for later."""
        for origin, head in self.head.items():
            done = max(self._in_rows.get(origin, 0), self.floor.position.get(origin, 0))
            for seq in range(max(done + 1, min(self._frames.first(origin), head + 1)), head + 1):
                frame = self._needed_frame(origin, seq)
                if frame and before_us is not None and frame.timestamp > before_us:
                    break
                if at_most is not None and at_most <= 0:
                    return True
                if frame:
                    for db, commands in self._selector.select(frame).runs:
                        self._rows.add(Stamp.of(frame), db, commands)
                    at_most = None if at_most is None else at_most - frame.count - 10
                self._in_rows[origin] = seq
        return False

    def advance(self, stable: Position) -> bool:
        """Forget the oldest frames, as far as no unstable frame is concurrent with them."""
        self._stable = furthest([self._stable, stable])
        needed = self._needed(stable, attrgetter("seen"))
        for origin, seq in needed.items():
            seq = max(seq, self.floor.position.get(origin, 0))
            if seq < self.head[origin] and seq + 1 < self._frames.first(origin):
                return False  # only the rows have that frame now, and its time is unknown
        floor = self._floor_below(needed, self.floor.position)
        if floor.position == self.floor.position:
            return False
        self.floor, self._stable = floor, furthest([self._stable, floor.position])
        self.sweeps = [s for s in self.sweeps if s.stamp.seq > floor.position.get(s.stamp.origin, 0)]
        self._rows.forget(floor.timestamp)
        for origin, recent in self._recent.items():
            recent.forget(floor.position.get(origin, 0))
        return True

    def _needed(self, stable: Position, seen_by: Callable[[Frame], Position]) -> Position:
        """What every frame after this position has seen of it."""
        needed = {origin: min(head, stable.get(origin, 0)) for origin, head in self.head.items()}
        for origin, seq in list(needed.items()):
            if seq < self.head[origin] and (frame := self._oldest_after(origin, seq)):
                seen = seen_by(frame)
                for other in needed.keys() - {origin}:
                    if self.reaches(other, site_of(origin)):
                        needed[other] = min(needed[other], seen.get(other, 0))
        return needed

    def _presumed_seen(self, frame: Frame) -> Position:
        """A new or restored site has seen little. To reopen whole rings for it would stall every site."""
        if not frame.recovering:
            return frame.seen
        before_us = frame.timestamp - frame.timestamp % _RECOVERY_STEP_US - _RECOVERY_REACH_US
        return furthest([frame.seen, self._position_long_before(before_us)])

    def reopen(self, frame: Frame) -> None:
        """A site whose Redis went back in time writes without having seen frames that were stable."""
        if missed := self.missed_by(frame):
            self._stable |= missed
            floor = self._floor_below(self._needed(self._stable, self._presumed_seen), {})
            if self.floor.is_above(floor):
                self.floor = floor
                self._rows.clear()
                self._in_rows, self._recent = {}, {}

    def missed_by(self, frame: Frame) -> Position:
        presumed = self._presumed_seen(frame)
        return {
            origin: seen
            for origin, seq in self._stable.items()
            if origin != frame.origin
            and (seen := presumed.get(origin, 0)) < seq
            and self.reaches(origin, site_of(frame.origin))
        }

    def _floor_below(self, needed: Position, lowest: Position) -> Floor:
        """The longest prefix in time that ends at or before `needed`."""
        firsts = [
            self._oldest_after(origin, max(needed.get(origin, 0), lowest.get(origin, 0)))
            for origin, head in self.head.items()
            if max(needed.get(origin, 0), lowest.get(origin, 0)) < head
        ]
        if not any(firsts):
            return Floor(self._newest_us, dict(self.head))
        timestamp = min(frame.timestamp for frame in firsts if frame) - 1
        return Floor(timestamp, self._position_at(timestamp, lowest, needed))

    def _position_at(self, timestamp: int, lowest: Position, highest: Position) -> Position:
        position = {}
        for origin, head in self.head.items():
            low = lowest.get(origin, 0)
            seqs = range(low + 1, min(head, max(low, highest.get(origin, 0))) + 1)
            time_of = partial(self._time_of, origin)
            has_ended = seqs and 0 < time_of(seqs[-1]) <= timestamp  # as most have, which spares reads
            position[origin] = seqs[-1] if has_ended else low + bisect.bisect(seqs, timestamp, key=time_of)
        return position

    def _time_of(self, origin: Origin, seq: int) -> int:
        frame = self.frame(origin, seq)
        return frame.timestamp if frame else 0

    def _oldest_after(self, origin: Origin, seq: int) -> Frame | None:
        return self.frame(origin, seq + 1) or self.frame(origin, max(seq + 1, self._frames.first(origin)))

    def _selection(self, origin: Origin, seq: int) -> Selection:
        frame = self._needed_frame(origin, seq)
        return self._selector.select(frame) if frame else NOTHING

    def _needed_frame(self, origin: Origin, seq: int) -> Frame | None:
        frame = self.frame(origin, seq)
        self.has_hole |= frame is None and seq >= self._frames.first(origin)
        return frame

    def _reads_soon(self, origin: Origin, start: int) -> bool:
        """Whether to put the frames after `start` in memory. Otherwise their rows serve."""
        has_rows = self._in_rows.get(origin, 0) > start
        size = _READ_COMMANDS // 4 if has_rows else _READ_COMMANDS
        for seq in range(self.head[origin], start, -1):
            frame = self.frame(origin, seq)
            if frame is None or (size := size - frame.count - 10) < 0:
                return False
        return True

    def _recent_keys(self, origin: Origin, start: int) -> RecentKeys:
        floor, head = self.floor.position.get(origin, 0), self.head[origin]
        recent = self._recent.get(origin)
        if (
            recent is None
            or recent.end < floor
            or not self._reads_soon(origin, recent.end)
            or (start < recent.start and self._reads_soon(origin, start))
        ):
            begin = next((at for at in (floor, start) if self._reads_soon(origin, at)), head)
            recent = self._recent[origin] = RecentKeys(begin)
        for seq in range(recent.end + 1, head + 1):
            runs = self._selection(origin, seq).runs
            recent.add(seq, [(db, _keys_of(commands, with_sources=False)) for db, commands in runs])
        return recent
