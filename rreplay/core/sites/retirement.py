"""Ended origins, summed up so that positions do not grow with every failover.

Epochs sort by age. Once every site has all frames of a shard's oldest epochs, one entry stands for them in
every position: `site/shard/to-EPOCH`, with the number of their frames. That is an origin whose frames have
all left the rings, so a position that counts fewer has a gap like any other. Its name says which origins
it replaces, so every frame and seal tells its reader, and none of their frames can run again.
"""

from collections.abc import Collection, Iterable, Mapping
from itertools import pairwise

from rreplay.core.frames import Origin, Position, shard_of
from rreplay.core.merging.window import Frames

_SUM = "to-"
_TIME_DIGITS = 11


def origin_at(shard: str, time_ms: int, salt: str) -> Origin:
    return f"{shard}/{time_ms:0{_TIME_DIGITS}x}{salt}"


def began_ms(origin: Origin) -> int:
    """Of a sum, when the last of its epochs began."""
    return int(_epoch(origin)[:_TIME_DIGITS], 16)


def is_sum(origin: Origin) -> bool:
    return origin.rpartition("/")[2].startswith(_SUM)


def _epoch(origin: Origin) -> str:
    return origin.rpartition("/")[2].removeprefix(_SUM)


class Retired:
    def __init__(self) -> None:
        self.totals: Position = {}  # of each shard's latest sum
        self._sums: dict[str, Origin] = {}  # by shard
        self._current: set[Origin] = set()  # so that most positions need no second look

    def __contains__(self, origin: Origin) -> bool:
        """Whether a sum has replaced it."""
        if origin in self._current:
            return False
        latest = self._sums.get(shard_of(origin))
        return latest is not None and origin != latest and _epoch(origin) <= _epoch(latest)

    def latest(self, shard: str) -> Origin | None:
        return self._sums.get(shard)

    def learn(self, position: Mapping[Origin, int]) -> Position:
        """Takes over the sums in a position, and returns those that are news."""
        news = {}
        for origin in position.keys() - self._current:
            if is_sum(origin) and origin not in self and origin not in self.totals:
                self.totals.pop(self._sums.get(shard_of(origin), ""), None)
                self._sums[shard_of(origin)], self.totals[origin] = origin, -1
                self._current = set()
            elif origin not in self:
                self._current.add(origin)
        for origin, total in self.totals.items():
            if position.get(origin, -1) > total:
                news[origin] = self.totals[origin] = position[origin]
        return news

    def fold(self, position: Position) -> Position:
        """The same position, in the present names."""
        if not self._sums or self._current.issuperset(position):
            return position
        if not (replaced := [origin for origin in position if origin in self]):
            return position
        theirs = {shard_of(origin): origin for origin in sorted(filter(is_sum, position))}
        folded = {origin: seq for origin, seq in position.items() if origin not in self}
        for origin in replaced:
            counted = theirs.get(shard := shard_of(origin))
            if counted in (None, origin) or _epoch(origin) > _epoch(counted or ""):
                folded[self._sums[shard]] = folded.get(self._sums[shard], 0) + position[origin]
        return folded


def retirable(
    live: Iterable[Origin], rings: Frames, handled: Collection[Position], before_ms: int
) -> tuple[Position, int]:
    """New sums for the shards that write these origins now, and how many origins they would replace.

    `handled` has every worker's position. An epoch must have ended by `before_ms`, and have left the rings.
    """
    known, sums, count = set(rings.origins()).union(*handled), {}, 0
    for newest in live:
        shard = shard_of(newest)
        origins = sorted((o for o in known | {newest} if shard_of(o) == shard), key=_epoch)
        ended: list[Origin] = []
        for origin, following in pairwise(origins):
            last = rings.last(origin)
            if origin == newest or began_ms(following) > before_ms or rings.first(origin) <= last:
                break
            if any(position.get(origin, 0) != last for position in handled):
                break
            ended.append(origin)
        if ended and not is_sum(ended[-1]):
            sums[f"{shard}/{_SUM}{_epoch(ended[-1])}"] = sum(map(rings.last, ended))
            count += sum(not is_sum(origin) for origin in ended)
    return sums, count
