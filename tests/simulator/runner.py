"""Runs scenarios by seed."""

import functools
from contextlib import closing

from tests.simulator.site import DATABASES, Redis
from tests.simulator.world import World


class Runner:
    def __init__(self, lab, directory):
        self._directory = directory
        self._servers = functools.cache(lambda _: Redis(lab.redis("--databases", DATABASES)))

    def run(self, scenario, seed, sites=None, trace=False):
        """Raises AssertionError if a promise is broken. Gives the counts of what the sites had to do."""
        with closing(World(seed, self._servers, self._directory, sites, trace)) as world:
            scenario(world)
            return world.counts
