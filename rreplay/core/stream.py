"""Redis's replication stream, cut into chunks of local writes and the echoes between them.

Every cut depends only on the bytes, never on how they were read, so any agent that starts from a
cut makes the same later ones.
"""

from collections.abc import Iterator
from functools import partial
from operator import itemgetter
from typing import NamedTuple

import hiredis
import msgpack

from rreplay.core.frames import Command, shard_of
from rreplay.core.seals import KEY_BYTES, KEY_PREFIX, NONCE_BYTES, Seal, decode_seal
from rreplay.errors import UserError

CHUNK_BYTES = 128 * 1024

_FEED_BYTES = 16 * 1024  # hiredis moves its whole buffer after each kilobyte that it parses
_OPENING = b"*4\r\n$4\r\nhset\r\n$%d\r\n%s" % (KEY_BYTES, KEY_PREFIX)
_CLOSING = b"*8\r\n$4\r\nhset\r\n$%d\r\n%s\r\n$3\r\nend\r\n$%d\r\n%s\r\n"
# The agent spells its own deletes in lower case, so these are Redis's.
_EXPIRIES = (b"*2\r\n$3\r\nDEL\r\n", b"*2\r\n$6\r\nUNLINK\r\n")
_BRACKETS = {b"MULTI": True, b"EXEC": False}


_MORE = object()
_new_reader = partial(hiredis.Reader, notEnoughData=_MORE)


class StreamError(UserError):
    """Bytes that no Redis would stream."""


class Commands(NamedTuple):
    commands: list[Command]
    offset: int  # how far the stream has been read


class Cut(NamedTuple):
    offset: int


class Echo(NamedTuple):
    seal: Seal
    time_ms: int  # by Redis's clock
    notes: list[tuple[int, Command]]  # what the batch adds to the stretch that it sealed, with its database
    expired: list[tuple[int, bytes]]  # keys that Redis expired while the batch ran
    offset: int


Event = Commands | Cut | Echo


def _parse(reader: hiredis.Reader, data: bytearray, start: int, end: int) -> list[Command]:
    commands: list[Command] = []
    try:
        for at in range(start, end, _FEED_BYTES):
            reader.feed(data, at, min(_FEED_BYTES, end - at))  # type: ignore[arg-type]
            commands += iter(reader.gets, _MORE)
    except (hiredis.ProtocolError, MemoryError) as error:
        raise StreamError(f"the replication stream is not RESP: {error}") from None
    return commands


def parse_commands(data: bytes) -> list[Command]:
    return _parse(_new_reader(), bytearray(data), 0, len(data))


def _expired_in(echo: bytearray, end: int) -> list[tuple[int, bytes]]:
    if all(echo.find(pattern, 0, end) < 0 for pattern in _EXPIRIES):
        return []
    db, expired = 0, []
    for command in _parse(_new_reader(), echo, 0, end):
        if command[0] == b"SELECT":
            db = int(command[1])
        elif command[0] in (b"DEL", b"UNLINK"):
            expired.append((db, command[1]))
    return expired


def _marker_end(data: bytearray, arguments: int, at: int) -> int | None:
    """Where that many arguments end, if they are all here."""
    for _ in range(arguments):
        line_end = data.find(b"\r\n", at)
        if line_end < 0:
            return None
        at = line_end + int(data[at + 1 : line_end]) + 4
    return at if at <= len(data) else None


class StreamReader:
    def __init__(self, offset: int, shard: str | None = None) -> None:
        """A migration may relay the markers of another shard than `shard`, and those open no echo."""
        self._shard = shard
        self.offset = offset  # of the first byte that is not yet parsed
        self._buffer = bytearray()
        self._reader = _new_reader()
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
                self._reader = _new_reader()  # the old one keeps a buffer as large as its last value
                yield Cut(self.offset)
            if _OPENING.startswith(buffer[: len(_OPENING)]) and self._open_echo():
                return
        end = self._next_stop()
        commands = _parse(self._reader, buffer, 0, end)
        if last := next(filter(_BRACKETS.__contains__, map(itemgetter(0), reversed(commands))), None):
            self._in_transaction = _BRACKETS[last]
        self._consume(end)
        yield Commands(commands, self.offset)

    def _next_stop(self) -> int:
        """The next place that may be a cut or an opening marker."""
        buffer = self._buffer
        end = buffer.find(b"*", max(1, self._cut_at - self.offset))
        end = len(buffer) if end < 0 else end
        opening = buffer.find(_OPENING, 1, end + len(_OPENING))
        if opening >= 0:
            return min(end, opening)
        last = buffer.rfind(b"*", max(1, len(buffer) - len(_OPENING)))
        return min(end, last) if last > 0 and _OPENING.startswith(buffer[last:]) else end

    def _open_echo(self) -> bool:
        """False if this is some other write to an own key. True also while more bytes are needed."""
        end = _marker_end(self._buffer, 4, len(b"*4\r\n"))
        if end is None:
            return True
        [(_, key, field, value)] = _parse(_new_reader(), self._buffer, 0, end)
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
        start = buffer.find(self._closing, self._searched)
        self._searched = start if start >= 0 else max(0, len(buffer) - len(self._closing))
        end = _marker_end(buffer, 4, start + len(self._closing)) if start >= 0 else None
        if end is None:
            return
        [(*_, time_ms, _, notes)] = _parse(_new_reader(), buffer, start, end)
        expired = _expired_in(buffer, start)
        self._consume(end)
        self._seal, self._in_transaction, self._cut_at = None, False, self.offset + CHUNK_BYTES
        yield Echo(seal, int(time_ms), msgpack.unpackb(notes, raw=True), expired, self.offset)
