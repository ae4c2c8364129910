"""Read-only sites: reports what clients write at one, and promotes it."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from typing import Any

from rreplay.agent.context import Context
from rreplay.agent.feature import Feature
from rreplay.agent.shard.term import Term
from rreplay.core.effects import EFFECTS, Kind
from rreplay.core.frames import Frame, Position, shard_of, site_of, unpack_part
from rreplay.core.writes import Conflict, Stamp
from rreplay.errors import UserError
from rreplay.link import CallError

_HEADS = "promote.heads"
_NOT_BY_CLIENTS = (Kind.NOTICE, Kind.SNAPSHOT, Kind.CENSUS, Kind.SIGNAL)
_POLL_S = 0.05
_STALLED_S = 30.0


class ReadOnly(Feature):
    def __init__(self, context: Context, terms: Mapping[str, Term]) -> None:
        super().__init__(context, terms)
        self.commands["promote"] = self._promote
        context.mesh.serve(_HEADS, self._serve_heads)
        context.backlog.on_append.append(self._report_writes)

    def problems(self) -> list[str]:
        if not (self.context.mesh.read_only and self.context.conflicts.counts["read_only"]):
            return []
        return [
            f"clients have written at the read-only site {self.context.config.site}, and those writes stay "
            "here; see `rreplay conflicts`, then move the clients or run `rreplay promote`"
        ]

    def _report_writes(self, frame: Frame) -> None:
        site = self.context.rules.read_only_site
        if site and any(shard_of(term.tail.origin) == shard_of(frame.origin) for term in self.terms.values()):
            stamp = Stamp.of(frame)
            writes = [
                Conflict(db, command[1], "read_only", stamp.write(0, command))
                for part in frame.parts
                if part.targets == (site,)
                for db, commands in unpack_part(part)
                for command in commands
                if EFFECTS[command[0]].kind not in _NOT_BY_CLIENTS
            ]
            if writes:
                self.context.conflicts.add(writes)

    async def _serve_heads(self, _site: str, _request: Any) -> AsyncGenerator[Position, None]:
        backlog = self.context.backlog
        yield {origin: backlog.last(origin) for origin in backlog.origins()}

    async def _promote(self, _: Any) -> AsyncIterator[dict[str, Any]]:
        mesh, site = self.context.mesh, self.context.config.site
        if not mesh.read_only:
            raise UserError(f"site {site} is a writer already; run this at a site with read_only = true")
        wanted, asked = await self._furthest_heads()
        lacking = self._lacking(wanted)
        await self._collect(wanted)
        mesh.promote()
        while self.context.rules.read_only_site:
            await asyncio.sleep(_POLL_S)
        others = mesh.sites() - {site}
        yield {
            "site": site,
            "frames_collected": sum(lacking.values()),
            "asked": sorted(asked - {site}),
            "unreachable": sorted(others - asked),
            "no_path_to": sorted(other for other in others if not mesh.topology.leads_to(site, other)),
        }

    async def _furthest_heads(self) -> tuple[Position, set[str]]:
        """The last frame that any reachable agent holds of each origin that is due here, and who answered."""
        mesh = self.context.mesh
        topology = mesh.topology
        wanted: Position = {}
        asked = set()
        for node in [topology.nodes[name] for name in topology.routes]:
            try:
                heads = await mesh.ask(node.site, _HEADS, None, node.agent)
            except CallError:
                continue
            asked.add(node.site)
            for origin, last in heads.items():
                if any(topology.leads_to(sender, topology.site) for sender in (node.site, site_of(origin))):
                    wanted[origin] = max(last, wanted.get(origin, 0))
        return wanted, asked

    def _lacking(self, wanted: Position) -> Position:
        """How many frames of each origin some shard of this site has yet to apply."""
        site = self.context.config.site
        ours = [report.applied for report in self.context.mesh.reports().values() if report.site == site]
        behind = {o: last - min((a.get(o, 0) for a in ours), default=0) for o, last in wanted.items()}
        return {origin: count for origin, count in behind.items() if count > 0}

    async def _collect(self, wanted: Position) -> None:
        before, deadline = None, 0.0
        while lacking := self._lacking(wanted):
            if lacking != before:
                before, deadline = lacking, time.monotonic() + _STALLED_S
            elif time.monotonic() > deadline:
                raise UserError(
                    f"writes of {', '.join(sorted(set(map(site_of, lacking))))} that another site holds "
                    f"have not been applied here in {_STALLED_S:g} s, so nothing was promoted; "
                    "see `rreplay status`"
                )
            for origin in lacking:
                if self.context.backlog.last(origin) < wanted[origin]:
                    self.context.mesh.fetch(origin)
            await asyncio.sleep(_POLL_S)
