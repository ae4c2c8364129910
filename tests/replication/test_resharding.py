import itertools
import random
import shutil
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from importlib.resources import files

import pytest
import redis
from cluster_kit import UNKNOWN_NODE, counting, holders
from redis.crc import key_slot

from rreplay.core.slots import slot_tags
from rreplay.lab import wait_until


def keys_in(slots, prefix, count):
    return [f"{prefix}:{n}{{{slot_tags()[slots[n * len(slots) // count]].decode()}}}" for n in range(count)]


def counters_around(slots):
    return keys_in(slots, "moving", 150) + [f"counter:{number}" for number in range(50)]


def reshard(servers, source, target, slots):
    ends = "--cluster-from", servers.node_id(source), "--cluster-to", servers.node_id(target)
    command = [shutil.which("redis-cli") or "valkey-cli", "--cluster", "reshard", f"127.0.0.1:{source.port}"]
    subprocess.run(
        [*command, *ends, "--cluster-slots", str(slots), "--cluster-yes"], check=True, capture_output=True
    )


@contextmanager
def keeping_lists(site, slots):
    """Pushes and deletes, whose outcome shows any change of order and any DEL that was lost or made up."""
    client, stopping, chance = site.client(), threading.Event(), random.Random(1)
    model = {key: [] for key in keys_in(slots, f"list:{site}", 100)}
    idle = dict.fromkeys(keys_in(slots, f"idle:{site}", 500), b"kept")
    client.mset_nonatomic(idle)

    def send(*command):
        nonlocal client
        while True:
            try:
                return client.execute_command(*command)
            except UNKNOWN_NODE:  # the command was redirected, so it has not run
                client = site.client()

    def write():
        for number in itertools.count():
            if stopping.wait(0.001):
                return
            key = chance.choice(list(model))
            if chance.random() < 0.2:
                send("DEL", key)
                model[key] = []
            else:
                send("RPUSH", key, number)
                model[key].append(b"%d" % number)

    with ThreadPoolExecutor() as pool:
        writing = pool.submit(write)
        try:
            yield
        finally:
            stopping.set()
        writing.result()
    site.group.wait_equal(40)
    for other in site.group:
        reader = other.client()
        assert {key: reader.lrange(key, 0, -1) for key in model} == model
        assert {key: reader.get(key) for key in idle} == idle


def test_slots_move_at_both_sides_under_writes(lab):
    a, b = group = lab.sites("a", "b", redis={"a": lab.cluster(3), "b": lab.cluster(3)})
    slots = range(1500)
    with (
        keeping_lists(a, slots),
        counting(group, counters_around(slots)) as counters,
        ThreadPoolExecutor() as pool,
    ):
        list(pool.map(lambda site: reshard(site.redis, *site.masters()[:2], 1500), group))
    counters.check()
    assert b.redis.slot_owners()[1499] is not b.redis.slot_owners()[1500]


def test_writes_at_the_new_owner_wait_for_the_old_owners_delayed_stream(lab):
    a, _ = group = lab.sites("a", "b", redis={"a": lab.cluster(2)})
    a.add_agent()
    source, target = a.masters()
    wait_until(lambda: set(holders(a).values()) == set(a.agents))
    slow, slots = holders(a)[source], range(1500)
    with (
        keeping_lists(a, slots),
        counting(group, counters_around(slots)) as counters,
        ThreadPoolExecutor() as pool,
    ):
        moving = pool.submit(reshard, a.redis, source, target, 1500)
        while not moving.done():
            slow.signal(signal.SIGSTOP)
            counters.wait_for_more(100)
            slow.signal(signal.SIGCONT)
            counters.wait_for_more(30)
        moving.result()
    counters.check()


def test_an_agent_may_be_killed_while_slots_move(lab):
    a, _ = group = lab.sites("a", "b", redis={"a": lab.cluster(3)})
    (source, target, _), slots = a.masters(), range(1500)
    with (
        keeping_lists(a, slots),
        counting(group, counters_around(slots)) as counters,
        ThreadPoolExecutor() as pool,
    ):
        moving = pool.submit(reshard, a.redis, source, target, 1500)
        wait_until(lambda: a.redis.slot_owners()[400] is target, 60)
        a.agent.kill()
        counters.wait_for_more()
        a.agent.start(wait=False)
        moving.result()
    counters.check()


