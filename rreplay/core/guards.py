"""Probes that keep a remote pop or eviction from running over a write that nobody has heard of yet."""

from collections.abc import Iterable
from operator import itemgetter

from rreplay.core.adoption import type_of
from rreplay.core.effects import GUARDED, names_of
from rreplay.core.frames import Command, Run
from rreplay.core.writes import Key

Guard = tuple[bytes, bytes]
"""An end of a list and how many elements there must stay as they are. No end means the whole key."""

_WHOLE: Guard = (b"", b"0")
_QUEUES = ("list", "zset")


def guards_for(runs: Iterable[Run]) -> dict[Key, Guard]:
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
            if (db, command[1]) in touched:
                touched[db, command[1]].append(command)
    return {key: guard for key, commands in touched.items() if (guard := _guard(commands))}


def _guard(commands: list[Command]) -> Guard | None:
    names = set(map(itemgetter(0), commands))
    if names == {b"@group"}:
        return None  # a new entry lies above every id that these can name
    if names <= {b"@pop", b"@move"} and len(ends := set(map(itemgetter(2), commands))) == 1:
        return ends.pop(), b"%d" % sum(int(c[3]) if c[0] == b"@pop" else 1 for c in commands)
    return _WHOLE
