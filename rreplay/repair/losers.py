"""Values that lost at first contact, in a recovery or in a repair. They stay until the user removes them."""

import sqlite3
import time
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from rreplay.backlog.tables import open_database
from rreplay.rdb import RdbError
from rreplay.store.connection import Connection, Node, RedisError

VERSION = 1
FILE = "losers.sqlite"

_SCHEMA = """
CREATE TABLE losers (id INTEGER PRIMARY KEY, timestamp_us, reason, db, key, deadline_ms, payload);
CREATE INDEX by_key ON losers (key)
"""
_KEYS_PER_PIPELINE = 50

Value = tuple[int, bytes, bytes, int]
"""A database, a key, its DUMP payload, and its deadline or -1."""


class Loser(NamedTuple):
    id: int
    timestamp_us: int
    reason: str
    db: int
    key: bytes
    deadline_ms: int
    size: int


async def _read(node: Node, db: int, keys: list[bytes], names: tuple[str, ...]) -> list[Any]:
    """The replies to those commands, for each key in turn."""
    replies: list[Any] = []
    with closing(await Connection.open(node)) as connection:
        if db:
            await connection.call("SELECT", db)
        for at in range(0, len(keys), _KEYS_PER_PIPELINE):
            some = keys[at : at + _KEYS_PER_PIPELINE]
            replies += await connection.pipeline([(name, key) for key in some for name in names])
    if error := next((reply for reply in replies if isinstance(reply, RedisError)), None):
        raise error
    return replies


async def read_values(node: Node, db: int, keys: list[bytes]) -> list[Value]:
    """Of those keys that exist."""
    replies = await _read(node, db, keys, ("PEXPIRETIME", "DUMP"))
    found = zip(keys, replies[1::2], replies[::2], strict=True)
    return [(db, key, payload, max(-1, deadline)) for key, payload, deadline in found if payload]


async def read_deadlines(node: Node, db: int, keys: list[bytes]) -> list[tuple[bytes, int]]:
    """Of those keys that exist; -1 is none."""
    found = zip(keys, await _read(node, db, keys, ("PEXPIRETIME",)), strict=True)
    return [(key, deadline) for key, deadline in found if deadline >= -1]


class Losers:
    """The agent and the command line both open the file, each time for a moment."""

    def __init__(self, data_dir: Path) -> None:
        self.path = data_dir / FILE

    def keep(self, reason: str, values: Iterable[Value]) -> None:
        """They are on disk when this returns."""
        now_us = time.time_ns() // 1000
        rows = [(now_us, reason, db, key, deadline, payload) for db, key, payload, deadline in values]
        if rows:
            with closing(open_database(self.path, VERSION, _SCHEMA)) as database, database:
                database.executemany("INSERT INTO losers VALUES (NULL, ?, ?, ?, ?, ?, ?)", rows)

    def keep_huge(
        self, reason: str, db: int, key: bytes, deadline_ms: int, size: int, chunks: Iterable[bytes]
    ) -> None:
        """`keep` for a payload that is never whole in memory."""
        row = time.time_ns() // 1000, reason, db, key, deadline_ms, size
        with closing(open_database(self.path, VERSION, _SCHEMA)) as database, database:
            if size >= database.getlimit(sqlite3.SQLITE_LIMIT_LENGTH) - len(key) - 1024:
                raise RdbError("it would lose, and is too large to keep; rename or delete it here", key)
            added = database.execute("INSERT INTO losers VALUES (NULL, ?, ?, ?, ?, ?, zeroblob(?))", row)
            with database.blobopen("losers", "payload", added.lastrowid or 0) as blob:
                for chunk in chunks:
                    blob.write(chunk)

    def find(self, keys: list[bytes], db: int | None = None) -> list[Loser]:
        """Oldest first. With no keys, all."""
        if not self.path.exists():
            return []
        query = "SELECT id, timestamp_us, reason, db, key, deadline_ms, length(payload) FROM losers"
        with closing(open_database(self.path, VERSION, _SCHEMA)) as database:
            found = [database.execute(f"{query} WHERE key = ?", (key,)) for key in set(keys)]
            rows = (Loser(*row) for rows in found or [database.execute(query)] for row in rows)
            return sorted(loser for loser in rows if db in (None, loser.db))

    def payloads(self, losers: Iterable[Loser]) -> Iterator[tuple[Loser, bytes]]:
        with closing(open_database(self.path, VERSION, _SCHEMA)) as database:
            for loser in losers:
                for [payload] in database.execute(
                    "SELECT payload FROM losers WHERE id = ?", (loser.id,)
                ).fetchall():
                    yield loser, payload

    def remove(self, losers: Iterable[Loser]) -> None:
        with closing(open_database(self.path, VERSION, _SCHEMA)) as database, database:
            database.executemany("DELETE FROM losers WHERE id = ?", ((loser.id,) for loser in losers))
