"""The status report as Prometheus metrics. Labels name sites, shards and reasons: never keys or epochs."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from rreplay.agent.service.orders import Sample
from rreplay.core.frames import site_of

Report = dict[str, Any]
Samples = Iterable[tuple[Any, ...]]
"""Label values, and then the value. One whose value is None is left out."""

_COUNTERS = {
    "commands_captured": "Local writes put into frames.",
    "commands_applied": "Remote writes run in Redis.",
    "batches_refused": "Batches that Redis refused whole, and that are retried.",
    "functions_refused": "Remote FUNCTION commands that Redis refused.",
    "process_restarts": "Times that a further process of the agent was started again.",
    "reloads_failed": "Reloads that kept the old config.",
}
_MESH_COUNTERS = {
    "loops_dropped": "Frames dropped because they had been at this site.",
    "duplicates": "Frames dropped because the ring had them.",
    "gaps_requested": "Times that missing frames were asked for again.",
    "frames_mended": "Damaged frames replaced with another agent's copy.",
    "disk_errors": "Frames that could not be written to a ring.",
}
_PEER_COUNTERS = {
    "bytes_sent": ("sent_bytes", "Bytes sent to a neighbour."),
    "bytes_received": ("received_bytes", "Bytes received from a neighbour."),
    "frames_sent": ("sent_frames", "Frames sent to a neighbour."),
    "frames_received": ("received_frames", "Frames received from a neighbour."),
    "connects": ("connects", "Links made with a neighbour."),
}
_MENDS = ("replay", "snap", "census", "want", "check")
_WINDOW = {
    "frames": ("frames", "Frames that are not yet stable."),
    "age_s": ("age_seconds", "Age of the oldest frame that is not yet stable."),
    "contended_keys": ("contended_keys", "Keys with concurrent writes in the window."),
    "unsettled_keys": ("unsettled_keys", "Contended keys that may still need a mend."),
}


def _family(kind: Any, name: str, text: str, labels: str, samples: Samples) -> Metric:
    family: GaugeMetricFamily = kind(f"rreplay_{name}", text, labels=labels.split())
    for *values, value in samples:
        if value is not None:
            family.add_metric(values, value)
    return family


def _gauge(name: str, text: str, labels: str, samples: Samples) -> Metric:
    return _family(GaugeMetricFamily, name, text, labels, samples)


def _counter(name: str, text: str, labels: str, samples: Samples) -> Metric:
    return _family(CounterMetricFamily, name, text, labels, samples)


class Metrics(Collector):
    def __init__(
        self, figures: Callable[[], Report], own: Collector, others: Callable[[], Mapping[Sample, float]]
    ) -> None:
        """`own` has the metrics that features keep themselves, and `others` the other processes' of those."""
        self._figures, self._own, self._others = figures, own, others

    def collect(self) -> Iterator[Metric]:
        report = self._figures()
        for part in (_agent, _counts, _peers, _shards, _rings):
            yield from part(report)
        families = list(self._own.collect())
        values = samples_of(families)
        for sample, value in self._others().items():
            values[sample] = values.get(sample, 0) + value
        for family in families:
            family.samples = []
            for (name, labels), value in values.items():
                if name in (family.name, f"{family.name}_total"):
                    family.add_sample(name, dict(labels), value)
            yield family


def samples_of(families: Iterable[Metric]) -> dict[Sample, float]:
    return {(s.name, tuple(s.labels.items())): s.value for family in families for s in family.samples}


def _agent(report: Report) -> Iterator[Metric]:
    names = report["site"], report["agent"], report["version"]
    yield _gauge("agent_info", "Names this agent.", "site agent version", [(*names, 1)])
    yield _gauge("ready", "1 if /readyz is 200.", "", [(report["ready"],)])
    yield _gauge(
        "caught_up", "1 if writes flow every way with under 1 s of lag.", "", [(report["caught_up"],)]
    )
    yield _gauge("problems", "Problems that `rreplay status` lists.", "", [(len(report["problems"]),)])


def _counts(report: Report) -> Iterator[Metric]:
    counts = dict(report["counts"])
    for name, text in _COUNTERS.items():
        yield _counter(name, text, "", [(counts.pop(name, 0),)])
    for name, text in _MESH_COUNTERS.items():
        yield _counter(name, text, "", [(report[name],)])
    mends = [(kind, counts.pop(kind, 0)) for kind in _MENDS]
    yield _counter("mends", "Steps taken to settle contended keys.", "kind", mends)
    yield _counter(
        "check_mismatches", "Settled keys that differed, and were mended.", "", [(counts.pop("mismatch", 0),)]
    )
    yield _counter("events", "Rare events of recovery, failover and repair.", "event", sorted(counts.items()))
    # Prometheus sees no increase in the first sample of a series, so those that alert start at zero.
    conflicts = {"lost": 0, "refused": 0, "read_only": 0} | report["conflicts"]
    yield _counter("conflicts", "Entries added to the conflict log.", "reason", conflicts.items())
    rejected = {"tls": 0} | report["rejected"]
    yield _counter(
        "connections_rejected", "Connections refused on the peer port.", "reason", rejected.items()
    )


