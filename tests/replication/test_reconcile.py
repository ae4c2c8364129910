from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from sites_kit import conflicts
from topology_kit import (
    FULL_SIZE,
    PATIENCE,
    ask,
    command,
    pass_writes,
    problems,
    reconfigure,
    refuse_writes,
    wait_problem,
    wait_stable,
    wait_value,
)

from rreplay.lab import wait_until
from rreplay.repair.losers import Losers

LOCKED = [f"locked:{number}" for number in range(10)]


def entries(site, dry_run=True):
    return ask(site, "reconcile", dry_run)["entries"]


def outcomes(site, dry_run=True):
    return [(entry["states"], entry["outcome"], entry["action"]) for entry in entries(site, dry_run)]


def wait_outcomes(site, *expected):
    wait_until(lambda: outcomes(site) == list(expected), PATIENCE, f"reconciling to find {expected}")


def write_log(site, count):
    """Ten writes to locked keys, spread among `count` others."""
    client = site.client()
    for tenth, key in enumerate(LOCKED):
        pipeline = client.pipeline(transaction=False)
        for number in range(tenth, count, 10):
            pipeline.set(f"open:{number}", number)
        pipeline.set(key, "new")
        pipeline.execute()


@pytest.mark.timeout(900 if FULL_SIZE else 180)
@pytest.mark.parametrize("shards", [(), (3, 2)], ids=["standalone", "clusters"])
def test_ten_failures_in_a_long_log_are_found_in_a_few_kilobytes_and_fetched(lab, shards):
    clusters = {name: lab.cluster(count) for name, count in zip("ab", shards, strict=False)}
    a, b, c = group = lab.sites(*"abc", redis=clusters, settings={"write_quorum": 2})
    group.barrier()
    refuse_writes(b, allowed="[ob]*")
    write_log(a, 1_000_000 if FULL_SIZE else 20_000)
    group.barrier(300)
    wait_stable(a, b, c)

    before = group.bytes_carried()
    result = ask(c, "reconcile", True)
    carried = group.bytes_carried() - before
    print("bytes compared:", result["bytes_compared"], "carried by all links:", carried)
    assert result["bytes_compared"] < 10_000 and carried < 10_000
    found = [(entry["states"], entry["outcome"], entry["action"]) for entry in result["entries"]]
    assert found == [({"b": "retrying", "c": "applied"}, "succeeded", None)] * 10

    assert [entry["action"] for entry in command(c, "reconcile")["entries"]] == ["fetching"] * 10
    refuse_writes(b, allowed="*")
    entries(c, dry_run=False)
    for key in LOCKED:
        wait_value([b], key, b"new")
    wait_outcomes(a)


def three_sites(lab, refusers, redis=None, **settings):
    group = lab.sites(*"abc", redis=redis, settings={"write_quorum": 2, "refusal_timeout": "1s"} | settings)
    group["a"].client().set("locked:1", 5)
    group.wait_equal()
    for name in refusers:
        refuse_writes(group[name], allowed="[bm]*")
    return group


@pytest.mark.parametrize("shards", [(), (3, 2)], ids=["standalone", "clusters"])
def test_a_write_that_cannot_reach_its_quorum_is_undone_and_its_value_kept(lab, shards):
    clusters = {name: lab.cluster(count) for name, count in zip("ab", shards, strict=False)}
    a, b, c = group = three_sites(lab, "bc", clusters, rollback=True)
    assert a.client().incr("locked:1") == 6
    a.client().set("locked:2", "new")
    payloads = {key: a.client().dump(key) for key in (b"locked:1", b"locked:2")}
    wait_value([a], "locked:1", b"5")
    wait_value([a], "locked:2", None)
    wait_outcomes(c)
    assert {key: entry.value for (_, key), entry in group.wait_equal().items()} == {b"locked:1": b"5"}
    losers = Losers(a.agent.data_dir)
    assert {loser.key: payload for loser, payload in losers.payloads(losers.find([]))} == payloads
    assert {record["key"] for record in conflicts(a) if record["reason"] == "no_quorum"} == {
        "locked:1",
        "locked:2",
    }
    wait_until(lambda: "refuses" not in problems(b) + problems(c), PATIENCE, "the refusals to end")


