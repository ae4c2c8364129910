"""One attempt to bring a frozen shard in line with its donors. A failed one can be run again from the start.

Mostly the shard takes the donors' images and their position. Then the keys that its own clients wrote
meanwhile are fetched again, since no image has those writes. If only Redis's backlog overflowed, it
keeps its position and ships what differs; the other sites replay their later writes on that.
"""

import json
import logging
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, closing

from rreplay.agent.context import Context, wall_us
from rreplay.agent.shard import diagnosis
from rreplay.agent.shard.diagnosis import GAP, JOIN, NEW, REFILL, RESUME
from rreplay.agent.shard.term import Term
from rreplay.agent.sync.changes import Changes
from rreplay.agent.sync.copying import Copy, touched
from rreplay.agent.sync.donors import (
    await_frames,
    await_readable,
    covered_by,
    gaps,
    has_reached,
    merges_lists,
    open_sources,
    own_heads,
    sends_to,
)
from rreplay.agent.sync.images import Images
from rreplay.agent.sync.list_merge import ListMerge, runs_between
from rreplay.agent.sync.refill import Refill
from rreplay.agent.sync.shipping import Inventory, Shipping
from rreplay.agent.sync.source import Progress
from rreplay.backlog.index import OVERWROTE, KeyIndex
from rreplay.backlog.tables import KeyTable
from rreplay.core.effects import NO_KEY
from rreplay.core.frames import Position, is_sibling, shard_of, site_of
from rreplay.core.merging.batch import Batch
from rreplay.core.sites.holdings import furthest, nearest
from rreplay.core.writes import Key
from rreplay.link.calls import CallError
from rreplay.repair import standing
from rreplay.repair.large import LargeKeys
from rreplay.repair.pace import Pace
from rreplay.repair.scope import Scope
from rreplay.repair.verdicts import Terms
from rreplay.store.connection import parse_info
from rreplay.store.shard import key_counts

_REASONS = {JOIN: "first-contact", GAP: "gap"}


