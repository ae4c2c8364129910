"""Sends or asks for many keys through the rings, as snapshots."""

import asyncio
import time
from collections.abc import Iterator
from functools import partial

from rreplay.agent.context import Context
from rreplay.agent.shard.term import Term
from rreplay.agent.sync.images import POLL_S
from rreplay.agent.sync.source import Progress
from rreplay.backlog.tables import KeyTable
from rreplay.core.effects import NO_KEY
from rreplay.core.frames import site_of
from rreplay.core.merging.batch import Batch
from rreplay.link.calls import CallError
from rreplay.repair import standing
from rreplay.repair.large import LargeKeys
from rreplay.repair.pace import RateLimit

_FRAMES_AHEAD = 8  # of the other sites
_MOST_FETCHES = 5000


async def ship(
    context: Context,
    term: Term,
    table: KeyTable,
    progress: Progress,
    large: LargeKeys | None = None,
    if_present: bool = False,
) -> None:
    """No faster than the reachable sites apply it, or it would push itself out of the ring."""
    mesh, origin, flushes, limit = context.mesh, term.tail.origin, term.flushes, RateLimit()

    def lag() -> int:
        sites = {
            site
            for site in mesh.sites()
            if mesh.reachable(site) and mesh.topology.leads_to(site_of(origin), site)
        }
        reports = [r for r in mesh.reports().values() if r.site in sites and r.phase == standing.LIVE]
        return term.merger.applied.get(origin, 0) - min(
            (r.applied.get(origin, 0) for r in reports), default=2**63
        )

    def written() -> int:
        return context.backlog.offset_after(origin, context.backlog.last(origin))

    def batches() -> Iterator[tuple[int, list[bytes]]]:
        for db, keys in table.pages():
            yield from ((db, some) for some in (large.batches(db, keys) if large else [keys]))

    for db, keys in batches():
        if term.flushes != flushes:
            raise CallError("Redis was flushed again")
        before = written()
        await term.snapshot([(db, key) for key in keys], if_present)
        progress.keys_shipped += len(keys)
        await limit.spend(written() - before, context.config.sync_rate)
        deadline = time.monotonic() + 1
        while lag() > _FRAMES_AHEAD and time.monotonic() < deadline:
            await asyncio.sleep(POLL_S)


async def fetch(term: Term, table: KeyTable) -> None:
    """Have the other sites send these keys again. The term must not be frozen."""

    def build(db: int, keys: list[bytes]) -> Batch:
        term.merger.ledger.fetch(db, keys)
        batch = Batch()
        for key in keys:
            batch.notes.add(db, [b"@want", key])  # at once, since only that tells a restart of them
        return batch

    for db, keys in table.pages():
        while len(term.merger.contests.unsettled) > _MOST_FETCHES and not term.frozen:
            await asyncio.sleep(POLL_S)
        await term.submit(partial(build, db, [key for key in keys if key != NO_KEY]))
