"""Folds the frames that wait while Redis is busy, so that it has less to do once it is free."""

from collections import deque
from typing import NamedTuple

from rreplay.core.frames import Frame, Origin, Position, Run, unpacked_size
from rreplay.core.merging.coalesce import Folds, can_fold, repeats_much
from rreplay.core.merging.guards import guards_for
from rreplay.core.merging.selection import Selector
from rreplay.core.packed import Packed

_MOST_READY = 8


class Folded(NamedTuple):
    """What one origin's frames after `start` and up to `end` add up to."""

    origin: Origin
    start: int
    end: int
    runs: list[Run]


class Ahead:
    def __init__(self, selector: Selector) -> None:
        self._selector = selector
        self._ready: deque[Folded] = deque()
        self._folds = Folds()
        self._origin, self._start, self._end = "", 0, 0  # of the frames in `_folds`
        self._declined: tuple[Origin, int] | None = None

    def wanted(self, head: Position, until: Position) -> tuple[Origin, int] | None:
        """The next frame to add."""
        if self._ready or self._start < self._end:
            origin, seq = self._origin, self._end + 1
        elif until:
            origin = max(until, key=lambda origin: until[origin] - head.get(origin, 0))
            seq = head.get(origin, 0) + 1
        else:
            return None
        is_due = seq <= until.get(origin, 0) and len(self._ready) < _MOST_READY
        return (origin, seq) if is_due and (origin, seq) != self._declined else None

    def add(self, frame: Frame) -> None:
        runs = self._selector.select(frame).runs
        is_first = not self._ready and self._start == self._end
        if (
            not all(part.plain for part in frame.parts)
            or not all(can_fold(commands) for _, commands in runs)
            or guards_for(runs, can_count=False)
            or (is_first and not repeats_much(*(commands for _, commands in runs)))
        ):
            self._declined = frame.origin, frame.seq
            return
        if is_first:
            self._origin, self._start = frame.origin, frame.seq - 1
        self._folds.add(runs, unpacked_size(frame))
        self._end = frame.seq
        if self._folds.is_full:
            # As bytes they take a fifth of the memory.
            self._close([(db, Packed.of(commands)) for db, commands in self._folds.runs()])

    def take(self, head: Position) -> Folded | None:
        if not self._ready and self._start < self._end:
            self._close(self._folds.runs())
        if self._ready and self._ready[0].start == head.get(self._origin, 0):
            return self._ready.popleft()
        self.clear()
        return None

    def clear(self) -> None:
        if self._ready or self._start < self._end:
            self._ready.clear()
            self._folds, self._start = Folds(), self._end

    def _close(self, runs: list[Run]) -> None:
        self._ready.append(Folded(self._origin, self._start, self._end, runs))
        self._folds, self._start = Folds(), self._end
