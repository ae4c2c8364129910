"""The table of RDB type bytes. Above 21 the vendors give the same byte different meanings."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from rreplay.rdb import packed, walks
from rreplay.rdb.cursor import Cursor
from rreplay.rdb.dialect import FIRST_VALKEY_RDB_VERSION
from rreplay.rdb.errors import RdbError
from rreplay.rdb.parts import ListElements, SetMembers, Walk
from rreplay.rdb.streams import stream

STRING, PLAIN_SET, PLAIN_HASH, PLAIN_ZSET, MODULE = 0, 2, 4, 5, 7
INTSET, HASH_LISTPACK, ZSET_LISTPACK, QUICKLIST, SET_LISTPACK = 11, 16, 17, 18, 20
KEY_METADATA = 243
ONE_STRING_TYPES = frozenset({STRING, INTSET, HASH_LISTPACK, ZSET_LISTPACK, SET_LISTPACK})


@dataclass(frozen=True, slots=True)
class Format:
    """`since` is the first RDB version that has the format."""

    type_name: str
    since: int
    walk: Callable[[Cursor], Walk]


_SHARED = {
    STRING: Format("string", 1, walks.string),
    1: Format("list", 1, walks.plain_list),
    PLAIN_SET: Format("set", 1, walks.plain_set),
    3: Format("zset", 1, walks.plain_zset(walks.text_double)),
    PLAIN_HASH: Format("hash", 1, walks.plain_hash),
    PLAIN_ZSET: Format("zset", 8, walks.plain_zset(walks.binary_double)),
    MODULE: Format("module", 8, walks.module),
    9: Format("hash", 2, walks.blob(packed.zipmap, 2, walks.hash_fields)),
    10: Format("list", 2, walks.blob(packed.ziplist, 1, ListElements)),
    INTSET: Format("set", 2, walks.blob(packed.intset, 1, SetMembers)),
    12: Format("zset", 2, walks.blob(packed.ziplist, 2, walks.zset_members)),
    13: Format("hash", 4, walks.blob(packed.ziplist, 2, walks.hash_fields)),
    14: Format("list", 7, walks.quicklist(walks.ziplist_node)),
    15: Format("stream", 9, partial(stream, revision=1)),
    HASH_LISTPACK: Format("hash", 10, walks.blob(packed.listpack, 2, walks.hash_fields)),
    ZSET_LISTPACK: Format("zset", 10, walks.blob(packed.listpack, 2, walks.zset_members)),
    QUICKLIST: Format("list", 10, walks.quicklist(walks.listpack_node)),
    19: Format("stream", 10, partial(stream, revision=2)),
    SET_LISTPACK: Format("set", 11, walks.blob(packed.listpack, 1, SetMembers)),
    21: Format("stream", 11, partial(stream, revision=3)),
}
_REDIS = _SHARED | {
    22: Format("hash", 12, walks.redis_expiring_hash),
    23: Format("hash", 12, walks.blob(packed.listpack, 3, walks.expiring_hash_fields)),
    24: Format("hash", 12, walks.redis_expiring_hash_with_earliest),
    25: Format("hash", 12, walks.blob(packed.listpack, 3, walks.expiring_hash_fields, header_bytes=8)),
    26: Format("stream", 13, partial(stream, revision=4)),
    27: Format("stream", 14, partial(stream, revision=5)),
    28: Format("array", 14, walks.array),
    29: Format("hash", 15, walks.template_listpack_hash),
    31: Format("hash", 15, walks.template_array_hash),
}
_VALKEY = _SHARED | {22: Format("hash", 80, walks.valkey_expiring_hash)}

# Hashes of Redis whose field names are elsewhere in the file. They occur in no payload.
_TEMPLATE_WALKS: dict[int, Callable[[Cursor, walks.Templates], Walk]] = {
    30: walks.template_listpack_hash,
    32: walks.template_array_hash,
}


def format_of(type_byte: int, rdb_version: int) -> Format:
    try:
        return (_VALKEY if rdb_version >= FIRST_VALKEY_RDB_VERSION else _REDIS)[type_byte]
    except KeyError:
        cause = f"unknown type in RDB version {rdb_version}; upgrade rreplay or delete the key"
        raise RdbError(cause, type_name=str(type_byte)) from None


def has_template(type_byte: int, rdb_version: int) -> bool:
    return type_byte in _TEMPLATE_WALKS and rdb_version < FIRST_VALKEY_RDB_VERSION


def type_name_of(type_byte: int, rdb_version: int) -> str:
    return "hash" if has_template(type_byte, rdb_version) else format_of(type_byte, rdb_version).type_name


def walk_of(cursor: Cursor, type_byte: int, rdb_version: int, templates: walks.Templates) -> Walk:
    if has_template(type_byte, rdb_version):
        return _TEMPLATE_WALKS[type_byte](cursor, templates)
    return format_of(type_byte, rdb_version).walk(cursor)
