"""Who copies from whom. Every shard decides from the same reports, so all come to the same order.

A group is the sites that share the data that its founder had before any frame. Its name is
`generation:site`, or empty if the founder had none. A shard that meets a better group joins it.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from rreplay.core.frames import SlotRanges
from rreplay.core.sites.reports import Report
from rreplay.core.slots import shared_slots, united, without

LIVE = "live"
SHARING = "sharing"  # it has the group's data, and ships what the group lacks
BEHIND = "behind"  # it waits to close a gap
COPYING = "copying"  # from a donor, with nothing of its own to add
JOINING = "joining"  # the same with data of its own, which only one site at a time may do
MERGING = "merging"  # across a gap, also one site at a time
RESUMING, EMPTIED, WAITING, EMPTY = "resuming", "emptied", "waiting", "empty"

KEEP_DATA_FILE = "keep-data"  # in a shard's directory: its next term takes Redis as it finds it

MEMBERS = (LIVE, SHARING, BEHIND)
UNHEARD = (WAITING, JOINING)
"""Other sites hold back the first frames of such a shard."""

_CLAIMS = (RESUMING, EMPTIED, WAITING, EMPTY)  # to found a group, the strongest first


class Peer(NamedTuple):
    """A shard of another site whose data may come here."""

    report: Report
    group: str
    reachable: bool
    hears_us: bool


class Plan(NamedTuple):
    donors: list[tuple[Report, SlotRanges]]
    group: str
    founds: bool  # some slots have no donor


def group_rank(group: str, winners: Collection[str]) -> tuple[int, bool, str]:
    generation, _, site = group.partition(":")
    return -int(generation or 0), site not in winners, site


def founded_group(site: str, known: Collection[str]) -> str:
    return f"{max((int(group.partition(':')[0] or 0) for group in known), default=0) + 1}:{site}"


def stranger(groups: Sequence[str], peers: list[Peer], winners: Collection[str]) -> str | None:
    """A group that a shard of these groups, its own first, must join."""
    own = group_rank(groups[0] if groups else "", winners)
    found = [
        peer.group
        for peer in peers
        if peer.reachable and peer.report.phase in MEMBERS and peer.group and peer.group not in groups
        if group_rank(peer.group, winners) < own or not peer.hears_us
    ]
    return min(found, key=lambda group: group_rank(group, winners), default=None)


def plan(
    me: Report, groups: Sequence[str], peers: list[Peer], winners: Collection[str], every_site: bool
) -> Plan | str:
    """The donors, or what to wait for. With `every_site`, keys are routed, and no one donor has them all."""

    def rank(report: Report) -> tuple[int, bool, str]:
        return _CLAIMS.index(report.phase), report.site not in winners, report.site

    peers = [peer for peer in peers if shared_slots(peer.report.slots, me.slots)]
    if not any(peer.reachable for peer in peers):
        return "another site to be reachable"
    unclaimed = without(me.slots, united(*(peer.report.slots for peer in peers)))
    if me.phase == WAITING:
        # A site that has never held a key is no reason to send everything through the rings.
        peers = [p for p in peers if p.group or p.report.phase != LIVE or any(p.report.applied.values())]
    if turn := _whose_turn(me, peers, winners):
        return f"site {turn} to finish its own sync"

    members = [peer for peer in peers if peer.report.phase in MEMBERS]
    near = [peer for peer in members if peer.reachable]
    group = stranger(groups, peers, winners)
    group = group or min((p.group for p in near), key=lambda g: group_rank(g, winners), default="")
    donors, missing = [], me.slots
    for peer in sorted(near, key=lambda peer: peer.group != group):
        if slots := shared_slots(peer.report.slots, me.slots if every_site else missing):
            donors.append((peer.report, slots))
            missing = without(missing, slots)
    if not missing:
        return Plan(donors, group, founds=False)
    if donors and unclaimed:
        return f"site {donors[0][0].site} to finish moving slots"

    for peer in peers:
        report = peer.report
        if shared_slots(report.slots, missing):
            if report.phase not in _CLAIMS or me.phase not in _CLAIMS:
                return f"site {report.site}, which has the data"
            if peer.reachable and (rank(report) < rank(me) or not peer.hears_us):
                return f"site {report.site} to go first"
    return Plan(donors, group, founds=True)


def _whose_turn(me: Report, peers: list[Peer], winners: Collection[str]) -> str | None:
    busy = {WAITING: (JOINING, SHARING), BEHIND: (MERGING,)}.get(me.phase, ())
    for peer in peers if busy else ():
        site, phase = peer.report.site, peer.report.phase
        earlier = (site not in winners, site) < (me.site not in winners, me.site)
        if peer.reachable and (phase in busy or (phase == me.phase and earlier)):
            return site
    return None
