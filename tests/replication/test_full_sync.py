"""First contact, sites added later, and every kind of lost history."""

import contextlib
import shutil
import threading
import time

import pytest
from sync_kit import behind_the_stream, every_type, fill, report, stamped, wait_live, wait_syncs

from rreplay.lab import dump, wait_until

LIBRARY = "#!lua name={0}\nredis.register_function('{0}', function() return '{0}' end)"
SMALL_BACKLOG = ("--repl-backlog-size", "16kb")


def losers(site):
    return {(row["key"], row["reason"]) for row in report(site, "conflicts", "restore", "--list")[1]}


@contextlib.contextmanager
def counting(site, key):
    """Increments a counter and pushes to a list throughout. Yields a list with an item for each round."""
    done, rounds = threading.Event(), []

    def write():
        with site.client() as client:
            while not done.wait(0.002):
                client.incr(key)
                client.rpush(f"{key}:list", f"{site}{len(rounds)}")
                rounds.append(1)

    thread = threading.Thread(target=write)
    thread.start()
    try:
        yield rounds
    finally:
        done.set()
        thread.join()


def overflow_backlog(site):
    fill(site.client(), "filler:", 3000, size=100)


def test_two_sites_with_data_end_with_the_union_and_further_syncs_change_nothing(new_pair):
    a, b = group = new_pair(start=False)
    for site in group:
        every_type(site.client(), site.name)
        site.client(3).set(f"{site}:other-db", 1)
        site.client().function_load(LIBRARY.format(f"lib_{site}"))
    union = dump(a) | dump(b)
    group.start()
    assert group.wait_equal() == union
    assert (a.client().fcall("lib_b", 0), b.client().fcall("lib_a", 0)) == (b"lib_b", b"lib_a")

    for site in (b, a):
        site.agent.stop()
        site.client().delete(*site.client().keys("__rreplay*"))
        shutil.rmtree(site.agent.data_dir / "shards")
        site.agent.start()
        wait_syncs(site, "join")
        assert group.wait_equal() == union
    for key in ("asmall:stream", "abig:stream", "bbig:stream"):
        assert a.client().xinfo_groups(key) == b.client().xinfo_groups(key)
        pending = [
            [p["message_id"] for p in s.client().xpending_range(key, "workers", "-", "+", 9)] for s in group
        ]
        assert pending[0] == pending[1] and len(pending[0]) == 2
    assert losers(a) == losers(b) == set()


def test_a_first_sync_waits_while_the_receiver_is_out_of_memory(new_pair):
    a, b = group = new_pair(start=False)
    fill(a.client(2), "key:", 3000, size=2000)
    a.client(2).hset("hash", "field", 1)
    a.client(2).expire("hash", 3600)
    before = dump(a)
    b.redis.admin.config_set("maxmemory", b.redis.admin.info("memory")["used_memory"] + 3_000_000)
    for site in group:
        site.agent.start(wait=False)
    wait_until(lambda: "refuses writes" in b.agent.log(), 60)
    b.redis.admin.config_set("maxmemory", 0)
    b.agent.wait_ready()
    assert group.wait_equal() == before


def test_a_site_with_functions_and_no_keys_shares_them(new_pair):
    a, b = group = new_pair(start=False)
    b.client().function_load(LIBRARY.format("only"))
    group.start()
    assert a.client().fcall("only", 0) == b"only"


@pytest.mark.parametrize("winner", [None, "b"])
def test_the_loser_of_a_collision_is_kept_and_can_be_restored(new_pair, winner):
    group = new_pair(start=False, settings={"first_contact_winner": winner})
    for site in group:
        site.client().mset({"same": "x", "clash": site.name})
    group.start()
    group.wait_equal()
    loser = group["a" if winner else "b"]
    assert loser.client().get("clash") == (winner or "a").encode()
    assert losers(loser) == {("clash", "first-contact")}

    assert loser.agent.cli("conflicts", "restore", "clash", "--yes").returncode == 0
    group.wait_equal()
    assert [site.client().get("clash") for site in group] == [loser.name.encode()] * 2