def test_a_rollback_is_not_reversed_by_the_answer_to_a_retry(lab):
    a, b, c = group = three_sites(lab, "bc", rollback=True)
    for site in (b, c):
        group.delay(site, a, 0.1)  # keeps requests and their answers on the way
    keys = [f"locked:new:{number}" for number in range(20)]
    for key in keys:
        a.client().set(key, 1)
        pass_writes(a, b)
    wait_until(lambda: not a.client().exists(*keys), PATIENCE, "every write to be undone")
    wait_outcomes(a)
    assert {key for _, key in group.wait_equal()} == {b"locked:1", b"mark:a"}


def test_a_write_to_a_database_that_no_other_site_has_is_undone(lab):
    a, *_ = three_sites(lab, "", {name: lab.redis("--databases", 2) for name in "bc"}, rollback=True)
    a.client(5).set("key", 1)
    wait_value([a], "key", None, db=5)
    assert [(loser.db, loser.key) for loser in Losers(a.agent.data_dir).find([])] == [(5, b"key")]


def test_without_rollback_a_failed_write_is_reported_and_kept_through_restarts(lab):
    routes = [{"keys": "undone:*", "sites": ["a", "b", "c"], "rollback": True}]
    a, b, c = group = three_sites(lab, "bc", routes=routes)
    a.client().incr("locked:1")
    a.client().set("undone:1", 1)
    wait_value([a], "undone:1", None)
    failed = {"b": "refused", "c": "refused"}, "failed"
    b.agent.restart()
    wait_outcomes(c, (*failed, None))
    wait_until(lambda: outcomes(c, dry_run=False) == [(*failed, "kept")], PATIENCE, "a pass of its own")
    wait_problem(a, "refused by too many sites to reach write_quorum, such as to locked:1")
    wait_problem(b, "still refuses writes of other sites")
    assert Counter(record["key"] for record in conflicts(a))["locked:1"] == 1
    wait_until(
        lambda: "b=refused c=refused  failed" in c.agent.cli("reconcile", "--dry-run").stdout, PATIENCE
    )
    wait_until(lambda: "nothing was changed" in c.agent.cli("reconcile", input="n\n").stderr, PATIENCE)
    wait_until(lambda: "failed   kept" in c.agent.cli("reconcile", input="y\n").stdout, PATIENCE)
    for site in (b, c):
        refuse_writes(site, allowed="*")
    assert group.wait_equal()[0, b"locked:1"].value == b"6"


def test_an_unreachable_site_is_unknown_and_never_a_refusal(lab):
    a, b, c = group = three_sites(lab, "b", rollback=True)
    group.isolate(c)
    a.client().incr("locked:1")
    wait_outcomes(a, ({"b": "refused", "c": "unknown"}, "pending", None))
    assert ask(a, "reconcile", False)["unknown_sites"] == ["c"]
    group.heal()
    wait_outcomes(a, ({"b": "refused", "c": "applied"}, "succeeded", None))
    entries(a, dry_run=False)
    pass_writes(b, a, c)
    assert [site.client().get("locked:1") for site in group] == [b"6", b"5", b"6"]


def test_a_refusal_is_not_final_before_its_time(lab):
    a, b, c = group = three_sites(lab, "bc", rollback=True, refusal_timeout="1h")
    a.client().incr("locked:1")
    pass_writes(a, b, c)
    retrying = {"b": "retrying", "c": "retrying"}, "pending", "fetching"
    wait_until(lambda: outcomes(a, dry_run=False) == [retrying], PATIENCE, "both refusals")
    reconfigure(group, refusal_timeout="1ms")
    wait_until(lambda: entries(a, dry_run=False) == [], PATIENCE, "the rollback")
    wait_value([a], "locked:1", b"5")


def test_only_one_agent_at_a_time_reconciles_a_log(lab):
    a, b, c = group = lab.sites(*"abc")
    group.barrier()
    group.delay(b, c, 0.4)  # b's pass holds the lock at a while it waits for c
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(ask, b, "reconcile", True)
        skipped = wait_until(lambda: ask(a, "reconcile", True)["skipped"].get("a/0") or slow.done(), PATIENCE)
    assert (
        skipped == "site b is reconciling it" or slow.result()["skipped"]["a/0"] == "site a is reconciling it"
    )
    wait_until(lambda: not ask(a, "reconcile", True)["skipped"], PATIENCE, "the locks to be released")
