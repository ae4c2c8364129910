"""Read everything in a deployment with ordinary commands, as values that compare across encodings."""

import contextlib
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import redis

from rreplay.core import resp
from rreplay.lab.servers import Server

OWN_PREFIX = b"__rreplay"
_HLL_REGISTERS = 16384
_READ: dict[str, tuple[Any, ...]] = {
    "string": ("GET",),
    "list": ("LRANGE", 0, -1),
    "set": ("SMEMBERS",),
    "hash": ("HGETALL",),
    "zset": ("ZRANGE", 0, -1, "WITHSCORES"),
    "stream": ("XINFO STREAM", "FULL", "COUNT", 0),
}


class Entry(NamedTuple):
    """`value` is bytes, a list, a set, a dict of fields or of scores, or a stream's entries and groups.

    A hash field with a deadline is (value, deadline). A HyperLogLog is its registers that are not zero.
    A module's value is its DUMP. Deadlines are Unix milliseconds.
    """

    type: str
    value: Any
    deadline: int | None


Contents = dict[tuple[int, bytes], Entry]


class HasMasters(Protocol):
    def masters(self) -> list[Server]: ...


def dump(source: HasMasters) -> Contents:
    """Every key of a site or deployment, by database and name, except the agent's own."""
    contents: Contents = {}
    for master in source.masters():
        field_deadlines = master.admin.execute_command("COMMAND INFO", "HPEXPIRETIME") != [None]
        for db, connection, keys in scan(master):
            for key, entry in _read(connection, keys, field_deadlines):
                contents[db, key] = entry
    return contents


def scan(server: Server) -> Iterator[tuple[int, Any, list[bytes]]]:
    """Batches of users' keys, each with its database and a connection that has selected it."""
    with connect(server) as connection:
        for name in server.admin.info("keyspace"):
            db = int(name.removeprefix("db"))
            pipelined(connection, [("SELECT", db)])
            cursor = None
            while cursor != b"0":
                [(cursor, keys)] = pipelined(connection, [("SCAN", cursor or 0, "COUNT", 2000)])
                yield db, connection, [key for key in keys if not key.startswith(OWN_PREFIX)]


@contextlib.contextmanager
def connect(server: Server) -> Iterator[Any]:
    connection = server.admin.connection_pool.connection_class(**server.admin.get_connection_kwargs())
    try:
        yield connection
    finally:
        connection.disconnect()


def _pack(command: Sequence[Any]) -> bytes:
    """redis-py packs a command of thousands of keys a hundred times slower."""
    return resp.pack((*command[0].split(), *command[1:]))


def pipelined(connection: Any, commands: Sequence[Sequence[Any]]) -> list[Any]:
    """Raw replies. An error is returned in its command's place."""
    connection.send_packed_command([b"".join(map(_pack, commands))])
    replies = []
    for _ in commands:
        try:
            replies.append(connection.read_response())
        except redis.ResponseError as error:
            replies.append(error)
    return replies


def differences(dumps: Mapping[str, Contents], limit: int = 10) -> str:
    """The keys on which the named dumps disagree, as text; empty if there are none."""
    first, *others = dumps.values()
    differing = {key for other in others for key in first.keys() | other if first.get(key) != other.get(key)}
    short = reprlib.Repr()
    short.maxlist = short.maxset = short.maxdict = short.maxtuple = 30
    short.maxother = 120
    lines = [f"{len(differing)} keys differ"] if differing else []
    for db, key in sorted(differing)[:limit]:
        lines.append(f"db {db}, key {short.repr(key)}")
        for name, contents in dumps.items():
            entry = contents.get((db, key))
            lines.append(f"  {name}: {short.repr(tuple(entry)) if entry else 'absent'}")
    return "\n".join(lines)


def _read(connection: Any, keys: list[bytes], field_deadlines: bool) -> Iterator[tuple[bytes, Entry]]:
    types = [_text(kind) for kind in pipelined(connection, [("TYPE", key) for key in keys])]
    commands: list[tuple[Any, ...]] = []
    for key, kind in zip(keys, types, strict=True):
        name, *arguments = _READ.get(kind, ("DUMP",))
        commands += [(name, key, *arguments), ("PEXPIRETIME", key)]
    replies = pipelined(connection, commands)
    hashes = {}
    for key, kind, reply, deadline in zip(keys, types, replies[::2], replies[1::2], strict=True):
        if kind == "none" or reply is None or deadline == -2:
            continue
        if isinstance(reply, Exception):
            # The key changed type or moved while it was read. An error equals nothing, so it shows.
            yield key, Entry(kind, reply, None)
            continue
        entry = Entry(kind, _logical(kind, reply), None if deadline == -1 else deadline)
        if kind == "hash" and field_deadlines and entry.value:
            hashes[key] = entry
        else:
            yield key, entry
    commands = [("HPEXPIRETIME", key, "FIELDS", len(e.value), *e.value) for key, e in hashes.items()]
    for (key, entry), deadlines in zip(hashes.items(), pipelined(connection, commands), strict=True):
        if isinstance(deadlines, Exception):
            yield key, Entry("hash", deadlines, None)
            continue
        pairs = zip(entry.value.items(), deadlines, strict=False)
        yield key, entry._replace(value=entry.value | {f: (value, at) for (f, value), at in pairs if at > 0})


def _text(reply: object) -> str:
    return reply.decode() if isinstance(reply, bytes) else repr(reply)


def _pairs(flat: list[Any]) -> dict[bytes, Any]:
    return dict(zip(flat[::2], flat[1::2], strict=True))


def _logical(kind: str, reply: Any) -> Any:
    match kind:
        case "string" if reply.startswith(b"HYLL"):
            return _registers(reply)
        case "set":
            return set(reply)
        case "hash":
            return _pairs(reply)
        case "zset":
            return {member: float(score) for member, score in _pairs(reply).items()}
        case "stream":
            stream = _pairs(reply)
            groups = {
                group[b"name"]: {
                    "last_delivered": group[b"last-delivered-id"],
                    "pending": [pending[0] for pending in group[b"pending"]],
                }
                for group in map(_pairs, stream[b"groups"])
            }
            return {"entries": [tuple(entry) for entry in stream[b"entries"]], "groups": groups}
    return reply


def _registers(value: bytes) -> dict[int, int] | bytes:
    """Equal HyperLogLogs differ in their cached count and in encoding. Other strings stay as they are."""
    encoding, body = value[4:5], iter(value[16:])
    registers: list[int] = []
    if encoding == b"\0" and len(value) == 16 + _HLL_REGISTERS * 6 // 8:
        for low, middle, high in zip(body, body, body, strict=True):
            registers += [(low | middle << 8 | high << 16) >> shift & 63 for shift in (0, 6, 12, 18)]
    elif encoding == b"\1":
        for code in body:
            if len(registers) > _HLL_REGISTERS:
                break
            if code & 0x80:
                registers += [(code >> 2 & 31) + 1] * ((code & 3) + 1)
            else:
                registers += [0] * (((code & 63) << 8 | next(body, 0) if code & 0x40 else code) + 1)
    if len(registers) != _HLL_REGISTERS:
        return value
    return {index: rank for index, rank in enumerate(registers) if rank}