def test_a_site_added_later_joins_while_clients_write_everywhere(lab):
    a, b = group = lab.sites("a", "b")
    fill(a.client(), "old:", 20_000)
    a.client().mset({"clash": "group", "count": 1000})
    c = group.add_site("c", start=False)
    c.client().mset({"clash": "joiner", "own": "kept"})
    c.client().rpush("queue", "old")
    with counting(a, "count") as at_a, counting(b, "count") as at_b:
        group.isolate(c)
        c.agent.start(wait=False)
        wait_until(
            lambda: c.redis.admin.info("replication")["connected_slaves"] and c.client().keys("__rreplay:*"),
            30,
        )
        stamped(c, "RPUSH queue new", "INCRBY count 5")
        assert not c.agent.ready()
        group.heal()
        c.agent.wait_ready()
    group.wait_equal()
    assert int(c.client().get("count")) == 1005 + len(at_a) + len(at_b)
    assert c.client().llen("count:list") == len(at_a) + len(at_b)
    assert a.client().mget("clash", "own") == [b"group", b"kept"]
    assert a.client().lrange("queue", 0, -1) == [b"old", b"new"]
    assert ("clash", "first-contact") in losers(c)


def test_sites_that_ran_alone_are_united_when_they_meet(lab):
    a, b = group = lab.sites("a", "b", links=[], start=False)
    for site in group:
        site.client().mset({"clash": site.name, site.name: 1})
    group.start()
    a.configure(peers={"b": {"addresses": [f"127.0.0.1:{b.agent.port}"]}})
    b.configure(peers={"a": {"addresses": [f"127.0.0.1:{a.agent.port}"]}})
    for site in group:
        site.agent.reload()
    wait_syncs(b, "join")
    assert {key for _, key in group.wait_equal()} == {b"a", b"b", b"clash"}
    assert b.client().get("clash") == b"a"
    assert losers(b) == {("clash", "first-contact")}


def test_a_full_sync_obeys_filters_and_routes(lab):
    settings = {"filter": {"exclude": ["local:*"]}, "routes": [{"keys": "ac:*", "sites": ["a", "c"]}]}
    a, b, c = group = lab.sites("a", "b", "c", settings=settings, start=False)
    a.client().mset({"local:a": 1, "ac:1": 1, "all": 1})
    c.client().mset({"local:c": 1, "ac:2": 1})
    group.start()
    group.barrier()
    keys = lambda site: {key.decode() for _, key in dump(site) if not key.startswith(b"barrier")}  # noqa: E731
    assert keys(a) == {"local:a", "ac:1", "ac:2", "all"}
    assert keys(b) == {"all"}
    assert keys(c) == {"local:c", "ac:1", "ac:2", "all"}
    c.client().flushall()
    wait_until(lambda: keys(c) == {"ac:1", "ac:2", "all"}, 30)


def test_a_one_way_link_carries_the_full_sync_one_way(lab):
    a, b = group = lab.sites(
        "a", "b", site_settings={"b": {"peers": {"a": {"direction": "send"}}}}, start=False
    )
    a.client().mset({"clash": "a", "from-a": 1})
    b.client().mset({"clash": "b", "from-b": 1})
    group.start()
    wait_until(lambda: a.client().mget("clash", "from-a", "from-b") == [b"b", b"1", b"1"], 30)
    wait_live(a, b)
    assert b.client().mget("clash", "from-a") == [b"b", None]


@pytest.mark.parametrize("shards", [(3, 1), (1, 3), (3, 4)])
def test_sites_with_other_shard_counts_are_united_and_refilled(lab, shards):
    servers = {
        name: lab.cluster(count) if count > 1 else lab.redis()
        for name, count in zip("ab", shards, strict=True)
    }
    a, b = group = lab.sites("a", "b", redis=servers, start=False)
    for site in group:
        every_type(client := site.client(), site.name)
        for n in range(200):
            client.set(f"{site}:{n}", n)
    union = dump(a) | dump(b)
    group.start()
    assert group.wait_equal() == union
    b.masters()[0].admin.flushall()
    wait_syncs(b, "refill")
    assert group.wait_equal() == union
    assert a.agent.cli("verify").returncode == 0


