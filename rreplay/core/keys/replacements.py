"""Concurrent LSETs on a list that nobody pops meanwhile: each place takes the latest."""

from bisect import bisect_right
from collections.abc import Collection
from itertools import accumulate

from rreplay.core.frames import Origin
from rreplay.core.keys.history import History, is_replacement
from rreplay.core.keys.steps import SETTLED, Moment, Step
from rreplay.core.writes import Conflict, Write


class _Pushes:
    """At one end."""

    def __init__(self, writes: list[Write], name: bytes) -> None:
        self._by_origin: dict[Origin, list[Write]] = {}
        for write in writes:
            if write.name == name:
                self._by_origin.setdefault(write.origin, []).append(write)
        self._sums = {
            origin: [0, *accumulate(len(write.command) - 2 for write in pushes)]
            for origin, pushes in self._by_origin.items()
        }
        self.total = sum(sums[-1] for sums in self._sums.values())

    def unseen_by(self, write: Write) -> int:
        return self.total - sum(
            self._sums[origin][bisect_right(pushes, False, key=lambda push: not write.covers(push))]
            for origin, pushes in self._by_origin.items()
        )


def by_index(
    history: History, writes: list[Write], pushes_disputed: bool, depth: int, moment: Moment
) -> tuple[Step, Collection[int]]:
    """With the places concerned. None, if an index may mean another element here: a census must do.

    Its probe also reads `depth` elements of each end, for the step that follows.
    """
    key, content = history.key, history.content
    left, right = _Pushes(writes, b"lpush"), _Pushes(writes, b"rpush")
    indexed = []
    for write in filter(is_replacement, writes):
        index = int(write.command[2][2])
        indexed.append(
            (index + left.unseen_by(write) if index >= 0 else index - right.unseen_by(write), write)
        )
    if isinstance(content, bytes) and history.fingerprint:
        return SETTLED, ()
    read = content if isinstance(content, list) and history.fingerprint else []
    found = {int(index): element for index, *element in read[3]} if len(read) > 3 else {}
    if read and not read[1]:  # all of it, so LSETs made since the probe need no other
        found = {i: [read[0][i]] if -len(read[0]) <= i < len(read[0]) else [] for i, _ in indexed}
    if any(index not in found for index, _ in indexed):
        indexes = [b"%d" % index for index in sorted({index for index, _ in indexed})]
        return Step(probe=[b"@content", key, b"%d" % depth, indexes]), ()
    size = len(read[0]) + read[1] + len(read[2])
    elements = {index % size: element[0] for index, element in found.items() if element}
    fixed = range(left.total, size - right.total) if pushes_disputed else range(size)
    places: dict[int, list[Write]] = {}
    for index, write in indexed:
        place = index if index >= 0 else size + index
        if place not in fixed:
            return SETTLED, ()
        places.setdefault(place, []).append(write)
    commands, lost = [], []
    for place, (*earlier, last) in places.items():
        # One that is concurrent with forgotten pushes has no known place, and was mended long ago.
        if elements[place] != (element := last.command[2][3]) and last.stamp.has_seen(history.floor.position):
            commands.append([b"@ltake", key, [b"lset", key, b"%d" % place, element]])
            own = next(filter(moment.is_own, reversed(earlier)), None)
            if own and own.command[2][3] == elements[place] and not last.covers(own):
                lost.append(Conflict(history.db, key, "lost", own, last))
    if not commands:
        return SETTLED, places
    return Step([[b"@guard", key, b"", b"0", history.fingerprint], *commands], lost=lost), places
