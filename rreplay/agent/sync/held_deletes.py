"""Deletes that a recovery inferred, and that are too many to ship without the user's word."""

from collections.abc import AsyncIterator, Mapping
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

from prometheus_client import Gauge

from rreplay.agent.context import Context
from rreplay.agent.shard.term import Term
from rreplay.agent.sync.bulk_snapshots import fetch, ship
from rreplay.agent.sync.source import Progress
from rreplay.backlog.tables import KeyTable
from rreplay.errors import UserError
from rreplay.repair import standing

_NAMED = 1000


class HeldDeletes:
    def __init__(self, context: Context, terms: Mapping[str, Term]) -> None:
        self.counts: dict[str, int] = {}  # by shard, of those that this agent holds
        self._context, self._terms = context, terms
        gauge = Gauge(
            "rreplay_deletes_held", "Inferred deletes awaiting confirmation", registry=context.registry
        )
        gauge.set_function(lambda: sum(self.counts.values()))

    def _path(self, shard: str) -> Path:
        return self._context.config.data_dir / "shards" / shard / "deletes.sqlite"

    def load(self, shard: str) -> None:
        if (path := self._path(shard)).exists():
            with closing(KeyTable.load(path)) as table:
                self.counts[shard] = len(table)

    def hold(self, shard: str, deletes: KeyTable) -> None:
        deletes.save(self._path(shard))
        self.counts[shard] = len(deletes)

    async def name(self, _: Any) -> AsyncIterator[Any]:
        named: list[dict[str, Any]] = []
        for shard in self.counts:
            with closing(KeyTable.load(self._path(shard))) as table:
                rows = ({"db": db, "key": key} for db, keys in table.pages() for key in keys)
                named += islice(rows, _NAMED - len(named))
        yield {"deletes": sum(self.counts.values()), "keys": named}

    async def settle(self, request: Any) -> AsyncIterator[Any]:
        """Ships the deletes, or without `confirm` takes those keys back."""
        count = sum(self.counts.values())
        for shard in list(self.counts):
            term = self._terms[shard]
            if term.phase != standing.LIVE:
                raise UserError(f"shard {shard} is {term.phase}; try again once it is live")
            with closing(KeyTable.load(path := self._path(shard))) as table:
                if request["confirm"]:
                    await ship(self._context, term, table, Progress())
                else:
                    await fetch(term, table)
            path.unlink()
            del self.counts[shard]
        yield count

    def problems(self) -> list[str]:
        return [
            f"{count} keys left shard {shard} while no agent ran, and the other sites still have them; "
            "run `rreplay sync --confirm-deletes` or `rreplay sync --refuse-deletes`"
            for shard, count in self.counts.items()
        ]
