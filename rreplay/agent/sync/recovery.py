"""Brings a shard whose past is unknown back in line with the other sites."""

import asyncio
import logging
import random
import sqlite3
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from typing import Any

from prometheus_client import Counter, Gauge

from rreplay.agent.context import Context, agent_of
from rreplay.agent.feature import Feature
from rreplay.agent.shard.diagnosis import BROKE_AT, COPIED_FROM, GAP, JOIN, NEW, RECOVERY, REFILL, RESUME
from rreplay.agent.shard.retiring import retire_origins
from rreplay.agent.shard.term import Term
from rreplay.agent.sync import refill
from rreplay.agent.sync.attempt import Attempt
from rreplay.agent.sync.bulk_snapshots import fetch
from rreplay.agent.sync.donors import gaps
from rreplay.agent.sync.held_deletes import HeldDeletes
from rreplay.agent.sync.images import Images
from rreplay.agent.sync.peers import Peers, announce_winner
from rreplay.agent.sync.preview import preview
from rreplay.agent.sync.source import Progress
from rreplay.agent.sync.verification import Verification
from rreplay.backlog.index import KeyIndex
from rreplay.core.frames import Origin, is_sibling, site_of
from rreplay.core.merging.batch import Batch
from rreplay.core.slots import shared_slots
from rreplay.link.calls import CallError
from rreplay.rdb import RdbError
from rreplay.repair import standing
from rreplay.repair.standing import Plan

_TICK_S = 0.5
_LONGEST_RETRY_S = 60.0
_FEW_FRAMES = 1000  # these are sooner replayed than an image is taken
_WAITING = {
    NEW: standing.EMPTY,
    JOIN: standing.WAITING,
    REFILL: standing.EMPTIED,
    RESUME: standing.RESUMING,
    GAP: standing.BEHIND,
}
_WORKING = {JOIN: standing.JOINING, GAP: standing.MERGING}
_CAUSES = {
    NEW: "it is new",
    JOIN: "it holds data that the other sites have not seen",
    REFILL: "Redis lost its data",
    RESUME: "Redis's stream does not go on from the last seal",
    GAP: "frames that it lacks have left the rings, or name a key that is too large for them",
}

log = logging.getLogger(__name__)


