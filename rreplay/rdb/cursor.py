"""The RDB's lengths and strings, read from bytes that may end too early.

A read past the end raises `Incomplete` and notes in `need` how long the data must be for another try. No
declared length is allocated before the bytes that back it have arrived.
"""

from collections.abc import Callable, Generator
from typing import TypeVar

import anycrc
import lzf

from rreplay.rdb.errors import RdbError, damaged

T = TypeVar("T")

# Twice what Redis accepts by default in one argument.
MAX_STRING_BYTES = 1 << 30
MAX_ELEMENTS = 1 << 40
# LZF's longest back reference turns 3 bytes into 264.
_MAX_LZF_RATIO = 88
_INT8, _INT32, _LZF = 0xC0, 0xC2, 0xC3

crc64: Callable[..., int] = anycrc.Model("CRC64-REDIS").calc


class Incomplete(Exception):
    """The data ends inside the item being read."""


class Cursor:
    """`whole` says that no more data will come. `expansion` sums the bytes that decompression added."""

    __slots__ = ("data", "expansion", "need", "position", "whole")

    def __init__(self, data: bytes, position: int = 0, *, whole: bool = False) -> None:
        self.data = data
        self.position = position
        self.whole = whole
        self.need = 0
        self.expansion = 0

    def skip(self, size: int) -> None:
        end = self.position + size
        if end > len(self.data):
            self.need = end
            raise Incomplete
        self.position = end

    def take(self, size: int) -> bytes:
        start = self.position
        self.skip(size)
        return self.data[start : start + size]

    def peek(self) -> int:
        try:
            return self.data[self.position]
        except IndexError:
            self.need = self.position + 1
            raise Incomplete from None

    def byte(self) -> int:
        value = self.peek()
        self.position += 1
        return value

    def int64(self) -> int:
        return int.from_bytes(self.take(8), "little", signed=True)

    def number(self) -> int:
        """An unsigned integer in the RDB's length encoding."""
        first = self.peek()
        self.position += 1
        if first < 0x40:
            return first
        if first < 0x80:
            return (first & 0x3F) << 8 | self.byte()
        if first > 0x81:
            raise damaged(f"a length starts with byte {first}")
        return int.from_bytes(self.take(4 if first == 0x80 else 8), "big")

    def count(self) -> int:
        count = self.number()
        if count > MAX_ELEMENTS:
            raise damaged(f"a count of {count} elements")
        return count

    def string_size(self) -> int:
        size = self.number()
        if size > MAX_STRING_BYTES:
            raise RdbError(f"a string of {size} bytes is over the limit of 1 GiB; split it or filter the key")
        return size

    def string(self) -> bytes:
        first = self.peek()
        if first < 0x40:
            start = self.position + 1
            end = start + first
            if end > len(self.data):
                self.need = end
                raise Incomplete
            self.position = end
            return self.data[start:end]
        if _INT8 <= first <= _INT32:
            self.position += 1
            return b"%d" % int.from_bytes(self.take(1 << (first & 3)), "little", signed=True)
        if first != _LZF:
            return self.take(self.string_size())
        self.position += 1
        packed_size, size = self.string_size(), self.string_size()
        value = decompress(self.take(packed_size), size)
        self.expansion += max(size - packed_size, 0)
        return value

    def plain_size(self) -> int:
        """The length of the next string once decompressed, or 0 for an integer. The cursor stays."""
        start = self.position
        first = self.peek()
        if _INT8 <= first <= _INT32:
            return 0
        if first == _LZF:
            self.position += 1
            self.string_size()
        size = self.string_size()
        self.position = start
        return size

    def skip_string(self) -> None:
        first = self.peek()
        if _INT8 <= first <= _INT32:
            self.skip(1 + (1 << (first & 3)))
        elif first == _LZF:
            self.position += 1
            packed_size, size = self.string_size(), self.string_size()
            self.skip(packed_size)
            self.expansion += max(size - packed_size, 0)
        else:
            self.skip(self.string_size())

    def wait(self, read: Callable[["Cursor"], T]) -> Generator[None, None, T]:
        """Run `read`, pausing while data is missing. During a pause, what precedes `position` may go."""
        while True:
            start, expansion = self.position, self.expansion
            try:
                return read(self)
            except Incomplete:
                self.position, self.expansion = start, expansion
            yield None


def decompress(packed: bytes, size: int) -> bytes:
    if not 0 < size <= len(packed) * _MAX_LZF_RATIO:
        raise damaged(f"{len(packed)} compressed bytes cannot hold {size}")
    try:
        plain: bytes | None = lzf.decompress(packed, size)
    except ValueError:
        plain = None
    if plain is None or len(plain) != size:
        raise damaged("a compressed string does not decompress")
    return plain


def encode_number(number: int) -> bytes:
    if number < 0x40:
        return bytes([number])
    if number < 0x4000:
        return (0x4000 | number).to_bytes(2, "big")
    if number < 1 << 32:
        return b"\x80" + number.to_bytes(4, "big")
    return b"\x81" + number.to_bytes(8, "big")


def encode_string(value: bytes) -> bytes:
    return encode_number(len(value)) + value
