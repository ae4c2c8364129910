"""More writes at once than Redis or the agent takes in one step."""

import random

import pytest
from sites_kit import PATIENCE, calls, run, settled

from rreplay.lab import wait_until


def write_skewed(site, count):
    rng, pipe = random.Random(1), site.client().pipeline(transaction=False)
    for number in range(count):
        pipe.set(f"string{rng.randrange(50)}", number).incr("counter").rpush("list", number)
    pipe.execute()
    run(site, "SET last 1")


@pytest.mark.parametrize("also_here", [False, True])
def test_writes_that_wait_for_a_stalled_redis_are_folded_and_all_count(new_pair, also_here):
    group = new_pair()
    a, b = group["a"], group["b"]
    local = b.client().connection_pool.get_connection()
    b.redis.freeze()
    if also_here:
        local.send_command("INCRBY", "counter", 7)
    write_skewed(a, 20_000)
    b.redis.thaw()
    values = settled(group)
    assert values["counter"] == str(20_000 + 7 * also_here)
    assert values["list"] == list(map(str, range(20_000)))
    assert calls(b).get("incr", 0) + calls(b)["incrby"] < 2000


def test_deletes_in_a_burst_that_outruns_the_agent_stay_deletes(new_pair):
    group = new_pair(a=("--repl-backlog-size", "64mb"))
    a, b = group["a"], group["b"]
    script = """
        for i = 1, 5000 do
            redis.call('set', ARGV[1] .. i, string.rep('v', 100), 'ex', 9999)
            redis.call('del', ARGV[1] .. i - 1)
        end"""
    with a.client().pipeline(transaction=False) as pipe:
        for round_number in range(12):
            pipe.eval(script, 0, f"key{round_number}:")
        pipe.execute()
    wait_until(lambda: b.client().exists("key11:5000"), PATIENCE, "the last write")
    assert sorted(settled(group)) == sorted(f"key{number}:5000" for number in range(12))
    assert "(DEL key5:17)" in a.agent.cli("backlog", "dump", "--key", "key5:17").stdout
