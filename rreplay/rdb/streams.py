"""The walk of a stream.

No command makes an id pending unless its entry exists, and entries can only be appended. So a pending id
whose entry was deleted or trimmed can be rebuilt only while the stream is still empty. The RDB has the
entries first, so they are held back until the groups have gone out. Past `HELD_BYTES` they go out first,
and a rebuilt stream lacks such ids, as it does after Redis rewrites an AOF as commands.
"""

import math
import struct
from bisect import bisect_left
from collections.abc import Generator

from rreplay.rdb.cursor import Cursor
from rreplay.rdb.errors import damaged
from rreplay.rdb.parts import (
    STREAM_ID,
    Part,
    StreamConsumer,
    StreamEnd,
    StreamGroup,
    StreamNode,
    StreamPending,
    StreamStart,
    Walk,
)
from rreplay.rdb.walks import rows

HELD_BYTES = 32 * 1024 * 1024
_NODE_OVERHEAD_BYTES = 128
_DELIVERY = struct.Struct("<16sqQ")


def stream(cursor: Cursor, revision: int) -> Walk:
    """Revision 2 added counters, 3 consumers' active times, 4 idempotent producers and 5 XNACK."""
    held: list[StreamNode] = []
    size = 0
    # A value that is in memory already gains nothing from the limit.
    limit = math.inf if cursor.whole else HELD_BYTES
    for _ in range((yield from cursor.wait(Cursor.count))):
        held.append((yield from cursor.wait(_node)))
        size += len(held[-1].listpack) + _NODE_OVERHEAD_BYTES
        if size > limit:
            yield from held
            held.clear()
    end = yield from cursor.wait(lambda at: _end(at, revision))
    groups_first = size <= limit
    yield StreamStart(end.entries_added) if groups_first else end
    for _ in range((yield from cursor.wait(Cursor.count))):
        yield from _group(cursor, revision, groups_first)
    if revision >= 4:
        yield from _skip_producers(cursor)
    if groups_first:
        yield from held
        yield end


def _node(cursor: Cursor) -> StreamNode:
    first_id = cursor.string()
    if len(first_id) != STREAM_ID.size:
        raise damaged("a stream id is not 16 bytes long")
    return StreamNode(first_id, cursor.string())


def _id(cursor: Cursor) -> bytes:
    return STREAM_ID.pack(cursor.number(), cursor.number())


def _raw_id(cursor: Cursor) -> bytes:
    return cursor.take(STREAM_ID.size)


def _end(cursor: Cursor, revision: int) -> StreamEnd:
    length, last_id = cursor.number(), _id(cursor)
    if revision < 2:
        return StreamEnd(last_id, bytes(STREAM_ID.size), length)
    _id(cursor)
    return StreamEnd(last_id, _id(cursor), cursor.number())


def _group(cursor: Cursor, revision: int, before_entries: bool) -> Walk:
    name, last_delivered_id, entries_read = yield from cursor.wait(
        lambda at: (at.string(), _id(at), at.number() if revision >= 2 else -1)
    )
    yield StreamGroup(name, last_delivered_id, entries_read if entries_read < 1 << 63 else -1)

    # Deliveries come in id order, and only later the consumers that own them. Packed, each takes 32 bytes.
    deliveries = bytearray()
    count = yield from cursor.wait(Cursor.count)
    for _ in range(count):
        deliveries += yield from cursor.wait(lambda at: _DELIVERY.pack(_raw_id(at), at.int64(), at.number()))
    offsets = range(0, len(deliveries), _DELIVERY.size)

    def delivery(entry_id: bytes) -> tuple[bytes, int, int]:
        index = bisect_left(offsets, entry_id, key=lambda at: bytes(deliveries[at : at + STREAM_ID.size]))
        if index == count or not deliveries.startswith(entry_id, offsets[index]):
            raise damaged("a consumer has a pending id that its group lacks")
        return _DELIVERY.unpack_from(deliveries, offsets[index])

    def pending(consumer: bytes | None) -> Walk:
        def build(ids: list[bytes]) -> Part:
            return StreamPending(name, consumer, list(map(delivery, ids)), before_entries)

        return rows(cursor, _raw_id, build)

    for _ in range((yield from cursor.wait(Cursor.count))):
        consumer, _times = yield from cursor.wait(
            lambda at: (at.string(), at.take(16 if revision >= 3 else 8))
        )
        yield StreamConsumer(name, consumer)
        yield from pending(consumer)
    if revision >= 5:
        yield from pending(None)


def _skip_producers(cursor: Cursor) -> Generator[None, None, None]:
    """What XADD IDMP remembers in order to refuse repeats. No command sets it."""
    _, _, producers = yield from cursor.wait(lambda at: (at.number(), at.number(), at.count()))
    for _ in range(producers):
        _, count = yield from cursor.wait(lambda at: (at.string(), at.count()))
        for _ in range(count):
            yield from cursor.wait(lambda at: (at.string(), _id(at)))
    yield from cursor.wait(lambda at: (at.number(), at.number()))
