"""Strings, counters, hashes and sets, written at every site at once."""

import os
import random
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from sites_kit import PATIENCE, calls, conflicts, now_ms, partition, run, settled, wait_past

from rreplay.lab import dump


def test_three_sites_that_overwrite_the_same_things_at_once_end_equal(lab):
    group = lab.sites("a", "b", "c")
    together = threading.Barrier(3, timeout=PATIENCE)

    def overwrite(site):
        rng, pipe = random.Random(site.name), site.client().pipeline(transaction=False)
        for step in range(300):
            value = f"{site}{step}"
            for n in range(3):
                pipe.set(f"string{n}", value).hset("hash", n, value).zadd("zset", {n: rng.randrange(999)})
                rng.choice([pipe.sadd, pipe.srem])("set", n)
            pipe.set(f"once{step}", value).hset(f"fields{step}", mapping={"shared": value, site.name: 1})
            together.wait()
            pipe.execute()

    with ThreadPoolExecutor() as pool:
        list(pool.map(overwrite, group))
    data = settled(group)
    assert {data[f"string{n}"][1:] for n in range(3)} == {"299"}
    assert {value[1:] for value in data["hash"].values()} == {"299"}
    assert all(data[f"fields{step}"].keys() == {"shared", "a", "b", "c"} for step in range(300))
    assert conflicts(*group), "the writes never met"


@pytest.mark.parametrize("offsets", [{}, {"a": -30}], ids=["true clocks", "a is 30 s slow"])
def test_the_later_write_wins_through_a_partition(new_pair, offsets):
    group = new_pair(clock_offsets=offsets)
    a, b = group
    orders = {"a": (b, a), "b": (a, b)}
    for x in orders:
        run(a, f"MSET {x}:deleted 0 {x}:revived 0; HSET {x}:hash gone 0 back 0; SADD {x}:set gone back")
    with partition(group):
        for x, (early, late) in orders.items():
            run(early, f"MSET {x}:string early {x}:deleted early; DEL {x}:revived")
            run(early, f"HSET {x}:hash both early gone early early 1; HDEL {x}:hash back")
            run(early, f"SREM {x}:set gone back; SADD {x}:set gone early; ZADD {x}:zset 9 both 1 early")
            # Sites share one time only to within the delay of their link.
            wait_past(late, now_ms(early) + 500)
            run(late, f"MSET {x}:string late {x}:revived late; DEL {x}:deleted")
            run(late, f"HSET {x}:hash both late back late late 1; HDEL {x}:hash gone")
            run(late, f"SREM {x}:set gone back; SADD {x}:set back late; ZADD {x}:zset 2 both 1 late")
    expected = {
        "string": "late",
        "revived": "late",
        "hash": {"both": "late", "back": "late", "early": "1", "late": "1"},
        "set": {"back", "early", "late"},
        "zset": {"both": 2, "early": 1, "late": 1},
    }
    assert settled(group) == {f"{x}:{key}": value for x in orders for key, value in expected.items()}
    logged = {(r["key"], r["loser"]["site"], r["winner"]["site"]) for r in conflicts(a, b)}
    assert {("a:string", "b", "a"), ("b:string", "a", "b"), ("a:deleted", "b", "a")} <= logged


def test_counters_are_exact_while_agents_are_killed(lab):
    group = lab.sites("a", "b", "c")
    group.wait_equal()
    full_syncs = [site.redis.admin.info("stats")["sync_full"] for site in group]
    stop, rng = threading.Event(), random.Random(1)

    def count(site):
        client, acknowledged = site.client(), 0
        while not stop.wait(0.002):
            client.pipeline(transaction=False).incr("n").hincrby("h", "n").zincrby("z", 1, "n").execute()
            acknowledged += 1
        return acknowledged

    with ThreadPoolExecutor() as pool:
        counts = [pool.submit(count, site) for site in group]
        try:
            for victims in ["a", "b", "c", "abc", "ab", "c"]:
                group.barrier(PATIENCE)
                for name in victims:
                    stop.wait(rng.random() / 20)
                    group[name].agent.kill()
                group.start()
        finally:
            stop.set()
    total = sum(future.result() for future in counts)
    assert total > 100
    assert settled(group) == {"n": str(total), "h": {"n": str(total)}, "z": {"n": total}}
    assert [site.redis.admin.info("stats")["sync_full"] for site in group] == full_syncs


