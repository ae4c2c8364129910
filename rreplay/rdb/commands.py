"""The commands that append one part of a value to a key."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import chain
from typing import assert_never

from rreplay.rdb import parts
from rreplay.rdb.dialect import Dialect
from rreplay.rdb.errors import RdbError

Command = list[bytes]

# The RDB versions of the first servers to have these. Valkey's own versions come after 12.
_FIELD_DEADLINES_SINCE = 12
_ARRAYS_AND_XNACK_SINCE = 14


def part_commands(key: bytes, part: parts.Part, dialect: Dialect) -> list[Command]:
    match part:
        case parts.StringBytes(data):
            return [[b"append", key, data]]
        case parts.ListElements(elements):
            return [[b"rpush", key, *elements]]
        case parts.SetMembers(members):
            return [[b"sadd", key, *members]]
        case parts.ZsetMembers(members, scores):
            return [[b"zadd", key, *_paired([b"%r" % score for score in scores], members)]]
        case parts.HashFields(fields, values):
            return [[b"hset", key, *_paired(fields, values)], *_field_deadlines(key, part, dialect)]
        case parts.ArrayElements(indexes, values):
            _require(dialect.loads(_ARRAYS_AND_XNACK_SINCE), dialect, "arrays", "Redis 8.8")
            return [[b"armset", key, *_paired([b"%d" % index for index in indexes], values)]]
        case parts.ArrayCursor(last_inserted):
            return [[b"arseek", key, b"%d" % (last_inserted + 1)]]
        case parts.ModuleBytes():
            raise RdbError("a module's value can only be restored whole")
        case parts.StreamStart(entries_added):
            # Newer servers cap a group's entries-read at the stream's entries-added.
            return [
                [b"xadd", key, b"MAXLEN", b"0", b"0-1", b"", b""],
                [b"xsetid", key, b"0-0", b"ENTRIESADDED", b"%d" % entries_added],
            ]
        case parts.StreamNode():
            return [[b"xadd", key, _id_text(entry_id), *pairs] for entry_id, pairs in part.entries()]
        case parts.StreamEnd(last_id, max_deleted_id, entries_added):
            counters = [b"ENTRIESADDED", b"%d" % entries_added, b"MAXDELETEDID", _id_text(max_deleted_id)]
            return [[b"xsetid", key, _id_text(last_id), *counters]]
        case parts.StreamGroup(name, last_id, entries_read):
            return [
                [b"xgroup", b"CREATE", key, name, _id_text(last_id), b"ENTRIESREAD", b"%d" % entries_read]
            ]
        case parts.StreamConsumer(group, name):
            return [[b"xgroup", b"CREATECONSUMER", key, group, name]]
        case parts.StreamPending():
            return _pending(key, part, dialect)
        case _:
            assert_never(part)


def _paired(first: list[bytes], second: list[bytes]) -> Iterable[bytes]:
    return chain.from_iterable(zip(first, second, strict=True))


def _id_text(entry_id: bytes) -> bytes:
    return b"%d-%d" % parts.STREAM_ID.unpack(entry_id)


def _require(supported: bool, dialect: Dialect, feature: str, release: str) -> None:
    if not supported:
        raise RdbError(f"{dialect} cannot hold {feature}; upgrade it to {release} or later")


def _field_deadlines(key: bytes, part: parts.HashFields, dialect: Dialect) -> list[Command]:
    by_deadline = defaultdict(list)
    for field, deadline_ms in zip(part.fields, part.deadlines_ms, strict=False):
        if deadline_ms:
            by_deadline[deadline_ms].append(field)
    if by_deadline:
        supported = dialect.rdb_version >= _FIELD_DEADLINES_SINCE
        _require(supported, dialect, "field deadlines", "Redis 7.4 or Valkey 9.0")
    return [
        [b"hpexpireat", key, b"%d" % deadline_ms, b"FIELDS", b"%d" % len(fields), *fields]
        for deadline_ms, fields in by_deadline.items()
    ]


def _pending(key: bytes, part: parts.StreamPending, dialect: Dialect) -> list[Command]:
    commands = []
    for entry_id, delivered_ms, count in part.entries:
        options = [b"RETRYCOUNT", b"%d" % count, b"FORCE"]
        if part.consumer is None:
            _require(
                dialect.loads(_ARRAYS_AND_XNACK_SINCE), dialect, "entries released by XNACK", "Redis 8.8"
            )
            commands.append([b"xnack", key, part.group, b"FAIL", b"IDS", b"1", _id_text(entry_id), *options])
        else:
            options += [b"TIME", b"%d" % delivered_ms, b"JUSTID"]
            commands.append([b"xclaim", key, part.group, part.consumer, b"0", _id_text(entry_id), *options])
    if not part.before_entries:
        return commands
    # An id can be claimed only while it has an entry. Trimming the stand-ins away leaves it pending.
    stand_ins = [[b"xadd", key, _id_text(entry[0]), b"", b""] for entry in sorted(part.entries)]
    return [*stand_ins, *commands, [b"xtrim", key, b"MAXLEN", b"0"], [b"xsetid", key, b"0-0"]]
