"""Probes that keep a remote pop or eviction from running over a write that nobody has heard of yet."""

from collections.abc import Iterable
from typing import NamedTuple

from rreplay.core.effects import EFFECTS, GUARDED, Kind, names_of
from rreplay.core.frames import Command, Run
from rreplay.core.keys.adoption import type_of
from rreplay.core.merging.pops import counted_pop, pop_of
from rreplay.core.writes import Key

_DIGEST_BYTES = 40
_QUEUES = ("list", "zset")
_OF_KNOWN_LENGTH = frozenset({b"lpush", b"rpush", b"@pop"})


class Guard(NamedTuple):
    end: bytes  # of a list; none means the whole key
    elements: int  # that must stay as they are there
    counts: bool = False  # its counted pops are to be made exact

    def probe(self, key: bytes) -> Command:
        return [b"@probe", key, self.end, b"%d" % self.elements]

    def check(self, key: bytes, probed: bytes) -> Command:
        elements = min(self.elements, length_in(probed) or self.elements) if self.counts else self.elements
        return [b"@guard", key, self.end, b"%d" % elements, probed]


def length_in(probed: bytes) -> int:
    return int(probed[_DIGEST_BYTES:])


def guards_for(runs: Iterable[Run], can_count: bool) -> dict[Key, Guard]:
    runs = list(runs)
    touched: dict[Key, list[Command]] = {}
    for db, commands in runs:
        if not GUARDED.isdisjoint(names_of(commands)):
            touched.update({(db, c[1]): [] for c in commands if c[0] in GUARDED})
        if b"@snap" in names_of(commands):  # a queue's would bring back what a client has just popped
            touched.update(
                {(db, c[1]): [] for c in commands if c[0] == b"@snap" and type_of(c[2]) in _QUEUES}
            )
    for db, commands in runs if touched else ():
        for command in commands:
            if (db, command[1]) in touched and EFFECTS[command[0]].kind is not Kind.SIGNAL:
                touched[db, command[1]].append(command)
    return {key: guard for key, commands in touched.items() if (guard := _guard(commands, can_count))}


def _guard(commands: list[Command], can_count: bool) -> Guard | None:
    """For one key's commands. Only pops at one end can do with a look at that end."""
    others = {command[0].lower() for command in commands if not counted_pop(command)}
    counts = any(map(counted_pop, commands))
    if counts and not (can_count and others <= _OF_KNOWN_LENGTH):
        return Guard(b"", 0)
    if others == {b"@group"}:
        return None  # a new entry lies above every id that these can name
    ends, elements = zip(*(pop_of(command) or (b"", 0) for command in commands), strict=True)
    return Guard(ends[0], sum(elements), counts) if len(set(ends)) == 1 else Guard(b"", 0, counts)
