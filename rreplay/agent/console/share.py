"""What one process knows of its own shards, for the status."""

from collections.abc import Iterator
from typing import Any

from rreplay.agent.console.metrics import samples_of
from rreplay.agent.console.progress import Progress
from rreplay.agent.service.orders import Share
from rreplay.agent.service.process import Process
from rreplay.agent.shard.term import Term
from rreplay.core.frames import site_of
from rreplay.core.sites.reports import Report
from rreplay.store.topology import Master, Seat

_BLOCKED = {
    "gap": "the next ones have left every ring, so the keys that they wrote are being fetched",
    "damaged": "the next one is damaged on disk, and is being fetched from another agent",
    "clock": "they come from further in the future than max_clock_skew; correct the clocks",
}


def share_of(process: Process, progress: Progress) -> Share:
    context, fleet = process.context, process.fleet
    shards = [_shard(process, name, progress) for name in fleet.workers]
    stalls = [*fleet.problems(), *(line for shard in shards for line in _shard_stalls(shard))]
    if disk_error := context.mesh.stats()["disk_error"]:
        stalls.append(f"cannot write to the rings ({disk_error}); free space in data_dir")
    return Share(
        fleet.ready,
        shards,
        process.status()["sync"],
        stalls,
        process.problems(),
        list(fleet.homeless.items()),
        fleet.floors(),
        dict(context.counts),
        dict(context.conflicts.counts),
        list(samples_of(context.registry.collect()).items()),
    )


def silent_shard(name: str, seat: Seat) -> dict[str, Any]:
    """For a shard whose process does not answer."""
    return _row(Master(name, seat.node, seat.layout.owned, b""), "connecting")


def _shard(process: Process, name: str, progress: Progress) -> dict[str, Any]:
    context, worker, term = process.context, process.fleet.workers[name], process.terms.get(name)
    report = term.report() if term else context.mesh.reports().get((context.config.site, name))
    row = _row(worker.master, worker.state, worker.problem, report)
    if term:
        row |= {
            "refusal": term.refusal,
            "blocked": dict(term.merger.blocked),
            "window": _window(term, progress),
        }
    return row


def _row(
    master: Master, state: str, problem: str | None = None, report: Report | None = None
) -> dict[str, Any]:
    return {
        "shard": master.shard,
        "master": str(master.node),
        "slots": master.slots,
        "state": state,
        "problem": problem,
        "holder": report.holder if report and state in ("active", "standby") else None,
        "phase": report.phase if report else None,
        "origin": report.origin if report else None,
        "seq": report.seq if report else None,
        "applied": report.applied if report else {},
        "refusal": None,
        "blocked": {},
        "window": None,
    }


def _window(term: Term, progress: Progress) -> dict[str, Any]:
    window, contests = term.merger.window, term.merger.contests
    frames = sum(max(0, seq - window.floor.position.get(origin, 0)) for origin, seq in window.head.items())
    return {
        "frames": frames,
        "age_s": progress.age_s(window.floor.position, window.head),
        "held_by": term.stability.held_by if frames else None,
        "contended_keys": len(contests),
        "unsettled_keys": len(contests.unsettled),
    }


def _shard_stalls(shard: dict[str, Any]) -> Iterator[str]:
    if shard["problem"]:
        yield shard["problem"]
    elif shard["phase"] not in (None, "live"):
        yield f"shard {shard['shard']} is not live yet: {shard['phase']}"
    if shard["refusal"]:
        yield f"Redis at {shard['master']} refuses remote writes, which wait: {shard['refusal']}"
    for origin, reason in shard["blocked"].items():
        if reason != "waiting":  # for another origin's frames, which is momentary or has a cause of its own
            yield f"writes of site {site_of(origin)} are held: {_BLOCKED.get(reason, reason)}"
