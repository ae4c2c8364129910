"""How each figure is taken. A measure gets a system with its servers up and not yet linked."""

import contextlib
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import redis

from benchmarks import workloads
from benchmarks.check import require_equal
from benchmarks.load import TIMEOUT, encode, marker, paced, send_all
from benchmarks.systems import System
from benchmarks.workloads import Workload
from rreplay.lab import Deployment, Server

MILLION = 1_000_000
Load = tuple[Server, bytearray, str]


@dataclass
class Result:
    value: float
    details: dict[str, float] = field(default_factory=dict)
    digest: int | None = None  # of the final values, where every system must end with the same


def throughput(system: System, scale: float, workload: Workload, count: int = MILLION) -> Result:
    """Thousands of writes a second, from the first one sent until the last is readable everywhere."""
    writers = len(system.sites) if system.shape.all_write else 1
    each = max(1, int(count * scale) // writers)
    loads = [load for site in range(writers) for load in _loads(system, workload, each, site)]
    _link(system)
    started = time.perf_counter()
    send_all(loads)
    _wait_arrived(system, [key for _, _, key in loads])
    ended = _quiet_since(system) if system.shape.all_write else time.perf_counter()
    digest = _check(system)
    repeatable = writers == 1 and workload is not workloads.streams  # ids come from the clock
    return Result(each * writers / (ended - started) / 1000, digest=digest if repeatable else None)


def catch_up(system: System, scale: float) -> Result:
    count = int(MILLION * scale)
    loads = _loads(system, workloads.skewed, count)
    _link(system)
    [destination] = system.sites[1].masters()
    destination.freeze()
    send_all(loads)
    started = time.perf_counter()
    destination.thaw()
    _wait_arrived(system, [key for _, _, key in loads])
    return Result(count / (time.perf_counter() - started) / 1000, digest=_check(system))


def first_sync(system: System, scale: float, workload: Workload, count: int) -> Result:
    """Thousands of keys a second into an empty site, start-up included."""
    keys, seconds = _fill_and_sync(system, workload, int(count * scale))
    return Result(keys / seconds / 1000, digest=_check(system))


def verify(system: System, scale: float, count: int) -> Result:
    keys, _ = _fill_and_sync(system, workloads.distinct_keys, int(count * scale))
    _check(system)
    started = time.perf_counter()
    outcome = system.agents[0].cli("verify", timeout=TIMEOUT)
    seconds = time.perf_counter() - started
    if outcome.returncode:
        raise AssertionError(f"verify exited with {outcome.returncode}: {outcome.stderr or outcome.stdout}")
    return Result(keys / seconds / 1000)


def link_bytes(system: System, scale: float) -> Result:
    """Bytes for each write, in both directions together."""
    count = int(MILLION * scale)
    loads = _loads(system, workloads.mixed, count)
    _link(system)
    before = system.link_bytes()
    send_all(loads)
    _wait_arrived(system, [key for _, _, key in loads])
    carried = system.link_bytes() - before
    return Result(carried / count, {"MB in all": carried / 2**20}, _check(system))


def queue(system: System, scale: float) -> Result:
    """Thousands of jobs a second, pushed at one site and popped, a hundred at a time, at the other."""
    count = int(MILLION * scale)
    loads = _loads(system, workloads.jobs, count)
    _link(system)
    consumer = system.sites[1].client()
    taken: list[bytes] = []
    with ThreadPoolExecutor(1) as pool:
        started = time.perf_counter()
        producer = pool.submit(send_all, loads)
        while len(taken) < count:
            taken += _poll(system, lambda: consumer.lpop("jobs", 100))
        seconds = time.perf_counter() - started
        producer.result()
    if [int(job[:10]) for job in taken] != list(range(count)):
        raise AssertionError("a job was lost, repeated or out of order")
    if system.agents:  # only they carry the pops back
        _settle_and_check(system)
    return Result(count / seconds / 1000)


def lag(system: System, scale: float) -> Result:
    """The 99th percentile in milliseconds, beside 10,000 other writes a second."""
    _link(system)
    with paced(system.sites[0].masters()[0], workloads.strings, 10_000):
        lags = _lags(system, 10 * scale)
    _settle_and_check(system)
    return Result(_percentile(lags, 99), {"p50": _percentile(lags, 50)})


def bystander_lag(system: System, scale: float, conflict: Workload, jobs: int = 0) -> Result:
    """Another key's longest lag, in milliseconds, while each site writes one key 2,000 times a second."""
    _fill_and_sync(system, workloads.jobs, int(jobs * scale))
    with contextlib.ExitStack() as stack:
        for site in range(2):
            stack.enter_context(paced(system.writer(site).masters()[0], conflict, 2000, seed=site))
        lags = _lags(system, 10 * scale)
    _settle_and_check(system)
    return Result(max(lags), {"p99": _percentile(lags, 99)})


def client_latency(system: System, scale: float) -> Result:
    """Milliseconds that replication adds to a client's p99, at the worse site, at 20,000 writes a second."""

    def p99s(sites: Sequence[Deployment]) -> list[float]:
        clients = [site.client() for site in sites]
        with paced(sites[0].masters()[0], workloads.strings, 20_000):
            return [_percentile(_sample(client.ping, 5 * scale), 99) for client in clients]

    alone = p99s([system.lab.redis(), system.lab.redis()])
    _link(system)
    source, destination = (linked - before for linked, before in zip(p99s(system.sites), alone, strict=True))
    _settle_and_check(system)
    return Result(max(source, destination), {"source": source, "destination": destination})


def idle(system: System, scale: float) -> Result:
    """Percent of a core for each worker. Memory and traffic are for each worker too."""
    _link(system)
    workers = len(system.sites) * system.shape.shards

    def counters() -> tuple[float, ...]:
        cpu = sum(agent.cpu_seconds() for agent in system.agents)
        return time.perf_counter(), cpu, system.link_bytes(), _stream_bytes(system)

    time.sleep(2)  # start-up is not idling
    before = counters()
    time.sleep(max(1, 10 * scale))
    seconds, *used = (now - then for now, then in zip(counters(), before, strict=True))
    cpu, link, stream = (amount / seconds / workers for amount in used)
    memory = sum(agent.total_memory() for agent in system.agents) / workers / 2**20
    _check(system)
    return Result(100 * cpu, {"MB": memory, "link B/s": link, "Redis B/s": stream})


def peer_down(system: System, scale: float) -> Result:
    """The peak MB of any agent process, through five million writes to a stopped peer and its return."""
    loads = _loads(system, workloads.mixed, int(MILLION * scale))
    _link(system)
    system.agents[1].kill()
    for _ in range(5):
        send_all(loads)
        _quiet_since(system)
    system.agents[1].start(wait=False)
    _settle_and_check(system)
    return Result(max(agent.peak_memory() for agent in system.agents) / 2**20)


def _loads(system: System, workload: Workload, count: int, site: int = 0) -> list[Load]:
    masters = system.writer(site).masters()
    encoded = encode(workload, count, site, len(masters))
    return [
        (master, encoded[n], marker(f"marker:{site}", n, len(masters))) for n, master in enumerate(masters)
    ]


def _link(system: System) -> None:
    system.link()
    system.wait_linked(TIMEOUT)
    _barrier(system)


def _barrier(system: System) -> None:
    keys = []
    for site in range(len(system.sites) if system.shape.all_write else 1):
        masters = system.writer(site).masters()
        for shard, master in enumerate(masters):
            keys.append(marker(f"marker:{time.monotonic_ns()}", shard, len(masters)))
            master.admin.set(keys[-1], 1)
    _wait_arrived(system, keys)


def _fill_and_sync(system: System, workload: Workload, count: int) -> tuple[int, float]:
    loads = _loads(system, workload, count)
    send_all(loads)
    [source], [destination] = (site.masters() for site in system.sites)
    keys = source.admin.dbsize()
    started = time.perf_counter()
    system.link()
    _poll(system, lambda: destination.admin.dbsize() >= keys)
    system.wait_linked(TIMEOUT)
    return keys, time.perf_counter() - started


def _wait_arrived(system: System, keys: list[str]) -> None:
    """Wait until every site has every key. Sites have the same shards, and keys come a shard at a time."""
    for masters in system.masters:
        for number, key in enumerate(keys):
            _poll(system, partial(masters[number % len(masters)].admin.exists, key))


def _poll(system: System, predicate: Callable[[], Any]) -> Any:
    """At a steady 1 ms, since waits that grow would add their own length to a figure."""
    deadline = time.monotonic() + TIMEOUT
    while time.monotonic() < deadline:
        with contextlib.suppress(redis.BusyLoadingError):
            if result := predicate():
                return result
        for agent in system.agents:
            if not agent.running:
                raise ChildProcessError(f"an agent exited\n{agent.log_tail()}")
        time.sleep(0.001)
    raise TimeoutError(f"nothing arrived in {TIMEOUT} s")


def _stream_bytes(system: System) -> int:
    return sum(m.admin.info("replication")["master_repl_offset"] for site in system.masters for m in site)


def _quiet_since(system: System) -> float:
    """When the sites last changed: mends follow the last write, and count. Heartbeats are too small to."""
    offset, changed = _stream_bytes(system), time.perf_counter()
    deadline = changed + TIMEOUT
    while time.perf_counter() - changed < 1:
        if changed > deadline:
            raise TimeoutError(f"the sites still change after {TIMEOUT} s")
        time.sleep(0.01)
        previous, offset = offset, _stream_bytes(system)
        if offset - previous > 2048 * len(system.sites):
            changed = time.perf_counter()
    return changed


def _check(system: System) -> int:
    return require_equal(system.sites, system.exact_deadlines).values


def _settle_and_check(system: System) -> None:
    """For figures that are already taken, so the sites may have time to agree."""
    _barrier(system)
    for _ in range(10):
        _quiet_since(system)
        with contextlib.suppress(AssertionError):
            _check(system)
            return
    _check(system)


def _lags(system: System, seconds: float) -> list[float]:
    """Milliseconds from a push at one site until a blocked pop at the other returns."""
    source, destination = system.sites[0].client(), system.sites[1].client()
    waiting = destination.connection_pool.get_connection()

    def push_and_pop() -> None:
        source.rpush("probe", 1)
        waiting.read_response()

    lags = _sample(push_and_pop, seconds, prepare=lambda: waiting.send_command("BLPOP", "probe", 0))
    source.delete("probe")  # one-way systems do not carry the pops back
    return lags


def _sample(
    action: Callable[[], object], seconds: float, prepare: Callable[[], object] = lambda: None
) -> list[float]:
    samples: list[float] = []
    end = time.perf_counter() + seconds
    while time.perf_counter() < end or len(samples) < 10:
        prepare()
        time.sleep(0.002)
        started = time.perf_counter()
        action()
        samples.append((time.perf_counter() - started) * 1000)
    return samples


def _percentile(samples: list[float], percent: int) -> float:
    return sorted(samples)[len(samples) * percent // 100]
