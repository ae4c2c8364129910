"""One attempt to bring a frozen shard in line with its donors. A failed one can be run again from the start.

Mostly the shard takes the donors' images and their position. Then the keys that its own clients wrote
meanwhile are fetched again, since no image has those writes. If only Redis's backlog overflowed, it
keeps its position and ships what differs; the other sites replay their later writes on that.
"""

import asyncio
import json
import logging
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, closing

from rreplay.agent.context import Context, wall_us
from rreplay.agent.shard import diagnosis
from rreplay.agent.shard.diagnosis import GAP, JOIN, NEW, REFILL, RESUME
from rreplay.agent.shard.term import Term
from rreplay.agent.sync.bulk_snapshots import ship
from rreplay.agent.sync.changes import Changes
from rreplay.agent.sync.copying import Copy, touched
from rreplay.agent.sync.images import POLL_S, Images
from rreplay.agent.sync.list_merge import ListMerge
from rreplay.agent.sync.refill import Refill
from rreplay.agent.sync.source import Progress, Source
from rreplay.backlog.index import OVERWROTE, KeyIndex
from rreplay.backlog.tables import KeyTable
from rreplay.core.effects import NO_KEY
from rreplay.core.frames import Position, is_sibling, shard_of, site_of
from rreplay.core.merging.batch import Batch
from rreplay.core.sites.holdings import furthest, nearest
from rreplay.core.writes import Key
from rreplay.link.calls import CallError
from rreplay.repair import standing
from rreplay.repair.install import function_command
from rreplay.repair.large import LargeKeys
from rreplay.repair.pace import Pace
from rreplay.repair.scope import Scope
from rreplay.repair.verdicts import Terms
from rreplay.store.connection import parse_info
from rreplay.store.shard import key_counts

MASS_DELETE_KEYS = 1000
MASS_DELETE_SHARE = 0.1

_FRAMES_WAIT_S = 10.0
_REASONS = {JOIN: "first-contact", GAP: "gap"}


log = logging.getLogger(__name__)


def gaps(context: Context, term: Term) -> Position:
    """Of each origin whose next frames only a sync can replace, the last such frame."""
    gone = {origin: context.backlog.first(origin) - 1 for origin in context.backlog.origins()}
    gone = furthest([gone, term.merger.pulls])
    return {origin: seq for origin, seq in gone.items() if seq > term.merger.applied.get(origin, 0)}