def test_any_bytes_arrive_intact_in_the_right_database(pair):
    a, b = pair
    admin = a.redis.admin
    own_key = next(key for key in admin.keys("__rreplay*") if admin.hexists(key, "seal"))
    fields = admin.hgetall(own_key)

    def resp(*words):
        return b"*%d\r\n" % len(words) + b"".join(b"$%d\r\n%s\r\n" % (len(w), w) for w in words)

    opening = resp(b"MULTI") + resp(b"hset", own_key, b"seal", fields[b"seal"])
    closing = resp(b"hset", own_key, b"end", fields[b"end"]) + resp(b"EXEC")
    samples = [b"", bytes(range(256)), b"\r\n", b"x" + own_key, fields[b"seal"], opening, closing]
    samples += [opening + closing, resp(b"SELECT", b"9"), b"RREPLAY", b"@snap", b"9007199254740993", b"007"]
    for db, site in [(0, a), (3, b), (15, a)]:
        pipe = site.client(db).pipeline(transaction=False)
        for sample in samples:
            pipe.set(sample, sample).hset("hash", sample, sample).rpush("list", sample).sadd("set", sample)
        pipe.hset("marker", mapping=fields).rpush("marker-words", "hset", own_key, "seal", "end").execute()
    contents = pair.wait_equal(PATIENCE)
    assert len(contents) == 3 * (len(samples) + 5)
    for db in (0, 3, 15):
        assert [contents[db, sample].value for sample in samples] == samples
        assert contents[db, b"list"].value == samples
        assert contents[db, b"hash"].value == {sample: sample for sample in samples}
        assert contents[db, b"set"].value == set(samples)


def test_a_100_mb_value_arrives_intact(new_pair):
    a, b = group = new_pair(cuttable=False)
    value = os.urandom(100 * 1024 * 1024)
    a.client(2).set("big", value)
    group.barrier(120)
    intact = b.client(2).get("big") == value
    assert intact


def test_commands_with_very_many_arguments_arrive_whole(pair):
    a, _ = pair
    client, names = a.client(), [str(n) for n in range(20_001)]
    client.rpush("list", *names)
    client.hset("hash", mapping=dict.fromkeys(names, "v"))
    client.zadd("zset", dict.fromkeys(names, 1))
    client.zadd("conditional", dict.fromkeys(names, 1), gt=True)
    client.pfadd("sketch", *names)
    client.xadd("stream", dict.fromkeys(names, "v"))
    client.sadd("set", *names)
    client.sunionstore("union", ["set", *names])
    before = dump(a)
    assert pair.wait_equal(PATIENCE) == before


@pytest.mark.parametrize("how", ["MULTI", "script"])
def test_a_transaction_is_never_seen_half_applied(pair, how):
    a, b = pair
    writer, reader, keys = a.client(), b.client(), [f"k{n}" for n in range(5000)]
    sample, rounds = [*keys[::250], keys[-1]], 12

    def write():
        for _ in range(rounds):
            if how == "script":
                writer.eval("for _, key in ipairs(KEYS) do redis.call('incr', key) end", len(keys), *keys)
            else:
                pipe = writer.pipeline()
                for key in keys:
                    pipe.incr(key)
                pipe.execute()

    def is_done():
        seen = set(reader.mget(sample))
        assert len(seen) == 1
        return seen == {b"%d" % rounds}

    with ThreadPoolExecutor() as pool:
        writing, limit = pool.submit(write), now_ms(b) + 2000 * PATIENCE
        while not is_done():
            assert now_ms(b) < limit
        writing.result()
    writer.delete(*keys)


def test_idle_sites_write_little_and_nothing_echoes(lab):
    group = lab.sites("a", "b", "c")
    for site in group:
        run(site, f"RPUSH list:{site} x; INCR n; SET shared {site}")
    before = settled(group)

    def offsets():
        return [site.redis.admin.info("replication")["master_repl_offset"] for site in group]

    a, start, began = group["a"], offsets(), now_ms(group["a"])
    wait_past(a, began + 4000)
    rates = [(end - at) * 1000 / (now_ms(a) - began) for at, end in zip(start, offsets(), strict=True)]
    assert max(rates) < 2000
    assert [calls(site)["rpush"] for site in group] == [3, 3, 3]
    assert settled(group) == before
    assert before["n"] == "3"


@pytest.mark.skipif(not shutil.which("redis-benchmark"), reason="needs redis-benchmark")
def test_redis_benchmark_at_two_sites_at_once_ends_equal(new_pair):
    group = new_pair(cuttable=False)

    def benchmark(site):
        command = ["redis-benchmark", "-h", "127.0.0.1", "-p", str(site.redis.port), "-n", "5000", "-q"]
        subprocess.run(command, check=True, capture_output=True, timeout=120)

    with ThreadPoolExecutor() as pool:
        list(pool.map(benchmark, group))
    group.wait_equal(120)
    assert settled(group)["counter:__rand_int__"] == "10000"


@pytest.mark.parametrize("imitation", [b"", b"*3\r\n$3\r\nSET\r\n"])
@pytest.mark.parametrize("deadline", [None, 4_000_000_000_000])
def test_a_flood_of_sets_arrives_whatever_their_values_look_like(pair, imitation, deadline):
    pipe = pair["a"].client(3).pipeline(transaction=False)
    for number in range(3000):
        if number % 100:
            pipe.set(number, b"value")
        else:
            pipe.set(number, imitation, pxat=deadline)
    pipe.execute()
    assert len(pair.wait_equal()) == 3000
    pair["a"].client(3).flushdb()
