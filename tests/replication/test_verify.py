"""Finding and mending drift, and looking before first contact."""

import random
import threading

from sync_kit import behind_the_stream, every_type, fill, report

from rreplay.lab import dump, wait_until


def named(found):
    return {(row["key"], row["how"]) for row in found["differences"]}


def plan(site, *args):
    found = report(site, "repair", "--dry-run", *args)[1]
    return [
        {row["key"]: (row["winner"], row["reason"]) for row in found[part]} for part in ("known", "no_record")
    ]


def test_one_changed_key_is_named_with_little_traffic_and_repaired(new_pair):
    a, b = group = new_pair(start=False)
    a.client().execute_command("DEBUG", "POPULATE", 100_000)
    group.start()
    a.client().set("key:77", "right")
    group.barrier()
    assert a.agent.cli("verify").returncode == 0

    behind_the_stream(a, "SET", "key:77", "wrong")
    before = group.bytes_carried()
    result = a.agent.cli("verify")
    assert group.bytes_carried() - before < 100_000
    assert (result.returncode, result.stdout) == (1, "key:77  db 0  differs from b\n")

    assert a.agent.cli("repair", input="n\n").returncode == 1
    assert a.client().get("key:77") == b"wrong"
    assert a.agent.cli("repair", "--yes").returncode == 0
    assert [site.client().get("key:77") for site in group] == [b"right"] * 2
    assert b.agent.cli("verify").returncode == 0
    assert [row["key"] for row in report(a, "conflicts", "restore", "--list")[1]] == ["key:77"]


def test_encodings_do_not_matter_but_every_value_and_deadline_does(new_pair):
    a, b = group = new_pair(b=("--hash-max-listpack-entries", 0, "--zset-max-listpack-entries", 0))
    every_type(a.client(), "")
    group.wait_equal()
    assert report(a, "verify")[1]["sites"][0]["keys"] == 16
    behind_the_stream(b, "PERSIST", "small:hash")
    behind_the_stream(b, "LSET", "big:list", 2000, "other")
    behind_the_stream(b, "XGROUP", "SETID", "small:stream", "workers", 0)
    behind_the_stream(b, "DEL", "small:set")
    behind_the_stream(b, "SET", "extra", 1)
    code, found = report(a, "verify")
    differing = {(key, "differs") for key in ("small:hash", "big:list", "small:stream")}
    assert (code, named(found)) == (1, differing | {("small:set", "only at a"), ("extra", "only at b")})


def test_writes_in_flight_are_not_differences(new_pair):
    a, b = group = new_pair()
    fill(a.client(), "still:", 2000)
    group.wait_equal()
    group.delay(a, b, 0.05)
    done = threading.Event()

    def write(site):
        client, chance = site.client(), random.Random(site.name)
        while not done.wait(0.005):
            pipe = client.pipeline(transaction=False)
            for n in (chance.randrange(5000) for _ in range(10)):
                pipe.incr(f"count:{n}").set(f"text:{n}", site.name, px=chance.randrange(1, 3000))
                pipe.hset(f"hash:{n}", "field", site.name).delete(f"hash:{n + 1}").rpush(f"list:{n}", n)
            pipe.execute()

    threads = [threading.Thread(target=write, args=[site]) for site in group]
    for thread in threads:
        thread.start()
    try:
        results = [report(site, "verify") for site in (a, b, a, b)]
    finally:
        done.set()
        for thread in threads:
            thread.join()
    for code, found in results:
        assert (code, found["differences"]) == (0, [])
        assert found["sites"][0]["keys"] >= 2000
    assert any(found["sites"][0]["in_flight"] for _, found in results)


def test_verify_says_when_it_cannot_tell(new_pair):
    a, b = new_pair()
    assert a.agent.cli("verify", "nowhere").returncode == 2
    b.agent.stop()
    code, found = report(a, "verify")
    assert (code, found["result"]) == (2, "unknown")
    assert report(b, "verify")[0] == 2


