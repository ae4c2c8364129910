"""Brings a shard whose past is unknown back in line with the other sites."""

import asyncio
import logging
import random
import sqlite3
from collections.abc import AsyncIterator, Mapping
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

from prometheus_client import Counter, Gauge

from rreplay.agent.context import Context, agent_of
from rreplay.agent.feature import Feature
from rreplay.agent.shard.diagnosis import BROKE_AT, COPIED_FROM, GAP, JOIN, NEW, RECOVERY, REFILL, RESUME
from rreplay.agent.shard.retiring import retire_origins
from rreplay.agent.shard.term import Term
from rreplay.agent.sync import refill
from rreplay.agent.sync.attempt import Attempt, gaps
from rreplay.agent.sync.bulk_snapshots import fetch, ship
from rreplay.agent.sync.images import Images
from rreplay.agent.sync.preview import preview
from rreplay.agent.sync.source import Progress
from rreplay.agent.sync.verification import Verification
from rreplay.backlog.index import KeyIndex
from rreplay.backlog.tables import KeyTable
from rreplay.core.frames import Origin, is_sibling, site_of
from rreplay.core.merging.batch import Batch
from rreplay.core.slots import shared_slots
from rreplay.errors import UserError
from rreplay.link.calls import CallError
from rreplay.rdb import RdbError
from rreplay.repair import standing
from rreplay.repair.standing import Peer, Plan

