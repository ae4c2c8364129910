"""Keeps the key rules in step with the config and the other sites, and fills a site that a route gains."""

import asyncio
import hashlib
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace

import msgspec

from rreplay.agent.context import Context, rules_of
from rreplay.agent.feature import Feature
from rreplay.agent.shard.term import Term
from rreplay.core.frames import Frame, covers, site_of
from rreplay.core.sites.routing import KeyRules, Table, Targets, router
from rreplay.store.connection import Connection
from rreplay.store.shard import key_counts

_ANNOUNCEMENT = "rules"
_FACT = "routes"  # every table that has been in force since the last fill
_POLL_S = 0.2
_SCAN_KEYS = 500
_MOST_NAMED = 64

log = logging.getLogger(__name__)


def _digest(tables: list[Table]) -> str:
    return hashlib.blake2b(msgspec.msgpack.encode(tables), digest_size=6).hexdigest() if tables else ""


def _past_tables(term: Term) -> set[Table]:
    return msgspec.json.decode(term.tail.facts.get(_FACT, "[]"), type=set[Table])


def _store_tables(term: Term, tables: set[Table]) -> None:
    if tables:
        term.tail.facts[_FACT] = msgspec.json.encode(sorted(tables)).decode()
    else:
        term.tail.facts.pop(_FACT, None)


class Routes(Feature):
    def __init__(self, context: Context, terms: Mapping[str, Term]) -> None:
        super().__init__(context, terms)
        self._inputs: object = None
        self._named: set[tuple[str, ...]] = set()  # the targets that keys written here have named
        self._refresh()
        context.mesh.on_change.append(self._refresh)
        context.backlog.on_append.append(self._note_targets)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_POLL_S)
            self._refresh()

    async def attend(self, term: Term) -> None:
        rules = self.context.rules
        _store_tables(term, _past_tables(term).union(rules.tables))
        while True:
            tables, past = rules.tables, _past_tables(term)
            if (digest := _digest(tables)) != term.extras.get("routes", ""):
                seal = term.tail.last_seal
                while term.tail.needs_seal and term.tail.last_seal is seal:
                    await asyncio.sleep(_POLL_S)  # writes that the old routes split get their frames first
                term.extras["routes"] = digest
                term.publish()
            elif past != set(tables) and await self._is_agreed(term, digest):
                await self._fill(term, router(past))
                if rules.tables is tables:
                    _store_tables(term, set(tables))
            await asyncio.sleep(_POLL_S)

    def problems(self) -> list[str]:
        context = self.context
        rules, site = context.rules, context.config.site
        found = [
            f"the {' and '.join(rules.differences(theirs))} of sites {site} and {other} differ, "
            "so the narrower apply; make them the same"
            for other, theirs in sorted(rules.others.items())
        ]
        if site in context.mesh.conflicts(_ANNOUNCEMENT):
            found.append(f"the agents of site {site} have different routes or filters; make them the same")
        for route in rules.routes:
            found += self._obstacles(f"the route for {route.keys!r}", route.sites)
        for targets in sorted(self._named):
            found += self._obstacles("a key written here", targets)
        return list(dict.fromkeys(found))

    def _obstacles(self, subject: str, targets: tuple[str, ...]) -> Iterator[str]:
        topology = self.context.mesh.topology
        for target in targets:
            if target not in topology.sites:
                yield f"{subject} names the unknown site {target[:64]!r}; correct the name or link that site"
            elif target in topology.unheard(topology.site, targets):
                yield f"{subject} names site {target}, which has never been reached; start its agent"
            elif not topology.leads_to(topology.site, target) and not self.context.mesh.read_only:
                yield f"{subject} names site {target}, but no path leads there; check each peer's direction"
            elif topology.is_held_up(targets, target):
                yield (
                    f"{subject} may take no detour to site {target}, so such a write and all after it wait; "
                    "restore the link that is down"
                )

    def _note_targets(self, frame: Frame) -> None:
        context = self.context
        if (
            context.rules.tables
            and len(self._named) < _MOST_NAMED
            and site_of(frame.origin) == context.config.site
        ):
            configured = {route.sites for table in context.rules.tables for route in table}
            for part in frame.parts:
                if part.targets and part.targets not in configured and any(self._obstacles("", part.targets)):
                    self._named.add(part.targets)

    def _refresh(self) -> None:
        context = self.context
        config, mesh = context.config, context.mesh
        inputs = config, mesh.read_only, mesh.announcements(_ANNOUNCEMENT)
        if inputs == self._inputs:
            return
        self._inputs, own = inputs, rules_of(config)
        mesh.announce(_ANNOUNCEMENT, own.pack())
        said = {site: KeyRules.unpack(packed) for site, packed in inputs[2].items() if site != config.site}
        others = {site: theirs for site, theirs in said.items() if own.differences(theirs)}
        rules = replace(own, others=others, read_only_site=config.site if mesh.read_only else None)
        if rules != context.rules:
            context.rules.become(rules)
            self._named.clear()
            for term in self.terms.values():
                _store_tables(term, _past_tables(term).union(rules.tables))

    async def _is_agreed(self, term: Term, digest: str) -> bool:
        """Whether every worker has these routes. If so, waits for what they wrote under the old ones."""
        mesh = self.context.mesh
        reports = list(mesh.reports().values())
        if term.phase != "live" or any(report.routes != digest for report in reports):
            return False
        written = {r.origin: r.seq for r in reports if mesh.topology.leads_to(r.site, mesh.topology.site)}
        while not covers(term.merger.applied, written):
            if not all(site_of(origin) in mesh.topology.sites for origin in written):
                return False
            await asyncio.sleep(_POLL_S)
        return True

    async def _fill(self, term: Term, old_targets: Callable[[bytes], Targets]) -> None:
        shipped = 0
        with closing(await Connection.open(term.master.node)) as connection:
            for db in key_counts(await connection.info("keyspace")):
                await connection.call("SELECT", db)
                cursor = None
                while cursor != b"0":
                    cursor, keys = await connection.call("SCAN", cursor or 0, "COUNT", _SCAN_KEYS)
                    if keys := [key for key in keys if self._is_donor(db, key, old_targets(key))]:
                        term.merger.ledger.snapshot(db, keys)
                        term.wake()
                        shipped += len(keys)
                    while keys and self._owes_snapshots(term, db, keys):
                        await asyncio.sleep(0.005)
        if shipped:
            log.info("sent %d keys of %s to the sites that their routes gained", shipped, term.master.node)

    @staticmethod
    def _owes_snapshots(term: Term, db: int, keys: list[bytes]) -> bool:
        histories = filter(None, (term.merger.contests.get(db, key) for key in keys))
        return any(history.owes_snapshot and not history.failures for history in histories)

    def _is_donor(self, db: int, key: bytes, old: Targets) -> bool:
        """The first site that held the key all along ships it. Without one, any that has it does."""
        if old is None:
            return False
        rules, mesh = self.context.rules, self.context.mesh
        topology, new = mesh.topology, rules.targets(db, key)
        gained = (topology.sites if new is None else topology.sites.intersection(new)).difference(old)
        donors = [
            site
            for site in topology.sites.intersection(old)
            if rules.others.get(site, rules).passes_filter(db, key)
            and not mesh.is_read_only(site)
            and all(topology.leads_to(site, other) for other in gained)
        ]
        return bool(gained) and min(donors, default=topology.site) == topology.site
