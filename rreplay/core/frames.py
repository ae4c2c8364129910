"""RREPLAY frames, the unit that rings store and links carry.

A frame is a stretch of one shard's own writes. Its commands are compressed once, at the origin,
in one part per set of target sites, so a relay can cut a frame without opening or renumbering it.
"""

import functools
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any

import anycrc
import msgpack
import msgspec
import zstandard

from rreplay.core import resp

TAG = b"RREPLAY"
VERSION = 1
MAX_PATH = 64
MAX_FRAME_BYTES = 2**31  # Redis's largest value is 512 MB, and a transaction may hold several
SLOTS = 16384

UNDECODABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError, TypeError)
"""What msgspec raises for bad bytes. Some of its versions take a map as a map's key for a TypeError."""

_NAMESPACE = uuid.UUID("6f0c5c0e-5a0b-4d5e-9c1b-7272706c6179")
_PREFIX = TAG + bytes([VERSION])
_HEAD_BYTES = len(_PREFIX) + 4

Origin = str
"""`site/shard/epoch`: one unbroken run of sequence numbers, starting at 1."""

Position = dict[Origin, int]
"""The last sequence number of each origin."""

SlotRanges = tuple[tuple[int, int], ...]
"""Inclusive ranges of hash slots."""

ALL_SLOTS: SlotRanges = ((0, SLOTS - 1),)

Command = list[Any]
"""A name, the key that it writes, and its arguments."""

Run = tuple[int, Sequence[Command]]
"""A database and consecutive commands in it."""


class FrameError(ValueError):
    """Bytes that are not a frame of a known version."""


class Part(msgspec.Struct, array_like=True, frozen=True, gc=False):
    targets: tuple[str, ...] | None  # site names; None is every site
    count: int  # commands
    size: int  # bytes once decompressed
    body: memoryview  # of the frame's encoding, which may be large
    plain: bool = True  # false if a reader must look inside even when nothing is concurrent
    db: int | None = None  # of every command; None if the body is a list of runs
    names: tuple[bytes, ...] = ()  # of its commands, if it has one database
    is_resp: bool = False  # the body is not msgpack, but what Redis streamed


class Frame(msgspec.Struct, array_like=True, frozen=True, gc=False):
    path: tuple[bytes, ...]  # UUIDs of the sites so far, the origin's first
    origin: Origin
    seq: int
    timestamp: int  # microseconds on the hybrid clock
    seen: Position  # how far the other origins had been applied when these writes ran
    slots: SlotRanges  # what the shard owned
    replication_id: str
    start_offset: int
    end_offset: int
    start_db: int
    end_db: int
    parts: tuple[Part, ...]
    recovering: bool = False  # its shard was waiting for a sync, so `seen` may be empty or very old

    @property
    def count(self) -> int:
        return sum(part.count for part in self.parts)


_crc32 = anycrc.Model("CRC32").calc  # as zlib's, but with the processor's help
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Frame).decode
# A table that fits the first-level cache is a quarter faster, and finds nearly as much in a stream.
_FAST = zstandard.ZstdCompressionParameters.from_level(1, hash_log=12, min_match=7)
_compress = zstandard.ZstdCompressor(compression_params=_FAST).compress
_decompress = zstandard.ZstdDecompressor().decompress


@functools.lru_cache(maxsize=1024)
def site_uuid(site: str) -> bytes:
    return uuid.uuid5(_NAMESPACE, site).bytes


def site_of(origin: Origin) -> str:
    return origin.partition("/")[0]


def shard_of(origin: Origin) -> str:
    """`site/shard`, which stays the same from epoch to epoch."""
    return origin.rpartition("/")[0]


def is_sibling(origin: Origin, other: Origin) -> bool:
    """Whether they are of two shards of one site."""
    return site_of(origin) == site_of(other) and shard_of(origin) != shard_of(other)


def covers(position: Mapping[Origin, int], other: Mapping[Origin, int]) -> bool:
    return all(position.get(origin, 0) >= seq for origin, seq in other.items())


