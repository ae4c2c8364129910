"""An image is a shard's RDB. It goes to disk as fast as Redis sends it, so no reader can make Redis wait."""

import asyncio
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from itertools import chain, count, takewhile
from pathlib import Path
from typing import Self

from xxhash import xxh3_64_intdigest

from rreplay import rdb
from rreplay.rdb.cursor import crc64
from rreplay.repair.scope import Entry, Listed, Scope
from rreplay.store.connection import Node, RedisError
from rreplay.store.replica import Replica

_READ_BYTES = 96 * 1024
_SILENCE_S = 60.0
_CHECKSUM_BYTES = 8

Content = rdb.Keys | rdb.Piece | rdb.Function
Fingerprints = tuple[int, list[tuple[bytes, int]]]
"""A database, and keys with their fingerprints."""


def fingerprint(db: int, key: bytes, digest: bytes, deadline_ms: int | None) -> int:
    """63 bits of a key's place, name, logical value and deadline."""
    return xxh3_64_intdigest(key + digest, (deadline_ms or 0) ^ db << 48) >> 1


def fingerprints(keys: rdb.Keys) -> list[tuple[bytes, int]]:
    """`fingerprint` of each, in line, since verification spends its time here."""
    seed, version, of_string, of_body = keys.db << 48, keys.rdb_version, rdb.string_digest, rdb.body_digest
    mix = xxh3_64_intdigest
    found = [(key, mix(key + of_string(value), (due or 0) ^ seed) >> 1) for key, value, due in keys.strings]
    try:
        for key, body, due in keys.bodies:
            found.append((key, mix(key + of_body(body, version), (due or 0) ^ seed) >> 1))
    except rdb.RdbError as error:
        raise error.about(key, None) from None
    return found


