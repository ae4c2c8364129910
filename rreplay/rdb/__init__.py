"""RDB files and DUMP payloads of Redis and Valkey, with no I/O and no clock."""

from rreplay.rdb.dialect import Dialect, dialect_of
from rreplay.rdb.digest import Digest, string_digest
from rreplay.rdb.errors import RdbError
from rreplay.rdb.payloads import (
    body_commands,
    body_digest,
    body_type,
    list_elements,
    payload_digest,
    payload_of,
    payload_type,
    restore_commands,
    string_body,
    zset_members,
)

__all__ = [
    "Dialect",
    "Digest",
    "RdbError",
    "body_commands",
    "body_digest",
    "body_type",
    "dialect_of",
    "list_elements",
    "payload_digest",
    "payload_of",
    "payload_type",
    "restore_commands",
    "string_body",
    "string_digest",
    "zset_members",
]
