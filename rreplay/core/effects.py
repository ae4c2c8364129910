"""What each command in a frame does to its key, as far as the merge rule cares.

Frames hold commands in a normal form: the one key that a command writes is at index 1, and nothing
is conditional. Names that start with `@` are functions of the apply script.
"""

import enum
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import NamedTuple

from rreplay.core.frames import Command
from rreplay.core.packed import Packed

OWN_PREFIX = b"__rreplay"
NO_KEY = OWN_PREFIX  # stands at index 1 of a command that has no key
DEADLINE = None  # the cell that every key has beside its fields
NEVER = 2**63


class FieldDeadline(NamedTuple):
    field: bytes


Cell = bytes | FieldDeadline | None


class Kind(enum.Enum):
    OVERWRITE = enum.auto()  # the whole key, from the command alone
    DERIVE = enum.auto()  # the whole key, from other keys, so it cannot be replayed
    ASSIGN = enum.auto()  # some cells
    ADD = enum.auto()  # changes a cell in a way that commutes with its like
    OPAQUE = enum.auto()  # commutes with nothing
    PUSH = enum.auto()  # adds to a list or a stream
    TAKE = enum.auto()  # removes or consumes by position, so it runs only where the order is known
    NOTICE = enum.auto()  # the origin's copy expired or was evicted
    SNAPSHOT = enum.auto()  # the value, with everything in the frame's `seen`
    CENSUS = enum.auto()  # what the origin still has of a disputed queue
    SIGNAL = enum.auto()  # changes nothing


class Effect(NamedTuple):
    kind: Kind
    family: str = ""  # writes of different families never commute; "" goes with any
    cells: Callable[[Command], Sequence[Cell]] = lambda _: ()
    width: int = 0  # arguments per cell, where one command may name several


def _at(start: int, step: int) -> Callable[[Command], Sequence[Cell]]:
    return lambda command: command[start::step]


def _one(index: int) -> Callable[[Command], Sequence[Cell]]:
    return lambda command: (command[index],)


def _only(cell: Cell) -> Callable[[Command], Sequence[Cell]]:
    return lambda _: (cell,)


EFFECTS: dict[bytes, Effect] = {
    b"set": Effect(Kind.OVERWRITE),
    b"del": Effect(Kind.OVERWRITE),
    b"@restore": Effect(Kind.OVERWRITE),  # key payload deadline
    b"@function": Effect(Kind.OVERWRITE),  # library-key *arguments
    b"@derive": Effect(Kind.DERIVE),  # key sources command
    b"@fetch": Effect(Kind.DERIVE),  # key: only the origin can work out the value
    b"@expire": Effect(Kind.ASSIGN, "", _only(DEADLINE)),  # key deadline, and "doom" if an agent set it
    b"persist": Effect(Kind.ASSIGN, "", _only(DEADLINE)),
    b"@keep": Effect(Kind.ASSIGN, "string", _only(b"")),  # key value: SET KEEPTTL
    b"incr": Effect(Kind.ADD, "string", _only(b"")),
    b"incrby": Effect(Kind.ADD, "string", _only(b"")),
    b"setbit": Effect(Kind.ASSIGN, "bits", _one(2)),
    b"pfadd": Effect(Kind.ADD, "sketch", _only(b"")),
    b"@merge": Effect(Kind.ADD, "sketch", _only(b"")),  # key sources command
    b"hset": Effect(Kind.ASSIGN, "hash", _at(2, 2), 2),
    b"@hkeep": Effect(Kind.ASSIGN, "hash", _at(2, 2), 2),  # as HSET, but the fields keep their deadlines
    b"hdel": Effect(Kind.ASSIGN, "hash", _at(2, 1), 1),
    b"@hexpired": Effect(Kind.ASSIGN, "hash", _at(2, 1), 1),  # as HDEL, but loses to a renewal
    b"@hexpire": Effect(Kind.ASSIGN, "hash", lambda c: (FieldDeadline(c[2]),)),  # key field deadline
    b"hincrby": Effect(Kind.ADD, "hash", _one(2)),
    b"sadd": Effect(Kind.ASSIGN, "set", _at(2, 1), 1),
    b"srem": Effect(Kind.ASSIGN, "set", _at(2, 1), 1),
    b"zadd": Effect(Kind.ASSIGN, "zset", _at(3, 2), 2),
    b"zrem": Effect(Kind.ASSIGN, "zset", _at(2, 1), 1),
    b"zincrby": Effect(Kind.ADD, "zset", _one(3)),
    b"@zrun": Effect(Kind.OPAQUE, "zset", _one(3)),  # key command member: it depends on the score
    b"@ztake": Effect(Kind.TAKE, "zset"),  # key command
    b"lpush": Effect(Kind.PUSH, "list"),
    b"rpush": Effect(Kind.PUSH, "list"),
    b"@insert": Effect(Kind.PUSH, "list"),  # key where pivot element
    b"@give": Effect(Kind.PUSH, "list"),  # key end pair: pushes what the `@move` before it took
    b"@pop": Effect(Kind.TAKE, "list"),  # key end count: exactly that many
    b"@move": Effect(Kind.TAKE, "list"),  # key end pair
    b"@ltake": Effect(Kind.TAKE, "list"),  # key command
    b"@xadd": Effect(Kind.PUSH, "stream"),  # key id *fields
    b"@xtake": Effect(Kind.TAKE, "stream"),  # key command
    b"@group": Effect(Kind.TAKE, "stream"),  # key command group
    b"@run": Effect(Kind.OPAQUE, "opaque"),  # key command
    b"@expired": Effect(Kind.NOTICE),  # key time: the deadline was at or before it
    b"@evicted": Effect(Kind.NOTICE),
    b"@gone": Effect(Kind.NOTICE),  # expired or deleted, nobody knows which
    b"@emptied": Effect(Kind.NOTICE),  # never in a frame: a history infers it from a change of type
    b"@snap": Effect(Kind.SNAPSHOT),  # key payload deadline; no payload is no key
    b"@census": Effect(Kind.CENSUS),  # key payload deadline incomplete
    b"@want": Effect(Kind.SIGNAL),  # asks for a snapshot
    b"@kept": Effect(Kind.SIGNAL),  # key *notices: a client at the origin renewed what these would end
    b"@pull": Effect(Kind.SIGNAL),  # too large for a snapshot, so its readers copy it from an image
    b"@check": Effect(Kind.SIGNAL),  # key fingerprint
    b"@failed": Effect(Kind.SIGNAL),  # key name error [cell]: a remote write that the origin refused
    b"@astray": Effect(Kind.SIGNAL),  # a guard failed at the origin, which must recall that after a restart
    b"@filled": Effect(Kind.SIGNAL),  # key *elements: a refill at the origin has accounted for these pushes
    b"@drift": Effect(Kind.SIGNAL),  # key deadline: MIGRATE moved it a little later at the origin
    b"@publish": Effect(Kind.SIGNAL),  # NO_KEY command
    b"@flush": Effect(Kind.SIGNAL),  # NO_KEY scope: "db" or "all"
    b"@swap": Effect(Kind.SIGNAL),  # NO_KEY db db
}
# Clients mostly write in upper case, and renaming each command would cost more than this does.
EFFECTS |= {name.upper(): effect for name, effect in EFFECTS.items() if name[:1] != b"@"}

