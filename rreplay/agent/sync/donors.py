"""The donors of one attempt: how far each should have got, and how far their images go."""

import asyncio
import time
from contextlib import AsyncExitStack

from rreplay.agent.context import Context, wall_us
from rreplay.agent.shard.diagnosis import GAP, JOIN, NEW, RECOVERY, REFILL
from rreplay.agent.shard.term import Term
from rreplay.agent.sync.images import POLL_S
from rreplay.agent.sync.source import Source
from rreplay.backlog import Backlog
from rreplay.core.frames import Position, covers, is_sibling, shard_of, site_of
from rreplay.core.sites.holdings import furthest
from rreplay.link import Mesh
from rreplay.link.calls import CallError
from rreplay.repair import standing
from rreplay.repair.pace import Pace
from rreplay.repair.scope import Scope

_FRAMES_WAIT_S = 10.0


def gaps(backlog: Backlog, term: Term) -> Position:
    """Of each origin whose next frames only a sync can replace, the last such frame."""
    gone = furthest([{origin: backlog.first(origin) - 1 for origin in backlog.origins()}, term.merger.pulls])
    return {origin: seq for origin, seq in gone.items() if seq > term.merger.applied.get(origin, 0)}


def own_heads(backlog: Backlog, term: Term) -> Position:
    """The last frame of each of this shard's epochs."""
    own = shard_of(term.tail.origin)
    return {origin: backlog.last(origin) for origin in backlog.origins() if shard_of(origin) == own}


def sends_to(mesh: Mesh, sender: str, site: str) -> bool:
    return mesh.topology.leads_to(sender, site) and not mesh.is_read_only(sender)


def merges_lists(term: Term) -> bool:
    """An eviction here is in no frame, and a census would spread it."""
    return term.tail.facts[RECOVERY] in (NEW, REFILL) and term.merger.ledger.server.eviction == "noeviction"


def _wanted(context: Context, term: Term, kind: str, start: Position) -> Position:
    """What a donor should have applied before its image is taken."""
    if kind == GAP:
        return gaps(context.backlog, term)
    if kind == JOIN:
        members = (r for r in context.mesh.reports().values() if r.phase in standing.MEMBERS)
        return {r.origin: r.seq for r in members if context.mesh.reachable(r.site)}
    return start | own_heads(context.backlog, term)


async def open_sources(
    context: Context, term: Term, plan: standing.Plan, start: Position, now_ms: int, stack: AsyncExitStack
) -> list[Source]:
    kind, sources = term.tail.facts[RECOVERY], list[Source]()
    wanted, merges = _wanted(context, term, kind, start), merges_lists(term)
    sites = list(dict.fromkeys(report.site for report, _ in plan.donors))
    for report, slots in plan.donors:
        earlier = tuple(sites[: sites.index(report.site)]) if context.rules.tables else ()
        scope = Scope(slots, context.rules, (context.config.site, report.site), earlier)
        after = {o: seq for o, seq in wanted.items() if sends_to(context.mesh, site_of(o), report.site)}
        request: dict[str, object] = {"purpose": f"sync {term.master.shard}", "merges_lists": merges}
        if kind in (NEW, JOIN, REFILL) and not sources:  # the first donor can start on its parcels
            request["now_ms"] = now_ms
        source = await Source.open(context.mesh, report, scope, after=after, copies=True, **request)
        stack.push_async_callback(source.close)
        sources.append(source)
        header = source.header
        header.position, header.reach = map(context.backlog.renamed, (header.position, header.reach))
        # A client's write to a key that has been copied must be later than what the copy had.
        context.clock.observe(header.timestamp_us, wall_us())
    reached = covered_by(sources)
    if kind == GAP and all(reached.get(origin, 0) < seq for origin, seq in wanted.items()):
        raise CallError("no reachable site has applied the frames that are missing here")
    return sources


def covered_by(sources: list[Source], reach: bool = False) -> Position:
    """A shard's own image says how far its frames are covered; its siblings' images hold none of them."""
    shards = {shard_of(source.report.origin) for source in sources}
    found: Position = {}
    for source in sources:
        for origin, seq in (source.header.reach if reach else source.header.position).items():
            if not (is_sibling(origin, source.report.origin) and shard_of(origin) in shards):
                found[origin] = max(seq, found.get(origin, 0))
    return found


def has_reached(source: Source, position: Position) -> bool:
    others = {origin: seq for origin, seq in position.items() if not is_sibling(origin, source.report.origin)}
    return covers(source.header.position, others)


async def await_readable(backlog: Backlog, after: Position, until: Position) -> None:
    """Also until other agents have replaced the damaged ones, which only reading them shows."""
    await await_frames(backlog, after, until)
    pace, waited_s = Pace(), 0.0
    for origin, last in until.items():
        for seq in range(
            max(after.get(origin, 0) + 1, backlog.first(origin)), min(last, backlog.last(origin)) + 1
        ):
            while seq >= backlog.first(origin) and not backlog.get(origin, seq) and waited_s < _FRAMES_WAIT_S:
                await asyncio.sleep(POLL_S)
                waited_s += POLL_S
            await pace.rest()


async def await_frames(backlog: Backlog, after: Position, until: Position) -> None:
    """For as long as they keep coming."""
    deadline, lasts = 0.0, None
    while missing := [
        backlog.last(o) for o, seq in until.items() if seq > max(backlog.last(o), after.get(o, 0))
    ]:
        if missing != lasts:
            deadline, lasts = time.monotonic() + _FRAMES_WAIT_S, missing
        if time.monotonic() > deadline:
            return
        await asyncio.sleep(POLL_S)
