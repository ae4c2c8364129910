"""Commands as Redis spells them on the wire."""

from collections.abc import Callable
from functools import partial
from typing import Any

import hiredis
import stringzilla

_MORE = object()
_FEED_BYTES = 16 * 1024  # hiredis moves its whole buffer after each kilobyte that it parses

new_reader = partial(hiredis.Reader, notEnoughData=_MORE)
pack: Callable[[tuple[Any, ...]], bytes] = hiredis.pack_command
find: Callable[..., int] = stringzilla.find
"""`bytes.find`, several times as fast on a stream, in which every needle's letters are common."""


def parse(
    data: bytes | bytearray, start: int, end: int, reader: hiredis.Reader | None = None
) -> list[list[bytes]]:
    """The commands that these bytes complete. Raises ValueError if they are not RESP."""
    reader = reader or new_reader()
    commands: list[list[bytes]] = []
    try:
        for at in range(start, end, _FEED_BYTES):
            reader.feed(data, at, min(_FEED_BYTES, end - at))  # type: ignore[arg-type]
            commands += iter(reader.gets, _MORE)
    except (hiredis.ProtocolError, MemoryError, TypeError) as error:  # the last for a map keyed by a list
        raise ValueError(f"not RESP: {error}") from None
    return commands


def end_of_arguments(data: bytearray, count: int, at: int) -> int | None:
    """Where that many arguments end, if they are all here."""
    for _ in range(count):
        line_end = data.find(b"\r\n", at)
        if line_end < 0:
            return None
        at = line_end + int(data[at + 1 : line_end]) + 4
    return at if at <= len(data) else None


def head(name: bytes, length: int) -> bytes:
    """What comes before the first argument of a command with that many words."""
    return b"*%d\r\n$%d\r\n%s\r\n" % (length, len(name), name)
