"""Walks the keys of some databases a batch at a time, for a flush or a swap."""

from collections import deque

from rreplay.core.effects import NO_KEY
from rreplay.core.merging.batch import Batch
from rreplay.core.merging.selection import Sweep
from rreplay.core.writes import Floor


class Walk:
    def __init__(self, sweep: Sweep, databases: int, floor: Floor) -> None:
        self.sweep, self.floor = sweep, floor
        self._databases = deque(db for db in range(databases) if sweep.has_database(db))
        self._cursor = b"0"
        self._found: tuple[int, list[bytes]] = 0, []

    @property
    def finished(self) -> bool:
        return not self._databases and not self._found[1]

    def step(self, batch: Batch) -> tuple[int, list[bytes]]:
        """The keys that the last batch found. Asks this one for more."""
        found, self._found = self._found, (0, [])
        if self._databases:
            batch.probes.add(self._databases[0], [b"@scan", NO_KEY, self._cursor])
        return found

    def scanned(self, cursor: bytes, keys: list[bytes]) -> None:
        db = self._databases.popleft() if cursor == b"0" else self._databases[0]
        self._cursor, self._found = cursor, (db, [key for key in keys if self.sweep.concerns(db, key)])
