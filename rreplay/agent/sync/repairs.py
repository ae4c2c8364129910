"""Mends keys that differ: the losing sites store their copies, and then the winner ships a snapshot."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Iterable
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

import msgspec

from rreplay import rdb
from rreplay.agent.context import Context
from rreplay.agent.sync.comparison import shards_of
from rreplay.agent.sync.copying import record_loss
from rreplay.agent.sync.images import POLL_S, Images, ask_one
from rreplay.backlog.index import DELETED, KeyIndex
from rreplay.core.frames import Position, covers, site_of
from rreplay.core.sites.reports import Report
from rreplay.core.slots import slot_mask, slot_of
from rreplay.core.writes import Key
from rreplay.link.calls import CallError
from rreplay.repair import choice
from rreplay.repair.choice import ABSENT, Copy, LastWrite
from rreplay.repair.image import fingerprint
from rreplay.repair.losers import Losers, read_values
from rreplay.repair.pace import Pace

_KEYS_AT_ONCE = 500
_ARRIVAL_S = 30.0


class Mend(NamedTuple):
    db: int
    key: bytes
    winner: str
    reason: str
    deletes: bool
    losers: list[str]


def _slices(keys: Iterable[Key]) -> Iterable[tuple[int, list[bytes]]]:
    for db, group in groupby(sorted(keys), itemgetter(0)):
        names = [key for _, key in group]
        for at in range(0, len(names), _KEYS_AT_ONCE):
            yield db, names[at : at + _KEYS_AT_ONCE]


class Repairs:
    def __init__(
        self, context: Context, images: Images, index: KeyIndex, holds_deletes: Callable[[], bool]
    ) -> None:
        self._context, self._images, self._index = context, images, index
        self._holds_deletes = holds_deletes
        context.mesh.serve("repair.copies", self._copies)
        context.mesh.serve("repair.keep", self._keep)
        context.mesh.serve("repair.ship", self._ship)

    def _by_shard(self, site: str, keys: list[Key]) -> list[tuple[Report, list[Key]]]:
        masks = [(report, slot_mask(report.slots)) for report in shards_of(self._context.mesh, site)]
        split = [(report, [key for key in keys if mask[slot_of(key[1])]]) for report, mask in masks]
        return [(report, some) for report, some in split if some]

    async def plan(self, keys: list[Key], truth: str | None, share: float) -> list[Mend]:
        """A snapshot goes to every site that holds the key, so all that are reachable are asked."""
        mesh, here = self._context.mesh, self._context.config.site
        copies: dict[Key, dict[str, Copy]] = defaultdict(dict)
        for site in filter(mesh.reachable, sorted(mesh.sites())):
            held = [key for key in keys if self._context.rules.held_by(site, *key)]
            for report, some in self._by_shard(site, held):
                found = await ask_one(
                    mesh, report, "repair.copies", keys=some, records=not truth, share=share
                )
                for key, copy in zip(some, msgspec.convert(found, list[Copy]), strict=True):
                    copies[key][site] = copy
        mends = []
        for key, by_site in copies.items():
            losers_of = {
                site: [
                    o
                    for o, other in by_site.items()
                    if other.fingerprint != copy.fingerprint and self._sends(site, o)
                ]
                for site, copy in by_site.items()
            }
            eligible = [site for site, losers in losers_of.items() if losers]
            chosen = (truth, choice.TOLD) if truth else choice.choose(by_site, eligible, here)
            if chosen and (winner := chosen[0]) in eligible:
                mends.append(Mend(*key, *chosen, by_site[winner].fingerprint == ABSENT, losers_of[winner]))
        return mends

    def _sends(self, sender: str, receiver: str) -> bool:
        mesh = self._context.mesh
        return mesh.topology.leads_to(sender, receiver) and not mesh.is_read_only(sender)

    async def apply(self, mends: list[Mend]) -> None:
        mesh = self._context.mesh
        for at in range(0, len(mends), _KEYS_AT_ONCE):
            some = mends[at : at + _KEYS_AT_ONCE]
            for winner in {mend.winner for mend in some}:
                won = [mend for mend in some if mend.winner == winner]
                losers = {site for mend in won for site in mend.losers}
                for site in losers:
                    for report, keys in self._by_shard(site, [m[:2] for m in won if site in m.losers]):
                        await ask_one(mesh, report, "repair.keep", keys=keys, winner=winner)
                shipped: Position = {}
                for report, keys in self._by_shard(winner, [mend[:2] for mend in won]):
                    shipped |= await ask_one(mesh, report, "repair.ship", keys=keys)
                await self._await_arrival(losers, shipped)

    async def _await_arrival(self, sites: set[str], position: Position) -> None:
        reports, deadline = self._context.mesh.reports(), time.monotonic() + _ARRIVAL_S
        while not all(covers(r.applied, position) for r in reports.values() if r.site in sites):
            if time.monotonic() > deadline:
                return
            await asyncio.sleep(POLL_S)

    async def _copies(self, _: str, request: Any) -> AsyncGenerator[list[Copy], None]:
        term, keys = self._images.term(request["shard"]), [(db, key) for db, key in request["keys"]]
        if request["records"] and self._holds_deletes():
            # No ring has those deletes, so the writes before them would pass for the newest.
            raise CallError(
                f"deletes wait at site {self._context.config.site}; "
                "run `rreplay sync --confirm-deletes` or `rreplay sync --refuse-deletes` there"
            )
        applied, pace, found = dict(term.merger.applied), Pace(request["share"]), {}
        writes = await self._last_writes(set(keys), {}, applied, pace) if request["records"] else {}
        for db, names in _slices(keys):
            for _db, key, payload, deadline in await read_values(term.master.node, db, names):
                found[db, key] = fingerprint(db, key, rdb.payload_digest(payload), max(deadline, 0))
                await pace.rest()
        # A write that came while the rings were read makes the older record worthless.
        await term.submit()
        await term.submit()
        writes |= await self._last_writes(set(keys), applied, dict(term.merger.applied), pace)
        yield [Copy(found.get(key, ABSENT), writes.get(key)) for key in keys]

    async def _last_writes(
        self, keys: set[Key], after: Position, until: Position, pace: Pace
    ) -> dict[Key, LastWrite]:
        backlog, writes = self._context.backlog, dict[Key, LastWrite]()

        def note(found: Iterable[tuple[Key, LastWrite]]) -> None:
            for key, write in found:
                if write.timestamp >= writes.get(key, write).timestamp:
                    writes[key] = write

        for origin, last in until.items():
            for rows in () if after else self._index.indexed(origin):
                site = site_of(origin)
                note(
                    ((db, key), LastWrite(at, site, ABSENT if flags & DELETED else None))
                    for db, key, at, flags in rows
                    if (db, key) in keys
                )
                await pace.rest()
            for seq in range(max(after.get(origin, 0) + 1, backlog.first(origin)), last + 1):
                if frame := backlog.get(origin, seq):
                    note(choice.last_writes(frame, keys))
                await pace.rest()
        return writes

    async def _keep(self, _: str, request: Any) -> AsyncGenerator[None, None]:
        context, term = self._context, self._images.term(request["shard"])
        for db, names in _slices(request["keys"]):
            Losers(context.config.data_dir).keep("repair", await read_values(term.master.node, db, names))
            record_loss(context, "repair", db, names, context.config.site, request["winner"])
        yield None

    async def _ship(self, _: str, request: Any) -> AsyncGenerator[Position, None]:
        term = self._images.term(request["shard"])
        await term.snapshot([(db, key) for db, key in request["keys"]])
        await term.submit()
        yield {term.tail.origin: term.merger.applied.get(term.tail.origin, 0)}
