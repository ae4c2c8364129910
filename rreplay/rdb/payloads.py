"""Values that are whole in memory.

A body is a type byte and the value as the RDB has it. A payload, which DUMP gives and RESTORE takes, is a
body, the RDB version and a CRC64.
"""

import struct
from collections.abc import Iterator

from rreplay.rdb import digest, formats, packed, walks
from rreplay.rdb.commands import Command, part_commands
from rreplay.rdb.cursor import Cursor, Incomplete, crc64, encode_string
from rreplay.rdb.dialect import FIRST_VALKEY_RDB_VERSION, Dialect
from rreplay.rdb.errors import RdbError, damaged
from rreplay.rdb.formats import format_of
from rreplay.rdb.parts import ListElements, Part, ZsetMembers

_FOOTER = struct.Struct("<HQ")
_ONE_PACKED_NODE = bytes([formats.QUICKLIST, 1, 2])


def payload_of(body: bytes, rdb_version: int) -> bytes:
    stamped = body + rdb_version.to_bytes(2, "little")
    return stamped + crc64(stamped).to_bytes(8, "little")


def string_body(value: bytes) -> bytes:
    return b"\0" + encode_string(value)


def _open(payload: bytes) -> tuple[bytes, int]:
    """The body and RDB version of a payload whose checksum holds."""
    if len(payload) < _FOOTER.size + 2:
        raise damaged("the payload is cut short")
    body = payload[: -_FOOTER.size]
    rdb_version, checksum = _FOOTER.unpack_from(payload, len(body))
    # Redis leaves the checksum of the RESTORE commands that it writes itself at zero.
    if checksum and checksum != crc64(memoryview(payload)[:-8]):
        raise damaged("the payload's checksum is wrong")
    if body[0] == formats.KEY_METADATA and rdb_version < FIRST_VALKEY_RDB_VERSION:
        cursor = Cursor(body, 1)
        paused = any(True for _ in walks.skip_key_metadata(cursor))
        if paused or cursor.position == len(body):
            raise damaged("the payload is cut short")
        body = body[cursor.position :]
    return body, rdb_version


def _parts(body: bytes, rdb_version: int) -> Iterator[Part]:
    layout = format_of(body[0], rdb_version)
    cursor = Cursor(body, 1, whole=True)
    try:
        for part in layout.walk(cursor):
            if part is None:
                raise damaged("the value is cut short")
            yield part
        if cursor.position != len(body):
            raise damaged("bytes follow the value")
    except RdbError as error:
        raise error.about(None, layout.type_name) from None


def body_type(body: bytes, rdb_version: int) -> str:
    return format_of(body[0], rdb_version).type_name


def payload_type(payload: bytes) -> str:
    """One of string, list, set, zset, hash, stream, array and module."""
    return body_type(*_open(payload))


def body_commands(key: bytes, body: bytes, rdb_version: int, dialect: Dialect) -> list[Command]:
    """`restore_commands` for a body from an RDB of the given version."""
    type_name = None
    try:
        layout = format_of(body[0], rdb_version)
        type_name = layout.type_name
        if dialect.loads(layout.since):
            stamp = rdb_version if dialect.loads(rdb_version) else dialect.rdb_version
            return [[b"restore", key, b"0", payload_of(body, stamp), b"REPLACE"]]
        commands = [[b"del", key]]
        for part in _parts(body, rdb_version):
            commands += part_commands(key, part, dialect)
    except RdbError as error:
        raise error.about(key, type_name) from None
    return commands


def restore_commands(key: bytes, payload: bytes, dialect: Dialect) -> list[Command]:
    """Commands that replace whatever `key` holds with the payload's value, with no key deadline."""
    try:
        body, rdb_version = _open(payload)
    except RdbError as error:
        raise error.about(key, None) from None
    return body_commands(key, body, rdb_version, dialect)


def _parts_of_type(payload: bytes, expected: str) -> Iterator[Part]:
    body, rdb_version = _open(payload)
    if (found := body_type(body, rdb_version)) != expected:
        raise RdbError(f"expected a {expected}", type_name=found)
    return _parts(body, rdb_version)


def list_elements(payload: bytes) -> list[bytes]:
    """From head to tail."""
    elements = []
    for part in _parts_of_type(payload, "list"):
        assert isinstance(part, ListElements)
        elements += part.elements
    return elements


def zset_members(payload: bytes) -> list[bytes]:
    """In the order of ZRANGE: by score, then by bytes."""
    ranked: list[tuple[float, bytes]] = []
    for part in _parts_of_type(payload, "zset"):
        assert isinstance(part, ZsetMembers)
        ranked += zip(part.scores, part.members, strict=True)
    # Servers write them in order or in reverse, and both sort in one pass.
    ranked.sort()
    return [member for _, member in ranked]


def body_digest(body: bytes, rdb_version: int) -> bytes:
    try:
        if body[0] in formats.ONE_STRING_TYPES:
            return _one_string_digest(body)
        if body[:3] == _ONE_PACKED_NODE:
            return digest.list_digest(packed.listpack(_last_string(body, 3)))
        running = digest.Digest(body_type(body, rdb_version))
        for part in _parts(body, rdb_version):
            running.add(part)
        return running.digest()
    except RdbError as error:
        raise error.about(None, error.type_name or body_type(body, rdb_version)) from None


def _one_string_digest(body: bytes) -> bytes:
    """Most keys are small, and for them setting up a walk costs more than hashing."""
    type_byte, data = body[0], _last_string(body, 1)
    if type_byte == formats.STRING:
        return digest.string_digest(data)
    if type_byte == formats.INTSET:
        return digest.collection_digest("set", digest.set_sum(packed.intset(data)))
    items = packed.listpack(data)
    if type_byte == formats.SET_LISTPACK:
        return digest.collection_digest("set", digest.set_sum(items))
    if len(items) % 2:
        raise damaged("the last element is not whole")
    if type_byte == formats.HASH_LISTPACK:
        return digest.collection_digest("hash", digest.hash_sum(items[::2], items[1::2]))
    return digest.collection_digest("zset", digest.zset_sum(items[::2], packed.scores(items[1::2])))


def _last_string(body: bytes, start: int) -> bytes:
    size = len(body) - start - 1
    if 0 <= size < 0x40 and body[start] == size:
        return body[start + 1 :]
    cursor = Cursor(body, start)
    try:
        data = cursor.string()
    except Incomplete:
        raise damaged("the value is cut short") from None
    if cursor.position != len(body):
        raise damaged("bytes follow the value")
    return data


def payload_digest(payload: bytes) -> bytes:
    return body_digest(*_open(payload))