def test_a_delete_in_a_slot_that_is_half_moved_arrives(lab):
    a, b = group = lab.sites("a", "b", redis={"a": lab.cluster(2)})
    (source, target), slot, client = a.masters(), key_slot(b"b"), a.client()
    for name in ("moved", "moved too", "deleted", "made again", "stays"):
        client.set(f"{{b}}{name}", 5)
    target.admin.execute_command("CLUSTER SETSLOT", slot, "IMPORTING", a.redis.node_id(source))
    source.admin.execute_command("CLUSTER SETSLOT", slot, "MIGRATING", a.redis.node_id(target))
    source.admin.migrate("127.0.0.1", target.port, ["{b}moved", "{b}moved too"], 0, 30_000)
    client.delete("{b}deleted", "{b}made again")
    client.incr("{b}made again")
    b.client().incr("{b}moved")
    b.client().set("{f}elsewhere", 1)
    wait_until(lambda: b.client().get("{b}made again") == b"1" and client.get("{f}elsewhere"))
    a.redis.move_slots([slot], target)
    group.wait_equal()
    names = "moved", "moved too", "deleted", "made again", "stays"
    assert [b.client().get(f"{{b}}{name}") for name in names] == [b"6", b"5", None, b"1", b"5"]


def test_a_shard_is_added_and_removed_again(lab):
    a, _ = group = lab.sites("a", "b", redis={"a": lab.cluster(2)})
    first, slots = a.masters()[0], range(20)
    with keeping_lists(a, slots), counting(group, counters_around(slots)) as counters:
        added = a.redis.add_node()
        wait_until(lambda: len(a.agent.status()["shards"]) == 3)
        a.redis.move_slots(slots, added)
        group.barrier()
        a.redis.move_slots(slots, first)
    counters.check()
    wait_until(lambda: len(a.agent.status()["shards"]) == 2)


def test_a_shard_may_come_and_go_while_no_agent_runs(lab):
    a, _ = group = lab.sites("a", "b", redis={"a": lab.cluster(2)})
    first, slots = a.masters()[0], range(3)
    keys = keys_in(slots, "count", 6)
    added = None
    for round_ in range(3):
        a.agent.stop()
        if round_ == 1:
            a.redis.move_slots(slots, added := a.redis.add_node())
        for site, key in itertools.product(group, keys):
            site.client().incr(key)
        if round_ == 2:
            a.redis.move_slots(slots, first)
            wait_until(lambda node=added: not node.is_master() or not node.admin.dbsize())
        a.agent.start()
        group.wait_equal()
        assert [a.client().get(key) for key in keys] == [b"%d" % (2 * round_ + 2)] * 6


def test_slots_may_move_both_ways_while_no_agent_runs(lab):
    a, b = group = lab.sites("a", "b", redis={"a": lab.cluster(2)})
    tags, client = ["{b}", "{a}"], a.client()
    owners = [a.redis.master_of(tag) for tag in tags]
    assert owners[0] is not owners[1]
    group.barrier()
    a.agent.stop()
    for tag in tags:
        client.set(f"{tag}register", "old")
        client.set(f"{tag}session", "kept", px=2000)
    client.set("brief", 1, px=2000)
    for tag, owner in zip(tags, reversed(owners), strict=True):
        a.redis.move_slots([key_slot(tag.encode())], owner)
        owner.admin.set(f"{tag}register", "new")
        assert owner.admin.pexpire(f"{tag}session", 3_600_000)
    wait_until(lambda: not client.exists("brief"))
    a.agent.start()
    group.wait_equal()
    for tag in tags:
        assert [b.client().get(tag + name) for name in ("register", "session")] == [b"new", b"kept"]


def test_a_master_that_has_taken_a_slot_since_its_arrangement_runs_no_batch(lab):
    """The slot may have been away, with remote writes run on it, though the layout is the same again."""
    servers = lab.cluster(2)
    home, other = servers.masters()
    slots, call = f"0-{servers.slot_owners().index(other) - 1}", home.admin.execute_command
    fence = files("rreplay.store").joinpath("fence.lua").read_text() + "return 1"
    fenced = partial(call, "EVAL", fence, 0, *"123456", slots)
    before = call("CLUSTER INFO")["cluster_my_epoch"]
    assert fenced(before) == 1
    for target in (other, home):
        servers.move_slots([0], target)
        servers.wait_settled()
    with pytest.raises(redis.ResponseError, match="slots are moving"):
        fenced(before)
    assert fenced(call("CLUSTER INFO")["cluster_my_epoch"]) == 1


