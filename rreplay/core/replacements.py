"""Concurrent LSETs on a list that nobody pops meanwhile: each place takes the latest."""

from bisect import bisect_right
from collections.abc import Collection
from itertools import accumulate

from rreplay.core import lists
from rreplay.core.frames import Origin
from rreplay.core.history import History, is_replacement
from rreplay.core.steps import SETTLED, Moment, Step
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
    history: History, writes: list[Write], pushes_disputed: bool, moment: Moment
) -> tuple[Step, Collection[int]]:
    """With the places concerned. None, if an index may mean another element here: a census must do."""
    key, content = history.key, history.content
    if content is None or not history.fingerprint or (isinstance(content, list) and content[1]):
        return Step(probe=[b"@content", key, b"%d" % lists.WHOLE_LIST]), ()
    elements = [] if isinstance(content, bytes) else content[0]
    left, right, size = _Pushes(writes, b"lpush"), _Pushes(writes, b"rpush"), len(elements)
    fixed = range(left.total, size - right.total) if pushes_disputed else range(size)
    places: dict[int, list[Write]] = {}
    for write in filter(is_replacement, writes):
        index = int(write.command[2][2])
        place = index + left.unseen_by(write) if index >= 0 else size + index - right.unseen_by(write)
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
