"""One origin's frames: a directory of segments with consecutive sequence numbers."""

import errno
import os
import secrets
from bisect import bisect_right
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from operator import attrgetter
from pathlib import Path
from urllib.parse import quote, unquote

import msgspec

from rreplay.backlog.files import opened, replace_file
from rreplay.backlog.segment import HEAD_BYTES, HEADER_BYTES, Segment, Stored
from rreplay.core.frames import Frame, FrameError, Origin, decode_frame

MAX_SEGMENT_BYTES = 8 * 1024 * 1024
_MIN_SEGMENTS = 8
_MAX_NAME_LENGTH = 255
_SUFFIX = ".ring"
_PATCH_SUFFIX = ".frame"


class RingInfo(msgspec.Struct, frozen=True):
    bytes: int  # on disk
    write_offset: int  # bytes ever appended
    first: int
    last: int
    oldest_timestamp: int | None  # microseconds
    newest_timestamp: int | None


def ring_directory(backlog: Path, origin: Origin) -> Path:
    return backlog / (quote(origin, safe="") + _SUFFIX)


def can_name_ring(origin: Origin) -> bool:
    return len(ring_directory(Path(), origin).name) <= _MAX_NAME_LENGTH


def stored_origins(backlog: Path) -> list[Origin]:
    return sorted(unquote(path.name.removesuffix(_SUFFIX)) for path in backlog.glob("*" + _SUFFIX))


