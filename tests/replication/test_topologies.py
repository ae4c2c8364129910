import os
import threading

from sites_kit import conflicts
from topology_kit import (
    FULL_SIZE,
    PATIENCE,
    command,
    one_way,
    pass_writes,
    reconfigure,
    stamped,
    unstable_frames,
    wait_problem,
    wait_stable,
    wait_value,
)

from rreplay.lab import wait_until


def count_together(sites, rounds, halfway):
    """Each site adds 50 a round. `halfway` runs while they count."""
    reached = threading.Barrier(len(sites) + 1)

    def count(client):
        for number in range(rounds):
            pipeline = client.pipeline(transaction=False)
            for _ in range(50):
                pipeline.incr("total")
            pipeline.execute()
            if number == rounds // 2:
                reached.wait(PATIENCE)

    threads = [threading.Thread(target=count, args=[site.client()]) for site in sites]
    for thread in threads:
        thread.start()
    reached.wait(PATIENCE * 4)
    halfway()
    for thread in threads:
        thread.join()
    return len(sites) * rounds * 50


def test_a_ring_with_a_tail_counts_exactly_through_a_cut_link_and_a_dead_relay(lab):
    a, b, c, d, e = group = lab.sites(*"abcde", links=["ab", "bc", "cd", "da", "de"])
    rounds = 2000 if FULL_SIZE else 60
    total = count_together(list(group), rounds, lambda: group.cut(a, d))
    assert group.wait_equal(120)[0, b"total"].value == b"%d" % total

    group.heal()
    rest = [a, c, d, e]
    total += count_together(rest, rounds, b.agent.kill)
    assert group.wait_equal(120, rest)[0, b"total"].value == b"%d" % total

    assert unstable_frames(e) > 0
    assert "nothing was changed" in c.agent.cli("forget", "b", input="n\n").stderr
    assert command(c, "forget", "b", "--yes")["configured_at"] == ["a", "c"]
    wait_stable(*rest)
    wait_value(rest, "total", b"%d" % total)


def test_each_site_of_a_full_mesh_receives_one_copy(lab):
    a, *others = group = lab.sites(*"abcde")
    group.wait_equal()
    before = {site: group.bytes_carried(target=site) for site in others}
    client, count, size = a.client(), 50_000 if FULL_SIZE else 5000, 2000
    for start in range(0, count, 100):
        client.mset({f"key:{n}": os.urandom(size) for n in range(start, start + 100)})
    pass_writes(a, *others)
    copies = [(group.bytes_carried(target=site) - before[site]) / (count * size) for site in others]
    print("copies received:", copies)
    assert all(1 <= received < 1.1 for received in copies), copies


def test_the_last_writes_of_a_dead_site_reach_the_peer_that_missed_them(lab):
    a, b, c = group = lab.sites(*"abc")
    group.wait_equal()
    group.isolate(c)
    for _ in range(200):
        a.client().incr("total")
    wait_value([b], "total", b"200")
    a.agent.kill()
    a.redis.kill()
    assert c.client().get("total") is None
    group.heal(b, c)
    assert group.wait_equal(sites=[b, c])[0, b"total"].value == b"200"


def test_forget_asks_about_a_running_site_and_refuses_an_unknown_one(lab):
    a, b = lab.sites("a", "b")
    pass_writes(a, b)
    assert command(a, "forget", "b", "--dry-run")["was_reachable"]
    assert "nothing was changed" in a.agent.cli("forget", "b", input="n\n").stderr
    pass_writes(a, b)
    result = a.agent.cli("forget", "nowhere")
    assert (result.returncode, result.stderr) == (
        1,
        "rreplay: 'nowhere' is not another site; name one of: b\n",
    )


def test_a_lost_routed_write_stops_holding_back_others_once_its_site_is_forgotten(lab):
    a, b, c = group = lab.sites(*"abc", settings={"routes": [{"keys": "ac:*", "sites": ["a", "c"]}]})
    group.wait_equal()
    group.cut(a, c)
    a.client().set("ac:1", 1)
    pass_writes(a, b)
    wait_problem(a, "may take no detour to site c")
    a.agent.kill()
    b.client().set("after", 1)
    command(b, "forget", "a", "--yes")
    wait_value([c], "after", b"1")
    assert (c.client().get("mark:a"), c.client().get("ac:1")) == (b"1", None)


def test_writes_go_one_way_and_become_stable_on_both_sides(lab):
    a, b, c = lab.sites(*"abc", links=["ab", "bc"], site_settings={"a": one_way("b")})
    for _ in range(3):
        for site in (a, b, c):
            stamped(site, "INCR", "total")
        wait_stable(a, b, c)
    wait_value([b, c], "total", b"9")
    assert a.client().get("total") == b"3"


