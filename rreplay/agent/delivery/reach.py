"""Which sites a frame can ever reach: what one-way links mean for a worker, and retiring a site."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import suppress
from typing import Any

from rreplay.agent.context import Context, wall_us
from rreplay.agent.feature import Feature
from rreplay.agent.shard.term import Term
from rreplay.core.frames import Frame, site_of, unpack_part
from rreplay.core.sites.stability import OneWay
from rreplay.core.sites.topology import Topology
from rreplay.core.slots import slot_mask, slot_of
from rreplay.core.writes import Key
from rreplay.link import CallError

_WANT = "reach.want"
_TICK_S = 0.25
_MOST_WANTED = 100_000
_WANTED_PER_CALL = 500


class Reach(Feature):
    def __init__(self, context: Context, terms: Mapping[str, Term]) -> None:
        super().__init__(context, terms)
        self.commands["forget"] = self._forget
        self._topology: Topology | None = None
        self._one_way: OneWay | None = None
        self._upstream: list[str] = []  # they write to this site and never get its frames
        self._wanted: dict[str, dict[Key, None]] = {}  # by the origin that asked
        context.mesh.on_change.append(self._reshape)
        context.mesh.serve(_WANT, self._serve_want)
        context.backlog.on_append.append(self._note_wants)

    async def attend(self, term: Term) -> None:
        context, tail = self.context, term.tail
        self._reshape()
        term.stability.one_way = self._one_way
        term.merger.window.reaches = lambda origin, site: context.mesh.topology.gets(site, site_of(origin))
        wanted = self._wanted[tail.origin] = {}
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._report_clock(term))
                tasks.create_task(self._pass_wants(term, wanted))
        finally:
            del self._wanted[tail.origin]

    def _reshape(self) -> None:
        context = self.context
        if (topology := context.mesh.topology) is self._topology:
            return
        sites, here = topology.sites, topology.site
        senders = {site for site in sites if topology.leads_to(site, here)}
        self._upstream = sorted(site for site in senders if not topology.leads_to(here, site))
        one_way = OneWay(topology.gets, senders, lambda: context.clock.now(wall_us()))
        self._topology, self._one_way = topology, one_way if self._upstream or senders != sites else None
        for term in self.terms.values():
            term.stability.one_way = self._one_way

    async def _report_clock(self, term: Term) -> None:
        """A site that gets our frames, and some that we never will, must know that we write nothing older."""
        while True:
            now_us = self.context.clock.now(wall_us()) if self._one_way else 0
            await asyncio.sleep(_TICK_S)
            seal = term.tail.last_seal
            if now_us and (not term.tail.needs_seal or (seal and seal.timestamp > now_us)):
                term.extras["clock_us"] = now_us

    def _note_wants(self, frame: Frame) -> None:
        if self._upstream and (wanted := self._wanted.get(frame.origin)) is not None:
            runs = (run for part in frame.parts if not part.plain for run in unpack_part(part))
            if len(wanted) < _MOST_WANTED:
                wanted.update(
                    {(db, c[1]): None for db, commands in runs for c in commands if c[0] == b"@want"}
                )

    async def _pass_wants(self, term: Term, wanted: dict[Key, None]) -> None:
        """A request for a key cannot go up a one-way link in a frame, so it goes as a call."""
        mesh, unsettled = self.context.mesh, term.merger.contests.unsettled
        while True:
            await asyncio.sleep(_TICK_S)
            # Unanswered, the merge rule settles for the copy here. The answer must come after that.
            keys = [key for key in wanted if key not in unsettled][:_WANTED_PER_CALL]
            holders = {(r.site, r.holder) for r in mesh.reports().values() if r.site in self._upstream}
            answered = False
            for site, agent in sorted(holders) if keys else ():
                with suppress(CallError):
                    answered = await mesh.ask(site, _WANT, keys, agent) or answered
            for key in keys if answered else ():
                del wanted[key]

    async def _serve_want(self, site: str, keys: list[Key]) -> AsyncGenerator[bool, None]:
        rules, here = self.context.rules, self.context.config.site
        for term in self.terms.values():
            mask = slot_mask(term.master.slots)
            for db, key in keys:
                if mask[slot_of(key)] and rules.reaches(here, db, key) and rules.reaches(site, db, key):
                    term.merger.ledger.snapshot(db, [key])
            term.wake()
        yield bool(self.terms) and not rules.read_only_site

    async def _forget(self, request: tuple[str, bool]) -> AsyncIterator[dict[str, Any]]:
        mesh, (site, dry_run) = self.context.mesh, request
        topology = mesh.topology
        configured_at = {node.site for node in topology.nodes.values() if site in node.peers}
        (mesh.other_site if dry_run else mesh.forget)(site)
        yield {
            "site": site,
            "dry_run": dry_run,
            "was_reachable": site in topology.live_sites,
            "configured_at": sorted(configured_at),
        }
