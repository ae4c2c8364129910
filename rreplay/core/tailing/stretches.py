"""Local writes between two seals, in chunks, while they wait to become frames."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import filterfalse

from rreplay.core.frames import (
    Command,
    Frame,
    Part,
    Run,
    SlotRanges,
    pack_part,
    unpack_part,
)
from rreplay.core.seals import Checkpoint, Placing, Seal, Verdict
from rreplay.core.slots import ranges_of, slot_mask, united
from rreplay.core.tailing import commands as table
from rreplay.core.tailing.imports import is_arrival


@dataclass
class Chunk:
    start_offset: int
    end_offset: int
    start_db: int
    end_db: int
    parts: tuple[Part, ...]
    unjudged: int
    slots: set[int]  # of its keys, in a Cluster

    def runs(self) -> list[Run]:
        return [run for part in self.parts for run in unpack_part(part)]

    def covering(self, named: SlotRanges) -> SlotRanges:
        """The seal's slots, widened to take in every key. A flush reaches no further than it must."""
        if not (foreign := outside(self.slots, named)):
            return named
        plain = all(part.plain for part in self.parts)
        return united(named, ((min(foreign), max(foreign)),) if plain else ranges_of(foreign))


@dataclass
class Stretch:
    seal: Seal
    time_ms: int
    chunks: list[Chunk]
    end_offset: int
    imports: dict[bytes, SlotRanges]
    foreign: set[int]  # slots with writes that the seal does not name
    placing: Placing | None = None  # set before the verdicts
    verdicts: bytes | None = None
    recorded: bool = False
    frames: list[Frame] = field(default_factory=list)
    checkpoint: Checkpoint | None = None  # set with the frames

    @property
    def unjudged(self) -> int:
        return sum(chunk.unjudged for chunk in self.chunks)

    def lone_deletes(self) -> list[tuple[int, bytes]]:
        return list(self.each_lone_delete())

    def each_lone_delete(self) -> Iterator[tuple[int, bytes]]:
        """The database is complemented where the key does not go: for fields, and for an arrival's mark."""
        commands = self.unjudged_commands()
        return ((~db if table.is_of_fields(c) or is_arrival(c) else db, c[1]) for db, c in commands)

    def unjudged_commands(self) -> Iterator[tuple[int, Command]]:
        return (
            (db, command)
            for chunk in self.chunks
            if chunk.unjudged
            for db, commands in chunk.runs()
            for command in commands
            if command[0] == table.UNJUDGED
        )


def judge_by_events(deletes: list[tuple[int, bytes]], events: Counter[tuple[int, bytes, Verdict]]) -> bytes:
    """One client's delete among a key's expiries makes them all deletes: they share a timestamp."""
    counts, verdicts = Counter(deletes), bytearray()
    for db, key in deletes:
        expired = events.get((db, key, Verdict.EXPIRED), 0)
        evicted = events.get((db, key, Verdict.EVICTED), 0)
        automatic = Verdict.EVICTED if evicted else Verdict.EXPIRED
        needed = counts[db, key] if db >= 0 else 1  # one event tells of many fields
        verdicts.append(automatic if expired + evicted >= needed else Verdict.DELETED)
    return bytes(verdicts)


def outside(slots: set[int], named: SlotRanges) -> list[int]:
    return list(filterfalse(slot_mask(named).__getitem__, slots))


def judged(part: Part, verdicts: Iterator[int], time_ms: int) -> Part:
    forms: dict[int, Command] = {
        Verdict.DELETED: [b"del"],
        Verdict.EXPIRED: [b"@expired", b"%d" % time_ms],
        Verdict.EVICTED: [b"@evicted"],
        Verdict.UNSURE: [b"@gone"],
    }
    runs: list[Run] = []
    for db, commands in unpack_part(part):
        kept = []
        for command in commands:
            if command[0] != table.UNJUDGED:
                kept.append(command)
            elif table.is_of_fields(command):
                by_client = next(verdicts) in (Verdict.DELETED, Verdict.LOCAL)
                kept.append([b"hdel" if by_client else b"@hexpired", command[1], *command[3]])
            elif is_arrival(command):
                next(verdicts)
                kept += [[b"@drift", *command[1:]]] if command[2] != b"0" else []
            elif form := forms.get(next(verdicts)):
                kept.append([form[0], command[1], *form[1:]])
        runs.append((db, kept))
    return pack_part(runs, part.targets, part.plain)
