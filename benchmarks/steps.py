"""The steps that measures share: linking, loading, waiting and checking."""

import contextlib
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import redis

from benchmarks.check import require_equal
from benchmarks.load import TIMEOUT, encode, marker, send_all
from benchmarks.systems import System
from benchmarks.workloads import Workload
from rreplay.lab import Server

Load = tuple[Server, bytearray, str]


def make_loads(system: System, workload: Workload, count: int, site: int = 0) -> list[Load]:
    masters = system.writer(site).masters()
    encoded = encode(workload, count, site, len(masters))
    return [
        (master, encoded[n], marker(f"marker:{site}", n, len(masters))) for n, master in enumerate(masters)
    ]


def link(system: System) -> None:
    system.link()
    system.wait_linked(TIMEOUT)
    barrier(system)


def barrier(system: System) -> None:
    keys = []
    for site in range(len(system.sites) if system.shape.all_write else 1):
        masters = system.writer(site).masters()
        for shard, master in enumerate(masters):
            keys.append(marker(f"marker:{time.monotonic_ns()}", shard, len(masters)))
            master.admin.set(keys[-1], 1)
    wait_arrived(system, keys)


def fill_and_sync(system: System, workload: Workload, count: int) -> tuple[int, float]:
    loads = make_loads(system, workload, count)
    send_all(loads)
    [source], [destination] = (site.masters() for site in system.sites)
    keys = source.admin.dbsize()
    started = time.perf_counter()
    system.link()
    poll(system, lambda: destination.admin.dbsize() >= keys)
    system.wait_linked(TIMEOUT)
    return keys, time.perf_counter() - started


def wait_arrived(system: System, keys: list[str]) -> None:
    """Wait until every site has every key. Sites have the same shards, and keys come a shard at a time."""
    for masters in system.masters:
        for number, key in enumerate(keys):
            poll(system, partial(masters[number % len(masters)].admin.exists, key))


def poll(system: System, predicate: Callable[[], Any]) -> Any:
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


def stream_bytes(system: System) -> int:
    return sum(m.admin.info("replication")["master_repl_offset"] for site in system.masters for m in site)


def quiet_since(system: System) -> float:
    """When the sites last changed: mends follow the last write, and count. Heartbeats are too small to."""
    offset, changed = stream_bytes(system), time.perf_counter()
    deadline = changed + TIMEOUT
    while time.perf_counter() - changed < 1:
        if changed > deadline:
            raise TimeoutError(f"the sites still change after {TIMEOUT} s")
        time.sleep(0.01)
        previous, offset = offset, stream_bytes(system)
        if offset - previous > 2048 * len(system.sites):
            changed = time.perf_counter()
    return changed


def check(system: System) -> int:
    return require_equal(system.sites, system.exact_deadlines, system.shape.withheld).values


def settle_and_check(system: System) -> None:
    """For figures that are already taken, so the sites may have time to agree."""
    barrier(system)
    for _ in range(10):
        quiet_since(system)
        with contextlib.suppress(AssertionError):
            check(system)
            return
    check(system)
