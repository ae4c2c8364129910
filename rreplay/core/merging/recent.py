"""Which keys one origin's latest frames wrote, in bounded memory.

The newest generations map each key to its last frame. Older ones keep only the keys' hashes, so they may
name a key that is not contended, which costs a needless history and nothing else.
"""

from array import array
from bisect import bisect_left
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain

ANY = b""
"""The class of writes that commute with none."""

Written = dict[bytes, set[bytes]]
"""Keys by the class of the writes to them."""

_GENERATION_KEYS = 60_000
_EXACT_GENERATIONS = 3
_HASHED_GENERATIONS = 50  # at eight bytes a key
_MARK_MASK = 4 * 1024 * 1024 - 1


@dataclass
class _Generation:
    last_seq: int = 0
    size: int = 0
    # Both by database and class.
    frames: dict[tuple[int, bytes], dict[bytes, int]] = field(default_factory=dict)
    hashes: dict[tuple[int, bytes], "array[int]"] = field(default_factory=dict)  # sorted


class RecentKeys:
    """Of the frames after `start` and up to `end`."""

    def __init__(self, start: int) -> None:
        self.start = self.end = start
        self._exact: deque[_Generation] = deque()
        self._hashed: deque[_Generation] = deque()
        self._marks = bytearray()  # a bit for each hash, so that few keys need a search
        self._marked_generations = 0

    def add(self, seq: int, written: Iterable[tuple[int, Written]]) -> None:
        if not self._exact or self._exact[-1].size > _GENERATION_KEYS:
            self._exact.append(_Generation())
        generation = self._exact[-1]
        generation.last_seq = self.end = seq
        for db, by_class in written:
            for each, keys in by_class.items():
                generation.frames.setdefault((db, each), {}).update(dict.fromkeys(keys, seq))
                generation.size += len(keys)
        if len(self._exact) > _EXACT_GENERATIONS:
            self._hash_oldest()

    def forget(self, seq: int) -> None:
        for generations in (self._hashed, self._exact):
            while generations and generations[0].last_seq <= seq:
                self.start = generations.popleft().last_seq
        if not self._hashed:
            self._marks, self._marked_generations = bytearray(), 0

    def clashing(self, db: int, written: Written, after: int) -> Iterator[bytes]:
        """The keys that a frame after that one wrote too, in a way that may not commute."""
        for ours, keys in written.items():
            for generation in (g for g in self._exact if g.last_seq > after):
                for (their_db, theirs), last in generation.frames.items():
                    if their_db == db and (ours != theirs or ours == ANY):
                        yield from (key for key in last.keys() & keys if last[key] > after)
            hashed = [
                hashes
                for generation in self._hashed
                for (their_db, theirs), hashes in generation.hashes.items()
                if generation.last_seq > after and their_db == db and (ours != theirs or ours == ANY)
            ]
            marks = self._marks
            for key in (
                [k for k in keys if marks[(h := hash(k)) & _MARK_MASK] >> (h >> 32 & 7) & 1] if hashed else ()
            ):
                if any(_has(hashes, hash(key)) for hashes in hashed):
                    yield key

    def _hash_oldest(self) -> None:
        oldest = self._exact.popleft()
        oldest.hashes = {kind: array("q", sorted(map(hash, keys))) for kind, keys in oldest.frames.items()}
        oldest.frames = {}
        self._hashed.append(oldest)
        if len(self._hashed) > _HASHED_GENERATIONS:
            self.start = self._hashed.popleft().last_seq
        unmarked = [oldest]
        if not self._marks or self._marked_generations > 2 * len(self._hashed) + 10:
            self._marks, self._marked_generations, unmarked = bytearray(_MARK_MASK + 1), 0, [*self._hashed]
        marks = self._marks
        for h in chain.from_iterable(hashes for each in unmarked for hashes in each.hashes.values()):
            marks[h & _MARK_MASK] |= 1 << (h >> 32 & 7)
        self._marked_generations += len(unmarked)


def _has(hashes: "array[int]", wanted: int) -> bool:
    at = bisect_left(hashes, wanted)
    return at < len(hashes) and hashes[at] == wanted
