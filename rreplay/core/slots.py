"""Redis Cluster's hash slots."""

import functools
import itertools
from binascii import crc_hqx
from collections.abc import Iterable

from rreplay.core.frames import SLOTS, SlotRanges


def slot_of(key: bytes) -> int:
    tag, closed, _ = key.partition(b"{")[2].partition(b"}")
    return crc_hqx(tag if tag and closed else key, 0) % SLOTS


def slots_of(keys: list[bytes]) -> list[int]:
    if b"{" in b"".join(keys):
        return list(map(slot_of, keys))
    return [crc % SLOTS for crc in map(crc_hqx, keys, itertools.repeat(0))]


def ranges_of(slots: Iterable[int]) -> SlotRanges:
    ranges: list[tuple[int, int]] = []
    for slot in sorted(slots):
        if ranges and ranges[-1][1] == slot - 1:
            ranges[-1] = (ranges[-1][0], slot)
        else:
            ranges.append((slot, slot))
    return tuple(ranges)


@functools.lru_cache(maxsize=512)
def slot_mask(ranges: SlotRanges) -> bytes:
    """One byte per slot, set for those in the ranges."""
    mask = bytearray(SLOTS)
    for first, last in ranges:
        mask[first : last + 1] = b"\1" * (last + 1 - first)
    return bytes(mask)


@functools.lru_cache(maxsize=16384)
def shared_slots(a: SlotRanges, b: SlotRanges) -> SlotRanges:
    pairs = ((max(x[0], y[0]), min(x[1], y[1])) for x in a for y in b)
    return tuple(pair for pair in pairs if pair[0] <= pair[1])


@functools.cache
def slot_tags() -> list[bytes]:
    """For each slot, a hash tag of four characters that maps to it."""
    tags: dict[int, bytes] = {}
    for letters in itertools.product(b"0123456789abcdefghijklmnopqrstuvwxyz", repeat=4):
        tags.setdefault(crc_hqx(bytes(letters), 0) % SLOTS, bytes(letters))
        if len(tags) == SLOTS:
            break
    return [tags[slot] for slot in range(SLOTS)]