def encode_frame(frame: Frame) -> bytes:
    packed = _encode(frame)
    return b"".join((_PREFIX, _crc32(packed).to_bytes(4), packed))


def decode_frame(data: bytes | memoryview) -> Frame:
    view = memoryview(data)
    if view[: len(TAG)] != TAG or len(view) < _HEAD_BYTES:
        raise FrameError("not an RREPLAY frame")
    if view[len(TAG)] != VERSION:
        raise FrameError(f"frame version {view[len(TAG)]} is unknown; this agent reads version {VERSION}")
    packed = view[_HEAD_BYTES:]
    if _crc32(packed).to_bytes(4) != view[len(_PREFIX) : _HEAD_BYTES]:
        raise FrameError("frame checksum does not match")
    try:
        frame = _decode(packed)
    except UNDECODABLE as error:
        raise FrameError(f"malformed frame: {error}") from error
    if len(frame.path) > MAX_PATH:
        raise FrameError(f"frame passed more than {MAX_PATH} sites")
    if not all(part.size >= 0 for part in frame.parts) or unpacked_size(frame) > MAX_FRAME_BYTES:
        raise FrameError(f"frame unpacks to more than {MAX_FRAME_BYTES} bytes")
    return frame


def unpacked_size(frame: Frame) -> int:
    return sum(part.size for part in frame.parts)


def visit(frame: Frame, site: bytes) -> Frame | None:
    """The frame with this site's UUID added, or None if it has been here: that is a loop."""
    if site in frame.path:
        return None
    return msgspec.structs.replace(frame, path=(*frame.path, site))


def pack_part(
    runs: list[Run], targets: tuple[str, ...] | None = None, plain: bool = True, names: Iterable[bytes] = ()
) -> Part:
    """`names` are those of the commands, if the caller has them."""
    db = runs[0][0] if len(runs) == 1 else None
    names = () if db is None else sorted(names or set(map(itemgetter(0), runs[0][1])))
    packed = encode_commands(runs if db is None else runs[0][1])
    size, body = len(packed), _compress(packed)
    del packed
    return Part(
        targets, sum(len(run[1]) for run in runs), size, _compact(body, size), plain, db, tuple(names)
    )


def resp_part(db: int, data: memoryview, count: int, names: frozenset[bytes]) -> Part:
    return Part(
        None, count, len(data), _compact(_compress(data), len(data)), True, db, tuple(sorted(names)), True
    )


def _compact(body: bytes, size: int) -> memoryview:
    """The compressor's result holds on to a buffer as large as its input."""
    return memoryview(bytes(memoryview(body)) if len(body) < 0.9 * size else body)


def unpack_part(part: Part) -> list[Run]:
    content = decode_commands(decompressed(part), part.is_resp)
    return content if part.db is None else [(part.db, content)]


def runs_of(frame: Frame) -> Iterator[Run]:
    """One part is unpacked at a time."""
    return (run for part in frame.parts for run in unpack_part(part))


def decompressed(part: Part) -> bytes:
    try:
        if zstandard.frame_content_size(part.body) != part.size:
            raise FrameError("frame part is not of its stated size")
        return _decompress(part.body)
    except zstandard.ZstdError as error:
        raise FrameError(f"frame part does not unpack: {error}") from error


def encode_commands(content: Sequence[Command] | list[Run]) -> memoryview:
    # Redis's cmsgpack rejects the bin type, so bytes travel as str everywhere.
    packer = msgpack.Packer(use_bin_type=False, autoreset=False, buf_size=1024)
    packer.pack(content)
    return memoryview(packer.getbuffer())


def decode_commands(data: bytes | bytearray, is_resp: bool) -> list[Any]:
    try:
        return resp.parse(data, 0, len(data)) if is_resp else msgpack.unpackb(data, raw=True)
    except ValueError as error:
        raise FrameError(f"frame part does not unpack: {error}") from error
