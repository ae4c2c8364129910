"""Sends Redis less: drops overwritten writes, sums increments and fuses neighbours.

A batch runs atomically, so only the order of each key's own commands matters, unless a command
reads another key.
"""

from collections.abc import Container, Iterable
from itertools import chain
from operator import itemgetter

from rreplay.core.effects import READS_OTHER_KEYS
from rreplay.core.frames import Command

_SET = frozenset({b"set", b"SET"})
_OVERWRITES = _SET | {b"del", b"@restore"}
_INCREMENTS = frozenset({b"incr", b"INCR", b"incrby", b"INCRBY"})
_APPENDS = frozenset(s for name in (b"rpush", b"lpush", b"sadd", b"hset") for s in (name, name.upper()))
_ACROSS_KEYS = READS_OTHER_KEYS | {b"@move", b"@give", b"@publish"}
_MAX_SUM = 2**53
_MAX_ARGUMENTS = 4000
_name, _key, _pair = itemgetter(0), itemgetter(1), itemgetter(1, 2)

Placed = tuple[int, Command]
"""A command and its place in the frame."""


def _amount(command: Command) -> int:
    return int(command[2]) if len(command) == 3 else 1


def _fused(first: Command, second: Command) -> Command | None:
    name = second[0]
    if name in _INCREMENTS:
        if first[0] in _INCREMENTS and abs(total := _amount(first) + _amount(second)) < _MAX_SUM:
            return [b"incrby", first[1], b"%d" % total]
    elif name == first[0]:
        if name in _APPENDS and len(first) < 128:
            return first + second[2:]
        if name == b"@pop" and first[2] == second[2]:
            return [*first[:3], b"%d" % (int(first[3]) + int(second[3]))]
    return None


def by_key(placed: Iterable[Placed], keys: Container[bytes] | None = None) -> dict[bytes, list[Placed]]:
    """Each key's commands, as few as have the same effect."""
    grouped: dict[bytes, list[Placed]] = {}
    for entry in placed:
        command = entry[1]
        earlier = grouped.get(key := command[1])
        if earlier is None:
            if keys is None or key in keys:
                grouped[key] = [entry]
        elif command[0] in _OVERWRITES and not any(c[0] in _ACROSS_KEYS for _, c in earlier):
            earlier[:] = [entry]
        elif fused := _fused(earlier[-1][1], command):
            earlier[-1] = (earlier[-1][0], fused)
        else:
            earlier.append(entry)
    return grouped


def coalesce(commands: list[Command], one_slot_only: bool) -> list[Command]:
    """`one_slot_only` is for a Cluster, which refuses an MSET across slots."""
    names = set(map(_name, commands))
    if len(commands) < 8 or not names.isdisjoint(_ACROSS_KEYS):
        return commands
    if names <= _SET and not one_slot_only and max(map(len, commands)) == 3:
        return _msets(dict(map(_pair, commands)).items())
    repeats = len(commands) - len(set(map(_key, commands)))
    if repeats * 4 > len(commands):
        commands = [command for placed in by_key(enumerate(commands)).values() for _, command in placed]
    elif repeats:
        return commands
    if one_slot_only or names.isdisjoint(_SET):
        return commands
    # Each SET is now the first command on its key, so they can all go first.
    sets = [(c[1], c[2]) for c in commands if c[0] in _SET and len(c) == 3]
    return _msets(sets) + [c for c in commands if c[0] not in _SET or len(c) != 3]


def _msets(pairs: Iterable[tuple[bytes, bytes]]) -> list[Command]:
    flat = list(chain.from_iterable(pairs))
    return [[b"mset", *flat[at : at + _MAX_ARGUMENTS]] for at in range(0, len(flat), _MAX_ARGUMENTS)]