INCREMENTS = frozenset({b"incr", b"incrby", b"hincrby", b"zincrby"})
COUNTING = INCREMENTS | {b"@keep", b"@hkeep"}  # as INCRBYFLOAT and HINCRBYFLOAT arrive
READS_OTHER_KEYS = frozenset({b"@derive", b"@merge"})
SWEEPS = frozenset({b"@flush", b"@swap"})
NEED_HISTORY = frozenset({b"@census", b"@want", b"@kept", b"@failed", b"@astray", b"@fetch", b"@pull"})
"""The merge rule acts on these even when nothing is concurrent with them."""
GUARDED = frozenset({b"@evicted", b"@gone"}) | {n for n, e in EFFECTS.items() if e.kind is Kind.TAKE}
"""These would destroy a local write that the worker has not yet heard of, so they follow a probe."""


class Named(list[Command]):
    """Commands with the set of their names, which each step of a batch would otherwise work out again."""

    names: frozenset[bytes] = frozenset()

    def add(self, commands: Sequence[Command]) -> "Named":
        self.names |= names_of(commands)
        self.extend(commands)
        return self


def names_of(commands: Sequence[Command]) -> frozenset[bytes]:
    return (
        commands.names if isinstance(commands, (Named, Packed)) else frozenset(map(itemgetter(0), commands))
    )


def deadline_of(command: Command) -> int | None:
    """The deadline in milliseconds that the command leaves, or None if it leaves it alone."""
    name = command[0].lower()
    if name == b"set":
        return int(command[4]) if len(command) == 5 else NEVER
    if name in (b"@expire", b"@restore", b"@snap", b"@census"):
        deadline = int(command[2 if name == b"@expire" else 3])
        return deadline if deadline >= 0 else NEVER
    return NEVER if name == b"persist" else None


def is_doom(command: Command) -> bool:
    """A deadline that an agent gave to a stray counter, which renews nothing."""
    return command[0] == b"@expire" and len(command) == 4


def without_deadline(command: Command) -> Command:
    name = command[0].lower()
    if name == b"set":
        return command[:3]
    if name == b"@expire":
        return [b"persist", command[1]]
    return [*command[:3], b"-1"] if name in (b"@restore", b"@snap") else command


def narrowed(command: Command, keep: Callable[[Cell], bool]) -> Command | None:
    """The part of a command that concerns the cells to keep."""
    effect = EFFECTS[command[0]]
    cells = effect.cells(command)
    kept = [index for index, cell in enumerate(cells) if keep(cell)]
    if len(kept) == len(cells):
        return command
    if not kept:
        return None
    width = effect.width
    return command[:2] + [part for i in kept for part in command[2 + i * width : 2 + (i + 1) * width]]


def defused(command: Command, now_ms: int) -> Command:
    """Another site's deadline that has passed would end writes which that site never saw.
    Its notice will follow, and ends only the right ones."""
    deadline = deadline_of(command)
    return without_deadline(command) if deadline is not None and deadline <= now_ms else command
