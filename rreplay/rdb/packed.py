"""Decoders for the encodings that hold many elements in one string. Integers come out as their text."""

import struct

from rreplay.rdb.errors import damaged

_END = 0xFF
_UNCOUNTED = 0xFFFF
_SMALL_INTEGERS = [b"%d" % number for number in range(1 << 12)]
# struct has no 24-bit integer, so that one is read with the byte before it, which is then shifted out.
_LISTPACK_INTEGERS = {
    0xF1: (struct.Struct("<xh").unpack_from, 0, 4),
    0xF2: (struct.Struct("<i").unpack_from, 8, 5),
    0xF3: (struct.Struct("<xi").unpack_from, 0, 6),
    0xF4: (struct.Struct("<xq").unpack_from, 0, 10),
}
_ZIPLIST_INTEGER_BYTES = {0xC0: 2, 0xD0: 4, 0xE0: 8, 0xF0: 3, 0xFE: 1}
_INTSET_CODES = {2: "h", 4: "i", 8: "q"}
_LISTPACK_HEADER = struct.Struct("<IH").unpack_from


def listpack(data: bytes) -> list[bytes]:
    items: list[bytes] = []
    at = 6
    try:
        size, count = _LISTPACK_HEADER(data)
        # Each entry ends with its own length, for walking backwards, which is stepped over.
        while True:
            first = data[at]
            if first < 0x80:
                items.append(_SMALL_INTEGERS[first])
                at += 2
            elif first < 0xC0:
                end = at + first - 0x7F
                items.append(data[at + 1 : end])
                at = end + 1
            elif first == _END:
                break
            elif first < 0xE0:
                number = (first & 0x1F) << 8 | data[at + 1]
                items.append(_SMALL_INTEGERS[number] if number < 0x1000 else b"%d" % (number - 0x2000))
                at += 3
            elif first > 0xF0:
                unpack, shift, entry_bytes = _LISTPACK_INTEGERS[first]
                items.append(b"%d" % (unpack(data, at)[0] >> shift))
                at += entry_bytes
            else:
                if first == 0xF0:
                    start, length = at + 5, int.from_bytes(data[at + 1 : at + 5], "little")
                else:
                    start, length = at + 2, (first & 0x0F) << 8 | data[at + 1]
                end = start + length
                items.append(data[start:end])
                at = end + _back_length_bytes(data, end, end - at)
    except (LookupError, struct.error):
        raise damaged("a listpack entry is invalid") from None
    if not at + 1 == size == len(data) or (count != len(items) and count != _UNCOUNTED):
        raise damaged("a listpack does not match its header")
    return items


def _back_length_bytes(data: bytes, at: int, entry_bytes: int) -> int:
    """Seven bits a byte. For lengths of all ones, such as 16,383, some servers write a zero byte first."""
    return (entry_bytes.bit_length() + 6) // 7 + (data[at] == 0)


def ziplist(data: bytes) -> list[bytes]:
    items: list[bytes] = []
    at = 10
    try:
        size, _, count = struct.unpack_from("<IIH", data)
        while data[at] != _END:
            at += 5 if data[at] == 0xFE else 1
            first = data[at]
            at += 1
            if 0xF1 <= first <= 0xFD:
                items.append(_SMALL_INTEGERS[first - 0xF1])
                continue
            if first >= 0xC0:
                length = _ZIPLIST_INTEGER_BYTES[first]
                items.append(b"%d" % int.from_bytes(data[at : at + length], "little", signed=True))
            else:
                if first < 0x40:
                    length = first
                elif first < 0x80:
                    at, length = at + 1, (first & 0x3F) << 8 | data[at]
                else:
                    at, length = at + 4, int.from_bytes(data[at : at + 4], "big")
                items.append(data[at : at + length])
            at += length
    except (LookupError, struct.error):
        raise damaged("a ziplist entry is invalid") from None
    if not at + 1 == size == len(data) or count not in (len(items), _UNCOUNTED):
        raise damaged("a ziplist does not match its header")
    return items


def zipmap(data: bytes) -> list[bytes]:
    items: list[bytes] = []
    at = 1
    try:
        while data[at] != _END:
            length = data[at]
            at += 1
            if length == 0xFE:
                at, length = at + 4, int.from_bytes(data[at : at + 4], "little")
            spare = 0
            if len(items) % 2:
                at, spare = at + 1, data[at]
            items.append(data[at : at + length])
            at += length + spare
    except IndexError:
        raise damaged("a zipmap entry is invalid") from None
    return items


def intset(data: bytes) -> list[bytes]:
    try:
        width, count = struct.unpack_from("<II", data)
        return [b"%d" % number for number in struct.unpack(f"<8x{count}{_INTSET_CODES[width]}", data)]
    except (KeyError, struct.error):
        raise damaged("an intset does not match its header") from None


def integer(text: bytes) -> int:
    try:
        number = int(text)
    except ValueError:
        raise damaged("text where an integer belongs") from None
    if not -(1 << 63) <= number < 1 << 63:
        raise damaged("an integer of over 64 bits")
    return number


def scores(texts: list[bytes]) -> list[float]:
    try:
        return list(map(float, texts))
    except ValueError:
        raise damaged("a score is not a number") from None


def columns(items: list[bytes], width: int) -> list[list[bytes]]:
    if len(items) % width:
        raise damaged("the last element is not whole")
    return [items[column::width] for column in range(width)]
