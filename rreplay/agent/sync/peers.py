"""Which shards of other sites a shard may copy from. `repair/standing.py` has the rule."""

from rreplay.agent.context import Context
from rreplay.agent.shard.diagnosis import GAP, GROUPS, RECOVERY, REFILL, RESUME
from rreplay.agent.shard.term import Term
from rreplay.agent.sync.donors import gaps
from rreplay.core.frames import site_of
from rreplay.core.slots import shared_slots
from rreplay.repair import standing
from rreplay.repair.standing import Peer, Plan

_WINNER = "first_contact_winner"


def announce_winner(context: Context) -> None:
    config = context.config
    if config.first_contact_winner != _winners(context).get(config.site):
        context.mesh.announce(_WINNER, config.first_contact_winner)


def _winners(context: Context) -> dict[str, str]:
    return {site: named for site, named in context.mesh.announcements(_WINNER).items() if named}


class Peers:
    """Of one shard."""

    def __init__(self, context: Context, term: Term) -> None:
        self._context, self._term = context, term

    @property
    def _groups(self) -> list[str]:
        return self._term.tail.facts.get(GROUPS, "").split()

    @property
    def group(self) -> str:
        return next(iter(self._groups), "")

    def announce_group(self) -> None:
        self._context.mesh.announce(f"group/{self._term.master.shard}", self.group)

    def join(self, group: str) -> None:
        self._term.tail.facts[GROUPS] = " ".join(dict.fromkeys([group, *self._groups])).strip()
        self.announce_group()

    def new_group(self) -> str:
        known = [*self._groups, *(peer.group for peer in self._nearest_first())]
        return standing.founded_group(self._context.config.site, known)

    def has_stranger(self) -> bool:
        return bool(standing.stranger(self._groups, self._nearest_first(), _winners(self._context).values()))

    def _senders(self) -> set[str]:
        """A read-only site has nothing of its own to give, but can give back what was lost here."""
        mesh, here = self._context.mesh, self._context.config.site
        lost_data = self._term.tail.facts.get(RECOVERY) in (REFILL, RESUME)
        linked = {site for site in mesh.sites() - {here} if mesh.topology.leads_to(site, here)}
        return {site for site in linked if lost_data or not mesh.is_read_only(site)}

    def _nearest_first(self) -> list[Peer]:
        mesh, senders, here = self._context.mesh, self._senders(), self._context.config.site
        order = [mesh.topology.nodes[name].site for name in mesh.topology.routes]
        peers = [
            Peer(
                report,
                mesh.announcements(f"group/{report.shard}").get(report.site, ""),
                report.holder in mesh.agents(report.site),
                mesh.topology.leads_to(here, report.site) and not mesh.read_only,
            )
            for report in mesh.reports().values()
            if report.site in senders and shared_slots(report.slots, self._term.master.slots)
        ]
        return sorted(peers, key=lambda peer: order.index(peer.report.site) if peer.reachable else len(order))

    def plan(self) -> Plan | str:
        """The donors, or what to wait for."""
        context, term, alone = self._context, self._term, Plan([], self.group, founds=True)
        if not self._senders() or not term.master.slots:
            return alone
        peers, routed = self._nearest_first(), bool(context.rules.tables)
        if term.tail.facts[RECOVERY] == GAP:
            missing = gaps(context.backlog, term)

            def closed(peer: Peer) -> int:
                return sum(peer.report.applied.get(origin, 0) >= seq for origin, seq in missing.items())

            peers.sort(key=closed, reverse=True)
            if not any(map(closed, peers)) and context.mesh.sites().isdisjoint(map(site_of, missing)):
                return alone
            if not any(closed(peer) for peer in peers if peer.reachable):
                return "a site that has applied the frames that are missing here"
        return standing.plan(term.report(), self._groups, peers, _winners(context).values(), routed)
