"""An image's contents as they go over a link: some steps of it at a time, compressed."""

import asyncio
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec
import zstandard

from rreplay.rdb import Keys, RdbError
from rreplay.repair.image import Content, Image
from rreplay.repair.scope import Listed, Scope

_PARCEL_BYTES = 400 * 1024  # it becomes one batch, which holds the receiver's Redis for some 10 ms
_PARCELS_PER_SECOND = 8  # at least, under a rate limit
_AHEAD_BYTES = 24 * 1024 * 1024
_ARRIVAL_S = 0.002

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(list[Content]).decode
_compress = zstandard.ZstdCompressor(level=1).compress
_decompress = zstandard.ZstdDecompressor().decompress


class Parcel(NamedTuple):
    steps: int  # so far; a reader resumes from them
    read: int  # bytes of the image so far
    body: bytes


def unpack_contents(body: bytes) -> list[Content]:
    """Neighbouring keys come as one item, which makes one batch."""
    contents: list[Content] = []
    for content in _decode(_decompress(body)):
        last = contents[-1] if contents else None
        if isinstance(content, Keys) and isinstance(last, Keys) and last.db == content.db:
            last.strings += content.strings
            last.bodies += content.bodies
        else:
            contents.append(content)
    return contents


class Parcels:
    """Yields None between parcels, so that the caller can pause."""

    def __init__(
        self, image: Image, sieves: Sequence[Scope | Listed], now_ms: int, done: int, bytes_per_s: int | None
    ) -> None:
        self._image, self._read = image, 0
        self._size = min(_PARCEL_BYTES, bytes_per_s // _PARCELS_PER_SECOND) if bytes_per_s else _PARCEL_BYTES
        self._ready: deque[Parcel] = deque()
        self._error: RdbError | None = None
        self._rest = self._make(image.contents(sieves, now_ms), done)

    def __iter__(self) -> Iterator[Parcel | None]:
        while self._ready:
            yield self._ready.popleft()
        if self._error:
            raise self._error
        yield from self._rest

    async def make_ahead(self) -> None:
        """Work for while the image arrives. Nothing may be sent until its checksum has been checked."""
        held = 0
        try:
            while held < _AHEAD_BYTES and not self._image.complete:
                if not self._image.has_step_after(self._read):
                    await asyncio.sleep(_ARRIVAL_S)
                    continue
                if parcel := next(self._rest):
                    self._ready.append(parcel)
                    held += len(parcel.body)
                await asyncio.sleep(0)
        except RdbError as error:
            self._error = error

    def _make(self, steps: Iterator[tuple[int, list[Content]]], done: int) -> Iterator[Parcel | None]:
        packed: list[msgspec.Raw] = []
        for step, (read, contents) in enumerate(steps, 1):
            self._read = read
            packed += (msgspec.Raw(_encode(content)) for content in contents if step > done)
            is_last = self._image.complete and self._read == self._image.size
            if step > done and (is_last or sum(map(len, packed)) > self._size):
                body, packed = _compress(_encode(packed)), []
                yield Parcel(step, self._read, body)
            else:
                yield None