class Attempt:
    def __init__(
        self,
        context: Context,
        term: Term,
        images: Images,
        index: KeyIndex,
        progress: Progress,
        refill: Refill,
    ) -> None:
        self.kind = term.tail.facts[diagnosis.RECOVERY]
        self.stack = AsyncExitStack()
        self._context, self._term, self._images, self._index = context, term, images, index
        self.to_fetch, self.inferred_deletes = self._table(), self._table()
        self.awaits_confirmation = False
        self._progress, self._pace, self._flushes = progress, Pace(), term.flushes
        self._large, self._refill = LargeKeys(self._table()), refill
        self._to_pull: list[Key] = []
        self._now_ms = wall_us() // 1000
        self._start: Position = {}
        self._libraries: set[bytes] = set()  # their source
        self._key_counts: dict[int, int] = {}
        self._may_have_evicted = False

    def _table(self) -> KeyTable:
        return self.stack.enter_context(closing(KeyTable(self._context.config.data_dir)))

    async def run(self, plan: standing.Plan) -> None:
        term, progress = self._term, self._progress
        await term.submit()
        await term.submit()
        self._start = dict(term.merger.applied)
        progress.step, progress.donors = "waiting for images", sorted({r.site for r, _ in plan.donors})
        copies = [
            Copy(self._context, term, s, self._table, progress, self._large) for s in await self._open(plan)
        ]
        progress.total_bytes = sum(copy.source.header.size for copy in copies)
        progress.step, progress.started = "comparing", time.monotonic()
        await self._list_own_keys(copies)
        intact = self.kind == RESUME and await self._is_intact(copies)
        if intact and all(self._index.in_rings(self._start, c.source.header.reach) for c in copies):
            changes = [Changes(term, copy, self._table) for copy in copies]
            await self._jump(self._start)
            for copy, found in zip(copies, changes, strict=True):
                await self._find_changes(copy, found)
        else:
            progress.step = "copying"
            lists_from = await self._note_copying(copies)
            noted = json.loads(term.tail.facts.get(diagnosis.COPIED_FROM, "{}"))
            copied_before = {donor: self._context.backlog.renamed(at) for donor, at in noted.items()}
            for copy in copies:
                await self._prepare(copy, intact, lists_from)
                await self._hear_writes_since_first_attempt(copy, copied_before)
                await copy.run(self._now_ms)
                if self.kind in (REFILL, NEW) and copy.has_strays():
                    # An old backup may hold keys that were deleted at any time since.
                    since = {} if copy.terms.unknown_writes else self._start
                    await copy.source.written_since(since, copy.theirs)
                await copy.settle_rest()
                if (
                    self.kind == REFILL
                    and copy.mine
                    and await copy.source.written_since(self._start, copy.rivals)
                ):
                    copy.knows_rivals = True
            await self._adopt_position(copies)
        progress.step, term.phase = "shipping", standing.SHARING if self.kind == JOIN else term.phase
        term.publish()
        await self._ship_all(copies)

    async def stand_alone(self) -> None:
        """With no donor, the data here is the truth, and this shard's old frames must not run again."""
        backlog, own = self._context.backlog, shard_of(self._term.tail.origin)
        if self.kind in (RESUME, REFILL):
            ran = {origin: backlog.last(origin) for origin in backlog.origins() if shard_of(origin) == own}
            await self._jump(self._term.merger.applied | ran)
        elif self.kind == GAP:
            log.error("no site has applied the frames that shard %s lacks; going on without them", own)
            await self._jump(self._term.merger.applied | gaps(self._context, self._term))

    @property
    def _merges_lists(self) -> bool:
        """An eviction here is in no frame, and a census would spread it."""
        return self.kind in (NEW, REFILL) and self._term.merger.ledger.server.eviction == "noeviction"

    def _hears_us(self, site: str, origin_site: str | None = None) -> bool:
        mesh, sender = self._context.mesh, origin_site or self._context.config.site
        return mesh.topology.leads_to(sender, site) and not mesh.is_read_only(sender)

    def _wanted(self) -> Position:
        """What a donor should have applied before its image is taken."""
        context, own = self._context, shard_of(self._term.tail.origin)
        if self.kind == GAP:
            return gaps(context, self._term)
        if self.kind == JOIN:
            reports = context.mesh.reports().values()
            return {
                r.origin: r.seq
                for r in reports
                if r.phase in standing.MEMBERS and context.mesh.reachable(r.site)
            }
        return self._start | {
            o: context.backlog.last(o) for o in context.backlog.origins() if shard_of(o) == own
        }

    async def _open(self, plan: standing.Plan) -> list[Source]:
        context, wanted, sources = self._context, self._wanted(), list[Source]()
        sites = list(dict.fromkeys(report.site for report, _ in plan.donors))
        for report, slots in plan.donors:
            earlier = tuple(sites[: sites.index(report.site)]) if context.rules.tables else ()
            scope = Scope(slots, context.rules, (context.config.site, report.site), earlier)
            after = {o: seq for o, seq in wanted.items() if self._hears_us(report.site, site_of(o))}
            request: dict[str, object] = {
                "purpose": f"sync {self._term.master.shard}",
                "merges_lists": self._merges_lists,
            }
            if self.kind in (NEW, JOIN, REFILL) and not sources:  # the first donor can start on its parcels
                request["now_ms"] = self._now_ms
            source = await Source.open(context.mesh, report, scope, after=after, copies=True, **request)
            self.stack.push_async_callback(source.close)
            sources.append(source)
            header = source.header
            header.position, header.reach = map(context.backlog.renamed, (header.position, header.reach))
            # A client's write to a key that has been copied must be later than what the copy had.
            context.clock.observe(header.timestamp_us, wall_us())
        reached = _furthest(sources)
        if self.kind == GAP and all(reached.get(o, 0) < seq for o, seq in wanted.items()):
            raise CallError("no reachable site has applied the frames that are missing here")
        return sources

    async def _list_own_keys(self, copies: list[Copy]) -> None:
        term = self._term
        text, functions = await term.tail.shard.connection.pipeline(
            [("INFO", "keyspace", "stats", "server"), ("FUNCTION", "LIST")]
        )
        self._key_counts = key_counts(info := parse_info(text))
        sealed_s_ago = (wall_us() - int(term.tail.facts.get(diagnosis.BROKE_AT, 0))) / 1e6
        counted_none = info["evicted_keys"] == "0" and int(info["uptime_in_seconds"]) + 1 >= sealed_s_ago
        self._may_have_evicted = term.merger.ledger.server.eviction != "noeviction" and not counted_none
        if sum(self._key_counts.values()) <= 1 and not functions:  # the agent's own
            return
        image = self._large.image = self.stack.enter_context(closing(await self._images.take(term)))
        for copy in copies:
            for db, rows in image.fingerprints(
                copy.source.scope, self._now_ms, self._libraries, note=self._large.note
            ):
                copy.here.add([(db, key, value, 0) for key, value in rows])
                await self._pace.rest()
        if not self._large.huge:
            image.close()

    async def _is_intact(self, copies: list[Copy]) -> bool:
        """Whether Redis still has every write of this shard's frames. If so, they count as applied."""
        backlog, origin = self._context.backlog, self._term.tail.origin
        sealed_at = int(self._term.tail.facts[diagnosis.BROKE_AT])
        heads = _furthest([copy.source for copy in copies], reach=True)
        await self._await_frames(heads)
        ran: Position = {}
        for other in {*heads, *backlog.origins()} - {origin}:
            last, applied = max(backlog.last(other), heads.get(other, 0)), self._start.get(other, 0)
            if shard_of(other) == shard_of(origin) and last > applied:
                frame = backlog.get(other, last)
                # The frames of one seal count up from its timestamp.
                if frame is None or frame.timestamp > sealed_at + last - applied:
                    return False
                ran[other] = last
        self._start |= ran
        return bool(sealed_at)

    async def _await_frames(self, heads: Position) -> None:
        """For as long as they keep coming."""
        backlog, deadline, lasts = self._context.backlog, 0.0, None
        while missing := [
            backlog.last(o) for o, seq in heads.items() if seq > max(backlog.last(o), self._start.get(o, 0))
        ]:
            if missing != lasts:
                deadline, lasts = time.monotonic() + _FRAMES_WAIT_S, missing
            if time.monotonic() > deadline:
                return
            await asyncio.sleep(POLL_S)

    async def _fill(self, table: KeyTable, scope: Scope, after: Position, until: Position) -> None:
        for rows in self._index.between(after, until):
            table.add(scope.rows(rows))
            await self._pace.rest()

    async def _note_copying(self, copies: list[Copy]) -> Position | None:
        """Returns how far the lists go that earlier attempts copied, if that is known."""
        refill, origin = self._refill, self._term.tail.origin
        before = self._start if refill.jumped else refill.copied_from
        before = before and self._context.backlog.renamed(before)
        if before is None:
            refill.copied_from = nearest([copy.source.header.position for copy in copies])
            if refill.began_empty.get(origin, 0) is None:
                refill.began_empty[origin] = self._term.merger.applied.get(origin, 0)
            self._store_refill()
        if before is None or not refill.accounted:
            return None
        await self._await_frames(_furthest([copy.source for copy in copies]))
        return before

    def _store_refill(self) -> None:
        if self._term.flushes == self._flushes:
            self._refill.store(self._term.tail.facts)

    async def _prepare(self, copy: Copy, intact: bool, lists_from: Position | None) -> None:
        source, kind, start, origin = copy.source, self.kind, self._start, self._term.tail.origin
        position, heard = source.header.position, self._hears_us(source.report.site)
        # What a donor never gets is no reason to doubt its copy.
        base = position if heard or kind == GAP else position | {origin: start.get(origin, 0)}
        ran = {origin: start.get(origin, 0)} if kind == REFILL else start
        await self._fill(copy.mine, source.scope, base, ran)
        if kind in (NEW, REFILL) and (unsettled := set(source.header.unsettled)):
            # The donor has these frames, but perhaps not what they wrote.
            for rows in self._index.between({origin: self._refill.since}, {origin: start.get(origin, 0)}):
                copy.mine.add([row for row in source.scope.rows(rows) if row[:2] in unsettled])
                await self._pace.rest()
        copy.own_seq = max(start.get(origin, 0), base.get(origin, 0))
        known = True
        if kind in (GAP, RESUME) or (kind == JOIN and any(site_of(o) != site_of(origin) for o in start)):
            known = await source.written_since(start, copy.theirs)
        if self._merges_lists and heard and self._refill.since <= position.get(origin, 0):
            taken = self._refill.taken(self._context.backlog)
            copy.lists = ListMerge(self._term, source, self._refill, taken, lists_from)
        else:
            self._refill.accounted = False
            self._store_refill()
            self.to_fetch.add([(db, key, 0, 0) for db, key in source.header.disputed])
        backlog = self._context.backlog
        lost = any(
            backlog.first(o) > position.get(o, 0) + 1 for o, seq in start.items() if seq > position.get(o, 0)
        )
        unknown_writes = kind != REFILL or not self._term.flushes
        copy.terms = Terms(
            unknown_writes, kind in (JOIN, NEW, REFILL), kind == GAP, lost or not heard, not known, intact
        )
        copy.reason = _REASONS.get(kind, "recovery")

    async def _hear_writes_since_first_attempt(self, copy: Copy, earlier: dict[str, Position]) -> None:
        """Else a key that was copied then, and deleted at the donor since, would pass for this site's own."""
        facts, source = self._term.tail.facts, copy.source
        donor, positions = shard_of(source.report.origin), earlier.values()
        if self.kind == JOIN and earlier:
            # What came from another donor is as old as the oldest of its images.
            oldest = {o: min(position.get(o, 0) for position in positions) for o in source.header.reach}
            same_site = all(site_of(other) == source.report.site for other in earlier)
            await source.written_since(earlier.get(donor, oldest) if same_site else oldest, copy.theirs)
        if self.kind in (JOIN, NEW):
            noted = json.loads(facts.get(diagnosis.COPIED_FROM, "{}"))
            facts[diagnosis.COPIED_FROM] = json.dumps({donor: source.header.position} | noted)

    async def _jump(self, position: Position, before: Callable[[], None] = lambda: None) -> None:
        term, origin = self._term, self._term.tail.origin

        def build() -> Batch:
            before()
            if term.flushes == self._flushes:
                term.jump(position | {origin: term.merger.applied.get(origin, 0)})
            return Batch()

        await term.submit(build)
        if term.flushes != self._flushes:
            raise CallError("Redis was flushed again")

    async def _adopt_position(self, copies: list[Copy]) -> None:
        origin, reached = self._term.tail.origin, _furthest([c.source for c in copies])
        final = {
            o: max(self._start.get(o, 0), reached.get(o, 0)) for o in {*self._start, *reached} - {origin}
        }
        pushes = Batch()
        for copy in copies:
            header, scope = copy.source.header, copy.source.scope
            # Frames that count as applied from now on, but whose writes neither copy has.
            had = {} if self.kind == REFILL else self._start
            after = {o: max(header.position.get(o, 0), had.get(o, 0)) for o in final}
            until = {
                o: seq
                for o, seq in final.items()
                if seq > after[o] and not is_sibling(o, copy.source.report.origin)
            }
            await self._await_frames(until)
            lists = copy.lists.catch_up(after, until, pushes) if copy.lists else set()
            for rows in self._index.between(after, until):
                self.to_fetch.add([row for row in scope.rows(rows) if row[:2] not in lists])
                await self._pace.rest()
        await self._term.submit(lambda: pushes)

        def hear() -> None:
            for copy in copies:
                copy.hear_own_writes()
            self._refill.jumped = True
            self._store_refill()

        await self._jump(final, hear)
        for copy in copies:
            await self._sort_own_writes(copy)

    async def _sort_own_writes(self, copy: Copy) -> None:
        """The merge rule never saw these beside the donor's writes, so one site's copy settles them."""
        heard = self._hears_us(copy.source.report.site)
        settled: set[Key] = set()
        if heard and self.kind == REFILL:  # or this site would answer a request for one with a delete
            self.to_fetch.add(copy.source.scope.rows([(db, key, 0, 0) for db, key in copy.awaited]))
        if copy.lists:
            settled, wrong = await copy.lists.finish(copy.mine, [copy.raced, self.to_fetch])
            self.to_fetch.add([(db, key, 0, 0) for db, key in wrong])
        for db, keys in copy.mine.pages():
            if heard and self.kind in (NEW, REFILL):  # a snapshot would claim writes that this copy lacks
                copy.to_ship.remove(db, self.to_fetch.find(db, keys))
            shipped, raced = copy.to_ship.find(db, keys), copy.raced.find(db, keys)
            keys = [key for key in keys if key != NO_KEY and key not in shipped and (db, key) not in settled]
            if copy.knows_rivals:  # a key that was overwritten here, and written nowhere else, is right
                rival, own = touched(copy.rivals, db, keys), copy.mine.find(db, keys)
                keys = [key for key in keys if rival(key) or key in raced or not own[key][1] & OVERWROTE]
            if self.kind == GAP:
                theirs = touched(copy.theirs, db, keys)
                keys = [key for key in keys if theirs(key) or key in raced]
            if copy.terms.crosses_gap and copy.terms.final:
                # One that only expired here would go as a delete, and end a key that the donor renewed.
                written = [key for key, (at, _) in copy.mine.find(db, keys).items() if at]
                copy.to_ship.add([(db, key, 0, 0) for key in written if key not in raced])
                keys = list(raced)
            self.to_fetch.add([(db, key, 0, 0) for key in keys if heard])
            await self._pace.rest()

    async def _find_changes(self, copy: Copy, changes: Changes) -> None:
        header, origin = copy.source.header, self._term.tail.origin
        reach = {o: seq for o, seq in header.reach.items() if o != origin}
        await self._fill(copy.theirs, copy.source.scope, self._start, reach)
        copy.own_seq, copy.reason = header.position.get(origin, 0), "recovery"
        await changes.find(self._now_ms, self._may_have_evicted, self.to_fetch)
        await changes.settle_overwritten()
        await changes.renew()
        await changes.name_pushes(self._start)

    async def _infer_deletes(self, missing: KeyTable) -> None:
        """An eviction, a flush that does not replicate and a refused write leave keys missing too."""
        context = self._context
        for record in context.conflicts.read() if missing else ():
            if record.reason == "refused":
                missing.remove(record.db, [record.key])
            await self._pace.rest()
        for db, keys in () if self._may_have_evicted else missing.pages():
            flushed = context.rules.flush == "none" and db not in self._key_counts
            (self.to_fetch if flushed else self.inferred_deletes).add([(db, key, 0, 0) for key in keys])
            await self._pace.rest()

    async def _ship_all(self, copies: list[Copy]) -> None:
        for copy in copies:
            await ship(self._context, self._term, copy.renewed, self._progress, self._large, if_present=True)
            await self._infer_deletes(copy.missing)
            for db, key in self._large.huge:
                if copy.to_ship.find(db, [key]):
                    copy.to_ship.remove(db, [key])
                    self._to_pull.append((db, key))
        deletes = len(self.inferred_deletes)
        self.awaits_confirmation = deletes > max(
            MASS_DELETE_KEYS, MASS_DELETE_SHARE * (sum(self._key_counts.values()) + deletes)
        )
        for table in [
            *(copy.to_ship for copy in copies),
            *([] if self.awaits_confirmation else [self.inferred_deletes]),
        ]:
            await ship(self._context, self._term, table, self._progress, self._large)
        known = set[bytes]().union(*(copy.libraries for copy in copies))
        if self.kind == JOIN and (
            own := [c for c in map(function_command, self._libraries) if c[1] not in known]
        ):
            batch = Batch()
            batch.notes.extend_run(0, own)
            await self._term.submit(lambda: batch)

    async def offer_huge_keys(self) -> None:
        """The other sites copy them from an image. This comes last, since they need this shard as a donor."""

        def build() -> Batch:
            batch = Batch()
            for db, key in self._to_pull if self._term.flushes == self._flushes else ():
                batch.notes.add(db, [b"@pull", key])
            return batch

        if self._to_pull:
            await self._term.submit(build)
            self._progress.keys_shipped += len(self._to_pull)


def _furthest(sources: list[Source], reach: bool = False) -> Position:
    """A shard's own image says how far its frames are covered; its siblings' images hold none of them."""
    shards = {shard_of(source.report.origin) for source in sources}
    found: Position = {}
    for source in sources:
        for origin, seq in (source.header.reach if reach else source.header.position).items():
            if not (is_sibling(origin, source.report.origin) and shard_of(origin) in shards):
                found[origin] = max(seq, found.get(origin, 0))
    return found
