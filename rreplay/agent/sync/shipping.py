"""The last step of an attempt: what only this shard has, or has deleted, goes to the other sites."""

from collections.abc import Callable
from typing import NamedTuple

from rreplay.agent.context import Context
from rreplay.agent.shard.term import Term
from rreplay.agent.sync.bulk_snapshots import ship
from rreplay.agent.sync.copying import Copy
from rreplay.agent.sync.source import Progress
from rreplay.backlog.tables import KeyTable
from rreplay.core.writes import Key
from rreplay.repair.install import function_command
from rreplay.repair.large import LargeKeys
from rreplay.repair.pace import Pace

MASS_DELETE_KEYS = 1000
MASS_DELETE_SHARE = 0.1


class Inventory(NamedTuple):
    """Of this shard, before anything was copied."""

    key_counts: dict[int, int]
    libraries: set[bytes]  # their source
    may_have_evicted: bool


class Shipping:
    def __init__(
        self,
        context: Context,
        term: Term,
        table: Callable[[], KeyTable],
        progress: Progress,
        large: LargeKeys,
    ) -> None:
        self.to_fetch, self.inferred_deletes = table(), table()
        self.awaits_confirmation = False
        self._context, self._term, self._progress, self._large = context, term, progress, large
        self._flushes, self._pace = term.flushes, Pace()
        self._to_pull: list[Key] = []

    async def ship_keys(self, copies: list[Copy], inventory: Inventory) -> None:
        for copy in copies:
            await ship(self._context, self._term, copy.renewed, self._progress, self._large, if_present=True)
            await self._infer_deletes(copy.missing, inventory)
            for db, key in self._large.huge:
                if copy.to_ship.find(db, [key]):
                    copy.to_ship.remove(db, [key])
                    self._to_pull.append((db, key))
        deletes, keys = len(self.inferred_deletes), sum(inventory.key_counts.values())
        self.awaits_confirmation = deletes > max(MASS_DELETE_KEYS, MASS_DELETE_SHARE * (keys + deletes))
        tables = [copy.to_ship for copy in copies]
        for table in tables if self.awaits_confirmation else [*tables, self.inferred_deletes]:
            await ship(self._context, self._term, table, self._progress, self._large)

    async def _infer_deletes(self, missing: KeyTable, inventory: Inventory) -> None:
        """An eviction, a flush that does not replicate and a refused write leave keys missing too."""
        context = self._context
        for record in context.conflicts.read() if missing else ():
            if record.reason == "refused":
                missing.remove(record.db, [record.key])
            await self._pace.rest()
        for db, keys in () if inventory.may_have_evicted else missing.pages():
            flushed = context.rules.flush == "none" and db not in inventory.key_counts
            (self.to_fetch if flushed else self.inferred_deletes).add([(db, key, 0, 0) for key in keys])
            await self._pace.rest()

    async def ship_libraries(self, copies: list[Copy], inventory: Inventory) -> None:
        known = set[bytes]().union(*(copy.libraries for copy in copies))
        own = [(0, c) for c in map(function_command, inventory.libraries) if c[1] not in known]
        await self._term.note(own, self._flushes)

    async def offer_huge_keys(self) -> None:
        """The other sites copy them from an image. This comes last, since they need this shard as a donor."""
        await self._term.note([(db, [b"@pull", key]) for db, key in self._to_pull], self._flushes)
        self._progress.keys_shipped += len(self._to_pull)
