"""A writer's side of reconciliation: the lock on its logs, and the entries that missed their quorum."""

import asyncio
import time
from collections.abc import AsyncGenerator, Mapping
from typing import Any

import msgspec

from rreplay.agent.console.text import escape
from rreplay.agent.context import Context
from rreplay.agent.feature import Feature
from rreplay.agent.shard.term import Term
from rreplay.core.frames import Position, runs_of, shard_of
from rreplay.core.merging.refusals import Entry, key_id
from rreplay.core.sites.globs import matcher
from rreplay.core.writes import Conflict, Stamp
from rreplay.link import CallError
from rreplay.repair.losers import Losers, read_values
from rreplay.store.connection import RedisError

LOCK, REPORT, KEEP = "reconcile.lock", "reconcile.report", "reconcile.keep"
LOCK_S = 120.0
_UNDO_S = 10.0
_MOST_LOGGED = 100_000


class FailedEntries(Feature):
    def __init__(self, context: Context, terms: Mapping[str, Term]) -> None:
        super().__init__(context, terms)
        self._locks: dict[str, str] = {}  # the site that reconciles each shard's log
        self._failed: dict[str, dict[Entry, Conflict]] = {}  # by shard
        self._reported_at = 0.0
        self._undone: dict[Entry, float] = {}  # with when
        self._logged: dict[Entry, None] = {}  # oldest first
        context.mesh.serve(LOCK, self._lock)
        context.mesh.serve(REPORT, self._report)
        context.mesh.serve(KEEP, self._keep)

    def problems(self) -> list[str]:
        # The sites that refuse say so again in each pass.
        fresh = time.monotonic() - self._reported_at < LOCK_S
        failed = [conflict for entries in self._failed.values() for conflict in entries.values() if fresh]
        return [
            f"writes made here were refused by too many sites to reach write_quorum, such as to "
            f"{escape(conflict.key, 100)}; `rreplay reconcile` lists them"
            for conflict in failed[:1]
        ]

    def _term(self, shard: str) -> Term:
        if shard not in self.terms:
            raise CallError(f"the lease of shard {shard} has moved")
        return self.terms[shard]

    async def _lock(self, site: str, shard: str) -> AsyncGenerator[tuple[Position, int], None]:
        """Closes a stretch of the shard's log. The lock lasts as long as the call."""
        backlog, name = self.context.backlog, shard_of(self._term(shard).tail.origin)
        if shard in self._locks:
            raise CallError(f"site {self._locks[shard]} is reconciling it")
        self._locks[shard] = site
        try:
            stretch = {
                origin: backlog.last(origin) for origin in backlog.origins() if shard_of(origin) == name
            }
            yield stretch, self.context.config.write_quorum
            await asyncio.sleep(LOCK_S)
        finally:
            del self._locks[shard]

    async def _report(self, _: str, request: Any) -> AsyncGenerator[list[Entry], None]:
        """Logs each failed entry once, and answers with those that may be rolled back."""
        shard, entries = msgspec.convert(request, tuple[str, list[Entry]])
        known = self._failed.get(shard, {})
        failed = {entry: found for entry in entries if (found := known.get(entry) or self._find(entry))}
        if new := [conflict for entry, conflict in failed.items() if entry not in self._logged]:
            self.context.conflicts.add(new)
            self._logged = dict.fromkeys([*self._logged, *failed][-_MOST_LOGGED:])
        self._failed[shard], self._reported_at = failed, time.monotonic()
        yield [entry for entry, conflict in failed.items() if self._rolls_back(conflict.key)]

    async def _keep(self, _: str, request: Any) -> AsyncGenerator[list[Entry], None]:
        """Stores the values that are about to be undone, and answers with the entries that it stored."""
        shard, entries = msgspec.convert(request, tuple[str, list[Entry]])
        failed = self._failed.get(shard, {})
        # Each site that refused comes to undo it, and the second would store and undo the first one's work.
        now = time.monotonic()
        self._undone = {entry: at for entry, at in self._undone.items() if now - at < _UNDO_S}
        kept = [entry for entry in entries if entry in failed and entry not in self._undone]
        node = self._term(shard).master.node
        values = []
        try:
            for db in {failed[entry].db for entry in kept}:
                keys = {failed[entry].key for entry in kept if failed[entry].db == db}
                values += await read_values(node, db, list(keys))
        except (OSError, RedisError) as error:
            raise CallError(f"cannot read the values to undo: {error}") from None
        Losers(self.context.config.data_dir).keep("rollback", values)
        self._undone |= dict.fromkeys(kept, now)
        yield kept

    def _find(self, entry: Entry) -> Conflict | None:
        if frame := self.context.backlog.get(entry.origin, entry.seq):
            for db, commands in runs_of(frame):
                for command in commands:
                    if key_id(db, command[1]) == entry.key_id:
                        return Conflict(db, command[1], "no_quorum", Stamp.of(frame).write(0, command))
        return None

    def _rolls_back(self, key: bytes) -> bool:
        config = self.context.config
        return next(
            (route.rollback for route in config.routes if matcher([route.keys])(key)), config.rollback
        )
