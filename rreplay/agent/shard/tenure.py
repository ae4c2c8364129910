"""One hold on a shard's lease at one master: the tail, and a term for each arrangement of its slots."""

import asyncio
import json
import logging
import time
from collections.abc import Callable
from contextlib import ExitStack, closing

from msgspec.structs import replace

from rreplay.agent.context import Context, wall_us
from rreplay.agent.feature import Feature
from rreplay.agent.shard.diagnosis import RECOVERY, REFILL, diagnose
from rreplay.agent.shard.judge import Judge
from rreplay.agent.shard.leases import ADDRESS_FACT, Leases
from rreplay.agent.shard.resharding import UNREAD, Rearranged, Resharding
from rreplay.agent.shard.resume import (
    RULES_FACT,
    Start,
    begin_added,
    begin_at_promotion,
    promoted_at,
    resume,
    rules_digest,
    seal_that_arrived,
)
from rreplay.agent.shard.saved_seal import SavedSeal
from rreplay.agent.shard.tail import Reopen, Tail
from rreplay.agent.shard.term import Term
from rreplay.agent.sync import refill
from rreplay.backlog.rows import DiskRows
from rreplay.core import seals
from rreplay.core.frames import Position, is_sibling, shard_of, site_of
from rreplay.core.merging.batch import Batch
from rreplay.core.merging.ledger import Server
from rreplay.core.merging.merger import Merger
from rreplay.core.merging.selection import Selector
from rreplay.core.seals import Seal
from rreplay.core.sites import holdings
from rreplay.core.sites.holdings import Holding
from rreplay.core.tailing import rewind
from rreplay.core.tailing.capture import Capture
from rreplay.core.writes import Conflict
from rreplay.store.connection import Connection
from rreplay.store.events import Listener, enable_events
from rreplay.store.own_keys import NODE_FACT
from rreplay.store.shard import Shard, Stored, eviction_policy
from rreplay.store.topology import Master, Seat

_LOGGED_FACT = "logged"  # until the window is rebuilt: the frames whose conflicts are surely in a log
_FRAME_PATIENCE_S = 15.0
_POLL_S = 0.01
_MOST_OVERLAPS = 8

log = logging.getLogger(__name__)


