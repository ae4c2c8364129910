"""Redis's replication stream, cut into chunks of local writes and the echoes between them.

Every cut depends only on the bytes, never on how they were read, so any agent that starts from a
cut makes the same later ones.
"""

from collections.abc import Iterator
from typing import NamedTuple

import msgpack

from rreplay.core import resp
from rreplay.core.effects import names_of
from rreplay.core.frames import Command, shard_of
from rreplay.core.seals import KEY_BYTES, KEY_PREFIX, NONCE_BYTES, Seal, decode_seal
from rreplay.errors import UserError

CHUNK_BYTES = 128 * 1024

_OPENING = b"*4\r\n$4\r\nhset\r\n$%d\r\n%s" % (KEY_BYTES, KEY_PREFIX)
_CLOSING = b"*8\r\n$4\r\nhset\r\n$%d\r\n%s\r\n$3\r\nend\r\n$%d\r\n%s\r\n"
# The agent spells its own deletes in lower case, so these are Redis's.
_EXPIRIES = (b"*2\r\n$3\r\nDEL\r\n", b"*2\r\n$6\r\nUNLINK\r\n")
_BRACKETS = {b"MULTI": True, b"EXEC": False}


class StreamError(UserError):
    """Bytes that no Redis would stream."""


class Commands(NamedTuple):
    commands: list[Command]
    names: frozenset[bytes]
    data: bytearray  # that was read, which may begin or end inside a command


class Cut(NamedTuple):
    offset: int


class Echo(NamedTuple):
    seal: Seal
    time_ms: int  # by Redis's clock
    notes: list[tuple[int, Command]]  # what the batch adds to the stretch that it sealed, with its database
    expired: list[tuple[int, bytes]]  # keys that Redis expired while the batch ran
    offset: int


Event = Commands | Cut | Echo


def _expired_in(echo: bytearray, end: int) -> list[tuple[int, bytes]]:
    first = resp.find(echo, b"*2\r\n$", 0, end)
    if first < 0 or all(resp.find(echo, pattern, first, end) < 0 for pattern in _EXPIRIES):
        return []
    db, expired = 0, []
    for command in resp.parse(echo, 0, end):
        if command[0] == b"SELECT":
            db = int(command[1])
        elif command[0] in (b"DEL", b"UNLINK"):
            expired.append((db, command[1]))
    return expired


class StreamReader:
    def __init__(self, offset: int, shard: str | None = None) -> None:
        """A migration may relay the markers of another shard than `shard`, and those open no echo."""
        self._shard = shard
        self.offset = offset  # of the first byte that is not yet parsed
        self._buffer = bytearray()
        self._reader = resp.new_reader()
        self._cut_at = offset + CHUNK_BYTES
        self._in_transaction = False
        self._seal: Seal | None = None
        self._closing = b""
        self._searched = 0

    def feed(self, data: bytes | memoryview) -> Iterator[Event]:
        self._buffer += data
        while self._buffer:
            before = self.offset
            yield from self._read_echo(self._seal) if self._seal else self._read_writes()
            if self.offset == before:
                return

    def _consume(self, size: int) -> None:
        del self._buffer[:size]
        self.offset += size

    def _read_writes(self) -> Iterator[Event]:
        buffer = self._buffer
        # With nothing half read, a star can only start a command.
        if buffer[0] == ord("*") and not self._reader.has_data():
            if self.offset >= self._cut_at and not self._in_transaction:
                self._cut_at = self.offset + CHUNK_BYTES
                self._reader = resp.new_reader()  # the old one keeps a buffer as large as its last value
                yield Cut(self.offset)
            if _OPENING.startswith(buffer[: len(_OPENING)]) and self._open_echo():
                return
        end = self._next_stop()
        commands = resp.parse(buffer, 0, end, self._reader)
        names = names_of(commands)
        if not names.isdisjoint(_BRACKETS):
            self._in_transaction = next(_BRACKETS[c[0]] for c in reversed(commands) if c[0] in _BRACKETS)
        data = buffer[:end]
        self._consume(end)
        yield Commands(commands, names, data)

    def _next_stop(self) -> int:
        """The next place that may be a cut or an opening marker."""
        buffer = self._buffer
        end = buffer.find(b"*", max(1, self._cut_at - self.offset))
        end = len(buffer) if end < 0 else end
        opening = resp.find(buffer, _OPENING, 1, end + len(_OPENING))
        if opening >= 0:
            return min(end, opening)
        last = buffer.rfind(b"*", max(1, len(buffer) - len(_OPENING)))
        return min(end, last) if last > 0 and _OPENING.startswith(buffer[last:]) else end

    def _open_echo(self) -> bool:
        """False if this is some other write to an own key. True also while more bytes are needed."""
        end = resp.end_of_arguments(self._buffer, 4, len(b"*4\r\n"))
        if end is None:
            return True
        [(_, key, field, value)] = resp.parse(self._buffer, 0, end)
        if field != b"seal":
            return False
        seal = decode_seal(value)
        if self._shard not in (None, shard_of(seal.origin)):
            return False
        self._seal = seal
        self._closing = _CLOSING % (KEY_BYTES, key, NONCE_BYTES, self._seal.nonce)
        self._searched = 0
        self._consume(end)
        return True

    def _read_echo(self, seal: Seal) -> Iterator[Event]:
        buffer = self._buffer
        start = resp.find(buffer, self._closing, self._searched)
        self._searched = start if start >= 0 else max(0, len(buffer) - len(self._closing))
        end = resp.end_of_arguments(buffer, 4, start + len(self._closing)) if start >= 0 else None
        if end is None:
            return
        [(*_, time_ms, _, notes)] = resp.parse(buffer, start, end)
        expired = _expired_in(buffer, start)
        self._consume(end)
        self._seal, self._in_transaction, self._cut_at = None, False, self.offset + CHUNK_BYTES
        yield Echo(seal, int(time_ms), msgpack.unpackb(notes, raw=True), expired, self.offset)
