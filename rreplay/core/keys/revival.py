"""A renewed key whose only copy was lost with a master, while it expired at every other site.

No site can send it. But the rings reach further back than the window, and may have its last overwrite.
"""

import heapq
from collections.abc import Iterator, Sequence

from rreplay.core.effects import Kind
from rreplay.core.frames import Frame, Origin
from rreplay.core.keys.history import History
from rreplay.core.keys.steps import is_deadline
from rreplay.core.merging.window import Window
from rreplay.core.writes import Floor, Stamp, Write

_LOOKED_BACK_COMMANDS = 200_000
_COMMANDS_PER_FRAME = 10  # what it costs to read one


def revive(window: Window, histories: Sequence[History]) -> None:
    """Takes each of these histories back to its key's last overwrite, from which it can be replayed."""
    wanted = {(h.db, h.key): h for h in histories if all(w.kind is not Kind.OVERWRITE for w in h.writes)}
    found: dict[tuple[int, bytes], list[Write]] = {key: [] for key in wanted}
    position, budget = dict(window.floor.position), _LOOKED_BACK_COMMANDS
    rings = [_backwards(window, origin, last) for origin, last in position.items()]
    for _, frame in heapq.merge(*rings, key=lambda timed: -timed[0]) if wanted else ():
        if frame is None or not wanted or (budget := budget - frame.count - _COMMANDS_PER_FRAME) < 0:
            return
        selection, stamp = window.select(frame), Stamp.of(frame)
        if selection.sweeps:
            return
        position[frame.origin] = frame.seq - 1
        for db, commands in selection.runs:
            writes = [stamp.write(index, c) for index, c in enumerate(commands) if (db, c[1]) in wanted]
            for write in writes:
                found[db, write.command[1]].append(write)
            for key in {(db, write.command[1]) for write in writes if write.kind is Kind.OVERWRITE}:
                history = wanted.pop(key)
                if any(map(is_deadline, [*found[key], *history.writes])):
                    history.reopen(Floor(frame.timestamp - 1, dict(position)), found[key])
                    history.failures = history.gave_up_ms = 0


def _backwards(window: Window, origin: Origin, last: int) -> Iterator[tuple[int, Frame | None]]:
    """With their times. None, at the latest time that it can have, stands for a frame that is gone."""
    timestamp = 0
    for seq in range(last, 0, -1):
        frame = window.frame(origin, seq)
        yield (timestamp := frame.timestamp if frame else timestamp), frame
        if frame is None:
            return