class Image:
    def __init__(self, directory: Path) -> None:
        self.size = 0
        self.replication_id, self.offset = "", 0  # where in the stream it was taken
        self._file = tempfile.TemporaryFile(dir=directory, buffering=0)  # noqa: SIM115
        self._head = b""
        self._mark: bytes | None = None
        self._length: int | None = None
        self._held = b""  # the last bytes, which may be the checksum and the end mark
        self._checksum = 0
        self.complete = False

    @classmethod
    async def take(cls, node: Node, directory: Path) -> Self:
        image = cls(directory)
        try:
            await image.fetch(node)
        except BaseException:
            image.close()
            raise
        return image

    async def fetch(self, node: Node, on_fork: Callable[[int], None] = lambda _: None) -> None:
        with closing(await Replica.open(node)) as replica:
            dialect = rdb.dialect_of(await replica.info("server"))
            await replica.call("REPLCONF", "rdb-only", 1)
            if dialect.vendor == "valkey":
                with suppress(RedisError):  # unknown before 8.0, which has nothing that needs it
                    await replica.call("REPLCONF", "version", ".".join(map(str, dialect.version)))
            _, self.replication_id, offset = await replica.psync("?", -2)
            self.offset = int(offset)
            on_fork(self.offset)
            await self._receive(replica)

    async def _receive(self, replica: Replica) -> None:
        moved = asyncio.Event()

        def sink(data: bytes) -> None:
            try:
                self.feed(data)
            except (OSError, rdb.RdbError) as error:
                replica.close(error)
            moved.set()

        replica.on_close = moved.set
        replica.pour(sink)
        while not self.complete:
            if replica.error:
                raise replica.error
            moved.clear()
            async with asyncio.timeout(_SILENCE_S):
                await moved.wait()

    def feed(self, data: bytes) -> None:
        """Takes what follows the answer to PSYNC: `$length` or `$EOF:mark`, and the RDB."""
        if self._mark is None:
            line, ended, data = (self._head + data).lstrip(b"\n").partition(b"\r\n")
            self._head = line
            if not ended:
                return
            self._mark, self._length = (line[5:], None) if line[:5] == b"$EOF:" else (b"", int(line[1:]))
        if self.complete:
            return
        data = self._held + data
        if self._length is not None:
            data = data[: self._length - self.size]
        cut = max(0, len(data) - _CHECKSUM_BYTES - len(self._mark))
        self._held = data[cut:]
        self._write(memoryview(data)[:cut])
        if self._held[_CHECKSUM_BYTES:] == self._mark and self._length in (None, self.size + _CHECKSUM_BYTES):
            stored = self._held[:_CHECKSUM_BYTES]
            if int.from_bytes(stored, "little") not in (0, self._checksum):
                raise rdb.RdbError("the RDB's checksum is wrong; check the server's memory and the network")
            self._write(memoryview(stored))
            self.complete = True

    def _write(self, data: memoryview) -> None:
        self._checksum = crc64(data, self._checksum) if data else self._checksum
        self.size += len(data)
        while data:
            data = data[self._file.write(data) :]

    def has_step_after(self, read: int) -> bool:
        """Whether `contents` may go on from there while the image is still arriving."""
        return self.size > read + _READ_BYTES

    def contents(self, sieves: Sequence[Scope | Listed], now_ms: int) -> Iterator[tuple[int, list[Content]]]:
        """What is in scope and not expired, with how far the file is read, always in the same steps."""
        reader = rdb.RdbReader()
        for at in takewhile(lambda at: at < self.size, count(0, _READ_BYTES)):
            if self._file.closed:
                raise ConnectionError("the image was closed")
            for event in reader.feed(os.pread(self._file.fileno(), _READ_BYTES, at)):
                if isinstance(event, Content):
                    yield at, [event] if _narrow(event, sieves, now_ms) else []
            yield min(at + _READ_BYTES, self.size), []
        reader.close()

    def fingerprints(
        self,
        scope: Scope,
        now_ms: int,
        libraries: set[bytes] | None = None,
        wanted: Callable[[bytes], bool] | None = None,
        note: Callable[[rdb.Keys | rdb.Piece], None] | None = None,
    ) -> Iterator[Fingerprints]:
        """Some lists are empty, so that the caller can pause inside a big key."""
        for _, contents in self.contents([scope], now_ms):
            for content in contents:
                if note and not isinstance(content, rdb.Function):
                    note(content)
                if isinstance(content, rdb.Function):
                    if libraries is not None:
                        libraries.add(content.code)
                elif isinstance(content, rdb.Keys):
                    if wanted:
                        content.strings = [entry for entry in content.strings if wanted(entry[0])]
                        content.bodies = [entry for entry in content.bodies if wanted(entry[0])]
                    yield content.db, fingerprints(content)
                elif not wanted or wanted(content.key):
                    if content.first:
                        digest = rdb.Digest(content.type_name)
                    digest.add(content.part)
                    if content.last:
                        db, key = content.db, content.key
                        yield db, [(key, fingerprint(db, key, digest.digest(), content.deadline_ms))]
            yield 0, []

    def payload(self, extent: rdb.Extent) -> tuple[int, Iterator[bytes]]:
        """The size and the bytes of a value's DUMP payload."""
        head, version, end = (
            bytes([extent.type_byte]),
            extent.rdb_version.to_bytes(2, "little"),
            extent.start + extent.size,
        )

        def chunks() -> Iterator[bytes]:
            starts, checksum = range(extent.start, end, _READ_BYTES), 0
            body = (os.pread(self._file.fileno(), min(_READ_BYTES, end - at), at) for at in starts)
            for chunk in chain([head], body, [version]):
                checksum = crc64(chunk, checksum)
                yield chunk
            yield checksum.to_bytes(_CHECKSUM_BYTES, "little")

        return len(head) + extent.size + len(version) + _CHECKSUM_BYTES, chunks()

    def close(self) -> None:
        self._file.close()


def _narrow(content: Content, sieves: Sequence[Scope | Listed], now_ms: int) -> bool:
    if isinstance(content, rdb.Keys):
        content.strings, content.bodies = (
            _sifted(content.db, entries, sieves, now_ms) for entries in (content.strings, content.bodies)
        )
        return bool(content.strings or content.bodies)
    if isinstance(content, rdb.Piece):
        return bool(_sifted(content.db, [(content.key, b"", content.deadline_ms)], sieves, now_ms))
    return True


def _sifted(db: int, entries: list[Entry], sieves: Sequence[Scope | Listed], now_ms: int) -> list[Entry]:
    entries = [entry for entry in entries if entry[2] is None or entry[2] > now_ms]
    for sieve in sieves:
        entries = sieve.select(db, entries)
    return entries