def test_writes_arrive_after_the_backlog_of_redis_overflowed(new_pair):
    a, b = group = new_pair(a=SMALL_BACKLOG)
    stamped(a, "MSET changed old deleted old count 100 even 0", "HSET hash x 1")
    stamped(a, "MSET both-set old set-and-deleted old set-at-b old", "SADD unknown old")
    group.wait_equal()
    stamped(a, "INCRBY count 1000")
    a.agent.stop()
    a.client().mset({"changed": "new", "added": "new"})
    a.client().delete("deleted")
    a.client().incrby("count", 7)
    a.client().incr("even")
    a.client().hset("hash", "a", 1)
    a.client().mset({"both-set": "a", "set-and-deleted": "a"})
    a.client().sadd("unknown", "new")
    overflow_backlog(a)
    stamped(b, "MSET both-set b set-at-b b", "DEL set-and-deleted unknown")
    stamped(b, "INCRBY count 20", "INCR even", "HSET hash b 1", "SET from-b 1", "SADD set-from-b 1")
    a.agent.start()
    wait_syncs(a, "resume")
    assert a.redis.admin.info("stats")["sync_partial_err"] == 0
    group.wait_equal()
    assert b.client().mget("changed", "added", "deleted", "count", "even") == [
        b"new",
        b"new",
        None,
        b"1127",
        b"2",
    ]
    assert sorted(b.client().hkeys("hash")) == [b"a", b"b", b"x"]
    assert a.client().exists("from-b", "set-from-b") == 2
    assert b.client().exists("filler:2999")
    assert b.client().mget("both-set", "set-and-deleted", "set-at-b") == [b"a", b"a", b"b"]
    assert not b.client().exists("unknown")
    assert losers(a) == {("unknown", "recovery")}


def test_a_renewal_that_no_agent_read_outlives_the_expiry_at_a_peer(new_pair):
    a, b = group = new_pair(a=SMALL_BACKLOG, start=False)
    deadline_ms = time.time_ns() // 10**6 + 3_600_000
    # In no frame, or the agent of a Valkey would take the early expiry below for a delete.
    a.client().set("session", 1, pxat=deadline_ms)
    group.start()
    group.wait_equal()
    a.agent.stop()
    a.client().pexpireat("session", deadline_ms + 1000)
    overflow_backlog(a)
    behind_the_stream(b, "PEXPIRE", "session", 1)
    wait_until(lambda: not b.client().exists("session"))
    stamped(b, "SET marker 1")
    a.agent.start()
    wait_syncs(a, "resume")
    group.wait_equal()
    assert b.client().pexpiretime("session") == deadline_ms + 1000


@pytest.mark.parametrize("answer", ["--confirm-deletes", "--refuse-deletes"])
def test_a_mass_delete_that_was_only_inferred_waits_for_confirmation(new_pair, answer):
    a, b = group = new_pair(a=SMALL_BACKLOG)
    fill(b.client(), "key:", 2000)
    group.wait_equal()
    a.agent.stop()
    a.client().delete(*(f"key:{n}" for n in range(1500)))
    overflow_backlog(a)
    a.agent.start()
    wait_until(lambda: a.agent.metric("rreplay_deletes_held") == 1500, 30)
    a.agent.restart()
    group.barrier()
    assert len(b.client().keys("key:*")) == 2000 and b.client().exists("filler:2999")

    _, listed = report(a, "sync", answer, "--dry-run")
    assert (listed["deletes"], listed["keys"][0]) == (1500, {"db": 0, "key": "key:0"})
    assert a.agent.cli("sync", answer).returncode != 0
    assert a.agent.metric("rreplay_deletes_held") == 1500
    assert a.agent.cli("sync", answer, "--yes").returncode == 0
    group.wait_equal()
    assert len(b.client().keys("key:*")) == (500 if answer == "--confirm-deletes" else 2000)


