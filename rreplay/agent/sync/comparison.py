"""Compares two sites by Merkle trees of their images.

Start: each side takes an image. Acknowledge: each says which frames its image covers. Confirm: both leave
out the keys of the frames that only one covers, and those that were being mended, and build their trees.
"""

import asyncio
import sqlite3
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import AsyncExitStack, closing
from typing import Any, NamedTuple

from rreplay.agent.context import Context, wall_us
from rreplay.agent.sync.images import POLL_S, Held, Images, scope_of
from rreplay.agent.sync.source import Source
from rreplay.backlog.index import KeyIndex
from rreplay.backlog.tables import KeyTable
from rreplay.core.effects import NO_KEY
from rreplay.core.frames import ALL_SLOTS, SlotRanges, site_of
from rreplay.core.sites.reports import Report
from rreplay.core.slots import shared_slots, without
from rreplay.link import Mesh
from rreplay.link.calls import CallError
from rreplay.repair import merkle
from rreplay.repair.image import Fingerprints
from rreplay.repair.pace import Pace
from rreplay.repair.scope import Scope

_FRAMES_WAIT_S = 30.0
_CLOCK_MARGIN_MS = 1000


class Difference(NamedTuple):
    db: int
    key: bytes
    how: str  # "differs", "only here" or "only there"


class Totals(NamedTuple):
    keys: int  # compared, at the side that has more
    in_flight: int  # left out


def shards_of(mesh: Mesh, site: str) -> list[Report]:
    """Raises unless they are all there is."""
    reports = [report for report in mesh.reports().values() if report.site == site and report.slots]
    if not mesh.reachable(site):
        raise CallError(f"site {site} is not reachable")
    missing: SlotRanges = ALL_SLOTS
    for report in reports:
        missing = without(missing, report.slots)
    if missing:
        raise CallError(f"no agent of site {site} tails slot {missing[0][0]}")
    return reports


class Comparisons:
    def __init__(self, context: Context, images: Images, index: KeyIndex) -> None:
        self._context, self._images, self._index = context, images, index
        context.mesh.serve("verify.build", self._build)
        context.mesh.serve("verify.nodes", self._nodes)
        context.mesh.serve("verify.leaves", self._leaves)

    async def compare(self, site: str, share: float) -> AsyncGenerator[list[Difference] | Totals, None]:
        """This site with another, one pair of shards at a time. `share` is of one core, at each side."""
        context, here = self._context, self._context.config.site
        ours, theirs = shards_of(context.mesh, here), shards_of(context.mesh, site)
        for pair in ((a, b) for a in ours for b in theirs):
            if slots := shared_slots(pair[0].slots, pair[1].slots):
                async with AsyncExitStack() as stack:
                    scope = Scope(slots, context.rules, (here, site))
                    sources = await _together(*(self._open(stack, report, scope, share) for report in pair))
                    terms = self._agree(sources) | {"share": share}
                    built = await _together(*(source.ask_one("verify.build", **terms) for source in sources))
                    if leaves := await _differing_leaves(sources):
                        table = stack.enter_context(closing(KeyTable(context.config.data_dir)))
                        async for differences in _differences(sources, leaves, terms, table):
                            yield differences
                    yield Totals(*map(max, *built))

    async def _open(self, stack: AsyncExitStack, report: Report, scope: Scope, share: float) -> Source:
        purpose = f"verify {scope.holders} {share}"
        source = await Source.open(self._context.mesh, report, scope, after={}, purpose=purpose, copies=False)
        stack.push_async_callback(source.close)
        return source

    def _agree(self, sources: list[Source]) -> dict[str, Any]:
        a, b = (source.header for source in sources)
        leads_to = self._context.mesh.topology.leads_to
        origins = [
            o for o in {*a.reach, *b.reach} if all(leads_to(site_of(o), s.report.site) for s in sources)
        ]
        low = {o: min(a.position.get(o, 0), b.position.get(o, 0)) for o in origins}
        high = {o: max(a.reach.get(o, 0), b.reach.get(o, 0)) for o in origins}
        moving = [origin for origin in origins if low[origin] < high[origin]]
        return {
            "low": {origin: low[origin] for origin in moving},
            "high": {origin: high[origin] for origin in moving},
            "unsettled": [*a.unsettled, *b.unsettled],
            "now_ms": wall_us() // 1000 + _CLOCK_MARGIN_MS,
        }

    async def _build(self, _: str, request: Any) -> AsyncGenerator[Totals, None]:
        low, high, scope, pace = request["low"], request["high"], scope_of(request), Pace(request["share"])
        site, deadline = self._context.config.site, time.monotonic() + _FRAMES_WAIT_S
        with self._images.reading(request) as held:
            while not self._index.knows(low, high):
                if time.monotonic() > deadline:
                    raise CallError(f"site {site} is too far behind; try again when it has caught up")
                await asyncio.sleep(POLL_S)
            held.in_flight = in_flight = KeyTable(self._context.config.data_dir)
            in_flight.add(scope.rows([(db, key, 0, 0) for db, key in request["unsettled"]]))
            for rows in self._index.between(low, high):
                if any(row[1] == NO_KEY for row in rows):
                    raise CallError("a flush is on its way between the sites; try again")
                in_flight.add(scope.rows(rows))
                await pace.rest()
            held.tree = merkle.Tree()
            for _db, fingerprints in _still(held, request):
                held.tree.add(fingerprints)
                await pace.rest()
            yield Totals(held.tree.keys, len(in_flight))

    async def _nodes(self, _: str, request: Any) -> AsyncGenerator[list[int], None]:
        with self._images.reading(request) as held:
            assert held.tree
            yield held.tree.nodes(request["level"], request["indexes"])

    async def _leaves(self, _: str, request: Any) -> AsyncGenerator[Fingerprints, None]:
        leaves, pace = set(request["leaves"]), Pace(request["share"])
        with self._images.reading(request) as held:
            for db, rows in _still(held, request, leaves):
                if rows:
                    yield db, rows
                await pace.rest()


