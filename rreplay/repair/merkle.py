"""A Merkle tree of a keyspace. A key's name picks its leaf, and a node is the XOR of all that is below it.

Leaves do not follow hash slots, since one hash tag could put every key in a single slot.
"""

from collections.abc import Iterable
from functools import reduce
from operator import xor

from xxhash import xxh3_64_intdigest

FANOUT = 16
DEPTH = 4
LEAVES: int = FANOUT**DEPTH


def leaf_of(key: bytes) -> int:
    return xxh3_64_intdigest(key) % LEAVES


class Tree:
    def __init__(self) -> None:
        self.keys = 0
        self._leaves = [0] * LEAVES

    def add(self, rows: list[tuple[bytes, int]]) -> None:
        leaves = self._leaves
        for key, fingerprint in rows:
            leaves[xxh3_64_intdigest(key) % LEAVES] ^= fingerprint
        self.keys += len(rows)

    def nodes(self, level: int, indexes: Iterable[int]) -> list[int]:
        """Level 0 is the root, and `DEPTH` the leaves."""
        width = FANOUT ** (DEPTH - level)
        return [reduce(xor, self._leaves[index * width : (index + 1) * width]) for index in indexes]


def children(indexes: Iterable[int]) -> list[int]:
    return [index * FANOUT + child for index in indexes for child in range(FANOUT)]
