"""Clients that count at every site, and keep the evidence for exact totals."""

import itertools
import random
import threading
from collections import Counter
from contextlib import contextmanager
from functools import partial

import redis

from rreplay.lab import wait_until

# Each increment leaves its own name beside it, so a total can be checked even where a reply was lost.
_COUNT = "redis.call('hincrby', KEYS[1], 'total', 1) return redis.call('hset', KEYS[1], ARGV[1], 1)"
UNKNOWN_NODE = AttributeError  # what redis-py raises when ASK names a master that has no slot yet
_FAULTS = (redis.RedisError, redis.exceptions.RedisClusterException, UNKNOWN_NODE)


class Counting(threading.Thread):
    def __init__(self, site, keys):
        super().__init__(daemon=True)
        self.site, self.keys = site, keys
        self.acknowledged, self.in_doubt = set(), set()
        self.last_acknowledged = None
        self.stopping = threading.Event()

    def run(self):
        chance, client = random.Random(self.site.name), None
        for number in itertools.count():
            if self.stopping.wait(0.001):
                return
            write = chance.choice(self.keys), f"{self.site}:{number}".encode()
            try:
                client = client or self.site.client()
                client.eval(_COUNT, 1, *write)
                self.acknowledged.add(write)
                self.last_acknowledged = write
            except _FAULTS:
                self.in_doubt.add(write)
                client = None
                self.stopping.wait(0.05)

    def wait_for_more(self, count=100):
        goal = len(self.acknowledged) + count
        wait_until(lambda: len(self.acknowledged) >= goal, 60, f"more writes at {self.site}")


class Counters:
    def __init__(self, group, keys):
        self.group, self.keys = group, keys
        self.clients = [Counting(site, keys) for site in group]

    def wait_for_more(self, count=100):
        for client in self.clients:
            client.wait_for_more(count)

    def check(self, may_lose=False, syncs=False):
        """`may_lose` is for a master that was killed with writes that it had sent to nobody."""
        # A barrier goes through the new master, so it can overtake the old one's last writes.
        for client in () if may_lose else self.clients:
            if client.last_acknowledged:
                wait_until(
                    partial(client.site.client().hexists, *client.last_acknowledged), 40, "the last write"
                )
        self.group.wait_equal(40)
        assert bool(full_syncs(self.group)) == syncs, full_syncs(self.group)
        acknowledged = set().union(*(client.acknowledged for client in self.clients))
        in_doubt = set().union(*(client.in_doubt for client in self.clients))
        for site in self.group:
            pipeline = site.client().pipeline(transaction=False)
            for key in self.keys:
                pipeline.hgetall(key)
            hashes = dict(zip(self.keys, pipeline.execute(), strict=True))
            totals = Counter({key: int(fields.pop(b"total", 0)) for key, fields in hashes.items()})
            present = {(key, name) for key, fields in hashes.items() for name in fields}
            assert totals == Counter(key for key, _ in present)
            assert present <= acknowledged | in_doubt
            assert len(acknowledged - present) <= may_lose * len(self.clients)


@contextmanager
def counting(group, keys=None):
    counters = Counters(group, keys or [f"counter:{number}" for number in range(200)])
    for client in counters.clients:
        client.start()
    try:
        counters.wait_for_more()
        yield counters
        counters.wait_for_more()
    finally:
        for client in counters.clients:
            client.stopping.set()
        for client in counters.clients:
            client.join()


def holders(site):
    """Each master's lease holder among the running agents."""
    found = {}
    for agent in site.agents:
        if agent.running:
            found |= {s["master"]: agent for s in agent.status()["shards"] if s["state"] == "active"}
    return {master: found.get(f"127.0.0.1:{master.port}") for master in site.masters()}


def full_syncs(group):
    """Those that are not part of a new site's first start."""
    lines = (line for agent in group.agents for line in agent.log().splitlines())
    return [line for line in lines if "starts a full sync" in line and "it is new" not in line]
