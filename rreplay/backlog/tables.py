"""Sets of keys too large for memory, in SQLite."""

import os
import sqlite3
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import groupby
from operator import itemgetter
from pathlib import Path

from rreplay.errors import UserError

_KEYS_PER_QUERY = 500
_SAVED_VERSION = 1
_SCHEMA = "CREATE TABLE keys (db, key, number, flags, PRIMARY KEY (db, key)) WITHOUT ROWID"
_SCRATCH = "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA cache_size = -8000;"

Row = tuple[int, bytes, int, int]
"""A database, a key, a number and some flags."""


def open_database(path: Path, version: int, schema: str, synced: bool = True) -> sqlite3.Connection:
    os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
    with ExitStack() as on_failure:
        database = on_failure.enter_context(closing(sqlite3.connect(path)))
        try:
            database.execute(f"PRAGMA synchronous = {'FULL' if synced else 'OFF'}")
            [found] = database.execute("PRAGMA user_version").fetchone()
        except sqlite3.OperationalError:
            raise  # a lock or a full disk passes, and the file is sound
        except sqlite3.DatabaseError as error:
            raise UserError(f"cannot read {path} ({error}); move it away") from None
        if found not in (0, version):
            raise UserError(f"{path} has format {found}; run the version of rreplay that wrote it")
        if not found:
            # In one transaction: tables without a version could be neither used nor made again.
            database.executescript(
                f"PRAGMA auto_vacuum = FULL; BEGIN; {schema}; PRAGMA user_version = {version}; COMMIT"
            )
        on_failure.pop_all()
    return database


class KeyTable:
    """A scratch table that leaves no file behind. A key added twice keeps the larger number and all flags."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._database: sqlite3.Connection | None = None

    def _open(self) -> sqlite3.Connection:
        with tempfile.NamedTemporaryFile(dir=self._directory) as file:
            database = sqlite3.connect(file.name)
            database.executescript(f"{_SCRATCH} PRAGMA locking_mode = EXCLUSIVE; {_SCHEMA}")
        return database

    def add(self, rows: Sequence[Row]) -> None:
        if rows:
            self._database = self._database or self._open()
            self._database.executemany(
                "INSERT INTO keys VALUES (?, ?, ?, ?) ON CONFLICT (db, key) DO UPDATE "
                "SET number = max(number, excluded.number), flags = flags | excluded.flags",
                rows,
            )

    def find(self, db: int, keys: Sequence[bytes]) -> dict[bytes, tuple[int, int]]:
        found: dict[bytes, tuple[int, int]] = {}
        for at in range(0, len(keys), _KEYS_PER_QUERY) if self._database else ():
            assert self._database
            some = keys[at : at + _KEYS_PER_QUERY]
            query = (
                f"SELECT key, number, flags FROM keys WHERE db = ? AND key IN ({','.join('?' * len(some))})"
            )
            found |= {row[0]: row[1:] for row in self._database.execute(query, (db, *some))}
        return found

    def remove(self, db: int, keys: Iterable[bytes]) -> None:
        if self._database:
            self._database.executemany("DELETE FROM keys WHERE db = ? AND key = ?", ((db, k) for k in keys))

    def pages(self) -> Iterator[tuple[int, list[bytes]]]:
        """All keys, some of one database at a time. The table may change in between."""
        after: tuple[int, bytes] = (-2, b"")
        query = f"SELECT db, key FROM keys WHERE (db, key) > (?, ?) ORDER BY db, key LIMIT {_KEYS_PER_QUERY}"
        while self._database and (rows := self._database.execute(query, after).fetchall()):
            after = rows[-1]
            for db, group in groupby(rows, itemgetter(0)):
                yield db, [key for _, key in group]

    def __bool__(self) -> bool:
        return bool(self._database and self._database.execute("SELECT 1 FROM keys LIMIT 1").fetchone())

    def __len__(self) -> int:
        return self._database.execute("SELECT count(*) FROM keys").fetchone()[0] if self._database else 0

    def save(self, path: Path) -> None:
        draft = path.with_suffix(".new")
        draft.unlink(missing_ok=True)
        with closing(open_database(draft, _SAVED_VERSION, _SCHEMA)) as saved, saved:
            for db, keys in self.pages():
                saved.executemany("INSERT INTO keys VALUES (?, ?, 0, 0)", ((db, key) for key in keys))
        draft.replace(path)

    @classmethod
    def load(cls, path: Path) -> "KeyTable":
        table = cls(path.parent)
        table._database = open_database(path, _SAVED_VERSION, _SCHEMA)
        return table

    def close(self) -> None:
        if self._database:
            self._database.close()
            self._database = None
