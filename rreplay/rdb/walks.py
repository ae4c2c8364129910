"""One walk for each way that a value other than a stream is laid out.

A walk starts at the value's first byte and ends after its last. Where it cuts parts depends on the value
alone, never on how the bytes arrived.
"""

import struct
from collections.abc import Callable, Generator, Mapping
from typing import TypeVar

from rreplay.rdb import packed
from rreplay.rdb.cursor import Cursor, Incomplete, encode_number, encode_string
from rreplay.rdb.errors import damaged
from rreplay.rdb.parts import (
    PART_BYTES,
    PART_ROWS,
    ArrayCursor,
    ArrayElements,
    HashFields,
    ListElements,
    ModuleBytes,
    Part,
    SetMembers,
    StringBytes,
    Walk,
    ZsetMembers,
)

T = TypeVar("T")
Decoder = Callable[[bytes], list[bytes]]
Builder = Callable[[list[bytes]], Part]
Templates = Mapping[int, list[bytes]]

_DOUBLE = struct.Struct("<d")
_PLAIN_NODE, _PACKED_NODE = 1, 2
_MODULE_NAME_LETTERS = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_"
_MODULE_END = b"\x00"


def rows(cursor: Cursor, read_row: Callable[[Cursor], T], build: Callable[[list[T]], Part]) -> Walk:
    """A count, then that many rows."""
    left = yield from cursor.wait(Cursor.count)
    yield from counted_rows(cursor, left, read_row, build)


def counted_rows(
    cursor: Cursor, left: int, read_row: Callable[[Cursor], T], build: Callable[[list[T]], Part]
) -> Walk:
    while left:
        batch: list[T] = []
        size = -cursor.expansion
        for _ in range(min(left, PART_ROWS)):
            while True:
                start, expansion = cursor.position, cursor.expansion
                try:
                    batch.append(read_row(cursor))
                    break
                except Incomplete:
                    cursor.position, cursor.expansion = start, expansion
                yield None
            size += cursor.position - start
            if size + cursor.expansion >= PART_BYTES:
                break
        left -= len(batch)
        yield build(batch)


def _cut(items: list[bytes], width: int, build: Builder) -> Walk:
    for start in range(0, len(items), PART_ROWS * width):
        yield build(items[start : start + PART_ROWS * width])


def string(cursor: Cursor) -> Walk:
    # Only an uncompressed string can be passed on before its end has arrived.
    if (yield from cursor.wait(Cursor.peek)) in (0x80, 0x81):
        left = yield from cursor.wait(Cursor.string_size)
        while left > PART_BYTES:
            yield StringBytes((yield from cursor.wait(lambda at: at.take(PART_BYTES))))
            left -= PART_BYTES
        yield StringBytes((yield from cursor.wait(lambda at: at.take(left))))
    else:
        value = yield from cursor.wait(Cursor.string)
        for start in range(0, len(value) or 1, PART_BYTES):
            yield StringBytes(value[start : start + PART_BYTES])


def hash_fields(items: list[bytes]) -> HashFields:
    fields, values = packed.columns(items, 2)
    return HashFields(fields, values)


def expiring_hash_fields(items: list[bytes]) -> HashFields:
    fields, values, deadlines = packed.columns(items, 3)
    return HashFields(fields, values, list(map(packed.integer, deadlines)))


def zset_members(items: list[bytes]) -> ZsetMembers:
    members, scores = packed.columns(items, 2)
    return ZsetMembers(members, packed.scores(scores))


def blob(decode: Decoder, width: int, build: Builder, header_bytes: int = 0) -> Callable[[Cursor], Walk]:
    """The whole collection in one string, `width` items to an element."""

    def walk(cursor: Cursor) -> Walk:
        yield from cursor.wait(lambda at: at.skip(header_bytes))
        yield from _cut(decode((yield from cursor.wait(Cursor.string))), width, build)

    return walk


def plain_list(cursor: Cursor) -> Walk:
    return rows(cursor, Cursor.string, ListElements)


def plain_set(cursor: Cursor) -> Walk:
    return rows(cursor, Cursor.string, SetMembers)


def plain_hash(cursor: Cursor) -> Walk:
    return rows(
        cursor,
        lambda at: (at.string(), at.string()),
        lambda batch: HashFields([row[0] for row in batch], [row[1] for row in batch]),
    )


def _expiring_fields(batch: list[tuple[bytes, bytes, int]]) -> HashFields:
    return HashFields([row[0] for row in batch], [row[1] for row in batch], [row[2] for row in batch])


def redis_expiring_hash(cursor: Cursor, earliest_ms: int = 1) -> Walk:
    """Each deadline is stored as 1 more than its distance from the earliest, and 0 means none."""

    def row(at: Cursor) -> tuple[bytes, bytes, int]:
        distance = at.number()
        deadline_ms = distance and distance + earliest_ms - 1
        if not 0 <= deadline_ms < 1 << 63:
            raise damaged("a field's deadline is out of range")
        return at.string(), at.string(), deadline_ms

    return rows(cursor, row, _expiring_fields)


def redis_expiring_hash_with_earliest(cursor: Cursor) -> Walk:
    yield from redis_expiring_hash(cursor, (yield from cursor.wait(Cursor.int64)))


def valkey_expiring_hash(cursor: Cursor) -> Walk:
    return rows(cursor, lambda at: (at.string(), at.string(), max(at.int64(), 0)), _expiring_fields)