def test_nothing_is_lost_when_the_backlogs_of_both_servers_overflowed(new_pair):
    group = new_pair(a=SMALL_BACKLOG, b=SMALL_BACKLOG)
    for site in group:
        site.agent.stop()
    for site in group:
        fill(site.client(), f"{site}:", 3000, size=100)
    group.start()
    assert len(group.wait_equal()) == 6000


@pytest.mark.parametrize("overflowing", ["ab", "a"])
def test_a_partition_that_outlasts_the_rings(new_pair, overflowing):
    a, b = group = new_pair(settings={"backlog_size": "4mb"})
    stamped(a, "MSET deleted-at-a 1 deleted-at-b 1 count-a 10 count-b 10 written-then-deleted 1")
    group.wait_equal()
    group.cut(a, b)
    stamped(a, "DEL deleted-at-a", "INCRBY count-a 5", "SET b-later early", "SET written-then-deleted 2")
    stamped(b, "DEL deleted-at-b", "INCRBY count-b 7", "SET b-later late", "SET a-later early")
    stamped(b, "DEL written-then-deleted")
    stamped(a, "SET a-later late")
    for name in overflowing:
        fill(group[name].client(), f"{name}:", 6000, size=1000)
        stamped(group[name], f"INCR count-{name}")
    group.heal()
    contents = group.wait_equal(60)
    for site in group:
        assert site.client().exists("deleted-at-a", "deleted-at-b", "written-then-deleted") == 0
        assert site.client().mget("a-later", "b-later", "count-a") == [b"late", b"late", b"16"]
        assert int(site.client().get("count-b")) == 17 + ("b" in overflowing)
    assert len(contents) == 4 + 6000 * len(overflowing)
    wait_syncs(b, "gap")
    if overflowing == "ab":
        assert ("a-later", "gap") in losers(a) | losers(b)


def test_a_key_renewed_in_a_partition_outlives_an_expiry_that_left_the_ring(new_pair):
    a, b = group = new_pair(settings={"backlog_size": "4mb"})
    deadline_ms = time.time_ns() // 10**6 + 3_600_000
    stamped(b, f"SET session 1 PXAT {deadline_ms}")
    group.wait_equal()
    group.cut(a, b)
    stamped(b, f"PEXPIREAT session {deadline_ms + 1000}")
    behind_the_stream(a, "PEXPIRE", "session", 1)
    wait_until(lambda: not a.client().exists("session"))
    fill(a.client(), "filler:", 6000, size=1000)
    stamped(a, "SET marker 1")
    group.heal()
    wait_syncs(b, "gap")
    group.wait_equal()
    assert a.client().pexpiretime("session") == deadline_ms + 1000


def test_closing_a_gap_sends_only_the_keys_written_in_it(new_pair):
    a, b = group = new_pair(settings={"backlog_size": "4mb"}, start=False)
    fill(a.client(), "old:", 10_000, size=1000)
    group.start()
    group.cut(a, b)
    for _ in range(60):
        fill(a.client(), "hot:", 100, size=1000)
    stamped(a, "DEL old:0")
    before = group.bytes_carried(a, b)
    group.heal()
    wait_syncs(b, "gap")
    assert len(group.wait_equal()) == 10_099
    assert group.bytes_carried(a, b) - before < 5_000_000


def restart_empty(a, b):
    b.redis.kill()
    (b.redis.directory / "dump.rdb").unlink()
    b.redis.start()


def restart_from_the_old_rdb(a, b):
    b.redis.kill()
    b.redis.start()


def restart_from_a_clone(a, b):
    b.redis.kill()
    shutil.copy(a.redis.directory / "dump.rdb", b.redis.directory)
    b.redis.start()


def flush(a, b):
    b.client().flushall()


def flush_while_no_agent_runs(a, b):
    b.agent.stop()
    b.client().flushall()
    overflow_backlog(b)
    b.client().delete(*b.client().keys("filler:*"))
    b.agent.start(wait=False)


def lose_the_host(a, b):
    b.agent.kill()
    shutil.rmtree(b.agent.data_dir)
    restart_empty(a, b)
    b.agent.start(wait=False)


