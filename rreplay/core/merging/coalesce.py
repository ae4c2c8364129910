"""Sends Redis less: drops overwritten writes, sums increments and fuses neighbours.

A batch runs atomically, so only the order of each key's own commands matters, unless a command
reads another key.
"""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Sequence
from itertools import chain, islice, starmap
from operator import itemgetter

from rreplay.core.effects import READS_OTHER_KEYS, Named, names_of
from rreplay.core.frames import Command, Run
from rreplay.core.packed import Packed, is_resp, worth_keeping_packed

_SET = frozenset({b"set", b"SET"})
_OVERWRITES = _SET | {b"del", b"@restore"}
_INCR = frozenset({b"incr", b"INCR"})
_INCREMENTS = _INCR | {b"incrby", b"INCRBY"}
_SIMPLE = _OVERWRITES | _INCR
_APPENDS = frozenset(s for name in (b"rpush", b"lpush", b"sadd", b"hset") for s in (name, name.upper()))
_ACROSS_KEYS = READS_OTHER_KEYS | {b"@move", b"@give", b"@publish", b"@function"}
_IN_ORDER = _ACROSS_KEYS | {b"@run"}  # a module's command may read any key
_MAX_SUM = 2**53
_FUSED_ARGUMENTS = 2000
_FOLD_COMMANDS = 40_000  # about 40 ms of Redis's time
_FOLD_BYTES = 16 * 1024 * 1024
_SAMPLE = 300
_key = itemgetter(1)

Placed = tuple[int, Command]
"""A command and its place in the frame."""


def _amount(command: Command) -> int:
    return int(command[2]) if len(command) == 3 else 1


def _fused(first: Command, second: Command) -> Command | None:
    name = second[0]
    if name in _INCREMENTS:
        if first[0] in _INCREMENTS and abs(total := _amount(first) + _amount(second)) < _MAX_SUM:
            return [b"incrby", first[1], b"%d" % total]
    elif name == first[0] == b"@pop" and first[2] == second[2]:
        return [*first[:3], b"%d" % (int(first[3]) + int(second[3]))]
    return None


def by_key(placed: Iterable[Placed], keys: Container[bytes] | None = None) -> dict[bytes, list[Placed]]:
    """Each key's commands, as few as have the same effect."""
    grouped: dict[bytes, list[Placed]] = {}
    _group(placed if keys is None else (entry for entry in placed if entry[1][1] in keys), grouped)
    return grouped


def _group(placed: Iterable[Placed], grouped: dict[bytes, list[Placed]]) -> None:
    copies: dict[bytes, Command] = {}  # made here, so they may grow in place
    for entry in placed:
        command = entry[1]
        earlier = grouped.get(command[1])
        if earlier is None:
            grouped[command[1]] = [entry]
        elif (last := earlier[-1][1])[0] == command[0] in _APPENDS and len(last) < _FUSED_ARGUMENTS:
            if copies.get(command[1]) is not last:
                last = copies[command[1]] = last.copy()
                earlier[-1] = earlier[-1][0], last
            last += command[2:]
        elif command[0] in _OVERWRITES and not any(c[0] in _ACROSS_KEYS for _, c in earlier):
            earlier[:] = [entry]
        elif fused := _fused(last, command):
            earlier[-1] = (earlier[-1][0], fused)
        else:
            earlier.append(entry)


def can_fold(commands: Sequence[Command]) -> bool:
    return _IN_ORDER.isdisjoint(names_of(commands))