def binary_double(cursor: Cursor) -> float:
    return float(_DOUBLE.unpack(cursor.take(8))[0])


def text_double(cursor: Cursor) -> float:
    size = cursor.byte()
    text = {253: b"nan", 254: b"inf", 255: b"-inf"}.get(size) or cursor.take(size)
    return packed.scores([text])[0]


def plain_zset(read_score: Callable[[Cursor], float]) -> Callable[[Cursor], Walk]:
    return lambda cursor: rows(
        cursor,
        lambda at: (at.string(), read_score(at)),
        lambda batch: ZsetMembers([row[0] for row in batch], [row[1] for row in batch]),
    )


def ziplist_node(cursor: Cursor) -> list[bytes]:
    return packed.ziplist(cursor.string())


def listpack_node(cursor: Cursor) -> list[bytes]:
    container = cursor.number()
    if container not in (_PLAIN_NODE, _PACKED_NODE):
        raise damaged(f"a list node of kind {container}")
    return [cursor.string()] if container == _PLAIN_NODE else packed.listpack(cursor.string())


def quicklist(read_node: Callable[[Cursor], list[bytes]]) -> Callable[[Cursor], Walk]:
    def walk(cursor: Cursor) -> Walk:
        for _ in range((yield from cursor.wait(Cursor.count))):
            yield from _cut((yield from cursor.wait(read_node)), 1, ListElements)

    return walk


def strings(cursor: Cursor) -> list[bytes]:
    return [cursor.string() for _ in range(cursor.count())]


def _inline_template(cursor: Cursor) -> list[bytes]:
    layout = cursor.number()
    if layout > 1:
        raise damaged(f"a hash template of layout {layout}")
    return strings(cursor) if layout else packed.listpack(cursor.string())


def _known_template(templates: Templates, number: int) -> list[bytes]:
    if number not in templates:
        raise damaged(f"hash template {number} is missing")
    return templates[number]


def template_listpack_hash(cursor: Cursor, templates: Templates | None = None) -> Walk:
    """Field names come first, or from `templates`. The listpack has the template's number, then values."""
    fields = (yield from cursor.wait(_inline_template)) if templates is None else []
    items = packed.listpack((yield from cursor.wait(Cursor.string)))
    if templates is not None and items:
        fields = _known_template(templates, packed.integer(items[0]))
    if len(items) != len(fields) + 1:
        raise damaged("a hash does not match its template")
    for start in range(0, len(fields), PART_ROWS):
        yield HashFields(fields[start : start + PART_ROWS], items[start + 1 : start + 1 + PART_ROWS])


def template_array_hash(cursor: Cursor, templates: Templates | None = None) -> Walk:
    if templates is None:
        fields = yield from cursor.wait(_inline_template)
    else:
        fields = _known_template(templates, (yield from cursor.wait(Cursor.number)))
    names = iter(fields)
    yield from counted_rows(
        cursor, len(fields), Cursor.string, lambda values: HashFields([next(names) for _ in values], values)
    )


def _array_element(cursor: Cursor) -> tuple[int, bytes]:
    index, tag = cursor.number(), cursor.number()
    if tag in (0, 3):
        return index, cursor.string()
    if tag == 1:
        return index, b"%d" % cursor.int64()
    if tag == 2:
        return index, b"%r" % binary_double(cursor)
    raise damaged(f"an array element of kind {tag}")


def array(cursor: Cursor) -> Walk:
    count, last_inserted = yield from cursor.wait(
        lambda at: (at.count(), at.number() if at.number() else None)
    )
    yield from counted_rows(
        cursor,
        count,
        _array_element,
        lambda batch: ArrayElements([row[0] for row in batch], [row[1] for row in batch]),
    )
    if last_inserted is not None:
        yield ArrayCursor(last_inserted)


def module_name(module_id: int) -> str:
    return "".join(_MODULE_NAME_LETTERS[module_id >> shift & 63] for shift in range(58, 9, -6))


def _module_item(cursor: Cursor) -> bytes:
    opcode = cursor.number()
    if opcode == 0:
        return _MODULE_END
    if opcode in (1, 2):
        return bytes([opcode]) + encode_number(cursor.number())
    if opcode in (3, 4):
        return bytes([opcode]) + cursor.take(4 if opcode == 3 else 8)
    if opcode == 5:
        return b"\x05" + encode_string(cursor.string())
    raise damaged(f"a module item of kind {opcode}")


def skip_module_items(cursor: Cursor) -> Generator[None, None, None]:
    while (yield from cursor.wait(_module_item)) != _MODULE_END:
        pass


def skip_key_metadata(cursor: Cursor) -> Generator[None, None, None]:
    """What modules attach to a key. It belongs to the server that wrote it and is no part of the value."""
    for _ in range((yield from cursor.wait(Cursor.count))):
        yield from cursor.wait(lambda at: at.skip(4))
        yield from skip_module_items(cursor)


def module(cursor: Cursor) -> Walk:
    item = None
    held = bytearray(encode_number((yield from cursor.wait(Cursor.number))))
    while item != _MODULE_END:
        item = yield from cursor.wait(_module_item)
        held += item
        if len(held) >= PART_BYTES or item == _MODULE_END:
            yield ModuleBytes(bytes(held))
            held.clear()
