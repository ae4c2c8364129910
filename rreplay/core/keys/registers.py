"""Most conflicts are over one string, field or member, where the later timestamp says all.

A remote write to such a key runs or is left out on the spot, and the key needs no history.
"""

from rreplay.core.effects import Cell, Kind, narrowed
from rreplay.core.frames import Command
from rreplay.core.keys.canonical import by_order
from rreplay.core.merging.coalesce import Placed
from rreplay.core.writes import Conflict, Write

# No removals: one may empty the key at one site only, and only a history is sure to check its deadline.
_FAMILIES = {
    spelling: name for name in (b"set", b"hset", b"sadd", b"zadd") for spelling in (name, name.upper())
}
_MOST_WRITES = 16  # a busier key's history saves reading them all again for each frame


def are_registers(writes: list[Write], placed: list[Placed]) -> bool:
    family = _FAMILIES.get(placed[0][1][0])
    if not family or len(writes) > _MOST_WRITES:
        return False
    return {_FAMILIES.get(w.command[0]) for w in writes} | {_FAMILIES.get(c[0]) for _, c in placed} == {
        family
    }


def decide(db: int, write: Write, earlier: list[Write], conflicts: list[Conflict]) -> Command | None:
    """What to run of a remote write, given the key's other writes in the window."""
    command, key = write.command, write.command[1]
    rivals = sorted([other for other in earlier if not write.covers(other)], key=by_order, reverse=True)
    open_cells, lost = set(write.effect.cells(command)), set[Cell]()
    for rival in rivals:
        shared = open_cells.intersection(rival.effect.cells(rival.command))
        if shared or write.kind is Kind.OVERWRITE:
            wins = write.order > rival.order
            conflicts.append(Conflict(db, key, "lost", *((rival, write) if wins else (write, rival))))
            if not shared:
                return command if wins else None
            open_cells -= shared
            lost.update(() if wins else shared)
    return narrowed(command, lambda cell: cell not in lost) if lost else command
