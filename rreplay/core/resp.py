"""Commands as Redis spells them on the wire."""

import re
from collections.abc import Iterable
from functools import partial

import hiredis

MOST_ARGUMENTS = 19
LONGEST_ARGUMENT = 999

_MORE = object()
_FEED_BYTES = 16 * 1024  # hiredis moves its whole buffer after each kilobyte that it parses

new_reader = partial(hiredis.Reader, notEnoughData=_MORE)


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
    except (hiredis.ProtocolError, MemoryError) as error:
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


def _sized(digits: bytes = b"") -> bytes:
    """A pattern cannot count, so it has a branch for each length."""
    branches = [rb"\r\n.{%d}" % int(digits)] if digits else []
    for longer in (digits + b"%d" % digit for digit in range(10) if digits != b"0"):
        if int(longer) <= LONGEST_ARGUMENT:
            branches.append(longer[-1:] + _sized(longer))
    return b"(?:%s)" % b"|".join(branches)


class Recognizer:
    """Steps over short commands of given forms without making objects of their arguments.

    A form is a name, a number of words or None for any, and a word that must come last but one.
    """

    def __init__(self, forms: Iterable[tuple[bytes, int | None, bytes | None]]) -> None:
        argument = rb"(?:\$%s\r\n)" % _sized()
        by_rest: dict[tuple[bytes, bytes], list[bytes]] = {}
        self._names: dict[bytes, bytes] = {}
        for name, length, option in forms:
            ahead = b""
            if length and option:
                ahead = rb"(?=%s{%d}\$%d\r\n%s\r\n)" % (argument, length - 3, len(option), option)
            count = b"%d" % length if length else rb"(?:[2-9]|1\d)"
            by_rest.setdefault((count, ahead), []).append(rb"%d\r\n%s" % (len(name), name))
            for words in [length] if length else range(2, MOST_ARGUMENTS + 1):
                self._names[head(name, words)] = name
        heads = b"|".join(
            rb"%s\r\n\$(?:%s)\r\n%s" % (count, b"|".join(names), ahead)
            for (count, ahead), names in by_rest.items()
        )
        # Each match is a command's head. Only a star shows that a command is whole, so the last is the rest.
        self._findall = re.compile(rb"(\*(?:%s)|.+)(?:%s++(?=\*)|\Z)" % (heads, argument), re.DOTALL).findall

    def leading(self, data: bytes | bytearray, end: int) -> tuple[int, int, frozenset[bytes]]:
        """The bytes, number and names of the known commands at the start, if another begins before `end`."""
        *heads, rest = self._findall(data, 0, end)
        return end - len(rest), len(heads), frozenset(map(self._names.__getitem__, set(heads)))
