"""The keys that one comparison or copy is about."""

from collections.abc import Sequence
from itertools import compress, groupby
from operator import itemgetter
from typing import Any, TypeVar

import msgspec

from rreplay.backlog.tables import KeyTable, Row
from rreplay.core.effects import NO_KEY, OWN_PREFIX
from rreplay.core.frames import ALL_SLOTS, SlotRanges
from rreplay.core.sites.routing import KeyRules
from rreplay.core.slots import slot_mask, slots_of

Entry = TypeVar("Entry", bound=Sequence[Any])
_key = itemgetter(0)


class Scope(msgspec.Struct, frozen=True):
    slots: SlotRanges
    rules: KeyRules
    holders: tuple[str, ...]  # each of these sites holds the key
    unless: tuple[str, ...] = ()  # and none of these does

    def select(self, db: int, entries: list[Entry]) -> list[Entry]:
        """Each entry starts with its key."""
        rules, keys = self.rules, list(map(_key, entries))
        if self.slots != ALL_SLOTS:
            entries = list(compress(entries, map(slot_mask(self.slots).__getitem__, slots_of(keys))))
        if self.unless or rules.narrows or rules.others or OWN_PREFIX in b"".join(keys):
            entries = [entry for entry in entries if self._is_held(db, entry[0])]
        return entries

    def rows(self, rows: list[Row]) -> list[Row]:
        """Flushes and swaps are kept."""
        kept = [row for row in rows if row[1] == NO_KEY]
        for db, group in groupby(rows, _key):
            kept += [row for _, row in self.select(db, [(row[1], row) for row in group])]
        return kept

    def _is_held(self, db: int, key: bytes) -> bool:
        held_by = self.rules.held_by
        return all(held_by(s, db, key) for s in self.holders) and not any(
            held_by(s, db, key) for s in self.unless
        )


class Listed:
    """Only the keys in a table."""

    def __init__(self, table: KeyTable) -> None:
        self._table = table

    def select(self, db: int, entries: list[Entry]) -> list[Entry]:
        found = self._table.find(db, list(map(_key, entries)))
        return [entry for entry in entries if entry[0] in found]
