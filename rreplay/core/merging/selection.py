"""The part of a frame that concerns one shard."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from itertools import compress
from operator import itemgetter
from typing import NamedTuple

from rreplay.core.effects import EFFECTS, OWN_PREFIX, READS_OTHER_KEYS, SWEEPS, Named, names_of
from rreplay.core.frames import (
    ALL_SLOTS,
    Command,
    Frame,
    Origin,
    Part,
    Run,
    SlotRanges,
    decompressed,
    site_of,
    unpack_part,
)
from rreplay.core.packed import Packed
from rreplay.core.sites.routing import KeyRules
from rreplay.core.slots import shared_slots, slot_mask, slot_of, slots_of
from rreplay.core.writes import Stamp, Write
from rreplay.errors import UserError

_CACHE_BYTES = 1536 * 1024  # of packed commands; as objects they take about five times that
_ENTRY_BYTES = 1000  # likewise, for what even the smallest frame takes
_name, _key = itemgetter(0), itemgetter(1)


class Sweep(NamedTuple):
    """A flush or a swap: one write to every key of some databases."""

    stamp: Stamp
    name: bytes  # of the command that it amounts to for each key
    databases: tuple[int, ...] | None  # None is all
    concerns: Callable[[int, bytes], bool]

    def has_database(self, db: int) -> bool:
        return self.databases is None or db in self.databases

    def write(self, db: int, key: bytes) -> Write | None:
        if self.has_database(db) and self.concerns(db, key):
            return self.stamp.write(-1 - (self.name == b"del"), [self.name, key])
        return None


class Selection(NamedTuple):
    runs: list[Run]  # one for each database
    sweeps: list[Sweep]


NOTHING = Selection([], [])


def _readable(parts: list[Part]) -> list[Run] | None:
    runs: list[Run] = []
    try:
        for part in parts:
            if part.db is None or part.size > _CACHE_BYTES:  # a large value is not held twice
                runs += [(db, Named().add(commands)) for db, commands in unpack_part(part)]
            else:
                runs.append(
                    (part.db, Packed(decompressed(part), part.count, frozenset(part.names), part.is_resp))
                )
    except (TypeError, LookupError):
        return None
    return runs if all(names_of(commands) <= EFFECTS.keys() for _, commands in runs) else None


class Opener:
    """Unpacks frames once for all the workers of an agent. What it returns must not be changed."""

    def __init__(self, site: str) -> None:
        self.site = site
        self._opened: OrderedDict[tuple[Origin, int], tuple[int, list[Run], list[list[int]]]] = OrderedDict()
        self._size = 0

    def open(self, frame: Frame) -> tuple[list[Run], list[list[int]]]:
        """The runs, and a list in which the caller may keep their slots."""
        if (frame.origin, frame.seq) in self._opened:
            return self._opened[frame.origin, frame.seq][1:]
        own = site_of(frame.origin) == self.site
        parts = [p for p in frame.parts if own or p.targets is None or self.site in p.targets]
        runs = _readable(parts)
        if runs is None:
            raise UserError(
                f"frame {frame.seq} of {frame.origin} has commands unknown to this agent; upgrade it"
            )
        slots: list[list[int]] = []
        size = sum(part.size for part in parts) + _ENTRY_BYTES
        self._opened[frame.origin, frame.seq] = size, runs, slots
        self._size += size
        while self._size > _CACHE_BYTES:
            self._size -= self._opened.popitem(last=False)[1][0]
        return runs, slots


class Selector:
    def __init__(self, opener: Opener, rules: KeyRules, slots: SlotRanges) -> None:
        self.opener, self.rules, self.slots = opener, rules, slots

    def select(self, frame: Frame) -> Selection:
        shared = shared_slots(frame.slots, self.slots)
        if not shared:
            return NOTHING
        runs, slots = self.opener.open(frame)
        if shared != frame.slots:
            if not slots:
                slots += [slots_of(list(map(_key, commands))) for _, commands in runs]
            runs = [
                (db, self._in_slots(commands, of)) for (db, commands), of in zip(runs, slots, strict=True)
            ]
        site = site_of(frame.origin)
        if self.rules.narrows and site != self.opener.site:
            runs = [(db, self._accepted(db, commands)) for db, commands in runs]
        sweeps: list[Sweep] = []
        if not all(part.plain for part in frame.parts):
            runs, sweeps = self._apart(frame, runs)
        if len(runs) > 1:
            merged: dict[int, list[Command]] = {}
            for db, commands in runs:
                merged.setdefault(db, []).extend(commands)
            runs = list(merged.items())
        return Selection([run for run in runs if run[1]], sweeps)

    def _in_slots(self, commands: Sequence[Command], slots: list[int]) -> list[Command]:
        mask = slot_mask(self.slots)
        mine = list(map(mask.__getitem__, slots))
        if OWN_PREFIX in b"".join(map(_key, commands)):
            for index, command in enumerate(commands):
                if command[1].startswith(OWN_PREFIX):
                    mine[index] = mask[slot_of(command[2][1])] if command[0] == b"@publish" else 1
        return list(compress(commands, mine))

    def _takes(self, db: int, key: bytes) -> bool:
        """Where two sites' rules differ, the narrower applies."""
        return self.rules.reaches(self.opener.site, db, key)

    def _accepted(self, db: int, commands: Sequence[Command]) -> Sequence[Command]:
        if not (singled_out := self.rules.singled_out(db, commands)):
            return commands
        kept = []
        for command in commands:
            if command[1] not in singled_out or command[1].startswith(OWN_PREFIX):
                kept.append(command)
            elif self._takes(db, command[1]):
                sources = command[2] if command[0] in READS_OTHER_KEYS else ()
                whole = all(self._takes(db, source) for source in sources)
                kept.append(command if whole else [b"@fetch", command[1]])
        return kept

    def _apart(self, frame: Frame, runs: list[Run]) -> tuple[list[Run], list[Sweep]]:
        """Takes out flushes and swaps, with the earlier commands that they undo."""
        kept: list[tuple[int, list[Command]]] = []
        sweeps: list[Sweep] = []
        for db, commands in runs:
            if SWEEPS.isdisjoint(map(_name, commands)):
                kept.append((db, list(commands)))
                continue
            kept.append((db, []))
            for command in commands:
                if command[0] in SWEEPS:
                    sweeps.append(sweep := self._sweep(frame, db, command))
                    kept = [(d, [c for c in earlier if not sweep.write(d, c[1])]) for d, earlier in kept]
                else:
                    kept[-1][1].append(command)
        return [*kept], sweeps

    def _sweep(self, frame: Frame, db: int, command: Command) -> Sweep:
        theirs, site = KeyRules.unpack(command[-1]), site_of(frame.origin)
        here, slots = self.opener.site, shared_slots(frame.slots, self.slots)
        mask = slot_mask(slots)

        def concerns(db: int, key: bytes) -> bool:
            if slots != ALL_SLOTS and not mask[slot_of(key)]:
                return False
            if site == here:
                return theirs.targets(db, key) != ()
            return theirs.reaches(here, db, key) and theirs.reaches(site, db, key) and self._takes(db, key)

        if command[0] == b"@swap":
            return Sweep(Stamp.of(frame), b"@fetch", (int(command[2]), int(command[3])), concerns)
        return Sweep(Stamp.of(frame), b"del", (db,) if command[2] == b"db" else None, concerns)
