"""Redis Cluster's hash slots."""

import functools
import itertools
from binascii import crc_hqx
from collections.abc import Iterable

from rreplay.core.frames import ALL_SLOTS, SLOTS, SlotRanges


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


def united(*several: SlotRanges) -> SlotRanges:
    merged: list[tuple[int, int]] = []
    for first, last in sorted(itertools.chain(*several)):
        if merged and first <= merged[-1][1] + 1:
            merged[-1] = (merged[-1][0], max(last, merged[-1][1]))
        else:
            merged.append((first, last))
    return tuple(merged)


def is_every_slot(several: Iterable[SlotRanges]) -> bool:
    return united(*several) == ALL_SLOTS


def without(ranges: SlotRanges, others: SlotRanges) -> SlotRanges:
    edges = [(-1, -1), *others, (SLOTS, SLOTS)]
    return shared_slots(ranges, tuple((a[1] + 1, b[0] - 1) for a, b in itertools.pairwise(edges)))


def slots_in(ranges: SlotRanges) -> list[int]:
    return [slot for first, last in ranges for slot in range(first, last + 1)]


def spelled(ranges: SlotRanges) -> str:
    return " ".join(f"{first}-{last}" for first, last in ranges)


@functools.cache
def slot_tags() -> list[bytes]:
    """For each slot, a hash tag of four characters that maps to it."""
    tags: dict[int, bytes] = {}
    for letters in itertools.product(b"0123456789abcdefghijklmnopqrstuvwxyz", repeat=4):
        tags.setdefault(crc_hqx(bytes(letters), 0) % SLOTS, bytes(letters))
        if len(tags) == SLOTS:
            break
    return [tags[slot] for slot in range(SLOTS)]
