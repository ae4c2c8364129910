"""RDB files and DUMP payloads of Redis and Valkey, with no I/O and no clock."""

from rreplay.rdb.dialect import Dialect, dialect_of
from rreplay.rdb.digest import Digest, string_digest
from rreplay.rdb.errors import RdbError
from rreplay.rdb.events import Aux, End, Event, Extent, Function, Keys, ModuleAux, Piece, SlotImport
from rreplay.rdb.payloads import (
    body_commands,
    body_digest,
    body_type,
    list_elements,
    payload_digest,
    payload_of,
    payload_type,
    payloads_of,
    restore_commands,
    string_body,
    zset_members,
)
from rreplay.rdb.reader import RdbReader

__all__ = [
    "Aux",
    "Dialect",
    "Digest",
    "End",
    "Event",
    "Extent",
    "Function",
    "Keys",
    "ModuleAux",
    "Piece",
    "RdbError",
    "RdbReader",
    "SlotImport",
    "body_commands",
    "body_digest",
    "body_type",
    "dialect_of",
    "list_elements",
    "payload_digest",
    "payload_of",
    "payload_type",
    "payloads_of",
    "restore_commands",
    "string_body",
    "string_digest",
    "zset_members",
]