class Recovery(Feature):
    def __init__(self, context: Context, terms: Mapping[str, Term]) -> None:
        super().__init__(context, terms)
        self.index = KeyIndex(context.backlog.directory.with_name("index.sqlite"), context.backlog)
        self.images = Images(context, terms, self.index)
        self._held = held = HeldDeletes(context, terms)
        self._verification = Verification(context, self.images, self.index, lambda: bool(held.counts))
        self.commands = {"sync.deletes": held.settle, "sync.held": held.name, "sync.preview": self._preview}
        self.commands |= self._verification.commands
        self._progress: dict[str, Progress] = {}
        self._obstacles: dict[str, str] = {}
        self._syncs = Counter(
            "rreplay_full_syncs", "Full syncs finished", ["cause"], registry=context.registry
        )
        left = Gauge("rreplay_full_sync_left_bytes", "RDB bytes still to be read", registry=context.registry)
        left.set_function(lambda: sum(p.total_bytes - p.done_bytes for p in self._progress.values()))
        context.backlog.before_discard = self._before_discard
        context.mesh.on_change.append(self._alert)
        announce_winner(context)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._verification.run(self._leads))
            await self._keep_house()

    def _leads(self) -> bool:
        """The main process of the agent that has slot 0, so that it has every result, also of `verify`."""
        me = self.context.config.site, self.context.agent_id
        reports = (r for r in self.context.mesh.reports().values() if (r.site, agent_of(r.holder)) == me)
        return any(shared_slots(report.slots, ((0, 0),)) for report in reports)

    async def _preview(self, site: str | None) -> AsyncIterator[Any]:
        yield await preview(self.context.config, self.context.mesh, self.context.rules, site)

    async def _keep_house(self) -> None:
        while True:
            await asyncio.sleep(_TICK_S)
            self.images.expire()
            retire_origins(self.context, self.terms.values())
            announce_winner(self.context)
            for origin, last in self.index.origins().items():
                if origin in self.context.backlog.retired or not self._is_needed(origin, last):
                    with suppress(sqlite3.OperationalError):  # on a full disk, until the next time
                        self.index.drop(origin)

    def _alert(self) -> None:
        for term in self.terms.values():
            term.alarm.set()

    def _is_needed(self, origin: Origin, seq: int) -> bool:
        mesh = self.context.mesh
        due = {site for site in mesh.sites() if mesh.topology.leads_to(site_of(origin), site)}
        reports = [report for report in mesh.reports().values() if report.site in due]
        return due != {r.site for r in reports} or any(r.applied.get(origin, 0) < seq for r in reports)

    def _before_discard(self, origin: Origin, first: int, last: int) -> None:
        if self._is_needed(origin, last):
            self.index.note(origin, first, last)
            # The merge rule still needs these writes, for those that the lagging site made meanwhile.
            if frame := self.context.backlog.get(origin, last):
                for term in self.terms.values():
                    term.merger.window.write_rows(frame.timestamp)

    def _holds(self, term: Term, origin: Origin) -> bool:
        """Else a joiner could not tell the group's keys from those that its own frames had made there."""
        mesh, (site, shard, _) = self.context.mesh, origin.split("/")
        if term.merger.applied.get(origin) or site == self.context.config.site or site not in mesh.sites():
            return False
        report = mesh.reports().get((site, shard))
        if report is None:
            return all(other != site for other, _ in mesh.reports())
        return report.phase in standing.UNHEARD

    async def attend(self, term: Term) -> None:
        facts, shard = term.tail.facts, term.master.shard
        term.merger.holds = lambda origin: self._holds(term, origin)
        term.synced = facts.get(RECOVERY) not in (NEW, JOIN, REFILL)
        Peers(self.context, term).announce_group()
        self._held.load(shard)
        try:
            if (
                request := self.context.config.data_dir / "shards" / shard / standing.KEEP_DATA_FILE
            ).exists():
                await self._keep_data(term)
                request.unlink()
            if facts.get(RECOVERY) == NEW:
                term.frozen, term.phase = True, standing.WAITING
                if await term.tail.shard.connection.call("FUNCTION", "LIST"):  # no key count shows these
                    facts[RECOVERY] = JOIN
            while True:
                term.alarm.clear()
                if RECOVERY in facts or self._diagnose(term):
                    await self._recover(term)
                else:
                    await term.alarm.wait()
                    await asyncio.sleep(0 if RECOVERY in facts else _TICK_S / 5)
        finally:
            for by_shard in (self._progress, self._obstacles, self._held.counts):
                by_shard.pop(shard, None)

    async def _keep_data(self, term: Term) -> None:
        """The user put this data here, so every frame so far counts as applied."""

        def build() -> Batch:
            backlog = self.context.backlog
            held = {
                origin: backlog.last(origin) for origin in backlog.origins() if origin != term.tail.origin
            }
            term.jump(term.merger.applied | held)
            _forget_recovery(term.tail.facts)
            return Batch()

        term.frozen, term.phase = True, standing.COPYING
        await term.submit(build)
        log.warning("shard %s keeps its data; run `rreplay repair --from` with this site", term.master.shard)
        if RECOVERY not in term.tail.facts:
            self._go_live(term)

    def _diagnose(self, term: Term) -> bool:
        if Peers(self.context, term).has_stranger():
            term.tail.facts[RECOVERY] = JOIN
        elif "gap" in term.merger.blocked.values() and self._needs_donor(term):
            term.tail.facts[RECOVERY] = GAP
        return RECOVERY in term.tail.facts

    def _needs_donor(self, term: Term) -> bool:
        """Not for a gap in another shard's frames, which the next term leaves behind."""
        missing = gaps(self.context.backlog, term)
        if siblings := {origin for origin in missing if is_sibling(origin, term.tail.origin)}:
            term.tail.reopen()
        return len(missing) > len(siblings)

    def _enter(self, term: Term, phase: str) -> None:
        term.phase = phase
        term.publish()

    async def _recover(self, term: Term) -> None:
        facts, shard, retry_s = term.tail.facts, term.master.shard, _TICK_S
        failure = ""
        while RECOVERY in facts:
            term.alarm.clear()
            if refill.FACT not in facts:
                await term.submit()  # the writes before a flush are then in frames
            origin = term.tail.origin
            record = refill.current(facts, origin, term.merger.applied.get(origin, 0))
            self._revise(term)
            if RECOVERY not in facts:
                break
            kind = facts[RECOVERY]
            term.synced = term.synced and kind != REFILL
            term.frozen, term.tail.judge.ships_evictions = kind != GAP, kind == GAP
            self._enter(term, _WAITING[kind])
            plan = Peers(self.context, term).plan()
            if isinstance(plan, str):
                self._obstacles[shard] = f"waiting for {plan}"
                await term.alarm.wait()
                continue
            self._obstacles.pop(shard, None)
            try:
                await self._attempt(term, plan, record)
            except (CallError, RdbError, OSError, sqlite3.OperationalError) as error:
                if failure != (failure := str(error)):
                    retry_s = _TICK_S  # only a failure that comes again is likely to last
                    log.warning("the sync of shard %s will be tried again: %s", shard, error)
                self._obstacles[shard] = str(error)
                self._enter(term, _WAITING[facts.get(RECOVERY, kind)])
                await asyncio.sleep(retry_s * random.uniform(0.5, 1))
                retry_s = min(2 * retry_s, _LONGEST_RETRY_S)
            finally:
                self._progress.pop(shard, None)
        self._obstacles.pop(shard, None)
        self._go_live(term)

    def _revise(self, term: Term) -> None:
        facts = term.tail.facts
        if facts[RECOVERY] == NEW and term.flushes:
            facts[RECOVERY] = REFILL
        elif facts[RECOVERY] == RESUME and Peers(self.context, term).has_stranger():
            facts[RECOVERY] = JOIN
        elif facts[RECOVERY] == GAP and not self._needs_donor(term):
            _forget_recovery(facts)

    def _go_live(self, term: Term) -> None:
        term.frozen, term.synced, term.tail.judge.ships_evictions = False, True, True
        self._enter(term, standing.LIVE)
        term.wake()

    async def _attempt(self, term: Term, plan: Plan, record: refill.Refill) -> None:
        context, facts, shard, flushes = self.context, term.tail.facts, term.master.shard, term.flushes
        kind, group, peers = facts[RECOVERY], plan.group, Peers(context, term)
        if kind == GAP and peers.group:
            group = peers.group  # a donor that has just joined may still be known by its old one
        replays = (
            kind == NEW and not group and all(sum(r.applied.values()) < _FEW_FRAMES for r, _ in plan.donors)
        )
        progress = self._progress[shard] = Progress()
        attempt = Attempt(context, term, self.images, self.index, progress, record)
        shipping = attempt.shipping
        async with attempt.stack:
            if plan.donors and not replays:
                log.info("shard %s starts a full sync, since %s", shard, _CAUSES[kind])
                term.frozen, term.tail.judge.ships_evictions = True, False
                self._enter(term, _WORKING.get(kind, standing.COPYING))
                await attempt.run(plan)
                self._syncs.labels(kind).inc()
                log.info(
                    "shard %s took %d keys and shipped %d", shard, progress.keys_copied, progress.keys_shipped
                )
            elif kind != NEW:
                await attempt.stand_alone()
            if term.flushes != flushes:
                raise CallError("Redis was flushed again")
            if plan.founds and kind in (JOIN, RESUME):
                group = peers.new_group()
            if shipping.awaits_confirmation:
                self._held.hold(shard, shipping.inferred_deletes)
            peers.join(group)
            await shipping.offer_huge_keys()
            term.frozen = False
            # Until they are asked for, a crash would forget which keys are wrong.
            await fetch(term, shipping.to_fetch)
            if term.flushes == flushes:
                _forget_recovery(facts)
                await term.submit()

    def status(self) -> dict[str, Any]:
        shards = {}
        for shard, term in self.terms.items():
            entry = shards[shard] = {"phase": term.phase, "deletes_held": self._held.counts.get(shard, 0)}
            if p := self._progress.get(shard):
                entry |= {
                    "step": p.step,
                    "donors": p.donors,
                    "left_s": p.left_s,
                    "total_bytes": p.total_bytes,
                }
                entry |= {
                    "done_bytes": p.done_bytes,
                    "keys_copied": p.keys_copied,
                    "keys_shipped": p.keys_shipped,
                }
            elif shard in self._obstacles:
                entry["step"] = self._obstacles[shard]
        return {"sync": shards, "verify": self._verification.results}

    def problems(self) -> list[str]:
        obstacles = [f"shard {shard} needs a full sync: {why}" for shard, why in self._obstacles.items()]
        return obstacles + self._held.problems() + self._verification.problems()


def _forget_recovery(facts: dict[str, str]) -> None:
    for name in (RECOVERY, BROKE_AT, COPIED_FROM, refill.FACT):
        facts.pop(name, None)