def test_the_newest_write_wins_then_the_majority_then_a_present_key(lab):
    a, b, c = group = lab.sites("a", "b", "c")
    c.client().mset({"written": "right", "deleted": 1})
    c.client().delete("deleted")
    group.wait_equal()
    for site in (a, b):
        behind_the_stream(site, "MSET", "written", "wrong", "deleted", "back")
    for site in (b, c):
        behind_the_stream(site, "SET", "voted", "most")
    behind_the_stream(a, "MSET", "voted", "few", "split", "a")
    behind_the_stream(b, "SET", "split", "b")
    before = dump(a)
    assert plan(a) == [
        {"written": ("c", "newest"), "deleted": ("c", "newest")},
        {"voted": ("b", "majority"), "split": ("a", "here")},
    ]
    assert dump(a) == before
    assert a.agent.cli("repair", "--yes").returncode == 0
    group.wait_equal()
    assert b.client().mget("written", "deleted", "voted", "split") == [b"right", None, b"most", b"a"]


def test_with_no_record_a_key_is_kept_unless_one_site_is_named_the_truth(new_pair):
    a, b = group = new_pair()
    behind_the_stream(b, "SET", "stray", 1)
    assert plan(a) == [{}, {"stray": ("b", "present")}]
    assert b.agent.cli("repair", "--from", "a", "--yes").returncode == 0
    assert group.wait_equal() == {}
    assert [row["key"] for row in report(b, "conflicts", "restore", "--all", "--dry-run")[1]] == ["stray"]
    assert not b.client().exists("stray")
    assert b.agent.cli("conflicts", "restore", "--all", "--yes").returncode == 0
    wait_until(lambda: a.client().get("stray") == b"1")


def test_a_backup_is_restored_everywhere(new_pair):
    a, b = group = new_pair()
    a.client().mset({"changed": "old", "deleted": 1})
    backup = group.wait_equal()
    wait_until(lambda: not a.redis.admin.info("persistence")["rdb_bgsave_in_progress"])
    a.client().save()
    a.client().delete("deleted")
    b.client().mset({"changed": "new", "added": 1})
    group.wait_equal()
    assert a.agent.cli("sync", "--keep-data", "--yes").returncode == 1
    a.agent.stop()
    a.redis.kill()
    a.redis.start()
    assert "nothing was changed" in a.agent.cli("sync", "--keep-data", input="n\n").stderr
    assert a.agent.cli("sync", "--keep-data", "--yes").returncode == 0
    a.agent.start()
    assert a.agent.cli("repair", "--from", "a", "--yes").returncode == 0
    assert group.wait_equal() == backup


def test_the_background_pass_repairs_what_is_certain_and_reports_the_rest(new_pair):
    a, b = group = new_pair(settings={"verify_interval": "1s"})
    a.client().set("known", "right")
    group.wait_equal()
    behind_the_stream(b, "MSET", "known", "wrong", "stray", 1)
    wait_until(lambda: b.client().get("known") == b"right", 60)
    wait_until(lambda: a.agent.metric("rreplay_verify_differing_keys", peer="b") == 1, 60)
    assert (a.client().get("stray"), b.client().get("stray")) == (None, b"1")


def test_no_repair_undoes_deletes_that_wait_at_another_site(new_pair):
    a, b = group = new_pair(b=("--repl-backlog-size", "16kb"), settings={"verify_interval": "1s"})
    fill(a.client(), "key:", 1100)
    group.wait_equal()
    b.agent.stop()
    b.client().delete(*(f"key:{n}" for n in range(1100)))
    fill(b.client(), "filler:", 3000, size=100)
    b.agent.start()
    wait_until(lambda: "deletes wait at site b" in a.agent.log(), 60)
    result = a.agent.cli("repair", "--yes")
    assert result.returncode != 0 and "deletes wait at site b" in result.stderr
    assert not b.client().keys("key:*")


def test_a_dry_run_tells_what_first_contact_would_do_and_changes_nothing(new_pair):
    a, b = group = new_pair(start=False, b=("--maxmemory", "3mb"))
    fill(a.client(), "key:", 4000, size=1000)
    a.client().mset({"clash": "a", "same": 1})
    b.client().mset({"clash": "b", "same": 1, "own": 1})
    before = dump(a), dump(b)
    a.agent.start(wait=False)
    code, found = report(b, "sync", "--dry-run")
    assert (code, found["equal"], found["colliding_keys"], found["winner"]) == (
        0,
        1,
        [{"db": 0, "key": "clash"}],
        "a",
    )
    assert [(to["site"], to["keys"], to["fits"]) for to in found["destinations"]] == [
        ("b", 4000, False),
        ("a", 1, True),
    ]
    assert (dump(a), dump(b)) == before and not b.client().keys("__rreplay*")

    b.client().config_set("maxmemory", 0)
    group.start()
    assert len(group.wait_equal()) == 4003
