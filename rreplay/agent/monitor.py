"""The status report, from which the metrics are made too."""

import asyncio
import logging
import re
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from importlib.metadata import version
from typing import Any

from rreplay.agent.context import Context
from rreplay.agent.feature import Feature
from rreplay.agent.fleet import Fleet
from rreplay.agent.metrics import Metrics
from rreplay.agent.progress import Progress, site_positions
from rreplay.agent.term import Term
from rreplay.agent.text import human_duration
from rreplay.core.frames import site_of

FORMAT = 1
CAUGHT_UP_S = 1.0
_TICK_S = 1.0
_BLOCKED = {
    "gap": "the next ones have left every ring, so the keys that they wrote are being fetched",
    "damaged": "the next one is damaged on disk, and is being fetched from another agent",
    "clock": "they come from further in the future than max_clock_skew; correct the clocks",
}

log = logging.getLogger(__name__)


class Monitor(Feature):
    def __init__(
        self, context: Context, terms: Mapping[str, Term], fleet: Fleet, features: list[Feature]
    ) -> None:
        super().__init__(context, terms)
        self._fleet, self._features = fleet, features
        self._progress = Progress(context)
        self._version = version("rreplay")
        self._started_at = time.monotonic()
        self.commands["status"] = self._status
        context.registry.register(Metrics(self.figures))

    async def run(self) -> None:
        logged: set[str] = set()
        while True:
            self._progress.tick()
            # A problem whose figures have moved is still the same problem.
            problems = {re.sub(r"[\d.]+", "", line): line for line in self._features_problems()}
            for kind in problems.keys() - logged:
                log.warning("%s", problems[kind])
            logged = set(problems)
            await asyncio.sleep(_TICK_S)

    def _features_problems(self) -> list[str]:
        return [line for feature in self._features for line in feature.problems()]

    async def _status(self, _: Any) -> AsyncIterator[Any]:
        extras = {name: value for feature in self._features for name, value in feature.status().items()}
        yield extras | self.figures()

    def figures(self) -> dict[str, Any]:
        context, progress = self.context, self._progress
        site, stats, flows = context.config.site, context.mesh.stats(), progress.flows()
        report = stats | {
            "format": FORMAT,
            "version": self._version,
            "site": site,
            "agent": context.agent_id,
            "uptime_s": time.monotonic() - self._started_at,
            "ready": self._fleet.ready,
            "shards": self._shards(),
            "flows": flows,
            "rings": progress.rings(),
            "counts": dict(context.counts),
            "rates": {n: progress.counts.per_second(n) for n in ("commands_captured", "commands_applied")},
            "conflicts": dict(context.conflicts.counts),
        }
        stalls = list(dict.fromkeys(self._stalls(report)))
        others = [*self._features_problems(), *filter(None, [context.config_problem])]
        behind = any(flow["lag_s"] > CAUGHT_UP_S for flow in flows if site in (flow["from"], flow["to"]))
        report["caught_up"] = report["ready"] and not stalls and not behind
        report["problems"] = list(dict.fromkeys(stalls + others))
        return report

    def _shards(self) -> list[dict[str, Any]]:
        shards = []
        for name, worker in sorted(self._fleet.workers.items()):
            term = self.terms.get(name)
            report = (
                term.report() if term else self.context.mesh.reports().get((self.context.config.site, name))
            )
            shards.append(
                {
                    "shard": name,
                    "master": str(worker.master.node),
                    "slots": worker.master.slots,
                    "state": worker.state,
                    "problem": worker.problem,
                    "holder": report.holder if report and worker.state in ("active", "standby") else None,
                    "phase": report.phase if report else None,
                    "origin": report.origin if report else None,
                    "seq": report.seq if report else None,
                    "applied": report.applied if report else {},
                    "refusal": term.refusal if term else None,
                    "blocked": dict(term.merger.blocked) if term else {},
                    "window": self._window(term) if term else None,
                }
            )
        return shards

    def _window(self, term: Term) -> dict[str, Any]:
        window, contests = term.merger.window, term.merger.contests
        frames = sum(
            max(0, seq - window.floor.position.get(origin, 0)) for origin, seq in window.head.items()
        )
        return {
            "frames": frames,
            "age_s": self._progress.age_s(window.floor.position, window.head),
            "held_by": term.stability.held_by if frames else None,
            "contended_keys": len(contests),
            "unsettled_keys": len(contests.unsettled),
        }

    def _stalls(self, report: dict[str, Any]) -> Iterator[str]:
        """What keeps writes from flowing."""
        yield from self._fleet.problems()
        for shard in report["shards"]:
            yield from _shard_stalls(shard)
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
        if report["disk_error"]:
            yield f"cannot write to the rings ({report['disk_error']}); free space in data_dir"


def _shard_stalls(shard: dict[str, Any]) -> Iterator[str]:
    if shard["problem"]:
        yield f"waiting for Redis at {shard['master']}: {shard['problem']}"
    elif shard["phase"] not in (None, "live"):
        yield f"shard {shard['shard']} is not live yet: {shard['phase']}"
    if shard["refusal"]:
        yield f"Redis at {shard['master']} refuses remote writes, which wait: {shard['refusal']}"
    for origin, reason in shard["blocked"].items():
        if reason != "waiting":  # for another origin's frames, which is momentary or has a cause of its own
            yield f"writes of site {site_of(origin)} are held: {_BLOCKED.get(reason, reason)}"
