"""Deadlines and evictions never destroy what another site renewed."""

import contextlib
import time

import pytest
from sites_kit import PATIENCE, now_ms, partition, require, run, settled, values

from rreplay.lab import dump, wait_until

HOUR_MS = 3_600_000
KILOBYTE = "x" * 1024


def wait_gone(site, key):
    wait_until(lambda: not site.redis.admin.exists(key), PATIENCE, f"{key} to leave {site}")


def test_a_session_renewed_at_one_site_through_a_partition_ends_whole_at_both(pair):
    a, b = pair
    pair.wait_equal()
    run(a, "HSET session user 7 cart 3; PEXPIRE session 2000")
    client = a.client()

    def renew_until(condition):
        def renewed():
            assert client.pexpire("session", 2000)
            return condition()

        wait_until(renewed, PATIENCE)

    renew_until(lambda: b.redis.admin.hlen("session") == 2)
    pair.cut(a, b)
    end = now_ms(a) + 10_000
    client.hset("session", "page", "home")
    renew_until(lambda: now_ms(a) > end)
    assert not b.redis.admin.exists("session")
    pair.heal()
    renew_until(lambda: b.redis.admin.hlen("session") == 3)
    client.pexpire("session", HOUR_MS)
    assert settled(pair) == {"session": {"user": "7", "cart": "3", "page": "home"}}
    assert b.client().pttl("session") > HOUR_MS / 2


def test_keys_renewed_or_set_again_survive_the_old_copys_expiry(pair):
    a, b = pair
    old = now_ms(a) + 3000
    run(a, f"SET again old PXAT {old}; SET kept old PXAT {old}; SET nobody old PXAT {old}")
    run(a, f"RPUSH renewed 1 2; PEXPIREAT renewed {old}")
    with partition(pair):
        replies = run(b, f"SET again new PX {HOUR_MS}; PERSIST kept; PEXPIRE renewed {HOUR_MS}")
        assert replies == [b"OK", 1, 1]
        for key in ("again", "kept", "renewed", "nobody"):
            wait_gone(a, key)
    assert settled(pair) == {"again": "new", "kept": "old", "renewed": ["1", "2"]}
    assert a.client().pttl("again") > HOUR_MS / 2


@pytest.mark.parametrize("logout", ["DEL session", "UNLINK session", "PEXPIRE session -1"])
def test_a_later_logout_beats_an_earlier_renewal(pair, logout):
    a, b = pair
    run(a, "HSET session user 7; EXPIRE session 100")
    with partition(pair):
        run(a, "EXPIRE session 9000; HSET session page home")
        run(b, logout)
    assert settled(pair) == {}


def test_a_renewal_after_a_logout_elsewhere_does_not_log_back_in(pair):
    a, b = pair
    run(a, "HSET session user 7; EXPIRE session 100")
    with partition(pair):
        run(b, "DEL session")
        run(a, "EXPIRE session 9000")
    assert settled(pair) == {}


def test_the_later_deadline_wins_even_if_it_is_shorter(pair):
    a, b = pair
    run(a, "SET key v")
    deadline = now_ms(a) + HOUR_MS
    with partition(pair):
        run(a, f"PEXPIREAT key {deadline + 5}")
        run(b, f"PEXPIREAT key {deadline}")
    assert settled(pair) == {"key": "v"}
    assert [site.client().pexpiretime("key") for site in pair] == [deadline, deadline]


@pytest.mark.parametrize("delay", [0, 0.06])
def test_a_fixed_window_counter_always_ends_with_a_deadline(new_pair, delay):
    a, b = group = new_pair()
    group.delay(a, b, delay)
    count = "if redis.call('incr', KEYS[1]) == 1 then redis.call('pexpire', KEYS[1], 100) end"
    clients, began = [a.client(), b.client()], time.monotonic()

    def counted():
        elapsed = time.monotonic() - began
        # The counters stop one by one, each at another point of its window.
        for n in range(int(elapsed * 10), 25):
            for client in clients:
                client.eval(count, 1, f"hits:{n}")
        return elapsed > 2.5

    wait_until(counted)
    group.barrier()
    with contextlib.suppress(TimeoutError):  # the next line shows what is left
        wait_until(lambda: not dump(a) and not dump(b), PATIENCE)
    assert (dump(a), dump(b)) == ({}, {})
    assert settled(group) == {}


def test_an_increment_that_arrives_after_its_window_leaves_no_counter_behind(pair):
    a, b = pair
    run(a, "INCR hits; PEXPIRE hits 2000")
    with partition(pair):
        assert run(b, "INCR hits") == [2]
        wait_gone(a, "hits")
        wait_gone(b, "hits")
    assert settled(pair) == {}


