"""Which of a shard's own frames enough other sites have applied."""

from collections.abc import Collection, Iterable, Mapping
from functools import reduce
from operator import or_

from rreplay.core.effects import OWN_PREFIX
from rreplay.core.frames import Frame, Origin, SlotRanges, runs_of
from rreplay.core.sites.reports import Report
from rreplay.core.sites.routing import KeyRules

Audience = frozenset[str] | None
"""The sites that some write is meant for. None is every site."""


def _slot_bits(slots: Iterable[tuple[int, int]]) -> int:
    return reduce(or_, ((2 << last) - (1 << first) for first, last in slots), 0)


def held_by_site(reports: Iterable[Report], origin: Origin, slots: SlotRanges) -> dict[str, int]:
    """How far each site can read that origin's writes, at every shard that shares these slots."""
    wanted = _slot_bits(slots)
    held: dict[str, int] = {}
    covered: dict[str, int] = {}
    for report in reports:
        if shared := wanted & _slot_bits(report.slots):
            seq = report.applied.get(origin, 0) if report.phase == "live" else 0
            seq = min(seq, report.refused.get(origin, seq + 1) - 1)
            held[report.site] = min(seq, held.get(report.site, seq))
            covered[report.site] = covered.get(report.site, 0) | shared
    return {site: seq if covered[site] == wanted else 0 for site, seq in held.items()}


def audience_of(rules: KeyRules, sites: Collection[str], db: int, key: bytes) -> Audience:
    targets = rules.targets(db, key)
    named = sites if targets is None else targets
    holders = frozenset(site for site in named if rules.held_by(site, db, key))
    return None if targets is None and len(holders) == len(sites) else holders


def audiences(frame: Frame, rules: KeyRules, sites: Collection[str]) -> set[Audience]:
    found: set[Audience] = {None if part.targets is None else frozenset(part.targets) for part in frame.parts}
    if any(other.filters for other in rules.others.values()):
        # A site's position also passes the writes that its filter leaves out.
        keys = {(db, c[1]) for db, run in runs_of(frame) for c in run}
        found |= {audience_of(rules, sites, db, key) for db, key in keys if not key.startswith(OWN_PREFIX)}
    return found


def others_needed(quorum: int, audience: Audience, writer: str) -> int:
    """A write that is meant for fewer sites than the quorum needs them all."""
    return quorum - 1 if audience is None else min(quorum - 1, len(audience - {writer}))


def is_confirmed(seq: int, audience: Audience, held: Mapping[str, int], quorum: int, writer: str) -> bool:
    holders = {site for site, last in held.items() if last >= seq} - {writer}
    return len(holders if audience is None else holders & audience) >= others_needed(quorum, audience, writer)
