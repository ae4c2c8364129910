"""How each figure is taken. A measure gets a system with its servers up and not yet linked."""

import contextlib
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from random import Random

from benchmarks import workloads
from benchmarks.load import paced, pack_command, send_all, send_singly
from benchmarks.steps import (
    barrier,
    check,
    fill_and_sync,
    link,
    make_loads,
    poll,
    quiet_since,
    settle_and_check,
    stream_bytes,
    wait_arrived,
)
from benchmarks.systems import System
from benchmarks.workloads import Workload
from rreplay.lab import Deployment

MILLION = 1_000_000


@dataclass
class Result:
    value: float
    details: dict[str, float] = field(default_factory=dict)
    digest: int | None = None  # of the final values, where every system must end with the same


def throughput(system: System, scale: float, workload: Workload, count: int = MILLION) -> Result:
    """Thousands of writes a second, from the first one sent until the last is readable everywhere."""
    writers = len(system.sites) if system.shape.all_write else 1
    each = max(1, int(count * scale) // writers)
    loads = [load for site in range(writers) for load in make_loads(system, workload, each, site)]
    link(system)
    started = time.perf_counter()
    send_all(loads)
    wait_arrived(system, [key for _, _, key in loads])
    ended = quiet_since(system) if system.shape.all_write else time.perf_counter()
    digest = check(system)
    repeatable = writers == 1 and workload is not workloads.streams  # ids come from the clock
    return Result(each * writers / (ended - started) / 1000, digest=digest if repeatable else None)


def unpipelined(system: System, scale: float) -> Result:
    """Fifty clients, each of which waits for a reply before it sends its next command."""
    count = int(200_000 * scale)
    commands = list(map(pack_command, workloads.distinct_keys(Random(0), count)))
    link(system)
    started = time.perf_counter()
    send_singly(system.masters[0][0], commands, clients=50)
    barrier(system)
    return Result(count / (time.perf_counter() - started) / 1000, digest=check(system))


def expiry_storm(system: System, scale: float) -> Result:
    """Thousands of keys a second, from their common deadline until every site is rid of them and quiet."""
    count = int(MILLION * scale)
    link(system)
    send_all(make_loads(system, workloads.strings, count // 10))
    barrier(system)
    expected = check(system)

    def for_each_key(name: str, argument: int) -> float:
        began = time.time()
        load = b"".join(pack_command((name, f"storm:{number}", argument)) for number in range(count))
        send_all([(system.masters[0][0], load, "marker:0")])
        barrier(system)
        return time.time() - began

    lead = 1 + 3 * for_each_key("SET", 1)
    due = time.time() + lead
    if for_each_key("PEXPIREAT", int(due * 1000)) > lead:
        raise TimeoutError("the keys were due before their deadlines had all arrived")
    time.sleep(max(0, due - time.time()))
    started = time.perf_counter()
    poll(system, lambda: all(m.admin.info("keyspace")["db0"]["expires"] == 0 for [m] in system.masters))
    seconds = quiet_since(system) - started
    if check(system) != expected:
        raise AssertionError("the keys that were not due have changed, or some that were due are left")
    return Result(count / seconds / 1000, digest=expected)


def catch_up(system: System, scale: float) -> Result:
    count = int(MILLION * scale)
    loads = make_loads(system, workloads.skewed, count)
    link(system)
    [destination] = system.sites[1].masters()
    destination.freeze()
    send_all(loads)
    started = time.perf_counter()
    destination.thaw()
    wait_arrived(system, [key for _, _, key in loads])
    return Result(count / (time.perf_counter() - started) / 1000, digest=check(system))


def first_sync(system: System, scale: float, workload: Workload, count: int) -> Result:
    """Thousands of keys a second into an empty site, start-up included."""
    keys, seconds = fill_and_sync(system, workload, int(count * scale))
    return Result(keys / seconds / 1000, digest=check(system))


def link_bytes(system: System, scale: float) -> Result:
    """Bytes for each write, in both directions together."""
    count = int(MILLION * scale)
    loads = make_loads(system, workloads.mixed, count)
    link(system)
    before = system.link_bytes()
    send_all(loads)
    wait_arrived(system, [key for _, _, key in loads])
    carried = system.link_bytes() - before
    return Result(carried / count, {"MB in all": carried / 2**20}, check(system))


def queue(system: System, scale: float) -> Result:
    """Thousands of jobs a second, pushed at one site and popped, a hundred at a time, at the other."""
    count = int(MILLION * scale)
    loads = make_loads(system, workloads.jobs, count)
    link(system)
    consumer = system.sites[1].client()
    taken: list[bytes] = []
    with ThreadPoolExecutor(1) as pool:
        started = time.perf_counter()
        producer = pool.submit(send_all, loads)
        while len(taken) < count:
            taken += poll(system, lambda: consumer.lpop("jobs", 100))
        seconds = time.perf_counter() - started
        producer.result()
    if [int(job[:10]) for job in taken] != list(range(count)):
        raise AssertionError("a job was lost, repeated or out of order")
    if system.agents:  # only they carry the pops back
        settle_and_check(system)
    return Result(count / seconds / 1000)


def lag(system: System, scale: float) -> Result:
    """The 99th percentile in milliseconds, beside 10,000 other writes a second."""
    link(system)
    with paced(system.sites[0].masters()[0], workloads.strings, 10_000):
        lags = _lags(system, 10 * scale)
    settle_and_check(system)
    return Result(_percentile(lags, 99), {"p50": _percentile(lags, 50)})


def bystander_lag(system: System, scale: float, conflict: Workload, jobs: int = 0) -> Result:
    """Another key's longest lag, in milliseconds, while each site writes one key 2,000 times a second."""
    fill_and_sync(system, workloads.jobs, int(jobs * scale))
    with contextlib.ExitStack() as stack:
        for site in range(2):
            stack.enter_context(paced(system.writer(site).masters()[0], conflict, 2000, seed=site))
        lags = _lags(system, 10 * scale)
    settle_and_check(system)
    return Result(max(lags), {"p99": _percentile(lags, 99)})


def client_latency(system: System, scale: float) -> Result:
    """Milliseconds that replication adds to a client's p99, at the worse site, at 20,000 writes a second."""

    def p99s(sites: Sequence[Deployment]) -> list[float]:
        clients = [site.client() for site in sites]
        with paced(sites[0].masters()[0], workloads.strings, 20_000):
            return [_percentile(_sample(client.ping, 5 * scale), 99) for client in clients]

    alone = p99s([system.lab.redis(), system.lab.redis()])
    link(system)
    source, destination = (linked - before for linked, before in zip(p99s(system.sites), alone, strict=True))
    settle_and_check(system)
    return Result(max(source, destination), {"source": source, "destination": destination})


def idle(system: System, scale: float) -> Result:
    """Percent of a core for each worker. Memory and traffic are for each worker too."""
    link(system)
    workers = len(system.sites) * system.shape.shards

    def counters() -> tuple[float, ...]:
        cpu = sum(agent.cpu_seconds() for agent in system.agents)
        return time.perf_counter(), cpu, system.link_bytes(), stream_bytes(system)

    time.sleep(2)  # start-up is not idling
    before = counters()
    time.sleep(max(1, 10 * scale))
    seconds, *used = (now - then for now, then in zip(counters(), before, strict=True))
    cpu, carried, stream = (amount / seconds / workers for amount in used)
    memory = sum(agent.total_memory() for agent in system.agents) / workers / 2**20
    check(system)
    return Result(100 * cpu, {"MB": memory, "link B/s": carried, "Redis B/s": stream})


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