def test_slots_may_move_in_a_stream_that_overflowed(lab):
    a, b = group = lab.sites("a", "b", redis={"a": lab.cluster(2, args=["--repl-backlog-size", "16kb"])})
    slots, keys = range(3), keys_in(range(3), "count", 6)
    a.client().mset_nonatomic(dict.fromkeys([*keys_in(slots, "idle", 6), *keys], 1))
    group.wait_equal()
    a.agent.stop()
    for key in keys:
        a.client().incr(key)
    for tag in ("b", "a"):
        for _ in range(40):
            a.redis.master_of(tag).admin.set(f"{{{tag}}}filler", "x" * 5000)
    a.redis.move_slots(slots, a.masters()[1])
    a.client().incr(keys[0])
    a.agent.start()
    assert len(group.wait_equal()) == 14
    assert b.client().mget(keys) == [b"3"] + [b"2"] * 5
    assert "starts a full sync" in a.agent.log()


def test_a_shard_keeps_its_name_when_its_own_key_moves(lab):
    a, _ = group = lab.sites("a", "b", redis={"a": lab.cluster(2)})
    (source, target), slots = a.masters(), range(8172, 8192)
    assert key_slot(source.admin.keys("__rreplay:*")[0]) in slots
    names = {shard["master"]: shard["shard"] for shard in a.agent.status()["shards"]}
    with keeping_lists(a, slots), counting(group, counters_around(slots)) as counters:
        a.redis.move_slots(slots, target)
    counters.check()
    a.agent.restart()
    assert {shard["master"]: shard["shard"] for shard in a.agent.status()["shards"]} == names
    assert [len(master.admin.keys("__rreplay:*")) for master in a.masters()] == [1, 1]


def test_an_atomic_migration_ships_nothing_of_its_own(lab):
    servers = lab.cluster(3)
    source, target, _ = servers.masters()
    moves = {
        "cluster|migration": (target, "MIGRATION", "IMPORT", 4000, 5461),
        "cluster|migrateslots": (
            source,
            "MIGRATESLOTS",
            "SLOTSRANGE",
            4000,
            5461,
            "NODE",
            servers.node_id(target),
        ),
    }
    known = source.admin.command_list(pattern="cluster|migrat*")
    move = next((move for name, move in moves.items() if name.encode() in known), None)
    if move is None:
        pytest.skip("this server has no atomic slot migration")
    a, _ = group = lab.sites("a", "b", redis={"a": servers})
    slots = range(4000, 5462)
    with keeping_lists(a, slots), counting(group, counters_around(slots)) as counters:
        move[0].admin.execute_command("CLUSTER", *move[1:])
        wait_until(lambda: servers.slot_owners()[4000] is target, ignore=(redis.RedisError,))
    counters.check()


def test_a_key_that_left_with_a_slot_that_came_back_without_it_is_not_deleted(lab):
    servers = lab.cluster(3)
    a, b = group = lab.sites("a", "b", redis={"a": servers})
    home = servers.master_of("{q}jobs")
    away = next(master for master in servers.masters() if master is not home)
    home.admin.rpush("{q}jobs", "taken")
    home.admin.set("{q}deleted", 1)
    group.wait_equal()
    a.agent.kill()
    b.client().rpush("{q}jobs", "from b")
    home.admin.delete("{q}deleted")
    servers.move_slots([key_slot(b"q")], away)
    assert away.admin.lpop("{q}jobs") == b"taken"
    servers.wait_settled()
    servers.move_slots([key_slot(b"q")], home)
    home.admin.rpush("{q}jobs", "from a")
    a.agent.start()
    group.barrier()
    assert group.wait_equal().keys() == {(0, b"{q}jobs")}
    assert sorted(b.client().lrange("{q}jobs", 0, -1)) == [b"from a", b"from b"]
