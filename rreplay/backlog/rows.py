"""The window's writes by key, in a scratch database that is rebuilt from the rings after a restart."""

import functools
import os
import sqlite3
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import cast

import msgpack
import msgspec

from rreplay.backlog.spill import Spill
from rreplay.core.frames import Command
from rreplay.core.merging.coalesce import Placed, by_key
from rreplay.core.writes import Stamp

_LARGEST_COPY = 16 * 1024
_NOT_COPIED = b""
_CHUNK = 8  # commands that are stored together
_FRAME_SHIFT = 28  # a chunk's id is its frame's, and then the place of its first command
_SCHEMA = """
PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA locking_mode = EXCLUSIVE;
PRAGMA cache_size = -4000; PRAGMA auto_vacuum = FULL;
CREATE TABLE frames (id INTEGER PRIMARY KEY, timestamp INTEGER, stamp BLOB);
CREATE TABLE chunks (id INTEGER PRIMARY KEY, commands BLOB);
CREATE TABLE writes (hash INTEGER, chunk INTEGER, PRIMARY KEY (hash, chunk)) WITHOUT ROWID;
"""
_INDEX = f"INSERT OR IGNORE INTO writes SELECT value, ? + key - key % {_CHUNK} FROM json_each(?)"
_FIND = """SELECT id, commands FROM chunks WHERE id IN
    (SELECT chunk FROM writes WHERE hash IN (SELECT value FROM json_each(?))) ORDER BY id"""


def _hashes(keys: Iterable[bytes]) -> str:
    """As one argument, so that no row costs a line of Python."""
    return msgspec.json.encode(list(map(hash, keys))).decode()


class DiskRows:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._connection: sqlite3.Connection | None = None
        self._stamp = functools.lru_cache(maxsize=4096)(self._read_stamp)
        self._count = 0
        self._spill = Spill(path.parent)
        self._purge_at = 0
        self._newest_us = 0
        path.unlink(missing_ok=True)

    @property
    def _database(self) -> sqlite3.Connection:
        if self._connection is None:
            os.close(os.open(self._path, os.O_CREAT | os.O_TRUNC | os.O_WRONLY, 0o600))
            self._connection = sqlite3.connect(self._path)
            self._connection.executescript(_SCHEMA)
        return self._connection

    def add(self, stamp: Stamp, db: int, commands: Sequence[Command]) -> None:
        database, pack, listed = self._database, msgpack.Packer().pack, list(commands)
        row = stamp.timestamp, pack((db, stamp))
        first = (
            database.execute("INSERT INTO frames VALUES (NULL, ?, ?)", row).lastrowid or 0
        ) << _FRAME_SHIFT
        chunks = []
        for at in range(0, len(listed), _CHUNK):
            packed = pack(chunk := listed[at : at + _CHUNK])
            small = len(packed) <= _LARGEST_COPY
            chunks.append((first + at, packed if small else pack([[_NOT_COPIED, c[1]] for c in chunk])))
        database.executemany("INSERT INTO chunks VALUES (?, ?)", chunks)
        self._count += database.execute(_INDEX, (first, _hashes(map(itemgetter(1), listed)))).rowcount
        self._newest_us = max(self._newest_us, stamp.timestamp)

    def find(self, db: int, keys: Collection[bytes]) -> Iterator[tuple[bytes, Stamp, list[Placed] | None]]:
        wanted = set(keys)
        rows = self._database.execute(_FIND, (_hashes(wanted),)) if self._count and wanted else []
        for frame, chunks in groupby(rows, lambda row: row[0] >> _FRAME_SHIFT):
            their_db, stamp = self._stamp(frame)
            first = frame << _FRAME_SHIFT
            found = [
                entry
                for start, packed in (chunks if their_db == db else ())
                for entry in enumerate(msgpack.unpackb(packed), start - first)
                if entry[1][1] in wanted
            ]
            large = {command[1] for _, command in found if command[0] == _NOT_COPIED}
            for key, placed in by_key(found).items():
                yield key, stamp, None if key in large else placed

    def spilled(self, command: Command) -> Command:
        return cast(Command, self._spill.keep(command))

    def _read_stamp(self, frame: int) -> tuple[int, Stamp]:
        [packed] = self._database.execute("SELECT stamp FROM frames WHERE id = ?", (frame,)).fetchone()
        db, stamp = msgpack.unpackb(packed)
        return db, Stamp(*stamp)

    def forget(self, timestamp: int) -> None:
        """Readers skip forgotten rows, so they are deleted only when the table has doubled."""
        if timestamp >= self._newest_us:
            self.clear()
        elif self._count > max(self._purge_at, 10_000):
            old = "SELECT id FROM frames WHERE timestamp <= ?"
            stale = f">> {_FRAME_SHIFT} IN ({old})"
            self._database.execute(f"DELETE FROM chunks WHERE id {stale}", (timestamp,))
            self._count -= self._database.execute(
                f"DELETE FROM writes WHERE chunk {stale}", (timestamp,)
            ).rowcount
            self._database.execute("DELETE FROM frames WHERE timestamp <= ?", (timestamp,))
            self._purge_at = 2 * self._count

    def clear(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None
            self._path.unlink(missing_ok=True)
            self._stamp.cache_clear()
        self._count = self._purge_at = self._newest_us = 0