class Tenure:
    def __init__(
        self,
        context: Context,
        seat: Seat,
        shard: Shard,
        saved: SavedSeal,
        resharding: Resharding,
        leases: Leases,
        may_ship: Callable[[], bool],
    ) -> None:
        self._context, self._seat, self._shard = context, seat, shard
        self._saved, self._resharding, self._leases = saved, resharding, leases
        self._may_ship = may_ship
        self._awaits_frames = True
        self._wake = asyncio.Event()

    async def attach(
        self, name: str, stored: Stored | None, seal: Seal | None, info: dict[str, str], all_framed: bool
    ) -> Tail:
        context, shard, full_name = self._context, self._shard, f"{self._context.config.site}/{name}"
        if seal:
            context.clock.pass_own(seal.timestamp)  # a new epoch must sort after that one
            context.backlog.renamed(seal.applied)
        if seal and not stored and (end := promoted_at(seal.checkpoint.replication_id, info)) is not None:
            if (arrived := await seal_that_arrived(context, shard, seal, end)) is None:
                start = await begin_at_promotion(context, shard, full_name, seal, end)
                return await self._follow(name, start, seal)
            seal = arrived
        start = await resume(context, shard, full_name, seal, info, all_framed)
        if start.halves or any(seq < context.backlog.last(o) for o, seq in (start.kept or {}).items()):
            log.info("Redis at %s lacks writes that this site has shipped", self._seat.node)
        return await self._follow(name, start, seal)

    async def attach_added(self, name: str, seal: Seal | None) -> Tail:
        context, site = self._context, self._context.config.site
        start = await begin_added(
            context, self._shard, f"{site}/{name}", seal if seal and not seal.slots else None
        )
        facts = {UNREAD: "1"} if start.has_data or (seal and UNREAD in seal.facts) else {}
        local = {o: context.backlog.last(o) for o in context.backlog.origins() if site_of(o) == site}
        now, holder = context.clock.now(wall_us()), context.agent_id
        seal = Seal(
            seals.VERSION, b"", start.origin, now, (), local, {}, {}, start.checkpoint, {}, holder, facts
        )
        self._saved.save(seal)
        return await self._follow(name, start, seal)

    async def _follow(self, name: str, start: Start, seal: Seal | None) -> Tail:
        context, shard, connection = self._context, self._shard, self._shard.connection
        with ExitStack() as on_failure:
            on_failure.callback(start.replica.close)
            listener = Listener(on_failure.enter_context(closing(await Connection.open(connection.node))))
            judge = Judge(connection, listener, seal.facts.get("totals", "") if seal else "")
            capture = Capture(start.checkpoint, context.rules, await shard.key_specs(), shard.is_cluster)
            tail = Tail(context, shard, start, capture, judge, self._wake.set, seal)
            tail.may_ship, tail.await_events = self._may_ship, listener.catch_up
            tail.review = self._resharding.review if shard.is_cluster else None
            connection.on_close = lambda: tail.interrupt(connection.error)
            listener.connection.on_close = lambda: tail.interrupt(listener.connection.error)
            # The stream has the last seal even if a flush or an eviction took the own key.
            await tail.catch_up()
            on_failure.pop_all()
        self._name, self._tail, self._listener = name, tail, listener
        return tail

    async def run(
        self,
        stored: Stored | None,
        terms: dict[str, Term],
        features: list[Feature],
        seat: Callable[[], Seat],
        sealed: Callable[[], None],
        begun: Callable[[Term], None],
    ) -> None:
        holding, backlog = await self._prepare(stored), self._context.backlog
        while True:
            with ExitStack() as stack:
                stack.callback((rows := DiskRows(self._saved.directory / "window.sqlite")).clear)
                holding = self._renamed(holding)
                names = dict(backlog.retired.totals)
                term = terms[self._name] = await self._open_term(holding, rows, sealed)
                backlog.on_retire.append(self._tail.reopen)
                stack.callback(backlog.on_retire.remove, self._tail.reopen)
                if names != backlog.retired.totals:
                    self._tail.reopen()
                try:
                    begun(term)
                    async with asyncio.TaskGroup() as tasks:
                        for feature in features:
                            tasks.create_task(feature.attend(term))
                        if self._shard.is_cluster:
                            tasks.create_task(self._resharding.watch(term, lambda: seat().layout.owned))
                        tasks.create_task(self._saved.keep(term.tail))
                        tasks.create_task(term.run())
                except* Rearranged:
                    holding = self._resharding.rearrange(term)
                except* Reopen:
                    holding = Holding(term.master.slots, term.merger.applied, term.merger.restart_floor)
                finally:
                    del terms[self._name]

    def _renamed(self, holding: Holding) -> Holding:
        backlog, tail = self._context.backlog, self._tail
        if isinstance(tail.interruption, Reopen):
            tail.interruption = None
        if tail.origin in backlog.retired:
            raise ConnectionError("its epoch has been retired, since this host's clock was far behind")
        if _LOGGED_FACT in tail.facts:
            tail.facts[_LOGGED_FACT] = json.dumps(backlog.renamed(json.loads(tail.facts[_LOGGED_FACT])))
        halves = [half for half in rewind.halves_of(tail.facts) if half.origin not in backlog.retired]
        tail.facts[rewind.FACT] = rewind.as_fact(halves)
        self._resharding.rename()
        holding = holding.renamed(backlog.renamed)
        # Another shard's frames never run here, so those that have left the rings are not missed.
        gone = {o: backlog.first(o) - 1 for o in backlog.origins() if is_sibling(o, tail.origin)}
        return replace(holding, applied=holding.applied | holdings.furthest([holding.applied, gone]))

    async def _prepare(self, stored: Stored | None) -> Holding:
        context, shard, tail = self._context, self._shard, self._tail
        await enable_events(shard.connection)
        self._listener.subscribe(shard.own_key)
        self._listener.enabled = await enable_events(shard.connection)
        seal, start = tail.newest_seal, tail.start
        holding = Holding(self._seat.layout.owned, {}, {})
        if seal:
            tail.facts = dict(seal.facts)
            tail.facts.setdefault(_LOGGED_FACT, json.dumps(seal.seen))
            context.clock.pass_own(seal.timestamp)
            slots = seal.slots if shard.is_cluster and start.history == "unbroken" else holding.slots
            holding = Holding(slots, seal.applied | (start.kept or {}), seal.floor)
        if start.history != "unbroken":
            tail.facts.pop(holdings.FACT, None)
            refill.note_break(tail.facts, start)
            if shard.is_cluster and stored and site_of(stored.seal.origin) == context.config.site:
                holding = await self._resharding.after_break(tail, stored.seal, holding)
        halves = [*rewind.halves_of(tail.facts), *start.halves]
        overlaps = [*rewind.overlaps_of(tail.facts), *start.overlaps]
        tail.facts.pop(rewind.OVERLAPS_FACT, None)
        if overlaps := [o for o in overlaps if o.origin not in context.backlog.retired][-_MOST_OVERLAPS:]:
            tail.facts[rewind.OVERLAPS_FACT] = rewind.as_fact(overlaps)
        tail.facts |= diagnose(start, stored.seal if stored else None, tail.facts) | {
            NODE_FACT: self._seat.node_id,
            ADDRESS_FACT: self._leases.address(shard),
            RULES_FACT: rules_digest(context),
            rewind.FACT: rewind.as_fact([h for h in halves if h.seq > holding.applied.get(h.origin, 0)]),
        }
        report = context.mesh.reports().get((context.config.site, self._name))
        if report and start.history == "broken" and not stored and tail.facts[RECOVERY] == REFILL:
            # A standby's copy of the seal may be old, and all sites would reopen their windows that far.
            applied = holdings.furthest(map(context.backlog.renamed, (holding.applied, report.applied)))
            # The report may count an own frame that was lost before it reached a ring.
            own = [origin for origin in applied if shard_of(origin) == shard_of(tail.origin)]
            applied |= {origin: min(applied[origin], context.backlog.last(origin)) for origin in own}
            holding = Holding(holding.slots, applied, dict(applied))
        self._resharding.resume(tail.facts, holding.slots)
        await tail.judge_stretches()
        shard.take(stored)
        return holding

    async def _await_window(self, holding: Holding, applied: Position) -> bool:
        """Until other agents have replaced the window's missing and damaged frames. False if none did."""
        backlog, mesh, tail = self._context.backlog, self._context.mesh, self._tail
        will_sync = tail.start.history != "unbroken" and RECOVERY in tail.facts
        patience_s, awaited = 0 if will_sync else _FRAME_PATIENCE_S, set[str]()
        for origin, last in applied.items():
            for seq in range(max(holding.floor.get(origin, 0) + 1, backlog.first(origin)), last + 1):
                give_up = time.monotonic() + patience_s
                while seq >= backlog.first(origin) and not backlog.get(origin, seq):
                    if away := {site for site in mesh.sites() if patience_s and not mesh.reachable(site)}:
                        give_up = time.monotonic() + patience_s
                        for site in away - awaited:
                            log.warning("remote writes wait for frames that site %s may have", site)
                        awaited |= away
                    elif time.monotonic() >= give_up:
                        log.warning(
                            "no reachable agent has frame %d of %r; run `rreplay verify`", seq, origin
                        )
                        self._awaits_frames = will_sync
                        return False
                    tail.check()
                    if tail.needs_seal:
                        await tail.seal(Batch(), holding.slots, applied, holding.floor)
                    await asyncio.sleep(_POLL_S)
                    await tail.rest()
                await tail.rest()
        return True

    def _log_once(self, conflicts: list[Conflict]) -> None:
        """The last batch's, which this agent may or may not have logged before it stopped."""
        log = self._context.conflicts
        unlogged = {(c.db, c.key, c.loser.timestamp if c.winner else None): c for c in conflicts}
        for record in log.read() if unlogged else ():
            unlogged.pop((record.db, record.key, record.loser.timestamp_us if record.winner else None), None)
        if unlogged:
            log.add(list(unlogged.values()))

    async def _open_term(self, holding: Holding, rows: DiskRows, sealed: Callable[[], None]) -> Term:
        context, shard, tail, capture = self._context, self._shard, self._tail, self._tail.capture
        applied = holding.applied | {capture.framed.origin: capture.framed.seq}
        for _ in range(2):  # the second records the first one's verdicts
            await tail.seal(Batch(), holding.slots, applied, holding.floor)
            # The rebuild waits for frames that ran before remote ones, unless only a term can release them.
            origin, released = capture.checkpoint.origin, capture.checkpoint.seq
            applied[origin] = released if tail.hides_flush else max(released, applied.get(origin, 0))
            sealed()
        tail.offer_unreleased()
        server = Server(await shard.database_count(), eviction_policy(await shard.connection.info("memory")))
        selector = Selector(context.opener, context.rules, holding.slots)
        merger = Merger(tail.origin, holding.floor, context.backlog, selector, rows, context.clock, server)
        merger.limit, merger.halves = self._resharding.limit, rewind.halves_of(tail.facts)
        if await self._await_window(holding, applied):
            for _ in merger.rebuilding(applied, wall_us(), json.loads(tail.facts.get(_LOGGED_FACT, "null"))):
                await tail.rest()
        else:
            merger.jump(applied)  # a history with holes would mend keys to wrong values
        if tail.needs_seal:  # or the first mends would run over all that clients wrote during the rebuild
            await tail.seal(Batch(), holding.slots, applied, holding.floor)
        merger.enter_local(
            [frame for frame in tail.take_frames() if frame.seq > applied.get(frame.origin, 0)]
        )
        self._log_once(merger.ledger.conflicts)
        merger.ledger.conflicts = []
        tail.facts.pop(_LOGGED_FACT, None)
        master = Master(self._name, self._seat.node, holding.slots, shard.own_key)
        term = Term(context, master, tail, merger, self._wake)
        term.awaits_frames = self._awaits_frames
        return term