@pytest.mark.parametrize(
    "mishap",
    [
        restart_empty,
        restart_from_the_old_rdb,
        restart_from_a_clone,
        flush,
        flush_while_no_agent_runs,
        lose_the_host,
    ],
)
def test_a_server_that_lost_data_is_refilled_and_no_peer_loses_a_key(new_pair, mishap):
    a, b = group = new_pair(b=SMALL_BACKLOG)
    fill(a.client(), "key:", 50)
    stamped(b, "MSET deleted-at-a 1 deleted-at-b 1 count 10", "RPUSH list 1 2")
    group.wait_equal()
    for site in group:
        wait_until(lambda site=site: not site.redis.admin.info("persistence")["rdb_bgsave_in_progress"])
        site.client().save()
    stamped(a, "DEL deleted-at-a", "INCR count", "SET newer-at-a 1")
    stamped(b, "DEL deleted-at-b", "INCR count", "SET newer-at-b 1", "RPUSH list 3")
    before = group.wait_equal()
    with counting(a, "meanwhile") as rounds:
        mishap(a, b)
        wait_until(lambda: b.client().exists("newer-at-a", "newer-at-b") == 2, 30)
    after = group.wait_equal()
    assert {key: entry for key, entry in after.items() if not key[1].startswith(b"meanwhile")} == before
    assert int(b.client().get("meanwhile") or 0) == b.client().llen("meanwhile:list") == len(rounds)


def test_writes_at_a_flushed_site_count_on_top_of_the_refill(new_pair):
    a, b = group = new_pair()
    fill(a.client(), "key:", 20_000)
    a.client().set("count", 1000)
    group.wait_equal()
    with counting(b, "count") as rounds:
        b.client().flushall()
        wait_syncs(b, "refill")
    assert len(group.wait_equal()) == 20_002
    assert int(b.client().get("count")) == 1000 + len(rounds)
    assert b.client().llen("count:list") == len(rounds)


@pytest.mark.parametrize("losses", [1, 2])
def test_jobs_popped_during_a_refill_stay_popped_and_no_other_is_lost(new_pair, losses):
    a, b = group = new_pair()
    a.client().rpush("jobs", "old1", "old2")
    group.wait_equal()
    group.cut(a, b)
    for loss in range(losses):
        b.redis.kill()
        b.redis.start()
        wait_until(lambda: b.client().keys("__rreplay*"), 30)
        stamped(b, f"RPUSH jobs popped{loss} new{loss}", "LPOP jobs")
    group.heal()
    wait_syncs(b, "refill")
    left = [b"old1", b"old2", *(b"new%d" % loss for loss in range(losses))]
    assert b.client().lrange("jobs", 0, -1) == left
    group.wait_equal()
    assert a.client().lrange("jobs", 0, -1) == left


def test_huge_keys_of_a_joining_site_are_shipped_and_kept_without_a_dump(new_pair):
    a, b = group = new_pair(start=False)
    a.client().set("clash", "wins")
    for key in ("own", "clash"):
        b.client().eval("for i = 1, 70000 do redis.call('sadd', KEYS[1], 'm' .. i) end", 1, key)
    group.start()
    wait_syncs(a, "gap")
    group.barrier()
    assert [(site.client().scard("own"), site.client().get("clash")) for site in group] == [
        (70000, b"wins")
    ] * 2
    assert "cmdstat_dump" not in b.redis.admin.info("commandstats")
    wait_until(lambda: b.redis.admin.info("memory")["lazyfreed_objects"])
    assert b.agent.cli("conflicts", "restore", "clash", "--yes").returncode == 0
    assert b.client().scard("clash") == 70000


def test_a_first_contact_that_goes_on_with_another_donor_brings_back_no_deleted_key(lab):
    a, b = group = lab.sites("a", "b", settings={"sync_rate": "1mb"})
    fill(a.client(), "key:", 2000, size=1000)
    group.barrier()
    c = group.add_site("c", start=False)
    c.client().set("own", 1)
    group.cut(b, c)
    c.agent.start(wait=False)
    wait_until(lambda: c.client().dbsize() > 200, 60)
    c.agent.kill()
    assert c.client().dbsize() < 2000
    stamped(a, "DEL " + " ".join(f"key:{n}" for n in range(1, 2000)))
    group.heal()
    group.cut(a, c)
    c.agent.start()
    assert {key for _, key in group.wait_equal() if not key.startswith(b"barrier")} == {b"key:0", b"own"}


