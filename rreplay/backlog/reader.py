"""Read-only access to a backlog directory, which a running agent may be writing."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from rreplay.backlog.files import opened
from rreplay.backlog.ring import RingInfo, RingView, ring_directory, stored_origins
from rreplay.backlog.segment import HEADER_BYTES, Segment, read_frame
from rreplay.core.frames import Frame, FrameError, Origin, unpack_part
from rreplay.errors import UserError

_OPEN_ATTEMPTS = 10


class Entry(NamedTuple):
    seq: int
    offset: int  # in the ring's bytes
    frame: Frame | None  # None if it is damaged


class BacklogReader:
    """Each call sees the files as they are then; to follow a ring, scan again from the next seq."""

    def __init__(self, directory: Path) -> None:
        if not directory.is_dir():
            raise UserError(f"there is no backlog in {directory}; check data_dir, or run the agent first")
        self.directory = directory

    def origins(self) -> list[Origin]:
        return stored_origins(self.directory)

    def describe(self) -> dict[Origin, RingInfo]:
        return {origin: self._open(origin)[1] for origin in self.origins()}

    def offset_after(self, origin: Origin, seq: int) -> int:
        ring, _ = self._open(origin)
        try:
            return ring.offset_after(seq)
        except FileNotFoundError:  # overwritten meanwhile
            return self._open(origin)[0].offset_after(0)

    def scan(self, origin: Origin, seq: int = 0, offset: int = 0, timestamp: int = 0) -> Iterator[Entry]:
        """The entries from this seq, offset and time on, in flat memory. Overwritten ones are left out."""
        ring, _ = self._open(origin)
        for segment in ring.segments:
            with suppress(FileNotFoundError):
                if segment.last < seq or segment.end_offset < offset:
                    continue
                if timestamp and segment.newest_timestamp() < timestamp:
                    continue
                for entry in _entries(ring, segment, max(seq, segment.first)):
                    if entry.offset >= offset and (not entry.frame or entry.frame.timestamp >= timestamp):
                        yield entry

    def check(self, origin: Origin) -> Iterator[int]:
        """The seq of each frame that fails its checksum or does not unpack."""
        for seq, _, frame in self.scan(origin):
            try:
                for part in frame.parts if frame else ():
                    unpack_part(part)
            except FrameError:
                frame = None
            if frame is None:
                yield seq

    def _open(self, origin: Origin) -> tuple[RingView, RingInfo]:
        for _ in range(_OPEN_ATTEMPTS):
            with suppress(FileNotFoundError):  # the agent erased a segment after it was listed
                ring = RingView(ring_directory(self.directory, origin))
                return ring, ring.describe()
        raise UserError(f"there is no ring for origin {origin!r}; `rreplay backlog list` shows the rings")


def _entries(ring: RingView, segment: Segment, seq: int) -> Iterator[Entry]:
    def entry(seq: int, position: int, frame: Frame | None) -> Entry:
        if frame is None and seq in ring.patches and (patch := ring.read(seq)):
            frame = patch.frame
        return Entry(seq, segment.offset + position - HEADER_BYTES, frame)

    with opened(segment.path) as descriptor:
        start = segment.locate(descriptor, seq)
        for record in segment.records(descriptor, start.position, segment.size) if start else ():
            for missing in range(seq, record.seq):
                yield entry(missing, record.position, None)
            stored = read_frame(descriptor, record)
            if stored is None and not segment.path.exists():
                return  # emptied while it was read
            yield entry(record.seq, record.position, stored.frame if stored else None)
            seq = record.seq + 1
    if segment.path.exists():
        for missing in range(seq, segment.last + 1):
            yield entry(missing, segment.size, None)