def test_two_sites_that_never_hear_each_other_agree_downstream_on_the_later_write(lab):
    senders = {name: one_way("c") for name in "ab"}
    a, b, c = group = lab.sites(*"abc", links=["ac", "bc"], site_settings=senders)
    pass_writes(a, c)
    group.cut(a, c)
    stamped(a, "SET", "key", "earlier")
    stamped(b, "SET", "key", "later")
    wait_value([c], "key", b"later")
    assert unstable_frames(c) > 0
    group.heal()
    pass_writes(a, c)
    wait_stable(a, b, c)
    assert c.client().get("key") == b"later"


def test_a_key_that_expired_under_a_renewal_comes_again_down_a_one_way_link(lab):
    a, b = group = lab.sites("a", "b", site_settings={"a": one_way("b"), "b": {"read_only": True}})
    pass_writes(a, b)
    a.client().set("session", "kept", px=3000)
    wait_value([b], "session", b"kept")
    group.cut(a, b)
    assert a.client().persist("session")
    wait_value([b], "session", None)
    group.heal()
    wait_value([b], "session", b"kept")
    wait_stable(a, b)
    assert b.client().get("session") == b"kept"


def test_a_write_at_a_read_only_site_is_reported_and_stays_there(lab):
    a, b = lab.sites("a", "b", site_settings={"b": {"read_only": True}})
    pass_writes(a, b)
    stamped(b, "SET", "stray", 1)
    stamped(b, "DEL", "mark:a")
    wait_problem(b, "clients have written at the read-only site b")
    assert [(record["reason"], record["key"]) for record in conflicts(b)] == [
        ("read_only", "stray"),
        ("read_only", "mark:a"),
    ]
    wait_stable(a, b)
    assert a.client().mget("stray", "mark:a") == [None, b"1"]


def test_promote_collects_what_the_lost_writer_shipped_and_outlives_a_restart(lab):
    edges = {name: {"read_only": True} for name in "bc"}
    a, b, c = group = lab.sites(*"abc", site_settings=edges | {"a": one_way("b", "c")})
    pass_writes(a, b, c)
    group.isolate(b)
    a.client().incrby("total", 7)
    wait_value([c], "total", b"7")
    a.agent.kill()
    wait_until(lambda: not b.agent.metric("rreplay_peer_up"), PATIENCE, "the cut to be noticed")
    b.redis.admin.client_pause(1500, all=False)  # so that the frames are still to be applied
    group.heal(b, c)
    wait_until(lambda: b.agent.metric("rreplay_peer_up", peer="c"), PATIENCE, "the link to return")

    result = command(b, "promote")
    assert (result["asked"], result["unreachable"], result["no_path_to"]) == (["c"], ["a"], ["a"])
    assert b.client().incr("total") == 8
    wait_value([c], "total", b"8")
    assert "is a writer already" in b.agent.cli("promote").stderr

    b.agent.restart()
    pass_writes(b, c)
    reconfigure([b], read_only=False)
    b.agent.restart()
    b.configure(read_only=True)
    b.agent.restart()
    stamped(b, "SET", "stray", 1)
    wait_problem(b, "read-only site b")


def test_each_remote_write_adds_an_entry_to_a_capped_stream_that_stays_local(lab):
    a, b = group = lab.sites("a", "b", site_settings={"b": {"notifications": 5}})
    stream, client = "__rreplay:notifications", b.client()
    client.set("local", 1)
    began_us = a.redis.admin.time()[0] * 10**6
    a.client(3).set(b"odd\xff key", 1)
    [(_, [(_, entry)])] = client.xread({stream: 0}, block=PATIENCE * 1000)
    assert b.client(3).exists(b"odd\xff key")
    assert began_us <= int(entry.pop(b"timestamp")) <= began_us + PATIENCE * 10**6
    assert entry == {b"key": b"odd\xff key", b"db": b"3", b"origin": b"a"}

    for number in range(20):
        a.client().hset(f"key:{number}", "field", 1)
    wait_until(lambda: client.exists("key:19"), PATIENCE, "the last write")
    assert [entry[b"key"] for _, entry in client.xrange(stream)] == [b"key:%d" % n for n in range(15, 20)]
    a.client(3).flushdb()
    wait_until(lambda: not b.client(3).dbsize(), PATIENCE, "the flush")
    assert client.xrevrange(stream, count=1)[0][1][b"key"] == b"odd\xff key"
    group.wait_equal()
    assert not a.client().exists(stream)
