"""Random writes of every kind at three sites, with partitions and kills, always end equal.

RREPLAY_TEST_SEEDS and RREPLAY_TEST_COMMANDS make the run longer.
"""

import os
import random
import time
from contextlib import suppress

import pytest
import redis
from sites_kit import raw

from rreplay.lab import wait_until
from tests.random_commands import FUNCTIONS, RandomCommands

SEEDS = range(int(os.environ.get("RREPLAY_TEST_SEEDS", "2")))
COMMANDS = int(os.environ.get("RREPLAY_TEST_COMMANDS", "6000"))
SOON_MS = 300
# These need a real clock or a random choice, which the simulator does not have.
MORE = """SPOP {K} | SPOP {K} 2 | SETEX {K} 1 {v} | PSETEX {K} {n}0 {v} | EXPIRE {K} 1 | PEXPIRE {K} {n}00 GT
    | XADD {K} * {f} {v} | BLPOP {K} 0.001 | BLMOVE {K} {K} LEFT LEFT 0.001 | BZPOPMIN {K} 0.001
    | HPEXPIRE {K} {n}00 FIELDS 1 {f} | HPERSIST {K} FIELDS 1 {f} | HGETDEL {K} FIELDS 1 {f}
    | HSETEX {K} PX {n}00 FIELDS 1 {f} {v} | HGETEX {K} PX {n}00 FIELDS 1 {f}"""


@pytest.mark.timeout(120 + COMMANDS // 100)
@pytest.mark.parametrize("seed", SEEDS)
def test_random_commands_end_equal(lab, seed):
    group = lab.sites("a", "b", "c", settings={"verify_interval": "0s"})
    choose, sites = random.Random(seed), list(group)
    commands = RandomCommands(choose, more=f"{MORE} | {FUNCTIONS}")
    clients = {(site, db): site.client(db) for site in sites for db in (0, 1)}
    for _ in range(COMMANDS):
        site, roll = choose.choice(sites), choose.random()
        if roll < 0.0005:
            site.agent.kill()
            site.agent.start()
        elif roll < 0.002:
            group.isolate(site)
        elif roll < 0.005:
            group.heal()
        db, command = commands.next(time.time_ns() // 10**6, SOON_MS)
        # A blocked command waits for Redis's next tick, so it runs in a transaction, where it cannot block.
        pipeline = clients[site, db].pipeline(transaction=command[0].startswith("B") or roll > 0.9)
        pipeline.response_callbacks = {}
        pipeline.execute_command(*command)
        if roll > 0.9:
            pipeline.execute_command(*commands.next(time.time_ns() // 10**6, SOON_MS)[1])
        with suppress(redis.ResponseError):
            pipeline.execute()
    group.heal()
    group.wait_equal(timeout=90)

    def libraries(site):
        with raw(site) as client:
            listed = client.execute_command("FUNCTION", "LIST", "WITHCODE")
        return sorted(each[b"library_code"] if isinstance(each, dict) else each[-1] for each in listed)

    wait_until(lambda: all(libraries(site) == libraries(sites[0]) for site in sites), 30, "equal libraries")
    assert sum(site.agent.metric("rreplay_conflicts_total") for site in sites) > 0
