"""Long pushes on disk, so that a contended queue's history needs no memory for its elements."""

import os
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgpack

_FILE_BYTES = 32 * 1024 * 1024


class _File:
    """It has no name, and goes with the last command in it."""

    def __init__(self, directory: Path) -> None:
        with tempfile.TemporaryFile(dir=directory) as file:
            self.descriptor, self.size = os.dup(file.fileno()), 0
        weakref.finalize(self, os.close, self.descriptor)


class _Spilled(Sequence[Any]):
    __slots__ = ("_file", "_head", "_length", "_offset", "_size")

    def __init__(self, command: Sequence[Any], file: _File, size: int) -> None:
        self._head, self._length = command[:2], len(command)
        self._file, self._offset, self._size = file, file.size, size

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        return self._head[index] if index in (0, 1) else self._read()[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._read())

    def _read(self) -> list[Any]:
        command: list[Any] = msgpack.unpackb(os.pread(self._file.descriptor, self._size, self._offset))
        return command


class Spill:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._current: weakref.ref[_File] | None = None

    def keep(self, command: Sequence[Any]) -> Sequence[Any]:
        """Reads like the command. It is the command itself while the disk is full."""
        packed, file = msgpack.packb(command), self._current() if self._current else None
        try:
            if file is None or file.size > _FILE_BYTES:
                file = _File(self._directory)
                self._current = weakref.ref(file)
            if os.pwrite(file.descriptor, packed, file.size) < len(packed):
                return command
        except OSError:
            return command
        spilled = _Spilled(command, file, len(packed))
        file.size += len(packed)
        return spilled