def test_field_deadlines_replicate_and_end_only_their_fields(pair):
    a, b = pair
    require("HPEXPIRE", a, b)
    deadline = now_ms(a) + HOUR_MS
    run(a, f"HSET h brief 1 long 2 kept 3; HPEXPIREAT h {deadline} FIELDS 2 long kept")
    run(a, "HPERSIST h FIELDS 1 kept; HPEXPIRE h 300 FIELDS 1 brief")
    wait_until(lambda: not a.redis.admin.hexists("h", "brief") and a.redis.admin.hlen("h") == 2)
    assert settled(pair) == {"h": {"long": ("2", deadline), "kept": "3"}}


def test_a_field_renewed_at_one_site_survives_its_expiry_at_the_other(pair):
    a, b = pair
    require("HPEXPIRE", a, b)
    deadline = now_ms(a) + HOUR_MS
    run(a, "HSET h renewed 1 again 2 nobody 3 other 4; HPEXPIRE h 3000 FIELDS 3 renewed again nobody")
    with partition(pair):
        assert run(b, f"HPEXPIREAT h {deadline} FIELDS 1 renewed; HSET h again new") == [[1], 0]
        wait_until(lambda: a.redis.admin.hlen("h") == 1)
        run(a, "SET stamped 1")
    assert settled(pair)["h"] == {"renewed": ("1", deadline), "again": "new", "other": "4"}


def test_the_later_write_to_a_field_wins_with_its_deadline(pair):
    a, b = pair
    require("HSETEX", a, b)
    deadline = now_ms(a) + HOUR_MS
    with partition(pair):
        run(a, f"HSETEX h PXAT {deadline} FIELDS 3 x a y a onlya a")
        run(b, f"HSETEX h PXAT {deadline + 1} FIELDS 1 x b; HSET h y b")
    assert settled(pair) == {"h": {"x": ("b", deadline + 1), "y": "b", "onlya": ("a", deadline)}}


def fill(group, site, prefix, count):
    """In steps, because Redis counts what its replicas have yet to read against the memory limit."""
    pipe = site.client().pipeline(transaction=False)
    for n in range(count):
        pipe.set(f"{prefix}{n}", KILOBYTE)
        if n % 200 == 199:
            pipe.wait(1, PATIENCE * 1000).execute()
    pipe.execute()


def cache(policy):
    return "--maxmemory", "6mb", "--maxmemory-policy", policy, "--repl-backlog-size", "1mb"


@pytest.mark.parametrize("policy", ["allkeys-lru", "allkeys-random"])
def test_caches_at_their_memory_limit_keep_replicating(new_pair, policy):
    a, b = group = new_pair(a=cache(policy), b=cache(policy))
    for site in group:
        fill(group, site, site.name, 8000)
    # The site that fills first makes room at the other too.
    assert sum(site.redis.admin.info("stats")["evicted_keys"] for site in group) > 8000
    assert 500 < len(settled(group)) < 8000
    for site in group:
        site.redis.admin.config_set("maxmemory", "20mb")
    run(a, "INCR n")
    run(b, "INCR n")
    assert settled(group)["n"] == "2"


def test_a_volatile_peer_evicts_only_keys_with_a_deadline(new_pair):
    a, b = group = new_pair(
        a=cache("allkeys-random"), b=("--maxmemory", "1gb", "--maxmemory-policy", "volatile-lru")
    )
    run(b, ";".join(f"SET kept{n} 1; SET brief{n} 1 EX 9000" for n in range(200)))
    group.wait_equal()
    fill(group, a, "a", 8000)
    a.redis.admin.config_set("maxmemory", "20mb")
    group.barrier(PATIENCE)
    group.barrier(PATIENCE)

    def named(site, prefix):
        return set(site.redis.admin.keys(f"{prefix}*"))

    assert len(named(a, "kept")) < len(named(b, "kept")) == 200
    assert len(named(b, "brief")) < 200
    assert named(a, "brief") == named(b, "brief")


def test_evictions_do_not_reach_a_peer_that_never_evicts(new_pair):
    a, b = group = new_pair(a=cache("allkeys-lru"))
    fill(group, b, "b", 1000)
    fill(group, a, "a", 8000)
    assert a.redis.admin.info("stats")["evicted_keys"] > 2000
    a.redis.admin.config_set("maxmemory", "20mb")
    group.barrier(PATIENCE)
    group.barrier(PATIENCE)
    kept = {key for key in values(dump(b)) if not key.startswith("barrier:")}
    assert len(kept) == 9000
