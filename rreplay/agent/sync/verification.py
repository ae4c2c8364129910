"""Verifies and repairs, when asked and in the background."""

import asyncio
import logging
import sqlite3
import time
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from typing import Any

import msgspec
from prometheus_client import Counter, Gauge

from rreplay.agent.context import Context
from rreplay.agent.sync.comparison import Comparisons, Totals
from rreplay.agent.sync.images import Images
from rreplay.agent.sync.repairs import Mend, Repairs
from rreplay.backlog.index import KeyIndex
from rreplay.core.writes import Key
from rreplay.errors import UserError
from rreplay.link.calls import CallError
from rreplay.repair.choice import CERTAIN

_BACKGROUND_SHARE = 0.03  # of one core
_MOST_IN_BACKGROUND = 10_000  # keys repaired in one pass
_TICK_S = 0.5

log = logging.getLogger(__name__)


class Verification:
    def __init__(
        self, context: Context, images: Images, index: KeyIndex, holds_deletes: Callable[[], bool]
    ) -> None:
        self._context = context
        self._comparisons, self._repairs = (
            Comparisons(context, images, index),
            Repairs(context, images, index, holds_deletes),
        )
        self.commands = {"verify": self._verify, "repair.plan": self._plan, "repair.apply": self._apply}
        self.results: dict[str, dict[str, Any]] = {}  # the last, by site
        self._one_at_a_time = asyncio.Lock()
        registry = context.registry
        self._passes = Counter(
            "rreplay_verify_passes", "Comparisons, by result", ["peer", "result"], registry=registry
        )
        self._differing = Gauge(
            "rreplay_verify_differing_keys", "Found by the last one", ["peer"], registry=registry
        )
        self._finished = Gauge(
            "rreplay_verify_last_timestamp_seconds", "Its end", ["peer"], registry=registry
        )
        self._repaired = Counter("rreplay_repaired_keys", "Keys repaired from here", registry=registry)

    def _sites(self, named: list[str]) -> list[str]:
        others = sorted(self._context.mesh.sites() - {self._context.config.site})
        for site in named:
            if site not in others:
                raise UserError(f"{site!r} is not another site; name one of: {', '.join(others) or 'none'}")
        return named or others

    async def _compare(self, site: str, share: float) -> AsyncIterator[tuple[str, Any]]:
        """Lists of differences, and last the result."""
        result: dict[str, Any] = {"site": site, "keys": 0, "in_flight": 0, "differing": 0, "error": None}
        try:
            async with aclosing(self._comparisons.compare(site, share)) as findings:
                async for finding in findings:
                    if isinstance(finding, Totals):
                        result["keys"] += finding.keys
                        result["in_flight"] += finding.in_flight
                    else:
                        result["differing"] += len(finding)
                        yield "differences", (site, finding)
        except (CallError, OSError, sqlite3.OperationalError) as error:
            result["error"] = str(error)
        result["result"] = "different" if result["differing"] else "unknown" if result["error"] else "equal"
        self._passes.labels(site, result["result"]).inc()
        if not result["error"]:
            self.results[site] = result | {"timestamp_us": time.time_ns() // 1000}
            self._differing.labels(site).set(result["differing"])
            self._finished.labels(site).set_to_current_time()
        yield "result", result

    async def _verify(self, request: Any) -> AsyncIterator[Any]:
        async with self._one_at_a_time:
            for site in self._sites(request["sites"]):
                async for reply in self._compare(site, 1.0):
                    yield reply

    async def _plan(self, request: Any) -> AsyncIterator[Any]:
        truth, mesh = request["truth"], self._context.mesh
        if truth and truth != self._context.config.site:
            self._sites([truth])
        if truth and mesh.is_read_only(truth):
            raise UserError(f"site {truth} is read-only, so nothing leaves it; promote it or name another")
        try:
            yield await self._repairs.plan([(db, key) for db, key in request["keys"]], truth, 1.0)
        except CallError as error:
            raise UserError(f"cannot plan the repair: {error}") from None

    async def _apply(self, request: Any) -> AsyncIterator[Any]:
        mends = msgspec.convert(request, list[Mend])
        try:
            await self._repairs.apply(mends)
        except CallError as error:
            raise UserError(f"the repair stopped: {error}; run it again for the rest") from None
        self._repaired.inc(len(mends))
        yield len(mends)

    async def run(self, leads: Callable[[], bool]) -> None:
        """Of two sites, the one whose name comes first compares them; of its agents, the one that `leads`."""
        began, announced = time.monotonic(), None
        while True:
            await asyncio.sleep(_TICK_S)
            interval_s = self._context.config.verify_interval
            if bool(interval_s) != announced:
                self._context.mesh.announce("verifies", announced := bool(interval_s))
            if interval_s and time.monotonic() - began >= interval_s and leads():
                for site in filter(self._is_ours, self._sites([])):
                    await self._tend(site)
                began = time.monotonic()

    def _is_ours(self, site: str) -> bool:
        theirs_too = self._context.mesh.announcements("verifies").get(site, True)
        return self._context.config.site < site or not theirs_too

    async def _tend(self, site: str) -> None:
        keys: list[Key] = []
        async for kind, value in self._compare(site, _BACKGROUND_SHARE):
            if kind == "differences":
                keys += [found[:2] for found in value[1][: _MOST_IN_BACKGROUND - len(keys)]]
            elif value["error"]:
                log.info("cannot compare with site %s now: %s", site, value["error"])
                return
        try:
            planned = await self._repairs.plan(keys, None, _BACKGROUND_SHARE) if keys else []
            await self._repairs.apply(mends := [mend for mend in planned if mend.reason in CERTAIN])
        except CallError as error:
            log.warning("cannot repair the keys that differ from site %s: %s", site, error)
            return
        if mends:
            log.warning("repaired %d keys that differed from site %s", len(mends), site)
            self._repaired.inc(len(mends))
            self.results[site]["differing"] -= len(mends)
            self._differing.labels(site).set(self.results[site]["differing"])

    def problems(self) -> list[str]:
        return [
            f"{result['differing']} keys differed from site {site}; see `rreplay repair --dry-run`"
            for site, result in self.results.items()
            if result["differing"] > 0
        ]