log = logging.getLogger(__name__)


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
        self._progress, self._pace, self._flushes = progress, Pace(), term.flushes
        self._large, self._refill = LargeKeys(self._table()), refill
        self.shipping = Shipping(context, term, self._table, progress, self._large)
        self._to_fetch = self.shipping.to_fetch
        self._now_ms = wall_us() // 1000
        self._start: Position = {}

    def _table(self) -> KeyTable:
        return self.stack.enter_context(closing(KeyTable(self._context.config.data_dir)))

    async def run(self, plan: standing.Plan) -> None:
        term, progress = self._term, self._progress
        await term.submit()
        await term.submit()
        self._start = dict(term.merger.applied)
        progress.step, progress.donors = "waiting for images", sorted({r.site for r, _ in plan.donors})
        sources = await open_sources(self._context, term, plan, self._had(), self._now_ms, self.stack)
        copies = [Copy(self._context, term, source, self._table, progress, self._large) for source in sources]
        progress.total_bytes = sum(copy.source.header.size for copy in copies)
        progress.step, progress.started = "comparing", time.monotonic()
        inventory = await self._list_own_keys(copies)
        intact = self.kind == RESUME and await self._is_intact(copies)
        if intact and all(self._index.in_rings(self._start, c.source.header.reach) for c in copies):
            changes = [Changes(term, copy, self._table) for copy in copies]
            await self._jump(self._start)
            for copy, found in zip(copies, changes, strict=True):
                await self._find_changes(copy, found, inventory.may_have_evicted)
        else:
            progress.step = "copying"
            await self._copy_all(copies, intact)
            await self._adopt_position(copies)
        progress.step, term.phase = "shipping", standing.SHARING if self.kind == JOIN else term.phase
        term.publish()
        await self.shipping.ship_keys(copies, inventory)
        if self.kind == JOIN:
            await self.shipping.ship_libraries(copies, inventory)

    async def stand_alone(self) -> None:
        """With no donor, the data here is the truth, and this shard's old frames must not run again."""
        backlog, own = self._context.backlog, shard_of(self._term.tail.origin)
        if self.kind in (RESUME, REFILL):
            await self._jump(self._term.merger.applied | own_heads(backlog, self._term))
        elif self.kind == GAP:
            log.error("no site has applied the frames that shard %s lacks; going on without them", own)
            await self._jump(self._term.merger.applied | gaps(backlog, self._term))

    def _had(self) -> Position:
        """How far anything here may go, whether it was applied or copied."""
        return furthest([self._start, self._context.backlog.renamed(self._refill.copied_to)])

    def _hears_us(self, site: str) -> bool:
        return sends_to(self._context.mesh, self._context.config.site, site)

    async def _list_own_keys(self, copies: list[Copy]) -> Inventory:
        term = self._term
        text, functions = await term.tail.shard.connection.pipeline(
            [("INFO", "keyspace", "stats", "server"), ("FUNCTION", "LIST")]
        )
        info = parse_info(text)
        sealed_s_ago = (wall_us() - int(term.tail.facts.get(diagnosis.BROKE_AT, 0))) / 1e6
        counted_none = info["evicted_keys"] == "0" and int(info["uptime_in_seconds"]) + 1 >= sealed_s_ago
        evicts = term.merger.ledger.server.eviction != "noeviction"
        inventory = Inventory(key_counts(info), set(), evicts and not counted_none)
        if sum(inventory.key_counts.values()) <= 1 and not functions:  # the agent's own
            return inventory
        image = self._large.image = self.stack.enter_context(closing(await self._images.take(term)))
        for copy in copies:
            for db, rows in image.fingerprints(
                copy.source.scope, self._now_ms, inventory.libraries, note=self._large.note
            ):
                copy.here.add([(db, key, value, 0) for key, value in rows])
                await self._pace.rest()
        if not self._large.huge:
            image.close()
        return inventory

    async def _is_intact(self, copies: list[Copy]) -> bool:
        """Whether Redis still has every write of this shard's frames. If so, they count as applied."""
        backlog, origin = self._context.backlog, self._term.tail.origin
        sealed_at = int(self._term.tail.facts[diagnosis.BROKE_AT])
        heads = covered_by([copy.source for copy in copies], reach=True)
        await await_frames(backlog, self._start, heads)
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

    async def _fill(self, table: KeyTable, scope: Scope, after: Position, until: Position) -> None:
        for rows in self._index.between(after, until):
            table.add(scope.rows(rows))
            await self._pace.rest()

    async def _note_copying(self, copies: list[Copy]) -> Position | None:
        """Returns how far the lists go that earlier attempts copied, if that is known."""
        refill, origin, renamed = self._refill, self._term.tail.origin, self._context.backlog.renamed
        sources = [copy.source for copy in copies]
        positions, reached = [source.header.position for source in sources], covered_by(sources)
        if refill.copied_from is not None:
            positions.append(renamed(refill.copied_from))
            # A list could have pushes that an image lacks, and would get them again from the frames.
            ahead = self._had()
            ahead.pop(origin, None)
            refill.accounted &= all(has_reached(source, ahead) for source in sources)
        elif refill.began_empty.get(origin, 0) is None:
            refill.began_empty[origin] = self._term.merger.applied.get(origin, 0)
        refill.copied_from = nearest(positions)
        refill.copied_to = furthest([renamed(refill.copied_to), reached])
        refill.update(self._term.tail.facts)
        if not (refill.accounted and merges_lists(self._term)):
            return None
        await await_readable(self._context.backlog, refill.copied_from, reached)
        return refill.copied_from

    async def _copy_all(self, copies: list[Copy], intact: bool) -> None:
        lists_from = await self._note_copying(copies)
        noted = json.loads(self._term.tail.facts.get(diagnosis.COPIED_FROM, "{}"))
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
            if self.kind == REFILL and copy.mine:
                copy.knows_rivals = await copy.source.written_since(self._start, copy.rivals)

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
        if merges_lists(self._term) and heard and self._refill.since <= position.get(origin, 0):
            taken = self._refill.taken(self._context.backlog)
            copy.lists = ListMerge(self._term, source, self._refill, taken, lists_from)
            copy.lists.begin()
        else:
            self._refill.accounted = False
            self._refill.update(self._term.tail.facts)
            self._to_fetch.add([(db, key, 0, 0) for db, key in source.header.disputed])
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
        origin, reached = self._term.tail.origin, covered_by([c.source for c in copies])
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
            await await_readable(self._context.backlog, after, until)
            if self.kind == REFILL:
                await copy.run_sets(runs_between(self._term, after, until))
                # The copy of these is this shard's own, which lacks what the donor has had for them since.
                if kept := {key for db, key in header.unsettled if copy.mine.find(db, [key])}:
                    await copy.prolong(runs_between(self._term, self._start, header.position), kept)
            await copy.prolong(runs_between(self._term, after, until))
            lists = copy.lists.catch_up(after, until, pushes) if copy.lists else set()
            for rows in self._index.between(after, until):
                self._to_fetch.add([row for row in scope.rows(rows) if row[:2] not in lists])
                await self._pace.rest()
        await self._term.submit(lambda: pushes)

        def hear() -> None:
            for copy in copies:
                copy.hear_own_writes()

        await self._jump(final, hear)
        for copy in copies:
            await self._sort_own_writes(copy)

    async def _sort_own_writes(self, copy: Copy) -> None:
        """The merge rule never saw these beside the donor's writes, so one site's copy settles them."""
        heard = self._hears_us(copy.source.report.site)
        settled: set[Key] = set()
        if heard and self.kind in (NEW, REFILL, RESUME):  # the donor may die before it ships them
            self._to_fetch.add(copy.source.scope.rows([(*key, 0, 0) for key in copy.source.header.unsettled]))
        if copy.lists:
            settled, wrong = await copy.lists.finish(copy.mine, [copy.raced, self._to_fetch])
            self._to_fetch.add([(db, key, 0, 0) for db, key in wrong])
        for db, keys in copy.mine.pages():
            if heard and self.kind in (NEW, REFILL):  # a snapshot would claim writes that this copy lacks
                copy.to_ship.remove(db, self._to_fetch.find(db, keys))
                copy.to_ship.remove(db, [key for key, (at, _) in copy.rivals.find(db, keys).items() if at])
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
            self._to_fetch.add([(db, key, 0, 0) for key in keys if heard])
            await self._pace.rest()

    async def _find_changes(self, copy: Copy, changes: Changes, may_have_evicted: bool) -> None:
        header, origin = copy.source.header, self._term.tail.origin
        reach = {o: seq for o, seq in header.reach.items() if o != origin}
        await self._fill(copy.theirs, copy.source.scope, self._start, reach)
        copy.own_seq, copy.reason = header.position.get(origin, 0), "recovery"
        await changes.find(self._now_ms, may_have_evicted, self._to_fetch)
        await changes.settle_overwritten()
        await changes.renew()
        await changes.name_pushes(self._start)
