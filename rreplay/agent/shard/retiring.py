"""Decides when a site's ended origins are retired. `core/sites/retirement.py` has the rule."""

import logging
from collections.abc import Iterable

from rreplay.agent.context import Context, wall_us
from rreplay.agent.shard.term import Term
from rreplay.core.sites.retirement import retirable
from rreplay.core.slots import shared_slots
from rreplay.repair.standing import LIVE

ENDED_MS = 60_000  # a replaced master may be read for some seconds more
FEWEST = 4  # at a time, since every worker of every site then begins a new term

log = logging.getLogger(__name__)


def retire_origins(context: Context, terms: Iterable[Term]) -> None:
    """One worker of the site decides. Its seals, frames and heartbeats tell all others."""
    mesh, site = context.mesh, context.config.site
    if not any(shared_slots(term.master.slots, ((0, 0),)) for term in terms):
        return
    due = {other for other in mesh.sites() if mesh.topology.leads_to(site, other)}
    reports = [report for report in mesh.reports().values() if report.site in due]
    if due != {report.site for report in reports} or any(report.phase != LIVE for report in reports):
        return
    live, handled = [r.origin for r in reports if r.site == site], [r.handled for r in reports]
    sums, count = retirable(live, context.backlog, handled, wall_us() // 1000 - ENDED_MS)
    if count >= max(FEWEST, len(live)):
        log.info("retiring %d origins that have ended and that every site has applied", count)
        context.backlog.renamed(sums)
