"""A site that refuses writes, a copy that differs, and two agents on one shard."""

import os
from contextlib import suppress

import pytest
import redis
from sites_kit import PATIENCE, conflicts, partition, run, settled

from rreplay.lab import wait_until

WRITES = "INCR n; RPUSH list x; SET key v"


def counted(site, word):
    """The sum of the agent's counters that have this word in their name or labels."""
    samples = [s for s in site.agent.metrics() if s.name.endswith("_total")]
    return sum(s.value for s in samples if word in s.name or word in s.labels.values())


@pytest.mark.parametrize(
    ("refuse", "relent", "reason"),
    [
        ("CONFIG SET maxmemory 1", "CONFIG SET maxmemory 0", "OOM"),
        ("CONFIG SET min-replicas-to-write 5", "CONFIG SET min-replicas-to-write 0", "NOREPLICAS"),
        ("REPLICAOF 127.0.0.1 {unused}", "REPLICAOF NO ONE", "replica"),
        ("ACL SETUSER default -evalsha -eval", "ACL SETUSER default +@all", "permission"),
    ],
    ids=["out of memory", "too few replicas", "read-only", "scripts denied"],
)
def test_writes_wait_for_a_site_that_refuses_them_and_then_run_once(lab, new_pair, refuse, relent, reason):
    a, b = group = new_pair()
    run(a, WRITES)
    group.wait_equal()
    logged = len(b.agent.log())
    b.redis.admin.execute_command(*refuse.format(unused=lab.port()).split())
    run(a, WRITES)
    wait_until(lambda: reason in b.agent.log()[logged:], PATIENCE, "the agent to say why it waits")
    run(a, WRITES)
    assert b.redis.admin.get("n") == b"1"
    b.redis.admin.execute_command(*relent.split())
    assert settled(group) == {"n": "3", "list": ["x"] * 3, "key": "v"}


def test_writes_wait_for_a_site_that_is_loading_and_then_run_once(new_pair):
    a, b = group = new_pair()
    run(a, WRITES)
    a.client().mset({f"filler:{n}": os.urandom(600).hex() for n in range(2000)})
    group.wait_equal()
    b.redis.admin.save()
    b.redis.kill()
    run(a, WRITES)
    b.redis.start("--key-load-delay", 50_000, "--loading-process-events-interval-bytes", 1024, wait=False)

    def refused_the_agent():
        with suppress(redis.ConnectionError):
            return "errorstat_LOADING" in b.redis.client().info("errorstats")

    wait_until(refused_the_agent, PATIENCE, "the agent to find Redis loading")
    run(a, WRITES)
    b.redis.client().config_set("key-load-delay", 0)
    b.redis.wait_ready()
    found = settled(group)
    assert (found["n"], found["list"], len(found)) == ("3", ["x"] * 3, 2003)


def test_a_site_that_is_out_of_memory_still_ships_its_deletes(new_pair):
    a, b = group = new_pair()
    run(a, "MSET x 1 y 1")
    group.wait_equal()
    b.redis.admin.config_set("maxmemory", 1)
    run(a, "SET waiting 1")
    wait_until(lambda: "OOM" in b.agent.log())
    b.redis.admin.delete("x")
    wait_until(lambda: not a.redis.admin.exists("x"))
    b.redis.admin.config_set("maxmemory", 0)
    assert settled(group) == {"y": "1", "waiting": "1"}


@pytest.mark.parametrize("rule", ["-rpush -restore", "resetkeys ~__rreplay* ~barrier:* ~n ~key"])
def test_a_denied_write_is_logged_stops_no_other_key_and_is_mended_later(new_pair, rule):
    a, b = group = new_pair()
    group.wait_equal()
    b.redis.admin.execute_command("ACL", "SETUSER", "default", *rule.split())
    run(a, WRITES)
    run(a, WRITES)
    wait_until(lambda: b.redis.admin.mget("n", "key") == [b"2", b"v"], PATIENCE, "the other keys")
    record, *_ = wait_until(lambda: conflicts(b))
    assert (record["reason"], record["key"], record["loser"]["site"]) == ("refused", "list", "a")
    assert counted(b, "refused")
    b.redis.admin.execute_command("ACL", "SETUSER", "default", "+@all", "allkeys")
    assert settled(group) == {"n": "2", "list": ["x", "x"], "key": "v"}


def test_a_write_to_a_database_that_the_peer_lacks_is_logged_and_stops_nothing(new_pair):
    a, b = group = new_pair(b=("--databases", 2))
    run(a, "SET far 1", 9)
    run(a, "SET near 1")
    group.barrier()
    record, *_ = wait_until(lambda: conflicts(b))
    assert (record["reason"], record["db"], record["key"]) == ("refused", 9, "far")
    group.barrier()
    assert b.client().exists("near", "far") == 1
    assert a.client(9).get("far") == b"1"


def test_a_command_that_the_peer_lacks_is_named_and_its_result_arrives(new_pair):
    a, b = group = new_pair(b=("--rename-command", "setrange", ""))
    run(a, "SET key hello; SETRANGE key 0 J")
    assert settled(group) == {"key": "Jello"}
    assert any("setrange" in record.get("error", "").lower() for record in conflicts(b))


def test_a_command_with_no_row_replicates_and_converges(new_pair):
    renamed = ("--rename-command", "append", "addtext")
    a, b = group = new_pair(a=renamed, b=renamed)
    run(a, "ADDTEXT key :")
    with partition(group):
        assert b.client().get("key") == b":"
        run(a, "ADDTEXT key a")
        run(b, "ADDTEXT key b")
    assert settled(group)["key"] in (":ab", ":ba")


def test_the_digest_check_finds_and_mends_a_contended_key_that_differs(pair):
    a, b = pair
    with partition(pair):
        run(a, "HSET key a 1")
        run(b, "HSET key b 1")
        a.client().eval("redis.set_repl(redis.REPL_NONE) redis.call('hset', KEYS[1], 'hidden', 1)", 1, "key")
    assert settled(pair)["key"].items() >= {"a": "1", "b": "1"}.items()
    wait_until(
        lambda: counted(a, "mismatch") + counted(b, "mismatch"), PATIENCE, "the mismatch to be counted"
    )


def test_a_second_agent_on_one_shard_does_no_harm(new_pair):
    a, b = group = new_pair()
    first, second = a.agent, a.add_agent(start=False)
    second.start(wait=False)
    rounds = 0

    def write_until(condition):
        def written():
            nonlocal rounds
            rounds += 1
            for site in group:
                site.redis.admin.pipeline().incr("n").rpush(f"list:{site}", rounds).execute()
            return condition()

        wait_until(written, 2 * PATIENCE)

    def write_until_both_ways_flow():
        target = rounds + 10
        write_until(lambda: min(a.redis.admin.llen("list:b"), b.redis.admin.llen("list:a")) > target)

    write_until_both_ways_flow()
    first.freeze()
    write_until_both_ways_flow()
    first.thaw()
    write_until_both_ways_flow()
    each = [str(n + 1) for n in range(rounds)]
    assert settled(group) == {"n": str(2 * rounds), "list:a": each, "list:b": each}
    assert first.running and second.running
