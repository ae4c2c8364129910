"""Rounds of overlapping faults under load. After each, everything heals and the history is checked."""

import math
import pickle
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain

from redis import RedisError

from rreplay.lab import Site, differences, dump
from tests.soak.faults import FAULTS
from tests.soak.growth import growth
from tests.soak.history import settle_fates
from tests.soak.service import Outage, hindrances
from tests.soak.workloads import SESSION_S, WORKLOADS, Outcome, check
from tests.soak.world import World, wait_replicated

_ROUND_S = 25
_OVERLAP = 4
_LONGEST_GAP_S = 0.8
_MEND_S = 10
_MIGRATE_MS = 5000
_CLOCK_READ_S = 0.1


@dataclass
class Result:
    seed: int
    seconds: float = 0
    rounds: int = 0
    clean_faults: int = 0  # in the rounds that passed
    faults: Counter = field(default_factory=Counter)
    operations: Counter = field(default_factory=Counter)
    full_syncs: int = 0
    conflicts: Counter = field(default_factory=Counter)  # records in all logs, by reason
    usage: list = field(default_factory=list)  # after each round
    findings: list = field(default_factory=list)


class Soak:
    def __init__(self, lab, seed, kinds, workloads=WORKLOADS, rate=100, settle_s=60, without=None):
        self.world, self.result = World(lab, seed, rate, without), Result(seed)
        self._kinds, self._workloads, self._settle_s = list(kinds), workloads, settle_s
        self._chance, self._directory = random.Random(seed), lab.dir
        self._checked = {}  # the last round's data, which must not change again
        self._jumps_s = 0  # of the round before the last, which no clock remembers

    def run(self, seconds=math.inf, faults=math.inf):
        """Until either limit is reached, or a round has a finding."""
        result, began, self._goal = self.result, time.monotonic(), faults
        self._began = began
        for client in self.world.clients.values():
            client.start()
        try:
            while self._is_short and not result.findings and (left := began + seconds - time.monotonic()) > 0:
                result.rounds += 1
                result.findings = self._round(min(left, _ROUND_S))
                if not result.findings:
                    result.clean_faults = result.faults.total()
        finally:
            for client in self.world.clients.values():
                client.stopping.set()
                client.join()
        result.seconds = round(time.monotonic() - began)
        return result

    @property
    def _is_short(self):
        return self.result.faults.total() < self._goal

    def _round(self, seconds):
        world = self.world
        self._counted, self._outages = world.conflict_counts(), []
        world.skew_s, self._jumps_s = world.skew_s - self._jumps_s, world.skew_s - self._jumps_s
        workloads = [kind(self.result.rounds, list(world.clients)) for kind in self._workloads]
        for client in world.clients.values():
            client.ops, client.workloads = [], workloads
        findings = self._inflict(seconds)
        for client in world.clients.values():
            with client.turn:
                client.workloads = []
            assert client.is_alive()
        ops = [op for client in world.clients.values() for op in client.ops]
        findings += [f"exited: {agent.log_tail(25)}" for agent in world.group.agents if not agent.running]
        findings += hindrances(ops, self._outages)
        findings = findings or self._judge(workloads, ops) or self._growth()
        self.result.operations.update("unread" if op.unread else op.fate.name.lower() for op in ops)
        if findings:
            (self._directory / "history.pickle").write_bytes(pickle.dumps(ops))
            with suppress(RedisError):
                contents = {site.name: dump(site) for site in world.group}
                (self._directory / "contents.pickle").write_bytes(pickle.dumps(contents))
        world.forget_erased()
        usage = self.result.usage[-1:]
        _say(f"round {self.result.rounds}: {len(ops)} operations, {len(findings)} findings, {usage}")
        return findings

    def _inflict(self, seconds):
        """The seed gives the order of the faults. One whose target is taken is left out."""
        running, findings, end = {}, [], time.monotonic() + seconds
        with ThreadPoolExecutor(_OVERLAP) as pool:
            while (goes_on := time.monotonic() < end and self._is_short and not findings) or running:
                for future in [future for future in running if future.done()]:
                    kind, targets, began = running.pop(future)
                    self._outages += [
                        Outage(t.name, began, time.time()) for t in targets if isinstance(t, Site)
                    ]
                    if error := future.exception():
                        findings.append(
                            f"{kind} of {targets[0]} did not end: {type(error).__name__}: {error}"
                        )
                if not goes_on or findings or len(running) == _OVERLAP or not self._kinds:
                    time.sleep(0.05)
                    continue
                kind, chance = self._chance.choice(self._kinds), random.Random(self._chance.random())
                steps = FAULTS[kind](self.world, chance)
                targets, gap_s = next(steps), chance.uniform(0, _LONGEST_GAP_S)
                if all(set(targets).isdisjoint(taken) for _, taken, _ in running.values()):
                    _say(f"{kind}: {', '.join(map(str, targets))}")
                    running[pool.submit(list, steps)] = kind, targets, time.time()
                    self.result.faults[kind] += 1
                    time.sleep(gap_s)
                else:
                    time.sleep(0.02)
        return findings

    def _judge(self, workloads, ops):
        world, group = self.world, self.world.group
        time.sleep(SESSION_S)
        try:
            for site in group:
                wait_replicated(site.redis)
            contents = self._agreed()
            logs = world.new_log_lines()
            broken = {agent.site for agent, lines in logs.items() if "does not go on" in "".join(lines)}
            streams = world.current_streams()
            settle_fates(ops, world.successors, streams, world.read_by_agents, broken, world.snapped)
            syncs = [a.site for a, lines in logs.items() for line in lines if "starts a full sync" in line]
            self.result.full_syncs += len(syncs)
            # Sites can be equal for a moment while a mend is still on its way.
            give_up = time.monotonic() + _MEND_S
            while True:
                logged = world.conflicts(workloads)
                records = tuple(chain(*logged.values()))
                outcome = Outcome(contents, world.skew_s + _CLOCK_READ_S, frozenset(syncs), records)
                findings = check(workloads, ops, outcome)
                if not findings or time.monotonic() > give_up:
                    break
                contents = self._agreed()
        except (AssertionError, TimeoutError) as error:
            return [f"the sites do not converge: {error}"]
        if crashed := [agent for agent, lines in logs.items() if "Traceback" in "".join(lines)]:
            return [*findings, *(f"{agent} logged a traceback" for agent in crashed)]
        self.result.conflicts.update(record.reason for record in records)
        return findings + list(self._uncounted(logged)) + self._retire(workloads, contents)

    def _uncounted(self, logged):
        for agent, (pid, count) in self.world.conflict_counts().items():
            pid_before, count_before = self._counted[agent]
            if pid == pid_before and count - count_before < (lines := len(logged[agent.data_dir])):
                yield f"{agent} logged {lines} conflicts and counted {count - count_before}"

    def _agreed(self):
        contents = self.world.group.wait_equal(self._settle_s)
        return {key: entry for (_, key), entry in contents.items() if not key.startswith(b"barrier:")}

    def _retire(self, workloads, contents):
        """The last round's keys came through this one untouched, and those deleted before stayed away."""
        old = {key: entry for key, entry in contents.items() if not any(w.owns(key) for w in workloads)}
        undrifted = {key: self._before_migration(key, entry) for key, entry in old.items()}
        dumps = {"checked": self._checked, "now": undrifted}
        changes = differences({name: {(0, k): e for k, e in keys.items()} for name, keys in dumps.items()})
        self._checked = {key: entry for key, entry in contents.items() if key not in old}
        if changes:
            return [f"keys that nobody wrote changed: {changes}"]
        if old:
            with self._chance.choice(list(self.world.group)).client() as client:
                client.delete(*old)
            self.world.group.barrier(self._settle_s)
        return []

    def _before_migration(self, key, entry):
        """MIGRATE sends the time that is left, so Redis itself adds the transfer's to a deadline."""
        before = key in self._checked and self._checked[key].deadline
        drifted = before and entry.deadline and 0 < entry.deadline - before <= _MIGRATE_MS
        return entry._replace(deadline=before) if drifted and self.result.faults["reshard"] else entry

    def _growth(self):
        self.result.usage.append(self.world.usage() | {"seconds": round(time.monotonic() - self._began)})
        return list(growth(self.result.usage))


def _say(text):
    now = time.time()
    print(f"{time.strftime('%H:%M:%S', time.gmtime(now))}.{int(now % 1 * 1000):03} {text}", flush=True)
