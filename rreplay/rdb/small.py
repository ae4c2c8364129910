"""The loop that takes small keys from an RDB without decoding them.

A first sync spends its time here, so the common encodings are read in line. Whether a key is small depends
on its value alone, never on how the bytes arrived.
"""

import struct

from rreplay.rdb import formats
from rreplay.rdb.cursor import Cursor, Incomplete, encode_number, encode_string
from rreplay.rdb.errors import RdbError
from rreplay.rdb.events import Keys
from rreplay.rdb.formats import PLAIN_SET, QUICKLIST, STRING
from rreplay.rdb.parts import PART_BYTES, HashFields, Part
from rreplay.rdb.walks import Templates

SMALL_BYTES = PART_BYTES
SMALL_ELEMENTS = 2048
BATCH_KEYS = 1000
BATCH_BYTES = 1024 * 1024

FIRST_OPCODE = 240
_IDLE, _FREQUENCY, _DEADLINE_MS = 248, 249, 252
_INT64 = struct.Struct("<q").unpack_from
_INT32 = struct.Struct("<i").unpack_from
_INT16 = struct.Struct("<h").unpack_from


def take_small_keys(cursor: Cursor, batch: Keys, deadline_ms: int | None, templates: Templates) -> int | None:
    """Add keys to `batch`, up to the first record that is not a whole, sound, small key, or a full batch.

    `deadline_ms` is one that was read ahead of its key. The result is the same for the next call.
    """
    data, record = cursor.data, cursor.position
    available = len(data)
    stop = record + BATCH_BYTES
    strings, bodies = batch.strings, batch.bodies
    one_string_types = formats.ONE_STRING_TYPES
    try:
        for _ in range(BATCH_KEYS):
            type_byte = data[record]
            if type_byte >= FIRST_OPCODE:
                if type_byte == _DEADLINE_MS:
                    (deadline_ms,) = _INT64(data, record + 1)
                    record += 9
                    type_byte = data[record]
                if type_byte in (_FREQUENCY, _IDLE):
                    cursor.position = record + 1
                    cursor.byte() if type_byte == _FREQUENCY else cursor.number()
                    record = cursor.position
                    type_byte = data[record]
                if type_byte >= FIRST_OPCODE:
                    break

            size = data[record + 1]
            if size < 0x40:
                start = record + 2 + size
                key = data[record + 2 : start]
            else:
                cursor.position = record + 1
                key = cursor.string()
                start = cursor.position

            size = data[start]
            if type_byte == STRING:
                if size < 0x40:
                    end = start + 1 + size
                    value = data[start + 1 : end]
                elif size < 0x80:
                    end = start + 2 + ((size & 0x3F) << 8 | data[start + 1])
                    value = data[start + 2 : end]
                elif size == 0xC1:
                    end = start + 3
                    value = b"%d" % _INT16(data, start + 1)[0]
                elif size == 0xC2:
                    end = start + 5
                    value = b"%d" % _INT32(data, start + 1)[0]
                else:
                    cursor.position = start
                    if size != 0xC0 and cursor.plain_size() > SMALL_BYTES:
                        break
                    value = cursor.string()
                    end = cursor.position
                    stop -= len(value)
                if end > available:
                    break
                strings.append((key, value, deadline_ms))
            else:
                at = start
                if type_byte == QUICKLIST and size == 1 and data[at + 1] < 0x40:
                    # One node, after its kind, which is written as a length.
                    at += 2
                    size = data[at]
                elif type_byte == PLAIN_SET and 0 < size < 0x40:
                    # Redis 7.0 has no listpack for small sets. The last member is read like a lone string.
                    at += 1
                    while (size := size - 1) and data[at] < 0x40:
                        at += 1 + data[at]
                    size = 0xFF if size or data[at] >= 0x40 else data[at]
                elif type_byte not in one_string_types:
                    size = 0xFF
                if size < 0x40:
                    end = at + 1 + size
                elif size < 0x80:
                    end = at + 2 + ((size & 0x3F) << 8 | data[at + 1])
                elif size == 0xC3 and data[at + 1] < 0x40 and data[at + 2] < 0x80:
                    # Compressed, with a one-byte length and then a plain length of one or two bytes.
                    end = at + 3 + (data[at + 2] >> 6) + data[at + 1]
                else:
                    cursor.position = start
                    body = small_body(cursor, type_byte, batch.rdb_version, templates)
                    if body is None:
                        break
                    bodies.append((key, body, deadline_ms))
                    stop -= len(body)
                    record, deadline_ms = cursor.position, None
                    if record > stop:
                        break
                    continue
                if end > available:
                    break
                bodies.append((key, data[record : record + 1] + data[start:end], deadline_ms))
            record, deadline_ms = end, None
            if record > stop:
                break
    except (IndexError, struct.error, Incomplete, RdbError):
        # The reader goes over this record again, and waits for the rest or names the key at fault.
        pass
    cursor.position = record
    return deadline_ms


def small_body(cursor: Cursor, type_byte: int, rdb_version: int, templates: Templates) -> bytes | None:
    """The body of the value at the cursor, which moves past it, or None if the value is big."""
    start = cursor.position
    limit = start + cursor.expansion + SMALL_BYTES
    parts: list[Part] = []
    try:
        if type_byte in formats.ONE_STRING_TYPES:
            cursor.skip_string()
        elif type_byte in (formats.PLAIN_SET, formats.PLAIN_HASH, formats.PLAIN_ZSET, QUICKLIST):
            if not _skip_rows(cursor, type_byte):
                return None
        else:
            for part in formats.walk_of(cursor, type_byte, rdb_version, templates):
                if part is None:
                    raise Incomplete
                if cursor.position + cursor.expansion > limit:
                    return None
                parts.append(part)
    except Incomplete:
        if cursor.need + cursor.expansion > limit:
            return None
        raise
    except RdbError:
        # Had the bytes come slowly, the value would have been found big before it was found damaged.
        if cursor.position + cursor.expansion > limit:
            return None
        raise
    if cursor.position + cursor.expansion > limit:
        return None
    if formats.has_template(type_byte, rdb_version):
        return _plain_hash_body(parts)
    return bytes([type_byte]) + cursor.data[start : cursor.position]


def _skip_rows(cursor: Cursor, type_byte: int) -> bool:
    count = cursor.count()
    if count > SMALL_ELEMENTS:
        return False
    for _ in range(2 * count if type_byte == formats.PLAIN_HASH else count):
        if type_byte == QUICKLIST:
            cursor.number()
        size = cursor.peek()
        if size < 0x40:
            cursor.skip(1 + size)
        else:
            cursor.skip_string()
        if type_byte == formats.PLAIN_ZSET:
            cursor.skip(8)
    return True


def _plain_hash_body(parts: list[Part]) -> bytes:
    pairs: list[bytes] = []
    for part in parts:
        assert isinstance(part, HashFields)
        pairs += map(bytes.__add__, map(encode_string, part.fields), map(encode_string, part.values))
    return bytes([formats.PLAIN_HASH]) + encode_number(len(pairs)) + b"".join(pairs)
