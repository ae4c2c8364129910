"""Which keys some frames wrote, and when: from the rings, or from an index of frames that are gone."""

import logging
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from rreplay.backlog.rings import Backlog
from rreplay.backlog.tables import Row, open_database
from rreplay.core.effects import EFFECTS, NO_KEY, OWN_PREFIX, Kind
from rreplay.core.frames import Frame, Origin, Position, runs_of
from rreplay.core.tailing.partial import suits_merge

VERSION = 1
EVERY_DATABASE = -1
OVERWROTE, RENEWED, DELETED, REPLACED, BARS_MERGE, DERIVED, EXPIRED = (1 << bit for bit in range(7))

_ROWS_PER_PAGE = 2000
_FRAMES_PER_PAGE = 200
_SCHEMA = """
CREATE TABLE keys (origin, db, key, timestamp, flags, seq, PRIMARY KEY (origin, db, key)) WITHOUT ROWID;
CREATE TABLE spans (origin PRIMARY KEY, after, last)
"""
_FLAGS = {
    name: OVERWROTE * (effect.kind is Kind.OVERWRITE)
    + RENEWED * (name.lower() in (b"@expire", b"persist"))
    + DELETED * (name.lower() == b"del")
    + REPLACED * (name in (b"@snap", b"@pull"))
    + DERIVED * (effect.kind is Kind.DERIVE)
    + EXPIRED * (name == b"@expired")
    + BARS_MERGE * (not suits_merge(name))
    for name, effect in EFFECTS.items()
}

log = logging.getLogger(__name__)


def touches(frame: Frame) -> list[Row]:
    """A row for each write, with its timestamp. That of an expiry or eviction is 0, since it beats nothing.

    A flush or a swap is a row for `NO_KEY`.
    """
    rows: list[Row] = []
    for db, commands in runs_of(frame):
        for command in commands:
            name, key = command[:2]
            kind = EFFECTS[name].kind
            if name == b"@flush":
                rows.append((db if command[2] == b"db" else EVERY_DATABASE, NO_KEY, frame.timestamp, 0))
            elif name == b"@swap":
                rows += [(int(number), NO_KEY, frame.timestamp, 0) for number in command[2:4]]
            elif (kind is not Kind.SIGNAL or name == b"@pull") and not key.startswith(OWN_PREFIX):
                rows.append((db, key, 0 if kind is Kind.NOTICE else frame.timestamp, _FLAGS[name]))
    return rows


class KeyIndex:
    def __init__(self, path: Path, backlog: Backlog) -> None:
        self._backlog = backlog
        self._database = open_database(path, VERSION, _SCHEMA, synced=False)
        rows = self._database.execute("SELECT * FROM spans")
        self._spans: dict[Origin, tuple[int, int]] = {origin: (after, last) for origin, after, last in rows}

    def note(self, origin: Origin, first: int, last: int) -> None:
        """Index frames that are about to leave the ring. On a full disk they are left out."""
        after, before = self._spans.get(origin, (first - 1, first - 1))
        after = after if before >= first - 1 else first - 1
        latest: dict[tuple[int, bytes], tuple[int, int, int]] = {}
        for seq in range(first, last + 1):
            frame = self._backlog.get(origin, seq)
            after = after if frame else seq
            for db, key, timestamp, flags in touches(frame) if frame else ():
                latest[db, key] = timestamp or latest.get((db, key), (0,))[0], flags, seq
        try:
            with self._database as database:
                database.executemany(
                    "INSERT INTO keys VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (origin, db, key) DO UPDATE SET "
                    "timestamp = max(timestamp, excluded.timestamp), "
                    "flags = excluded.flags, seq = excluded.seq",
                    ((origin, *key, *latest[key]) for key in sorted(latest)),
                )
                database.execute("REPLACE INTO spans VALUES (?, ?, ?)", (origin, after, last))
        except sqlite3.OperationalError as error:
            log.warning("cannot index frames of %r (%s); a lagging site will compare all keys", origin, error)
        else:
            self._spans[origin] = after, last

    def origins(self) -> dict[Origin, int]:
        """The last frame indexed of each."""
        return {origin: last for origin, (_, last) in self._spans.items()}

    def drop(self, origin: Origin) -> None:
        with self._database as database:
            database.execute("DELETE FROM keys WHERE origin = ?", (origin,))
            database.execute("DELETE FROM spans WHERE origin = ?", (origin,))
        del self._spans[origin]

    def in_rings(self, after: Position, until: Position) -> bool:
        backlog = self._backlog
        return all(
            backlog.first(o) <= start + 1 and end <= backlog.last(o) for o, start, end in _spans(after, until)
        )

    def knows(self, after: Position, until: Position) -> bool:
        """Whether `between` leaves nothing out."""
        for origin, start, end in _spans(after, until):
            first = self._backlog.first(origin)
            indexed_after, indexed = self._spans.get(origin, (first - 1, first - 1))
            in_index = indexed_after <= start and indexed >= min(end, first - 1)
            if end > self._backlog.last(origin) or not (first <= start + 1 or in_index):
                return False
        return True

    def between(self, after: Position, until: Position) -> Iterator[list[Row]]:
        """Small frames share a page, since a busy agent gives its reader only one page a turn."""
        page: list[Row] = []
        for count, rows in enumerate(self._by_frame(after, until), 1):
            page += rows
            if len(page) >= _ROWS_PER_PAGE or count % _FRAMES_PER_PAGE == 0:
                yield page
                page = []
        if page:
            yield page

    def _by_frame(self, after: Position, until: Position) -> Iterator[list[Row]]:
        """The rings may turn while this is read."""
        for origin, seq, end in _spans(after, until):
            while seq < min(end, self._backlog.last(origin)):
                if frame := self._backlog.get(origin, seq + 1):
                    yield touches(frame)
                    seq += 1
                else:
                    gone = max(seq + 1, self._backlog.first(origin) - 1)
                    yield from self.indexed(origin, seq)
                    seq = gone

    def indexed(self, origin: Origin, after_seq: int = 0) -> Iterator[list[Row]]:
        query = (
            "SELECT db, key, timestamp, flags FROM keys WHERE origin = ? AND (db, key) > (?, ?) AND seq > ? "
            f"ORDER BY db, key LIMIT {_ROWS_PER_PAGE}"
        )
        place: tuple[int, bytes] = (EVERY_DATABASE, b"")
        while rows := self._database.execute(query, (origin, *place, after_seq)).fetchall():
            place = rows[-1][:2]
            yield rows


def _spans(after: Position, until: Position) -> list[tuple[Origin, int, int]]:
    return [
        (origin, after.get(origin, 0), end) for origin, end in until.items() if end > after.get(origin, 0)
    ]
