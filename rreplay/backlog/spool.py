"""Holds writes until their seal is read, which may be as far off as Redis's backlog is long."""

import mmap
import os
import tempfile
import weakref
from pathlib import Path

from msgspec.structs import replace

from rreplay.core.frames import Part

MEMORY_BYTES = 24 * 1024 * 1024
_FILE_BYTES = 64 * 1024 * 1024


class Spool:
    """Its files have no name, and each vanishes with the last view of it."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._maps: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()
        self._filling: tuple[int, mmap.mmap] | None = None
        self._used = self._held = 0

    def hold(self, part: Part) -> Part:
        self._held += len(part.body)
        return part if self._held <= MEMORY_BYTES else replace(part, body=self._on_disk(part.body))

    def start_over(self) -> None:
        """The caller is about to let go of what was held so far."""
        self._filling, self._held = None, 0

    def _on_disk(self, data: memoryview) -> memoryview:
        """The same bytes in a file, or as they are if the disk is full."""
        try:
            if self._filling is None or self._used + len(data) > len(self._filling[1]):
                self._filling, self._used = self._new_file(max(_FILE_BYTES, len(data))), 0
            (descriptor, mapped), start = self._filling, self._used
            # A write through the map would meet a full disk as a signal.
            if os.pwrite(descriptor, data, start) < len(data):
                return data
        except OSError:
            return data
        self._used += len(data)
        return memoryview(mapped)[start : self._used]

    def shed(self) -> None:
        """Gives back the memory of what has been read."""
        for mapped in self._maps or ():
            mapped.madvise(mmap.MADV_DONTNEED)

    def _new_file(self, size: int) -> tuple[int, mmap.mmap]:
        with tempfile.TemporaryFile(dir=self._directory) as file:
            file.truncate(size)
            mapped = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)
            weakref.finalize(mapped, os.close, descriptor := os.dup(file.fileno()))
        self._maps.add(mapped)
        return descriptor, mapped