_GROUPS = "groups"  # the fact that lists the groups whose data is here, this shard's own first
_WINNER = "first_contact_winner"
_TICK_S = 0.5
_LONGEST_RETRY_S = 60.0
_FEW_FRAMES = 1000  # these are sooner replayed than an image is taken
_NAMED_DELETES = 1000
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
        self._verification = Verification(context, self.images, self.index, lambda: bool(self._held_deletes))
        self.commands = {"sync.deletes": self._settle_deletes, "sync.preview": self._preview}
        self.commands["sync.held"] = self._list_deletes
        self.commands |= self._verification.commands
        self._progress: dict[str, Progress] = {}
        self._obstacles: dict[str, str] = {}
        self._held_deletes: dict[str, int] = {}
        self._syncs = Counter(
            "rreplay_full_syncs", "Full syncs finished", ["cause"], registry=context.registry
        )
        left = Gauge("rreplay_full_sync_left_bytes", "RDB bytes still to be read", registry=context.registry)
        left.set_function(lambda: sum(p.total_bytes - p.done_bytes for p in self._progress.values()))
        held = Gauge(
            "rreplay_deletes_held", "Inferred deletes awaiting confirmation", registry=context.registry
        )
        held.set_function(lambda: sum(self._held_deletes.values()))
        context.backlog.before_discard = self._before_discard
        context.mesh.on_change.append(self._alert)
        context.mesh.announce(_WINNER, context.config.first_contact_winner)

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
            if (winner := self.context.config.first_contact_winner) != self._winners().get(
                self.context.config.site
            ):
                self.context.mesh.announce(_WINNER, winner)
            for origin, last in self.index.origins().items():
                if origin in self.context.backlog.retired or not self._is_needed(origin, last):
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
        self._announce(term)
        if (path := self._deletes_path(shard)).exists():
            with closing(KeyTable.load(path)) as table:
                self._held_deletes[shard] = len(table)
        try:
            if (request := self._deletes_path(shard).with_name(standing.KEEP_DATA_FILE)).exists():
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
            for by_shard in (self._progress, self._obstacles, self._held_deletes):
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
        if standing.stranger(_groups(term), self._peers(term), self._winners().values()):
            term.tail.facts[RECOVERY] = JOIN
        elif "gap" in term.merger.blocked.values() and self._needs_donor(term):
            term.tail.facts[RECOVERY] = GAP
        return RECOVERY in term.tail.facts

    def _needs_donor(self, term: Term) -> bool:
        """Not for a gap in another shard's frames, which the next term leaves behind."""
        missing = gaps(self.context, term)
        if siblings := {origin for origin in missing if is_sibling(origin, term.tail.origin)}:
            term.tail.reopen()
        return len(missing) > len(siblings)

    def _winners(self) -> dict[str, str]:
        return {site: named for site, named in self.context.mesh.announcements(_WINNER).items() if named}

    def _senders(self, term: Term) -> set[str]:
        """A read-only site has nothing of its own to give, but can give back what was lost here."""
        mesh, here = self.context.mesh, self.context.config.site
        lost_data = term.tail.facts.get(RECOVERY) in (REFILL, RESUME)
        linked = {site for site in mesh.sites() - {here} if mesh.topology.leads_to(site, here)}
        return {site for site in linked if lost_data or not mesh.is_read_only(site)}

    def _peers(self, term: Term) -> list[Peer]:
        """The nearest first."""
        mesh, senders, here = self.context.mesh, self._senders(term), self.context.config.site
        order = [mesh.topology.nodes[name].site for name in mesh.topology.routes]
        peers = [
            Peer(
                report,
                mesh.announcements(f"group/{report.shard}").get(report.site, ""),
                report.holder in mesh.agents(report.site),
                mesh.topology.leads_to(here, report.site) and not mesh.read_only,
            )
            for report in mesh.reports().values()
            if report.site in senders and shared_slots(report.slots, term.master.slots)
        ]
        return sorted(peers, key=lambda peer: order.index(peer.report.site) if peer.reachable else len(order))

    def _announce(self, term: Term) -> None:
        self.context.mesh.announce(f"group/{term.master.shard}", [*_groups(term), ""][0])

    def _enter(self, term: Term, phase: str) -> None:
        term.phase = phase
        term.publish()

    def _plan(self, term: Term) -> Plan | str:
        if not self._senders(term) or not term.master.slots:
            return Plan([], [*_groups(term), ""][0], founds=True)
        peers, routed = self._peers(term), bool(self.context.rules.tables)
        if term.tail.facts[RECOVERY] == GAP:
            missing = gaps(self.context, term)

            def closed(peer: Peer) -> int:
                return sum(peer.report.applied.get(origin, 0) >= seq for origin, seq in missing.items())

            peers.sort(key=closed, reverse=True)
            if not any(map(closed, peers)) and self.context.mesh.sites().isdisjoint(map(site_of, missing)):
                return Plan([], [*_groups(term), ""][0], founds=True)
            if not any(closed(peer) for peer in peers if peer.reachable):
                return "a site that has applied the frames that are missing here"
        return standing.plan(term.report(), _groups(term), peers, self._winners().values(), routed)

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
            plan = self._plan(term)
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
        elif facts[RECOVERY] == RESUME and standing.stranger(
            _groups(term), self._peers(term), self._winners().values()
        ):
            facts[RECOVERY] = JOIN
        elif facts[RECOVERY] == GAP and not self._needs_donor(term):
            _forget_recovery(facts)

    def _go_live(self, term: Term) -> None:
        term.frozen, term.synced, term.tail.judge.ships_evictions = False, True, True
        self._enter(term, standing.LIVE)
        term.wake()

    async def _attempt(self, term: Term, plan: Plan, record: refill.Refill) -> None:
        context, facts, shard, flushes = self.context, term.tail.facts, term.master.shard, term.flushes
        kind, group = facts[RECOVERY], plan.group
        if kind == GAP and _groups(term):
            group = _groups(term)[0]  # a donor that has just joined may still be known by its old one
        replays = (
            kind == NEW and not group and all(sum(r.applied.values()) < _FEW_FRAMES for r, _ in plan.donors)
        )
        progress = self._progress[shard] = Progress()
        attempt = Attempt(context, term, self.images, self.index, progress, record)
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
                group = standing.founded_group(
                    context.config.site, [*_groups(term), *(p.group for p in self._peers(term))]
                )
            if attempt.awaits_confirmation:
                attempt.inferred_deletes.save(self._deletes_path(shard))
                self._held_deletes[shard] = len(attempt.inferred_deletes)
            facts[_GROUPS] = " ".join(dict.fromkeys([group, *_groups(term)])).strip()
            self._announce(term)
            await attempt.offer_huge_keys()
            term.frozen = False
            # Until they are asked for, a crash would forget which keys are wrong.
            await fetch(term, attempt.to_fetch)
            if term.flushes == flushes:
                _forget_recovery(facts)
                await term.submit()

    def _deletes_path(self, shard: str) -> Path:
        return self.context.config.data_dir / "shards" / shard / "deletes.sqlite"

    async def _list_deletes(self, _: Any) -> AsyncIterator[Any]:
        named: list[dict[str, Any]] = []
        for shard in self._held_deletes:
            with closing(KeyTable.load(self._deletes_path(shard))) as table:
                rows = ({"db": db, "key": key} for db, keys in table.pages() for key in keys)
                named += islice(rows, _NAMED_DELETES - len(named))
        yield {"deletes": sum(self._held_deletes.values()), "keys": named}

    async def _settle_deletes(self, request: Any) -> AsyncIterator[Any]:
        """Ships the deletes that wait, or without `confirm` takes those keys back."""
        count = sum(self._held_deletes.values())
        for shard in list(self._held_deletes):
            term = self.terms[shard]
            if term.phase != standing.LIVE:
                raise UserError(f"shard {shard} is {term.phase}; try again once it is live")
            with closing(KeyTable.load(path := self._deletes_path(shard))) as table:
                await (
                    ship(self.context, term, table, Progress()) if request["confirm"] else fetch(term, table)
                )
            path.unlink()
            del self._held_deletes[shard]
        yield count

    def status(self) -> dict[str, Any]:
        shards = {}
        for shard, term in self.terms.items():
            entry = shards[shard] = {"phase": term.phase, "deletes_held": self._held_deletes.get(shard, 0)}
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
        return (
            [f"shard {shard} needs a full sync: {why}" for shard, why in self._obstacles.items()]
            + [
                f"{count} keys left shard {shard} while no agent ran, and the other sites still have them; "
                "run `rreplay sync --confirm-deletes` or `rreplay sync --refuse-deletes`"
                for shard, count in self._held_deletes.items()
            ]
            + self._verification.problems()
        )


def _forget_recovery(facts: dict[str, str]) -> None:
    for name in (RECOVERY, BROKE_AT, COPIED_FROM, refill.FACT):
        facts.pop(name, None)


def _groups(term: Term) -> list[str]:
    return term.tail.facts.get(_GROUPS, "").split()
