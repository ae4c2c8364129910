"""The table's rows, each with the figure that rreplay must reach."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from benchmarks import measures as m
from benchmarks import operations as o
from benchmarks import workloads as w
from benchmarks.measures import MILLION, Result
from benchmarks.systems import Shape, System


@dataclass(frozen=True)
class Row:
    """A target is a ratio to Redis's own replication, or to rreplay's figure in the row `versus`."""

    name: str
    measure: Callable[[System, float], Result]
    unit: str = "k/s"
    target: float | None = None
    absolute: bool = False  # the target is in `unit`
    versus: str | None = None
    shape: Shape = Shape()  # noqa: RUF009 (frozen)
    agents_only: bool = False
    runs: int = 1

    @property
    def more_is_better(self) -> bool:
        return self.unit == "k/s"


def _rate(workload: w.Workload, count: int = MILLION) -> Callable[[System, float], Result]:
    return partial(m.throughput, workload=workload, count=count)


def _sync(workload: w.Workload, count: int) -> Callable[[System, float], Result]:
    return partial(m.first_sync, workload=workload, count=count)


_BOTH = Shape(all_write=True)
_FAR = Shape(proxied=True, delay=0.04)
_FILTERED = Shape(settings={"filter": {"exclude": ["set:*"]}}, withheld=b"set:")
_ROUTED = Shape(3, settings={"routes": [{"keys": "set:*", "sites": ["site0", "site1"]}]}, withheld=b"set:")
_SMALL_RINGS = Shape(settings={"backlog_size": "64mb"})  # five million writes go round one

_HEADLINE = [
    Row("set", _rate(w.strings), target=0.7),
    Row("mixed", _rate(w.mixed), target=0.6),
    Row("mixed-cluster", _rate(w.mixed), target=0.5, shape=Shape(shards=3)),
    Row("catch-up", m.catch_up, target=1.0),
    Row("first-sync", _sync(w.mixed, MILLION), target=0.45),
    Row("lag", m.lag, "ms p99", target=5),
    Row("link-bytes", m.link_bytes, "B/write", target=0.4, shape=Shape(proxied=True)),
    Row("both-ways", _rate(w.contended(0)), target=0.9, versus="mixed", shape=_BOTH),
    Row("mixed-proxied", _rate(w.mixed), shape=Shape(proxied=True)),
    Row("mixed-80ms", _rate(w.mixed), target=0.9, versus="mixed-proxied", shape=_FAR),
    Row("lag-80ms", m.lag, "ms p99", target=42, absolute=True, shape=_FAR),
    Row("client-latency", m.client_latency, "ms added", target=1, absolute=True),
]

ROWS = [
    *(replace(row, runs=5) for row in _HEADLINE),
    Row("expiring", _rate(w.expiring), target=0.3),
    Row("counters", _rate(w.counters), target=0.3),
    Row("hashes", _rate(w.hashes), target=0.3),
    Row("sets", _rate(w.sets), target=0.3),
    Row("sorted-sets", _rate(w.sorted_sets), target=0.3),
    Row("lists", _rate(w.lists), target=0.3),
    Row("streams", _rate(w.streams), target=0.3),
    Row("queue", m.queue, target=0.3),
    Row("transactions", _rate(w.transactions), target=0.3),
    Row("scripts", _rate(w.scripts), target=0.3),
    Row("values-10b", _rate(w.sized(10, MILLION)), target=0.3),
    Row("values-1mb", _rate(w.sized(1 << 20, 1000), 200), target=0.3),
    Row("unpipelined", m.unpipelined),
    Row("expiry-storm", m.expiry_storm),
    Row("filters", _rate(w.mixed), versus="mixed", shape=_FILTERED, agents_only=True),
    Row("conflicts-10", _rate(w.contended(10)), shape=_BOTH),
    Row("conflicts-100", _rate(w.contended(100)), shape=_BOTH),
    Row("hot-key", partial(m.bystander_lag, conflict=w.hot_key), "ms max", 100, True, shape=_BOTH),
    Row(
        "big-list",
        partial(m.bystander_lag, conflict=w.job_churn, jobs=MILLION),
        "ms max",
        100,
        True,
        shape=_BOTH,
    ),
    Row("chain-3-hops", _rate(w.mixed), versus="mixed", shape=Shape(sites=4, chain=True)),
    Row("mesh-3", _rate(w.mixed), versus="mixed", shape=Shape(sites=3)),
    Row("routes", _rate(w.mixed), versus="mesh-3", shape=_ROUTED, agents_only=True),
    Row("mesh-5", _rate(w.mixed), versus="mixed", shape=Shape(sites=5)),
    Row("first-sync-1m", _sync(w.distinct_keys, MILLION), target=0.3),
    Row("verify-1m", partial(o.verify, count=MILLION), target=200, absolute=True, agents_only=True),
    Row("peer-down", o.peer_down, "MB", 150, True, agents_only=True),
    Row("drain-10m", o.drain, versus="mixed", agents_only=True),
    Row("restart-full", partial(o.restart, peer_away=False), "s", shape=_SMALL_RINGS, agents_only=True),
    Row("restart-behind", partial(o.restart, peer_away=True), "s", agents_only=True),
    Row("failover", o.failover, "s", 2, True, shape=Shape(shards=3, replicas=1), agents_only=True, runs=3),
    Row("takeover", o.takeover, "s", 5, True, agents_only=True, runs=3),
    Row("repair", o.repair, agents_only=True),
    Row("commands", o.commands, "s max", shape=_BOTH, agents_only=True),
    *(
        Row(name, m.idle, "% core", 1, True, shape=Shape(shards=n, proxied=True), agents_only=True)
        for name, n in (("idle", 1), ("idle-3-shards", 3), ("idle-30-shards", 30))
    ),
    Row("first-sync-10m", _sync(w.distinct_keys, 10 * MILLION), target=0.3),
    Row("verify-10m", partial(o.verify, count=10 * MILLION), "k/s", 200, True, agents_only=True),
]
