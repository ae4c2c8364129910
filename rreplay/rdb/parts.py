"""The logical parts of a value, the same for every encoding. msgspec can put them on the wire as they are."""

import struct
from collections.abc import Iterator

import msgspec

from rreplay.rdb import packed
from rreplay.rdb.errors import damaged

# A part ends at whichever of these comes first. A command of this many pairs stays under 1,000 arguments.
PART_ROWS = 496
PART_BYTES = 256 * 1024

# A stream id is 16 bytes, as in the RDB: milliseconds and sequence, big-endian.
STREAM_ID = struct.Struct(">QQ")
MASK_64 = (1 << 64) - 1
_DELETED, _SAME_FIELDS = 1, 2


class _Part(msgspec.Struct, array_like=True, tag=True, gc=False):
    pass


class StringBytes(_Part):
    data: bytes


class ListElements(_Part):
    elements: list[bytes]


class SetMembers(_Part):
    members: list[bytes]


class ZsetMembers(_Part):
    members: list[bytes]
    scores: list[float]


class HashFields(_Part):
    """`deadlines_ms` is empty or has one item a field, 0 for none."""

    fields: list[bytes]
    values: list[bytes]
    deadlines_ms: list[int] = []


class ArrayElements(_Part):
    indexes: list[int]
    values: list[bytes]


class ArrayCursor(_Part):
    last_inserted: int


class ModuleBytes(_Part):
    """A stretch of a module's value in RDB form, with its strings uncompressed."""

    data: bytes


class StreamStart(_Part):
    entries_added: int


class StreamNode(_Part):
    first_id: bytes
    listpack: bytes

    def entries(self) -> Iterator[tuple[bytes, list[bytes]]]:
        """Each live entry's id, and its fields and values in turn."""
        items = packed.listpack(self.listpack)
        first_ms, first_sequence = STREAM_ID.unpack(self.first_id)
        at = 0

        def take(count: int) -> list[bytes]:
            nonlocal at
            if not 0 <= count <= len(items) - at:
                raise damaged("a stream entry is not whole")
            at += count
            return items[at - count : at]

        shared_fields = take(packed.integer(take(3)[2]))
        take(1)
        while at < len(items):
            flags, ms, sequence = map(packed.integer, take(3))
            if flags & _SAME_FIELDS:
                pairs = shared_fields * 2
                pairs[::2], pairs[1::2] = shared_fields, take(len(shared_fields))
            else:
                pairs = take(2 * packed.integer(take(1)[0]))
            take(1)
            if not flags & _DELETED:
                yield STREAM_ID.pack((first_ms + ms) & MASK_64, (first_sequence + sequence) & MASK_64), pairs


class StreamEnd(_Part):
    last_id: bytes
    max_deleted_id: bytes
    entries_added: int


class StreamGroup(_Part):
    """`entries_read` is -1 when unknown."""

    name: bytes
    last_delivered_id: bytes
    entries_read: int


class StreamConsumer(_Part):
    group: bytes
    name: bytes


class StreamPending(_Part):
    """Id, delivery time in ms and delivery count of pending entries. XNACK leaves them with no consumer."""

    group: bytes
    consumer: bytes | None
    entries: list[tuple[bytes, int, int]]
    before_entries: bool


Part = (
    StringBytes
    | ListElements
    | SetMembers
    | ZsetMembers
    | HashFields
    | ArrayElements
    | ArrayCursor
    | ModuleBytes
    | StreamStart
    | StreamNode
    | StreamEnd
    | StreamGroup
    | StreamConsumer
    | StreamPending
)

# A walk yields a value's parts, and None whenever it must wait for more data.
Walk = Iterator[Part | None]
