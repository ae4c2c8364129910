"""Values that are whole in memory.

A body is a type byte and the value as the RDB has it. A payload, which DUMP gives and RESTORE takes, is a
body, the RDB version and a CRC64.
"""

import struct
from collections.abc import Iterator
from operator import add

from rreplay.rdb import digest, formats, packed, walks
from rreplay.rdb.commands import Command, part_commands
from rreplay.rdb.cursor import Cursor, Incomplete, crc64, decompress, encode_string
from rreplay.rdb.dialect import FIRST_VALKEY_RDB_VERSION, Dialect
from rreplay.rdb.digest import collection_digest
from rreplay.rdb.errors import RdbError, damaged
from rreplay.rdb.formats import HASH_LISTPACK, INTSET, QUICKLIST, SET_LISTPACK, STRING, format_of
from rreplay.rdb.parts import ListElements, Part, ZsetMembers

_FOOTER = struct.Struct("<HQ")
_CHECKSUM = struct.Struct("<Q").pack
_ONE_PACKED_NODE = bytes([QUICKLIST, 1, 2])
_PACKED_SETS = frozenset({INTSET, SET_LISTPACK})


def payload_of(body: bytes, rdb_version: int) -> bytes:
    return payloads_of([body], rdb_version)[0]


def payloads_of(bodies: list[bytes], rdb_version: int) -> list[bytes]:
    version = rdb_version.to_bytes(2, "little")
    stamped = [body + version for body in bodies]
    return list(map(add, stamped, map(_CHECKSUM, map(crc64, stamped))))


def string_body(value: bytes) -> bytes:
    return b"\0" + encode_string(value)


def open_payload(payload: bytes) -> tuple[bytes, int]:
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
    return body_type(*open_payload(payload))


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
        body, rdb_version = open_payload(payload)
    except RdbError as error:
        raise error.about(key, None) from None
    return body_commands(key, body, rdb_version, dialect)


def _parts_of_type(payload: bytes, expected: str) -> Iterator[Part]:
    body, rdb_version = open_payload(payload)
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
    # Most keys are one short string, and for them setting up a walk costs more than hashing.
    try:
        type_byte = body[0]
        if type_byte in formats.ONE_STRING_TYPES:
            start = 1
        elif body[:3] == _ONE_PACKED_NODE:
            start = 3
        elif type_byte == formats.PLAIN_SET and (members := _short_strings(body)):
            return collection_digest("set", digest.set_sum(members))
        else:
            return _walked_digest(body, rdb_version)
        data = body[start + 1 :]
        if not (data and len(data) == body[start] < 0x40):
            data = _last_string(body, start)
        if type_byte == STRING:
            return digest.string_digest(data)
        items = packed.intset(data) if type_byte == INTSET else packed.listpack(data)
        if type_byte == QUICKLIST:
            return collection_digest("list", 0, digest.in_order(items))
        if type_byte in _PACKED_SETS:
            return collection_digest("set", digest.set_sum(items))
        if len(items) % 2:
            raise damaged("the last element is not whole")
        if type_byte == HASH_LISTPACK:
            return collection_digest("hash", digest.hash_sum(items[::2], items[1::2]))
        return collection_digest("zset", digest.zset_sum(items[::2], packed.scores(items[1::2])))
    except RdbError as error:
        raise error.about(None, error.type_name or body_type(body, rdb_version)) from None


def _walked_digest(body: bytes, rdb_version: int) -> bytes:
    running = digest.Digest(body_type(body, rdb_version))
    for part in _parts(body, rdb_version):
        running.add(part)
    return running.digest()


def _short_strings(body: bytes) -> list[bytes] | None:
    """The members of a set that has under 64, each under 64 bytes. Redis 7.0 has no listpack for these."""
    members = []
    at, end = 2, len(body)
    while at < end and (size := body[at]) < 0x40:
        at += 1 + size
        members.append(body[at - size : at])
    return members if at == end and len(members) == body[1] < 0x40 else None


def _last_string(body: bytes, start: int) -> bytes:
    """The string that ends a body. Short ones, compressed or not, are read without a cursor."""
    rest = len(body) - start
    if rest > 4:
        first, second, third = body[start : start + 3]
        if 0x40 <= first < 0x80 and rest == 2 + ((first & 0x3F) << 8 | second):
            return body[start + 2 :]
        if first == 0xC3 and second < 0x40 and third < 0x40 and rest == 3 + second:
            return decompress(body[start + 3 :], third)
    cursor = Cursor(body, start)
    try:
        data = cursor.string()
    except Incomplete:
        raise damaged("the value is cut short") from None
    if cursor.position != len(body):
        raise damaged("bytes follow the value")
    return data


def payload_digest(payload: bytes) -> bytes:
    return body_digest(*open_payload(payload))
