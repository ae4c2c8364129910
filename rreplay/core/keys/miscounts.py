"""Increments that fail only once merged: the sum overflows, or another site has made the value text.

Most such failures come of running out of order, and go with the mend. The others are conflicts.
"""

from collections.abc import Iterator, Sequence

from rreplay.core.effects import INCREMENTS, Cell, Kind
from rreplay.core.keys.canonical import RESETS, by_order, effective, living
from rreplay.core.keys.history import History
from rreplay.core.keys.winners import is_shut_out
from rreplay.core.writes import Conflict, Write

FALLIBLE = INCREMENTS | {b"@zrun"}


def _cell(failure: Write) -> Cell:
    cell: bytes = failure.command[4] if len(failure.command) > 4 else b""
    return cell


def forgive(history: History, mend: Sequence[Write]) -> None:
    """The mend runs these increments again, and they fail again if they must."""
    if any(write.kind in RESETS for write in mend):
        history.miscounts = []
    cells = {cell for w in mend if w.kind is Kind.ASSIGN for cell in w.effect.cells(w.command)}
    history.miscounts = [failure for failure in history.miscounts if _cell(failure) not in cells]


def lost(history: History) -> Iterator[Conflict]:
    """Of a settled key. A failure names only its cell, so each stands for the latest increment left."""
    now = living(sorted(history.writes, key=by_order))
    start, counts = now.overwrite, dict[Cell, list[Write]]()
    for write in effective(now.writes):
        if write.name in FALLIBLE and not (start and start.concurrent(write) and is_shut_out(write, start)):
            counts.setdefault(write.effect.cells(write.command)[0], []).append(write)
    failures, history.miscounts = history.miscounts, []
    for failure in failures:
        if left := counts.get(_cell(failure)):
            # This site's own ran once, so they can fail only in a replay.
            left.remove(write := next((w for w in reversed(left) if w.origin != failure.origin), left[-1]))
            yield Conflict(history.db, history.key, "refused", write, None, failure.command[3])