def _still(held: Held, request: Any, leaves: set[int] | None = None) -> Iterator[Fingerprints]:
    """The image without the keys in flight."""
    assert held.in_flight is not None
    wanted = None if leaves is None else (lambda key: merkle.leaf_of(key) in leaves)
    for db, rows in held.image.fingerprints(scope_of(request), request["now_ms"], wanted=wanted):
        moving = held.in_flight.find(db, [key for key, _ in rows])
        yield db, [row for row in rows if row[0] not in moving] if moving else rows


async def _together(*calls: Any) -> list[Any]:
    try:
        async with asyncio.TaskGroup() as tasks:
            running = [tasks.create_task(call) for call in calls]
    except* (CallError, OSError, sqlite3.OperationalError) as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in running]


async def _differing_leaves(sources: list[Source]) -> list[int]:
    indexes = [0]
    for level in range(merkle.DEPTH + 1):
        indexes = merkle.children(indexes) if level else indexes
        a, b = await _together(*(s.ask_one("verify.nodes", level=level, indexes=indexes) for s in sources))
        if not (indexes := [index for index, x, y in zip(indexes, a, b, strict=True) if x != y]):
            break
    return indexes


async def _differences(
    sources: list[Source], leaves: list[int], terms: dict[str, Any], table: KeyTable
) -> AsyncGenerator[list[Difference], None]:
    async def collect(source: Source, side: int) -> None:
        request = {"leaves": leaves, "now_ms": terms["now_ms"], "share": terms["share"]}
        async with source.ask("verify.leaves", **request) as pages:
            async for db, rows in pages:
                other = table.find(db, [key for key, _ in rows])
                equal = {key for key, value in rows if key in other and other[key][0] == value}
                table.remove(db, equal)
                table.add([(db, key, value, side) for key, value in rows if key not in equal])

    hows = {1: "only here", 2: "only there", 3: "differs"}
    await _together(collect(sources[0], 1), collect(sources[1], 2))
    for db, keys in table.pages():
        yield [Difference(db, key, hows[sides]) for key, (_, sides) in table.find(db, keys).items()]