def _peers(report: Report) -> Iterator[Metric]:
    site, peers = report["site"], report["peers"].items()
    others = [(name, state["reachable"]) for name, state in report["topology"].items() if name != site]
    yield _gauge("peer_up", "1 if that site can be reached, directly or through others.", "peer", others)
    links = [(name, peer["state"] == "up") for name, peer in peers if name != site]
    yield _gauge("link_up", "1 if this agent has a link of its own to that site.", "peer", links)
    paused = [(name, peer["state"] == "paused") for name, peer in peers]
    yield _gauge("link_paused", "1 if an operator paused the link.", "peer", paused)
    outgoing = [flow for flow in report["flows"] if flow["from"] == site]
    yield _gauge(
        "peer_lag_seconds",
        "Age of this site's oldest write that the peer has not applied, or of the peer's absence if greater.",
        "peer",
        [(flow["to"], flow["lag_s"]) for flow in outgoing],
    )
    yield _gauge(
        "peer_pending_bytes",
        "Bytes of this site's frames that the peer has not applied.",
        "peer",
        [(flow["to"], flow["pending_bytes"]) for flow in outgoing],
    )
    yield _gauge(
        "apply_lag_seconds",
        "Age of the peer's oldest write that this site has not applied, or of the peer's absence if greater.",
        "peer",
        [(flow["from"], flow["lag_s"]) for flow in report["flows"] if flow["to"] == site],
    )
    for field, text in (("round_trip", "Round trip to a neighbour."), ("clock_skew", "Lead of its clock.")):
        yield _gauge(f"peer_{field}_seconds", text, "peer", [(n, peer[f"{field}_s"]) for n, peer in peers])
    for field, (name, text) in _PEER_COUNTERS.items():
        yield _counter(f"peer_{name}", text, "peer", [(n, peer[field]) for n, peer in peers])


def _shards(report: Report) -> Iterator[Metric]:
    def each(value: Callable[[dict[str, Any]], Any]) -> Samples:
        return [(shard["shard"], value(shard)) for shard in report["shards"]]

    yield _gauge(
        "lease_held", "1 if this agent holds the lease.", "shard", each(lambda s: s["state"] == "active")
    )
    connected = each(lambda s: s["state"] in ("active", "standby"))
    yield _gauge("shard_up", "1 if this agent tails the shard, or stands by for it.", "shard", connected)
    syncing = each(lambda s: s["phase"] not in (None, "live"))
    yield _gauge("shard_syncing", "1 during a sync or a recovery.", "shard", syncing)
    refusing = each(lambda s: s["refusal"] is not None)
    yield _gauge("shard_refusing", "1 while Redis refuses remote writes.", "shard", refusing)
    for field, (name, text) in _WINDOW.items():
        samples = [(s["shard"], s["window"][field]) for s in report["shards"] if s["window"]]
        yield _gauge(f"window_{name}", text, "shard", samples)
    holders = {shard["window"]["held_by"] for shard in report["shards"] if shard["window"]}
    held = [(site, site in holders) for site in report["topology"]]
    yield _gauge("window_held_by", "1 for a site that frames wait for to become stable.", "peer", held)


def _rings(report: Report) -> Iterator[Metric]:
    sizes, written, reached = Counter[Any](), Counter[Any](), Counter[Any]()
    time_left: dict[str, float] = {}
    for ring in report["rings"]:
        source = site_of(ring["origin"])
        sizes[source] += ring["bytes"]
        written[source] += ring["write_offset"]
        left = math.inf if ring["time_left_s"] is None else ring["time_left_s"]
        time_left[source] = min(left, time_left.get(source, left))
        if source == report["site"]:
            reached.update(ring["offsets"])
    yield _gauge("ring_size_bytes", "Disk that a site's rings take here.", "origin", sizes.items())
    yield _gauge(
        "ring_write_offset_bytes", "Sum of the write offsets of a site's rings.", "origin", written.items()
    )
    yield _gauge(
        "peer_offset_bytes", "Sum of the peer's offsets in this site's rings.", "peer", reached.items()
    )
    yield _gauge(
        "ring_time_left_seconds",
        "Time until a ring overwrites what the slowest site needs, if that site stands still.",
        "origin",
        time_left.items(),
    )
