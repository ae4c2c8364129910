"""One file of a ring: a header, then records of consecutive frames.

The name says where the segment starts, so a ring opens without reading its older files. The header
is a checkpoint, written only after an fsync; records past it may be torn. Record heads carry a
salted checksum, so a scan finds its way past damage and no user's value can pass for a head.
"""

import os
import re
import struct
import zlib
from array import array
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from rreplay.backlog.files import opened
from rreplay.core.frames import TAG, Frame, FrameError, decode_frame
from rreplay.errors import UserError

MAGIC = b"RRRING"
VERSION = 1

_CHECKPOINT = struct.Struct(">6sHQQq")  # magic, version, bytes on disk, last seq, its timestamp
_HEAD = struct.Struct(">IQq")  # frame bytes, seq, timestamp
_CRC_BYTES = 4
HEADER_BYTES = _CHECKPOINT.size + _CRC_BYTES
HEAD_BYTES = _HEAD.size + _CRC_BYTES

_NAME = re.compile(r"(\d{20})-(\d{20})-([0-9a-f]{8})\.seg")
_MARK_SPACING_BYTES = 64 * 1024
_SEARCH_BYTES = 1024 * 1024
_MAX_CURSORS = 16
_MAX_PASSED = 64


class Record(NamedTuple):
    position: int  # of its head, in the file
    length: int  # of the encoded frame
    seq: int
    timestamp: int

    @property
    def end(self) -> int:
        return self.position + HEAD_BYTES + self.length


class Stored(NamedTuple):
    frame: Frame
    encoded: bytes


def read_frame(descriptor: int, record: Record) -> Stored | None:
    encoded = os.pread(descriptor, record.length, record.position + HEAD_BYTES)
    try:
        return Stored(decode_frame(encoded), encoded)
    except FrameError:
        return None


def write_checkpoint(descriptor: int, header: bytes) -> None:
    """Make the records durable, then say so in the header. Closes the descriptor."""
    try:
        os.fsync(descriptor)
        os.pwrite(descriptor, header, 0)
    finally:
        os.close(descriptor)


def _signed(fields: bytes, salt: int = 0) -> bytes:
    return fields + zlib.crc32(fields, salt).to_bytes(_CRC_BYTES)


