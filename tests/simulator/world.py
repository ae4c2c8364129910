"""Sites on a random graph, with racing clients, skewed clocks, cut links and crashes. All from one seed."""

import random
from collections import Counter

from rreplay.core.frames import site_uuid, unpack_part, visit
from rreplay.lab import differences, dump
from tests.simulator.site import Site

FAR_FUTURE_US = 4_000_000_000_000_000


class World:
    def __init__(self, seed, servers, directory, sites=None, trace=False):
        self.random = choose = random.Random(seed)
        self.directory, self.trace = directory, trace
        self.now_us = FAR_FUTURE_US
        self.mortal = []  # the databases and keys that may get a deadline
        self.blind = False  # whether keyspace events get lost
        self.unsure = False  # whether any did
        self.crash_rate = choose.choice([0, 0, 0.003])
        self.names = [f"s{n}" for n in range(sites or choose.choice([2, 2, 3, 3, 4]))]
        skews = [choose.choice([0, choose.randrange(30_000)]) for _ in self.names]
        self.sites = [Site(self, name, servers(n), skews[n]) for n, name in enumerate(self.names)]
        tree = [(site, choose.choice(self.sites[:n])) for n, site in enumerate(self.sites) if n]
        extra = [tuple(choose.sample(self.sites, 2)) for _ in range(choose.randrange(len(self.sites)))]
        self.links = [pair for a, b in tree + extra for pair in ((a, b), (b, a))]
        self.cut = set()

    def log(self, site, *what):
        if self.trace:
            print(self.now_us - FAR_FUTURE_US, site.name, *what)

    def log_frame(self, site, frame):
        if self.trace:
            runs = [run for part in frame.parts for run in unpack_part(part)]
            self.log(site, "frame", frame.seq, frame.timestamp - FAR_FUTURE_US, frame.seen, runs)

    def carry(self, source, target, at_most=None):
        for origin, ring in list(source.rings.items()):
            for frame in ring[target.rings.last(origin) :][:at_most]:
                target.rings.store(visit(frame, site_uuid(target.name)))
        for name, dated in source.reports.items():
            if dated[0] > target.reports.get(name, (0,))[0]:
                target.reports[name] = dated

    def step(self, write, write_rate):
        choose = self.random
        self.now_us += choose.randrange(1, 2000)
        site, roll = choose.choice(self.sites), choose.random()
        if choose.random() < 0.005:
            self.cut = {choose.choice(self.names)} if choose.random() < 0.5 else set()
        if choose.random() < write_rate:
            write(site)
        elif roll < self.crash_rate:
            site.restart()
        elif roll < 0.65:
            site.step()
        elif roll < 0.9:
            source, target = choose.choice(self.links)
            if self.cut.isdisjoint((source.name, target.name)):
                self.carry(source, target, choose.choice([1, 3, None]))
        elif roll < 0.97:
            site.report()
        else:
            site.expire()

    def run(self, write):
        """Calls `write` with a site now and then, and returns once all is quiet."""
        rate = self.random.choice([0.01, 0.03, 0.1, 0.2])
        for _ in range(self.random.choice([100, 400, 1200]) * max(1, len(self.sites) // 4)):
            self.step(write, rate)
        for _ in range(self.random.choice([0, 200])):
            self.step(write, 0)
        self.settle()

    def settle(self, pause_us=20_000, until_stable=True):
        for round_number in range(400):
            self.now_us += pause_us if round_number < 30 else 10 * pause_us
            before = [sum(map(len, site.rings.values())) for site in self.sites]
            for site in self.random.sample(self.sites, len(self.sites)):
                site.expire()
                for _ in range(6):
                    site.step()
                while not site.idle:
                    site.step()
                if until_stable:
                    site.report()
            for source, target in self.links:
                self.carry(source, target)
            if not until_stable and round_number > len(self.sites):
                return
            if before == [sum(map(len, site.rings.values())) for site in self.sites] and all(
                map(_quiet, self.sites)
            ):
                return
        raise AssertionError("never settled")

    def contents(self):
        """What every site holds."""
        dumps = {site.name: dump(site.redis.server) for site in self.sites}
        first = dumps[self.names[0]]
        assert all(contents == first for contents in dumps.values()), "diverged\n" + differences(dumps)
        return first

    def writes(self):
        """Every database and command, in timestamp order."""
        frames = [frame for ring in self.sites[0].rings.values() for frame in ring]
        for frame in sorted(frames, key=lambda frame: (frame.timestamp, frame.origin)):
            for db, commands in (run for part in frame.parts for run in unpack_part(part)):
                yield from ((db, command) for command in commands)

    @property
    def counts(self):
        return sum((site.counts + site.merger.contests.counts for site in self.sites), Counter())

    def close(self):
        for site in self.sites:
            site.close()


def _quiet(site):
    merger, capture = site.merger, site.capture
    forgotten = merger.window.floor.position == merger.window.head
    caught_up = all(merger.applied.get(origin, 0) == len(ring) for origin, ring in site.rings.items())
    waiting = merger.contests or merger.has_work or capture.stretches or capture.has_unsealed_writes
    return forgotten and caught_up and not waiting
