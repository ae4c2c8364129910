"""Measures of what an operator does or waits for. Only rreplay has these."""

import contextlib
import shutil
import time
from functools import partial

import redis

from benchmarks import workloads
from benchmarks.load import TIMEOUT, marker, send_all
from benchmarks.measures import MILLION, Result
from benchmarks.steps import (
    barrier,
    check,
    fill_and_sync,
    link,
    make_loads,
    poll,
    quiet_since,
    settle_and_check,
)
from benchmarks.systems import Rreplay, System
from rreplay.lab import Agent, Cluster, Server

_DRIFT = """
redis.set_repl(redis.REPL_NONE)
for n = 0, ARGV[1] - 1 do redis.call('SET', 'session:' .. n * 6, 'drifted') end
"""


def _timed(agent: Agent, *arguments: object) -> float:
    """The seconds that a command takes to succeed."""
    started = time.perf_counter()
    outcome = agent.cli(*arguments, timeout=TIMEOUT)
    if outcome.returncode:
        raise AssertionError(
            f"{arguments} exited with {outcome.returncode}: {outcome.stderr or outcome.stdout}"
        )
    return time.perf_counter() - started


def verify(system: System, scale: float, count: int) -> Result:
    keys, _ = fill_and_sync(system, workloads.distinct_keys, int(count * scale))
    check(system)
    return Result(keys / _timed(system.agents[0], "verify") / 1000)


def repair(system: System, scale: float) -> Result:
    """Thousands of keys a second, found and mended, where a tenth of a million have drifted at one site."""
    count = int(MILLION * scale)
    fill_and_sync(system, workloads.distinct_keys, count)
    expected = check(system)
    system.masters[1][0].admin.eval(_DRIFT, 0, count // 10)
    started = time.perf_counter()
    _timed(system.agents[0], "repair", "--from", system.agents[0].site, "--yes")
    barrier(system)
    seconds = time.perf_counter() - started
    if check(system) != expected:
        raise AssertionError("the repair kept the wrong values")
    return Result(count // 10 / seconds / 1000)


def peer_down(system: System, scale: float) -> Result:
    """The peak MB of any agent process, through five million writes to a stopped peer and its return."""
    loads = make_loads(system, workloads.mixed, int(MILLION * scale))
    link(system)
    system.agents[1].kill()
    for _ in range(5):
        send_all(loads)
        quiet_since(system)
    system.agents[1].start(wait=False)
    settle_and_check(system)
    return Result(max(agent.peak_memory() for agent in system.agents) / 2**20)


def drain(system: System, scale: float) -> Result:
    """Thousands of writes a second, from the end of a partition that ten million waited through."""
    count = int(MILLION * scale)
    loads = make_loads(system, workloads.mixed, count)
    link(system)
    source, destination = system.agents
    _timed(source, "pause", destination.site)
    for _ in range(10):
        send_all(loads)
        quiet_since(system)
    _timed(source, "resume", destination.site)
    started = time.perf_counter()
    barrier(system)
    return Result(10 * count / (time.perf_counter() - started) / 1000, digest=check(system))


def restart(system: System, scale: float, peer_away: bool) -> Result:
    """Seconds until a killed agent ships again, after five million writes. A peer that is away has none."""
    loads = make_loads(system, workloads.mixed, int(MILLION * scale))
    link(system)
    source, destination = system.agents
    if peer_away:
        _timed(source, "pause", destination.site)
    for _ in range(5):
        send_all(loads)
        quiet_since(system)
    source.kill()
    started = time.perf_counter()
    source.start(wait=False)
    poll(system, source.ready)
    if not peer_away:
        barrier(system)
    seconds = time.perf_counter() - started
    _timed(source, "resume", destination.site)
    settle_and_check(system)
    return Result(seconds)


def failover(system: System, scale: float) -> Result:
    """Seconds from a replica's promotion until writes cross both ways, at the slower of the two sites."""
    loads = make_loads(system, workloads.mixed, int(100_000 * scale))
    link(system)
    send_all(loads)
    seconds = {}
    for number, site in enumerate(system.sites):
        assert isinstance(site, Cluster)
        quiet_since(system)
        [replica] = site.replicas(master := system.masters[number][0])
        master.kill()
        poll(system, replica.is_master)
        started, system.masters[number][0] = time.perf_counter(), replica
        for writer, reader in (system.masters, system.masters[::-1]):
            key = marker(f"marker:{time.monotonic_ns()}", 0, len(writer))
            poll(system, partial(_try_to_set, writer[0], key))
            poll(system, partial(reader[0].admin.exists, key))
        seconds[f"site {number}"] = time.perf_counter() - started
    settle_and_check(system)
    return Result(max(seconds.values()), seconds)


def _try_to_set(master: Server, key: str) -> bool:
    with contextlib.suppress(redis.exceptions.ClusterDownError):
        return bool(master.admin.set(key, 1))
    return False


def takeover(system: System, scale: float) -> Result:
    """Seconds from the loss of an agent with its disk until a write crosses through its standby."""
    assert isinstance(system, Rreplay)
    loads = make_loads(system, workloads.mixed, int(100_000 * scale))
    link(system)
    holder = system.agents.pop(0)
    system.agents.append(system.group[holder.site].add_agent())
    send_all(loads)
    quiet_since(system)
    holder.kill()
    started = time.perf_counter()
    shutil.rmtree(holder.data_dir)
    barrier(system)
    return Result(time.perf_counter() - started, digest=check(system))


def commands(system: System, scale: float) -> Result:
    """Seconds for the slowest command, and for each, after a million writes of which a tenth conflict."""
    workload, each = workloads.contended(10), int(MILLION * scale) // 2
    loads = [load for site in range(2) for load in make_loads(system, workload, each, site)]
    link(system)
    send_all(loads)
    settle_and_check(system)
    agent, peer = system.agents[0], system.agents[1].site
    lines = {
        **{name: name for name in ("acl", "doctor", "status", "sync", "conflicts")},
        **{name: f"backlog {name}" for name in ("list", "check", "dump")},
        "tail": "backlog tail --since 1h --count 10",
        "explain": "explain counter:1",
        "restore": "conflicts restore --list",
        "preview": "sync --dry-run",
        "reconcile": "reconcile --dry-run",
        "forget": f"forget {peer} --dry-run",
        "pause": f"pause {peer}",
        "resume": f"resume {peer}",
        "wait": f"wait --to {peer}",
    }
    seconds = {name: _timed(agent, *line.split()) for name, line in lines.items()}
    check(system)
    return Result(max(seconds.values()), seconds)
