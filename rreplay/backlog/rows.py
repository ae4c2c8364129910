"""The window's writes by key, in a scratch database that is rebuilt from the rings after a restart."""

import functools
import os
import sqlite3
from collections.abc import Collection, Iterator
from pathlib import Path

import msgpack

from rreplay.core.coalesce import Placed
from rreplay.core.writes import Stamp

_LARGEST_COPY = 16 * 1024
_KEYS_PER_QUERY = 500
_SCHEMA = """
PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA locking_mode = EXCLUSIVE;
PRAGMA cache_size = -16000; PRAGMA auto_vacuum = FULL;
CREATE TABLE frames (id INTEGER PRIMARY KEY, timestamp INTEGER, stamp BLOB);
CREATE TABLE writes (key BLOB, db INTEGER, frame INTEGER, commands BLOB, PRIMARY KEY (key, db, frame))
    WITHOUT ROWID;
"""


class DiskRows:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._connection: sqlite3.Connection | None = None
        self._stamp = functools.lru_cache(maxsize=4096)(self._read_stamp)
        self._count = 0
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

    def add(self, stamp: Stamp, db: int, commands: dict[bytes, list[Placed]]) -> None:
        database, pack = self._database, msgpack.Packer().pack
        frame = database.execute(
            "INSERT INTO frames VALUES (NULL, ?, ?)", (stamp.timestamp, pack(stamp))
        ).lastrowid
        rows = [
            (key, db, frame, packed if len(packed := pack(commands[key])) <= _LARGEST_COPY else None)
            for key in sorted(commands)
        ]
        database.executemany("INSERT INTO writes VALUES (?, ?, ?, ?)", rows)
        self._count += len(rows)
        self._newest_us = max(self._newest_us, stamp.timestamp)

    def find(self, db: int, keys: Collection[bytes]) -> Iterator[tuple[bytes, Stamp, list[Placed] | None]]:
        ordered = sorted(keys) if self._count else []
        for at in range(0, len(ordered), _KEYS_PER_QUERY):
            some = ordered[at : at + _KEYS_PER_QUERY]
            marks = ",".join("?" * len(some))
            query = f"SELECT key, frame, commands FROM writes WHERE db = ? AND key IN ({marks})"
            for key, frame, packed in self._database.execute(query, (db, *some)).fetchall():
                yield key, self._stamp(frame), packed and msgpack.unpackb(packed)

    def _read_stamp(self, frame: int) -> Stamp:
        [packed] = self._database.execute("SELECT stamp FROM frames WHERE id = ?", (frame,)).fetchone()
        return Stamp(*msgpack.unpackb(packed))

    def forget(self, timestamp: int) -> None:
        """Readers skip forgotten rows, so they are deleted only when the table has doubled."""
        if timestamp >= self._newest_us:
            self.clear()
        elif self._count > max(self._purge_at, 50_000):
            old = "SELECT id FROM frames WHERE timestamp <= ?"
            self._count -= self._database.execute(
                f"DELETE FROM writes WHERE frame IN ({old})", (timestamp,)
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