class Segment:
    def __init__(self, directory: Path, first: int, offset: int, salt: int) -> None:
        self.path = directory / f"{first:020}-{offset:020}-{salt:08x}.seg"
        self.first = first
        self.last = first - 1
        self.offset = offset  # bytes of records that the ring took before this segment
        self.salt = salt  # the same for all segments between two gaps
        self.size = HEADER_BYTES
        self.last_timestamp: int | None = None
        self._first_timestamp: int | None = None
        self._mark_seqs = array("Q", [first])
        self._mark_positions = array("Q", [HEADER_BYTES])
        self._cursors: dict[int, int] = {}  # where each sequential reader goes on
        self._passed: dict[int, int] = {}  # by the last scan, for a reader that goes backwards

    @classmethod
    def named(cls, directory: Path, name: str) -> "Segment | None":
        match = _NAME.fullmatch(name)
        return cls(directory, int(match[1]), int(match[2]), int(match[3], 16)) if match else None

    @property
    def empty(self) -> bool:
        return self.last < self.first

    @property
    def end_offset(self) -> int:
        return self.offset + self.size - HEADER_BYTES

    def header(self) -> bytes:
        return _signed(_CHECKPOINT.pack(MAGIC, VERSION, self.size, self.last, self.last_timestamp or 0))

    def find_tail(self) -> None:
        """Set `size` and `last` from the last whole record."""
        with opened(self.path) as descriptor:
            file_size = os.fstat(descriptor).st_size
            checkpoint = self._checkpoint(descriptor)
            if checkpoint and checkpoint[0] <= file_size:
                self.size, self.last, self.last_timestamp = checkpoint
            self.advance(descriptor, file_size)

    def advance(self, descriptor: int, file_size: int) -> None:
        records = list(self.records(descriptor, self.size, file_size))
        for record in reversed(records):
            if read_frame(descriptor, record):
                self.size, self.last, self.last_timestamp = record.end, record.seq, record.timestamp
                return

    def append(self, descriptor: int, frame: Frame, encoded: bytes) -> None:
        head = _signed(_HEAD.pack(len(encoded), frame.seq, frame.timestamp), self.salt)
        try:
            written = os.pwritev(descriptor, (head, encoded), self.size)
            while written < HEAD_BYTES + len(encoded):  # the next write raises what cut this one short
                rest = head[written:] or memoryview(encoded)[written - HEAD_BYTES :]
                written += os.pwrite(descriptor, rest, self.size + written)
        except OSError:
            os.ftruncate(descriptor, self.size)
            raise
        if self.size - self._mark_positions[-1] >= _MARK_SPACING_BYTES:
            self._mark_seqs.append(frame.seq)
            self._mark_positions.append(self.size)
        self.size += written
        self.last = frame.seq
        self.last_timestamp = frame.timestamp

    def records(self, descriptor: int, position: int, end: int) -> Iterator[Record]:
        """The records with an intact head between two file positions."""
        while position + HEAD_BYTES <= end:
            head = os.pread(descriptor, HEAD_BYTES, position)
            if len(head) == HEAD_BYTES and _signed(head[:-_CRC_BYTES], self.salt) == head:
                record = Record(position, *_HEAD.unpack_from(head))
                position = record.end
                if position <= end and record.seq >= self.first:
                    yield record
            else:
                position = _next_tag(descriptor, position + HEAD_BYTES + 1, end) - HEAD_BYTES

    def locate(self, descriptor: int, seq: int) -> Record | None:
        """The first record at or after `seq`."""
        mark = bisect_right(self._mark_seqs, seq)
        start = self._cursors.pop(seq, None) or self._passed.get(seq, self._mark_positions[mark - 1])
        passed: deque[Record] = deque(maxlen=_MAX_PASSED)
        for record in self.records(descriptor, start, self.size):
            if record.seq >= seq:
                self._passed = {each.seq: each.position for each in passed} or self._passed
                self._cursors[record.seq + 1] = record.end
                if len(self._cursors) > _MAX_CURSORS:
                    del self._cursors[next(iter(self._cursors))]
                return record
            passed.append(record)
            if record.position - self._mark_positions[mark - 1] >= _MARK_SPACING_BYTES:
                self._mark_seqs.insert(mark, record.seq)
                self._mark_positions.insert(mark, record.position)
                mark += 1
        return None

    def read(self, seq: int) -> Stored | None:
        with opened(self.path) as descriptor:
            record = self.locate(descriptor, seq)
            return read_frame(descriptor, record) if record and record.seq == seq else None

    def oldest_timestamp(self) -> int:
        """0 if no record can be read."""
        if self._first_timestamp is None:
            with opened(self.path) as descriptor:
                record = next(self.records(descriptor, HEADER_BYTES, self.size), None)
            self._first_timestamp = record.timestamp if record else 0
        return self._first_timestamp

    def newest_timestamp(self) -> int:
        """0 if no record can be read."""
        if self.last_timestamp is None:
            with opened(self.path) as descriptor:
                checkpoint = self._checkpoint(descriptor)
                if checkpoint and checkpoint[1] == self.last:
                    self.last_timestamp = checkpoint[2]
                else:
                    records = self.records(descriptor, HEADER_BYTES, self.size)
                    self.last_timestamp = max((record.timestamp for record in records), default=0)
        return self.last_timestamp

    def _checkpoint(self, descriptor: int) -> tuple[int, int, int] | None:
        header = os.pread(descriptor, HEADER_BYTES, 0)
        if len(header) < HEADER_BYTES or _signed(header[:-_CRC_BYTES]) != header:
            return None
        magic, version, size, last, timestamp = _CHECKPOINT.unpack_from(header)
        if (magic, version) != (MAGIC, VERSION):
            raise UserError(
                f"{self.path} has ring format {version} and this agent reads format {VERSION}; "
                "run the version of rreplay that wrote it"
            )
        return (size, last, timestamp) if last >= self.first else None


def _next_tag(descriptor: int, position: int, end: int) -> int:
    """Where the next frame might start, or past the end."""
    for start in range(position, end, _SEARCH_BYTES):
        found = os.pread(descriptor, _SEARCH_BYTES + len(TAG), start).find(TAG)
        if found >= 0:
            return start + found
    return end + 1
