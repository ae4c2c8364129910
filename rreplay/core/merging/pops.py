"""LPOP and RPOP with a count, which takes fewer elements where the list is shorter.

The stream does not say how many the origin took. But its list was this one without the pushes that it
had not seen, so a probe of the length here tells, and the pop can run as an exact one.
"""

from collections.abc import Iterable, Sequence

from rreplay.core.effects import EFFECTS, Kind, names_of
from rreplay.core.frames import Command
from rreplay.core.writes import Stamp, Write

_ENDS = {b"lpop": b"L", b"rpop": b"R"}
_LONGEST_LIST = 2**32  # a count may be as high as 2**63, which Lua cannot pass on as an integer


def counted_pop(command: Command) -> tuple[bytes, int] | None:
    """Its end, and the most that it takes."""
    end = _ENDS.get(command[2][0].lower()) if command[0] == b"@ltake" else None
    return (end, min(int(command[2][2]), _LONGEST_LIST)) if end else None


def pop_of(command: Command) -> tuple[bytes, int] | None:
    """`counted_pop`, for exact pops too."""
    if command[0] in (b"@pop", b"@move"):
        return command[2], int(command[3]) if command[0] == b"@pop" else 1
    return counted_pop(command)


def popped_beyond_one(commands: Sequence[Command]) -> int:
    """A guard reads each element that may be taken, so it costs Redis about what a command does."""
    pops = map(counted_pop, commands) if b"@ltake" in names_of(commands) else ()
    return sum(pop[1] - 1 for pop in pops if pop)


def growth(command: Command) -> int:
    """Of a list, by a push, an exact pop or a signal."""
    if command[0] == b"@pop":
        return -int(command[3])
    if command[0].lower() in (b"lpush", b"rpush"):
        return len(command) - 2
    return int(EFFECTS[command[0]].kind is Kind.PUSH)


def pushed_unseen(writes: Iterable[Write], stamp: Stamp) -> int:
    """How many elements these writes added that were not there yet at that frame's origin."""
    return sum(
        growth(write.command)
        for write in writes
        if write.kind is Kind.PUSH and write.origin != stamp.origin and not write.within(stamp.seen)
    )