class RingView:
    """A ring as its files stood when it was opened. Changes nothing on disk."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        names = sorted(os.listdir(directory))
        found = [segment for name in names if (segment := Segment.named(directory, name))]
        self.segments = [segment for segment in found if segment.salt == found[-1].salt]
        self.before_gap = [segment for segment in found if segment.salt != found[-1].salt]
        stems = (name.removesuffix(_PATCH_SUFFIX) for name in names if name.endswith(_PATCH_SUFFIX))
        self.patches = {int(stem) for stem in stems if stem.isdecimal()}
        for segment, following in pairwise(self.segments):
            segment.last = following.first - 1
            segment.size = segment.path.stat().st_size
        if self.segments:
            self.segments[-1].find_tail()

    @property
    def first(self) -> int:
        return self.segments[0].first if self.segments else 1

    @property
    def last(self) -> int:
        return self.segments[-1].last if self.segments else 0

    @property
    def write_offset(self) -> int:
        return self.segments[-1].end_offset if self.segments else 0

    @property
    def size(self) -> int:
        oldest_offset = self.segments[0].offset if self.segments else 0
        return self.write_offset - oldest_offset + HEADER_BYTES * len(self.segments)

    def read(self, seq: int) -> Stored | None:
        """None if the frame, which must be between `first` and `last`, is damaged."""
        if seq in self.patches:
            with suppress(FrameError, FileNotFoundError):
                encoded = self._patch_path(seq).read_bytes()
                return Stored(decode_frame(encoded), encoded)
        try:
            return self.segment_of(seq).read(seq)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.EIO):
                raise
            return None

    def offset_after(self, seq: int) -> int:
        """The write offset once `seq` had been appended; the oldest offset held, if it is gone."""
        if seq >= self.last:
            return self.write_offset
        if seq < self.first:
            return self.segments[0].offset if self.segments else 0
        segment = self.segment_of(seq + 1)
        with opened(segment.path) as descriptor:
            record = segment.locate(descriptor, seq + 1)
        return segment.offset + record.position - HEADER_BYTES if record else segment.end_offset

    def describe(self) -> RingInfo:
        if self.last < self.first:
            return RingInfo(self.size, self.write_offset, self.first, self.last, None, None)
        oldest = self.segments[0].oldest_timestamp()
        newest = self.segment_of(self.last).newest_timestamp()
        return RingInfo(self.size, self.write_offset, self.first, self.last, oldest, newest)

    def segment_of(self, seq: int) -> Segment:
        return self.segments[bisect_right(self.segments, seq, key=attrgetter("first")) - 1]

    def _patch_path(self, seq: int) -> Path:
        return self.directory / f"{seq:020}{_PATCH_SUFFIX}"


class Ring(RingView):
    def __init__(
        self,
        directory: Path,
        capacity: int,
        before_discard: Callable[[int, int], None],
        checkpoint: Callable[[int, bytes], None],
    ) -> None:
        """`checkpoint` takes over a descriptor, to sync it and write the given header."""
        directory.mkdir(mode=0o700, exist_ok=True)
        super().__init__(directory)
        self._capacity = capacity
        self._segment_bytes = min(capacity // _MIN_SEGMENTS, MAX_SEGMENT_BYTES)
        self._before_discard = before_discard
        self._checkpoint = checkpoint
        self._descriptor: int | None = None
        while self.before_gap:
            self.before_gap.pop().path.unlink()
        if self.segments:
            tail = self.segments[-1]
            if tail.path.stat().st_size > tail.size:
                os.truncate(tail.path, tail.size)

    def append(self, frame: Frame, encoded: bytes, leaves_hole: bool = False) -> None:
        if leaves_hole and not self.segments:
            self.restart(1)
        if not self.segments or (frame.seq > self.last + 1 and not leaves_hole):
            self.restart(frame.seq, Stored(frame, encoded))
            return
        tail = self.segments[-1]
        if not tail.empty and tail.size + HEAD_BYTES + len(encoded) > self._segment_bytes:
            self._make_room(HEADER_BYTES + HEAD_BYTES + len(encoded))
            tail = self.roll()
        if self._descriptor is None:
            self._descriptor = os.open(tail.path, os.O_WRONLY)
        tail.append(self._descriptor, frame, encoded)

    def restart(self, first: int, stored: Stored | None = None) -> None:
        # A new salt marks the older segments as stale, should a crash leave them behind.
        segment = Segment(self.directory, first, self.write_offset, secrets.randbits(32))
        if self.first <= self.last:
            self._before_discard(self.first, self.last)
        self._create(segment)
        try:
            if stored:
                with opened(segment.path, os.O_WRONLY) as appending:
                    segment.append(appending, *stored)
            descriptor = os.open(segment.path, os.O_WRONLY) if stored else None
        except OSError:
            segment.path.unlink()
            raise
        self.release()
        stale, self.segments, self._descriptor = self.segments, [segment], descriptor
        for old in stale:
            old.path.unlink(missing_ok=True)
        self._drop_old_patches()

    def patch(self, seq: int, encoded: bytes) -> None:
        """Keep a good copy of a damaged frame. It came by another path, so it may not fit in place."""
        replace_file(self._patch_path(seq), encoded)
        self.patches.add(seq)

    def roll(self) -> Segment:
        if self.segments[-1].empty:
            return self.segments[-1]
        segment = Segment(self.directory, self.last + 1, self.write_offset, self.segments[-1].salt)
        self._create(segment)
        self.release()
        self.segments.append(segment)
        return segment

    def discard_oldest(self) -> None:
        oldest = self.segments[0]
        self._before_discard(oldest.first, oldest.last)
        if len(self.segments) > 1:
            oldest.path.unlink(missing_ok=True)
            del self.segments[0]
        else:
            # The name alone remembers the last seq, and renaming works on a full disk.
            self.release()
            emptied = Segment(self.directory, oldest.last + 1, oldest.end_offset, oldest.salt)
            oldest.path.rename(emptied.path)
            self.segments[0] = emptied
            os.truncate(emptied.path, HEADER_BYTES)
        self._drop_old_patches()

    def release(self) -> None:
        """Checkpoint and close the file being written; the next append opens it again."""
        if self._descriptor is not None:
            descriptor, self._descriptor = self._descriptor, None
            self._checkpoint(descriptor, self.segments[-1].header())

    def _make_room(self, needed: int) -> None:
        # The newest outsize frame is not counted, or it would push out all else and then be the next to go.
        sizes = [segment.size for segment in self.segments] + [max(needed, self._segment_bytes)]
        outsize = [index for index, size in enumerate(sizes) if size > self._capacity // 2]
        if outsize:
            sizes[outsize[-1]] = 0
        excess = sum(sizes) - self._capacity
        for size in sizes[:-1]:
            if excess <= 0:
                break
            self.discard_oldest()
            excess -= size

    def _create(self, segment: Segment) -> None:
        try:
            with opened(segment.path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC) as descriptor:
                os.write(descriptor, segment.header())
        except OSError:
            segment.path.unlink(missing_ok=True)
            raise

    def _drop_old_patches(self) -> None:
        for seq in [seq for seq in self.patches if seq < self.first]:
            self._patch_path(seq).unlink(missing_ok=True)
            self.patches.remove(seq)
