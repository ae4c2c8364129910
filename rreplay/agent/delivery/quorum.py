"""`write_quorum`: WAIT counts the agent only once that many sites can read a write."""

import time
from collections.abc import Mapping

from rreplay.agent.context import Context
from rreplay.agent.feature import Feature
from rreplay.agent.shard.acks import acknowledge
from rreplay.agent.shard.diagnosis import RECOVERY
from rreplay.agent.shard.resharding import UNREAD
from rreplay.agent.shard.term import Term
from rreplay.core.frames import Origin, Position, shard_of
from rreplay.core.sites.quorum import audiences, held_by_site, is_confirmed

_AWAITED_S = 5.0  # a client that has waited once is likely to wait again
_FRAMES_PER_PASS = 500


class Quorum(Feature):
    def __init__(self, context: Context, terms: Mapping[str, Term]) -> None:
        super().__init__(context, terms)
        self._awaited_elsewhere = False
        context.mesh.on_change.append(self._on_reports)

    async def attend(self, term: Term) -> None:
        confirmed: Position = {}
        awaited_until = 0.0

        def limit(waiting: bool) -> int:
            nonlocal awaited_until
            counts, now = self.context.config.write_quorum > 1, time.monotonic()
            if counts and waiting:
                awaited_until = now + _AWAITED_S
            if term.extras.get("awaited", False) != (now < awaited_until):
                term.extras["awaited"] = now < awaited_until
                term.publish()
            return self._confirmed_offset(term, confirmed) if counts else term.tail.capture.safe_offset

        def report_at_once() -> None:
            if self._awaited_elsewhere:
                term.publish()

        term.on_progress.append(report_at_once)
        await acknowledge(term.tail, limit)

    def problems(self) -> list[str]:
        config, topology = self.context.config, self.context.mesh.topology
        quorum, count = config.write_quorum, sum(topology.leads_to(config.site, s) for s in topology.sites)
        if quorum > count:
            return [
                f"write_quorum is {quorum} but writes made here reach only {count} of the known sites, "
                "so WAIT never counts the agent; lower it or link more sites"
            ]
        return [
            f"the route for {route.keys!r} has fewer sites than write_quorum = {quorum}, "
            "so WAIT confirms its keys once those have them; add sites to the route"
            for route in config.routes
            if not route.sites_from_key and config.site in route.sites and len(set(route.sites)) < quorum
        ]

    def _on_reports(self) -> None:
        mesh, site = self.context.mesh, self.context.config.site
        before = self._awaited_elsewhere
        self._awaited_elsewhere = any(
            report.awaited and report.site != site and mesh.reachable(report.site)
            for report in mesh.reports().values()
        )
        for term in self.terms.values():
            if self._awaited_elsewhere and not before:
                term.publish()
            if term.extras.get("awaited"):
                term.tail.ack_due.set()

    def _confirmed_offset(self, term: Term, confirmed: Position) -> int:
        """Redis keeps the highest offset that it was told, so 0 says nothing new."""
        backlog, tail = self.context.backlog, term.tail
        if term.phase != "live" or tail.facts.keys() & {RECOVERY, UNREAD}:
            return 0  # some writes may be in no frame yet
        for origin in backlog.origins():
            if shard_of(origin) == shard_of(tail.origin):
                confirmed[origin] = self._confirm(term, origin, confirmed.get(origin, 0))
        behind = [origin for origin, seq in confirmed.items() if seq < backlog.last(origin)]
        if not behind:
            return tail.capture.safe_offset
        frame = backlog.get(tail.origin, confirmed[tail.origin] + 1) if behind == [tail.origin] else None
        return frame.start_offset if frame else 0

    def _confirm(self, term: Term, origin: Origin, seq: int) -> int:
        context = self.context
        config, sites, last = context.config, context.mesh.topology.sites, context.backlog.last(origin)
        if seq >= last:
            return seq
        held = held_by_site(context.mesh.reports().values(), origin, term.master.slots)
        everywhere = min(held.get(site, 0) for site in sites)
        routes = (route for table in context.rules.tables for route in table)
        if any(route.sites_from_key or not sites.issuperset(route.sites) for route in routes):
            # A frame may be meant for an unknown site, so each one that the ring has is looked at.
            everywhere = min(everywhere, context.backlog.first(origin) - 1)
        if everywhere > seq and len(sites) >= config.write_quorum:
            seq = everywhere
        furthest = sorted((held.get(site, 0) for site in sites - {config.site}), reverse=True)
        if not (context.rules.narrows or context.rules.others) and len(furthest) >= config.write_quorum - 1:
            # After a restart, with a site away, the ring need not be read from where that site stopped.
            seq = max(seq, furthest[config.write_quorum - 2] - _FRAMES_PER_PASS)
        for _ in range(_FRAMES_PER_PASS):
            if seq >= last:
                return seq
            frame = context.backlog.get(origin, seq + 1)
            for audience in audiences(frame, context.rules, sites) if frame else [None]:
                if not is_confirmed(seq + 1, audience, held, config.write_quorum, config.site):
                    return seq
            seq += 1
        term.tail.ack_due.set()
        return seq
