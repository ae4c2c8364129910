"""Logical digests: 8 bytes that depend on a value, not on its encoding, its server or how it was cut.

Elements with no order are hashed one by one and summed; ordered ones go through a running hash. Sites
compare these digests, so a change here is a change of protocol. They detect accidents, not forgeries.
"""

import binascii
import struct
from typing import assert_never

from xxhash import xxh3_64, xxh3_64_digest
from xxhash import xxh3_64_intdigest as _hash

from rreplay.rdb import parts
from rreplay.rdb.parts import MASK_64

_DOUBLE = struct.Struct("<d").pack
_FINAL = struct.Struct(">Q").pack

_HLL_MAGIC = b"HYLL"
_HLL_HEADER_BYTES, _HLL_REGISTERS = 16, 16384
_HLL_DENSE_BYTES = _HLL_REGISTERS * 6 // 8
_FROM_BASE64 = bytes.maketrans(
    b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/", bytes(range(64))
)


def string_digest(value: bytes) -> bytes:
    if value[:4] == _HLL_MAGIC and (registers := _hll_registers(value)):
        return xxh3_64_digest(registers, _hash(_HLL_MAGIC))
    return xxh3_64_digest(value)


def _hll_registers(value: bytes) -> bytes | None:
    """One byte a register, or None for a string that is no HyperLogLog."""
    encoding, body = value[4:8], value[_HLL_HEADER_BYTES:]
    if encoding == b"\0\0\0\0" and len(body) == _HLL_DENSE_BYTES:
        # Registers are 6 bits from the low end, which is base64 read backwards.
        return binascii.b2a_base64(body[::-1], newline=False).translate(_FROM_BASE64)[::-1]
    if encoding != b"\1\0\0\0" or len(body) > 2 * _HLL_REGISTERS:
        return None
    registers = bytearray()
    opcodes = iter(body)
    for opcode in opcodes:
        if opcode & 0x80:
            registers += bytes([(opcode >> 2 & 0x1F) + 1]) * ((opcode & 3) + 1)
        elif opcode & 0x40:
            registers += bytes(((opcode & 0x3F) << 8 | next(opcodes, _HLL_REGISTERS)) + 1)
        else:
            registers += bytes(opcode + 1)
        if len(registers) > _HLL_REGISTERS:
            return None
    return bytes(registers) if len(registers) == _HLL_REGISTERS else None


def set_sum(members: list[bytes]) -> int:
    return sum(map(_hash, members))


def hash_sum(fields: list[bytes], values: list[bytes]) -> int:
    return sum(map(_hash, values, map(_hash, fields)))


def zset_sum(members: list[bytes], scores: list[float]) -> int:
    # Adding zero turns -0.0, which listpacks do not keep, into 0.0.
    if 0.0 in scores:
        scores = [score + 0.0 for score in scores]
    return sum(map(_hash, map(_DOUBLE, scores), map(_hash, members)))


def in_order(items: list[bytes]) -> bytes:
    return b"".join(map(xxh3_64_digest, items))


_TYPE_SEEDS = {
    name: _hash(name.encode()) for name in ("list", "set", "zset", "hash", "stream", "array", "module")
}


def collection_digest(type_name: str, total: int, ordered: bytes = b"") -> bytes:
    """The same as `Digest` gives, for a collection that is all at hand."""
    return _FINAL((total + _hash(ordered, _TYPE_SEEDS[type_name])) & MASK_64)


def _record(*items: bytes) -> int:
    return _hash(in_order(list(items)))


class Digest:
    """The digest of one value, from its parts in the order that they were read."""

    def __init__(self, type_name: str) -> None:
        self._type_name = type_name
        self._total = 0
        self._ordered = xxh3_64(seed=0 if type_name == "string" else _TYPE_SEEDS[type_name])
        self._only_bytes: bytes | None = None
        self._first = True

    def add(self, part: parts.Part) -> None:
        match part:
            case parts.StringBytes(data) | parts.ModuleBytes(data):
                # A HyperLogLog always fits in one part.
                self._only_bytes = data if self._first else None
                self._ordered.update(data)
            case parts.ListElements(elements):
                self._ordered.update(in_order(elements))
            case parts.SetMembers(members):
                self._total += set_sum(members)
            case parts.ZsetMembers(members, scores):
                self._total += zset_sum(members, scores)
            case parts.HashFields(fields, values, deadlines_ms):
                self._total += hash_sum(fields, values)
                for field, deadline_ms in zip(fields, deadlines_ms, strict=False):
                    if deadline_ms:
                        self._total += _record(b"deadline", field, b"%d" % deadline_ms)
            case parts.ArrayElements(indexes, values):
                self._total += hash_sum([b"%d" % index for index in indexes], values)
            case parts.ArrayCursor(last_inserted):
                self._total += _record(b"cursor", b"%d" % last_inserted)
            case parts.StreamNode():
                for entry_id, pairs in part.entries():
                    self._ordered.update(entry_id + xxh3_64_digest(in_order(pairs)))
            case parts.StreamEnd(last_id):
                self._total += _record(b"last", last_id)
            case parts.StreamGroup(name, last_delivered_id):
                self._total += _record(b"group", name, last_delivered_id)
            case parts.StreamPending(group, consumer, entries):
                owner = (
                    _record(b"released", group) if consumer is None else _record(b"owned", group, consumer)
                )
                self._total += sum(_hash(entry[0], owner) for entry in entries)
            case parts.StreamStart() | parts.StreamConsumer():
                pass
            case _:
                assert_never(part)
        self._first = False

    def digest(self) -> bytes:
        if self._type_name != "string":
            return _FINAL((self._total + self._ordered.intdigest()) & MASK_64)
        return self._ordered.digest() if self._only_bytes is None else string_digest(self._only_bytes)