def test_a_read_only_site_gets_missed_deletes_and_refills_the_writer(new_pair):
    a, _ = group = new_pair(a=SMALL_BACKLOG, site_settings={"b": {"read_only": True}})
    a.client().mset({"kept": 1, "deleted": 1})
    group.wait_equal()
    a.agent.stop()
    a.client().delete("deleted")
    overflow_backlog(a)
    a.agent.start()
    before = group.wait_equal()
    assert len(before) == 3001
    a.client().flushall()
    assert group.wait_equal() == before


@pytest.mark.parametrize("victim", ["a", "b"])
def test_a_sync_goes_on_after_an_agent_is_killed(new_pair, victim):
    a, b = group = new_pair(start=False, settings={"sync_rate": "1mb"})
    fill(a.client(), "key:", 2000, size=1000)
    b.client().rpush("own", 1, 2)
    with counting(a, "count") as rounds:
        for site in group:
            site.agent.start(wait=False)
        wait_until(lambda: b.client().dbsize() > 200, 60)
        group[victim].agent.kill()
        assert b.client().dbsize() < 2000
        group.start()
        b.agent.wait_ready()
    assert len(group.wait_equal()) == 2003
    assert int(b.client().get("count")) == b.client().llen("count:list") == len(rounds)
    assert a.client().lrange("own", 0, -1) == [b"1", b"2"]


def test_a_first_contact_that_starts_again_brings_back_no_deleted_key(new_pair):
    a, b = group = new_pair(start=False, settings={"sync_rate": "1mb"})
    fill(a.client(), "key:", 2000, size=1000)
    b.client().set("own", 1)
    for site in group:
        site.agent.start(wait=False)
    wait_until(lambda: b.client().dbsize() > 200, 60)
    b.agent.kill()
    assert b.client().dbsize() < 2000
    stamped(a, "DEL " + " ".join(f"key:{n}" for n in range(1, 2000)))
    group.start()
    b.agent.wait_ready()
    assert set(group.wait_equal()) == {(0, b"key:0"), (0, b"own")}


def test_a_big_hash_crosses_a_slow_link_in_one_go_and_is_never_half_there(new_pair):
    buffer = ("--client-output-buffer-limit", "replica 256kb 0 0", "--repl-backlog-size", "256kb")
    a, b = group = new_pair(a=buffer, start=False, settings={"sync_rate": "1mb"})
    for start in range(0, 200_000, 5000):
        a.client().hset("big", mapping={f"field:{n}": hash(str(n)) for n in range(start, start + 5000)})
    sizes, client = set(), b.client()
    with counting(a, "count") as rounds:
        for site in group:
            site.agent.start(wait=False)
        wait_until(lambda: sizes.add(client.hlen("big")) or b.agent.ready(), 60)
    group.wait_equal()
    assert sizes | {client.hlen("big")} == {0, 200_000}
    assert int(client.get("count")) == len(rounds)
    assert b.agent.metric("rreplay_full_syncs_total") == 1


def test_a_sync_resumes_after_a_cut_without_sending_everything_again(new_pair):
    a, b = group = new_pair(start=False, settings={"sync_rate": "2mb"})
    fill(a.client(), "key:", 6000, size=1000)
    for site in group:
        site.agent.start(wait=False)
    wait_until(lambda: b.client().dbsize() > 3000, 60)
    group.cut(a, b)
    wait_until(lambda: b.agent.status()["sync"]["0"]["left_s"], 30)
    assert b.client().dbsize() < 6000
    group.heal()
    b.agent.wait_ready()
    assert len(group.wait_equal()) == 6000
    assert group.bytes_carried(a, b) < 7_000_000
