"""The status report of the whole agent, from which the metrics are made too."""

import asyncio
import logging
import re
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from importlib.metadata import version
from typing import Any

from rreplay.agent.console.progress import Progress, site_positions
from rreplay.agent.console.share import share_of
from rreplay.agent.console.text import human_duration
from rreplay.agent.feature import Feature
from rreplay.agent.service.children import Children
from rreplay.agent.service.orders import Share
from rreplay.agent.service.process import Process

FORMAT = 1
CAUGHT_UP_S = 1.0
_TICK_S = 1.0

log = logging.getLogger(__name__)


class Monitor(Feature):
    def __init__(self, main: Process, children: Children) -> None:
        super().__init__(main.context, main.terms)
        self._main, self._children = main, children
        self._progress = Progress(self.context)
        self._version = version("rreplay")
        self._started_at = time.monotonic()
        self._tailed: dict[tuple[str, str], tuple[str, str]] = {}
        self.commands["status"] = self._status
        self.context.mesh.on_change.append(self._log_new_masters)

    @property
    def ready(self) -> bool:
        return self._main.fleet.ready and self._children.ready

    async def run(self) -> None:
        logged: set[str] = set()
        while True:
            self._progress.tick()
            shares = self._shares()
            lines = [*_homeless(shares), *(line for share in shares for line in share.problems)]
            # A problem whose figures have moved is still the same problem.
            problems = {re.sub(r"[\d.]+", "", line): line for line in lines}
            for kind in problems.keys() - logged:
                log.warning("%s", problems[kind])
            logged = set(problems)
            await asyncio.sleep(_TICK_S)

    def _log_new_masters(self) -> None:
        for (site, shard), report in self.context.mesh.reports().items():
            now = report.master, report.holder
            if self._tailed.setdefault((site, shard), now) != now:
                self._tailed[site, shard] = now
                log.info("shard %s of site %s now has master %s and lease holder %s", shard, site, *now)

    async def _status(self, _: Any) -> AsyncIterator[Any]:
        await self._children.refresh()
        yield self._main.status() | self.figures()

    def _shares(self) -> list[Share]:
        return [share_of(self._main, self._progress), *self._children.shares()]

    def figures(self) -> dict[str, Any]:
        context, progress = self.context, self._progress
        site, stats, flows = context.config.site, context.mesh.stats(), progress.flows()
        shares = self._shares()
        shards = [*(shard for share in shares for shard in share.shards), *self._children.silent_shards()]
        report = stats | {
            "format": FORMAT,
            "version": self._version,
            "site": site,
            "agent": context.agent_id,
            "processes": context.processes,
            "uptime_s": time.monotonic() - self._started_at,
            "ready": self.ready,
            "shards": sorted(shards, key=lambda s: s["shard"]),
            "sync": {shard: entry for share in shares for shard, entry in share.sync.items()},
            "flows": flows,
            "rings": progress.rings(),
            "counts": dict(context.counts),
            "rates": {n: progress.counts.per_second(n) for n in ("commands_captured", "commands_applied")},
            "conflicts": dict(context.conflicts.counts),
        }
        stalls = [line for share in shares for line in share.stalls]
        stalls += [*_homeless(shares), *self._children.stalls(), *self._absences(report)]
        others = [line for share in shares for line in share.problems]
        behind = any(flow["lag_s"] > CAUGHT_UP_S for flow in flows if site in (flow["from"], flow["to"]))
        report["caught_up"] = report["ready"] and not stalls and not behind
        report["problems"] = list(dict.fromkeys([*stalls, *others, *filter(None, [context.config_problem])]))
        return report

    def _absences(self, report: dict[str, Any]) -> Iterator[str]:
        reporting = site_positions(self.context.mesh.reports().values())
        for site, state in report["topology"].items():
            peer = report["peers"].get(site, {})
            if not state["reachable"]:
                absence = human_duration(self._progress.unreachable_s(site))
                paused = "the link is paused; `rreplay resume` ends that at the site that paused it"
                cause = (
                    paused
                    if peer.get("state") == "paused"
                    else peer.get("last_error") or "no link leads there"
                )
                yield f"site {site} has been unreachable for {absence}: {cause}"
            elif site not in reporting and site != report["site"]:
                yield f"site {site} has not reached its Redis yet; run `rreplay status` there"


def _homeless(shares: list[Share]) -> list[str]:
    counts = sum((Counter(dict(share.homeless)) for share in shares), Counter[tuple[str, int]]())
    return [
        f"{count} writes to database {db} at site {site} were refused: "
        "a Cluster has only database 0; use that one, or set filter.databases = [0] at that site"
        for (site, db), count in counts.items()
    ]