class Fold:
    """Takes any number of commands, and keeps only what they add up to.

    Keys that are only overwritten, or only counted, never meet a line of Python each.
    """

    def __init__(self) -> None:
        self._overwrites: dict[bytes, Command] = {}
        self._counts: Counter[bytes] = Counter()
        self._others: dict[bytes, list[Placed]] = {}

    def __len__(self) -> int:
        return len(self._overwrites) + len(self._counts) + sum(map(len, self._others.values()))

    def add(self, commands: Sequence[Command]) -> None:
        overwrites = {c[1]: c for c in commands if c[0] in _OVERWRITES}
        counted = [c[1] for c in commands if c[0] in _INCR]
        is_simple = names_of(commands) <= _SIMPLE
        mixed = set() if is_simple else {c[1] for c in commands if c[0] not in _SIMPLE}
        mixed |= overwrites.keys() & counted
        mixed |= self._counts.keys() & overwrites.keys()
        mixed |= self._overwrites.keys() & counted
        if self._others:
            mixed |= self._others.keys() & chain(overwrites, counted)
        if mixed:
            earlier = [self._overwrites.pop(key) for key in self._overwrites.keys() & mixed]
            earlier += [_sum(key, self._counts.pop(key)) for key in self._counts.keys() & mixed]
            _group(enumerate(earlier + [c for c in commands if c[1] in mixed]), self._others)
            overwrites = {key: c for key, c in overwrites.items() if key not in mixed}
            counted = [key for key in counted if key not in mixed]
        self._overwrites |= overwrites
        self._counts.update(counted)

    def commands(self) -> list[Command]:
        """An overwrite is always the first of its key's commands."""
        others = (command for placed in self._others.values() for _, command in placed)
        return [*self._overwrites.values(), *starmap(_sum, self._counts.items()), *others]


class Folds:
    """A fold for each database, of as many frames as one batch may take."""

    def __init__(self) -> None:
        self._folds: defaultdict[int, Fold] = defaultdict(Fold)
        self._bytes = 0

    @property
    def is_full(self) -> bool:
        return self._bytes > _FOLD_BYTES or sum(map(len, self._folds.values())) > _FOLD_COMMANDS

    def add(self, runs: Iterable[Run], size: int) -> None:
        self._bytes += size
        for db, commands in runs:
            self._folds[db].add(commands)

    def runs(self) -> list[Run]:
        return [(db, fold.commands()) for db, fold in self._folds.items()]


def _sum(key: bytes, count: int) -> Command:
    return [b"incrby", key, b"%d" % count]


def coalesce_runs(runs: list[Sequence[Command]], one_slot_only: bool) -> list[Sequence[Command]]:
    """Consecutive runs of one database. They stay packed if opening them would cost more than it saves."""
    # SETs in RESP can be fused without being opened.
    fusable = (run for run in runs if not (one_slot_only or is_resp(run)))
    if (
        worth_keeping_packed(runs)
        and all(map(_SET.isdisjoint, map(names_of, fusable)))
        and not repeats_much(*runs)
    ):
        return runs
    joined = Named()
    for run in runs:
        joined.add(run)
    return [coalesce(joined, one_slot_only)]


def coalesce(commands: Sequence[Command], one_slot_only: bool) -> Sequence[Command]:
    """`one_slot_only` is for a Cluster, which refuses an MSET across slots."""
    names = names_of(commands)
    if len(commands) < 8 or not names.isdisjoint(_IN_ORDER):
        return commands
    if repeats_much(commands):
        commands = _folded(commands)
    elif names <= _SET and not one_slot_only and len(flat := list(chain(*commands))) == 3 * len(commands):
        del flat[::3]
        return _msets(flat)
    elif names.isdisjoint(_SET) or len(set(map(_key, commands))) < len(commands):
        return commands
    return commands if one_slot_only else _fused_sets(commands)


def repeats_much(*runs: Sequence[Command]) -> bool:
    """Whether folding would pay, by the first commands."""
    samples = (run.sample() if isinstance(run, Packed) else run for run in runs)
    sample = [*islice(chain.from_iterable(samples), _SAMPLE)]
    worth = 0.85 * len(sample)
    return len(set(map(_key, sample))) < worth and len(_folded(sample)) < worth


def _folded(commands: Sequence[Command]) -> list[Command]:
    fold = Fold()
    fold.add(commands)
    return fold.commands()


def _fused_sets(commands: Sequence[Command]) -> Sequence[Command]:
    """Each SET must be the first command on its key, so that they can all go first."""
    flat = [part for c in commands if c[0] in _SET and len(c) == 3 for part in (c[1], c[2])]
    return _msets(flat) + [c for c in commands if c[0] not in _SET or len(c) != 3] if flat else commands


def _msets(flat: list[bytes]) -> list[Command]:
    return [[b"mset", *flat[at : at + _FUSED_ARGUMENTS]] for at in range(0, len(flat), _FUSED_ARGUMENTS)]
