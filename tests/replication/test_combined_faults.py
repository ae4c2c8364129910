"""The smallest forms of what the soak has found."""

import re
import resource
import sys

import pytest
from cluster_kit import counting
from redis.crc import key_slot

from rreplay.backlog import BacklogReader
from rreplay.backlog.conflicts import ConflictLog
from rreplay.core.frames import unpack_part
from rreplay.lab import wait_until


def stamped(site, *commands):
    with site.client(single_connection_client=True) as client:
        for command in commands:
            client.execute_command(*command.split())
        assert client.wait(1, 30_000) == 1


def shipped(site, key):
    """The sequence number and name of each command on the key in the site's own frames."""
    reader = BacklogReader(site.agent.data_dir / "rings")
    frames = [
        e.frame for origin in reader.origins() if origin.startswith(f"{site}/") for e in reader.scan(origin)
    ]
    runs = [(frame.seq, run) for frame in frames for part in frame.parts for _, run in unpack_part(part)]
    return [(seq, command[0]) for seq, run in runs for command in run if command[1] == key]


@pytest.mark.parametrize(("write", "delete"), [("SET k", "DEL k"), ("HSET k f", "HDEL k f")])
def test_a_delete_made_while_no_agent_ran_and_other_keys_expired_beats_an_earlier_write(
    new_pair, write, delete
):
    a, b = group = new_pair()
    stamped(a, f"{write} old")
    group.barrier()
    group.cut(a, b)
    stamped(b, f"{write} earlier")
    a.agent.kill()
    a.client().execute_command(*delete.split())
    a.client().set("brief", 1, px=1)
    wait_until(lambda: not a.client().exists("brief"))
    a.agent.start()
    group.heal()
    assert group.wait_equal() == {}


def test_a_renewal_that_arrives_with_its_expired_set_needs_no_snapshot(new_pair):
    a, b = group = new_pair()
    group.cut(a, b)
    stamped(a, "SET session kept PX 900", "PEXPIRE session 3600000", "SET brief 1 PX 900")
    wait_until(lambda: not a.client().exists("brief"))
    group.heal()
    assert group.wait_equal()[0, b"session"].value == b"kept"
    assert b"@snap" not in {name for site in group for _, name in shipped(site, b"session")}


def test_an_agent_that_starts_with_a_damaged_frame_in_its_window_loses_no_job(lab):
    a, b, c = group = lab.sites("a", "b", "c")
    stamped(a, "RPUSH jobs 1 2 3")
    group.barrier()
    group.isolate(c)  # so that nothing becomes stable
    group.cut(a, b)
    for site in (a, b):
        stamped(site, "LPOP jobs")
    group.heal(a, b)
    before = group.wait_equal(sites=[a, b])[0, b"jobs"].value
    stamped(a, "RPUSH jobs damaged")
    stamped(a, "RPUSH jobs last")
    group.wait_equal(sites=[a, b])
    seq = [seq for seq, name in shipped(a, b"jobs") if name == b"RPUSH"][-2]
    a.agent.stop()
    [segment] = a.agent.data_dir.glob("rings/a%2F*/*.seg")
    reader, data = BacklogReader(a.agent.data_dir / "rings"), bytearray(segment.read_bytes())
    [origin] = [origin for origin in reader.origins() if origin.startswith("a/")]
    data[reader.offset_after(origin, seq)] ^= 0xFF  # the file's header puts this near the frame's end
    segment.write_bytes(data)
    a.agent.start()
    group.wait_equal(sites=[a, b])
    group.heal()
    assert group.wait_equal()[0, b"jobs"].value == [*before, b"damaged", b"last"]
    assert "is damaged on disk" in a.agent.log()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux sets the limits of another process")
def test_an_agent_outlives_a_conflict_on_a_full_disk(lab):
    a, b, c = group = lab.sites("a", "b", "c")
    group.barrier()
    group.isolate(c)  # so that the conflict stays in the window
    group.cut(a, b)
    for site in (b, a):
        stamped(site, f"SET k {site}")
    group.heal(a, b)
    group.wait_equal(sites=[a, b])
    limits = resource.prlimit(b.agent.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(b.agent.pid, resource.RLIMIT_FSIZE, (0, limits[1]))
    attached = b.client().info()["sync_partial_ok"]
    b.client().client_kill_filter(_type="replica")  # a new term must write its window again
    b.agent.wait_for(lambda: b.client().info()["sync_partial_ok"] > attached + 2, 30, "to keep trying")
    resource.prlimit(b.agent.pid, resource.RLIMIT_FSIZE, limits)
    group.heal()
    assert group.wait_equal()[0, b"k"].value == b"a"


def test_a_refill_from_a_cluster_misses_no_key_of_a_moving_slot(lab):
    a, b = group = lab.sites("a", "b", redis={"a": lab.cluster(2)})
    (source, target), slot = a.masters(), key_slot(b"b")
    a.client().mset({"{b}moved": 1, "{b}stays": 1})
    group.barrier()
    target.admin.execute_command("CLUSTER SETSLOT", slot, "IMPORTING", a.redis.node_id(source))
    source.admin.execute_command("CLUSTER SETSLOT", slot, "MIGRATING", a.redis.node_id(target))
    source.admin.migrate("127.0.0.1", target.port, ["{b}moved"], 0, 30_000)
    logged = len(b.agent.log())
    b.client().flushall()
    wait_until(lambda: re.search("took|tried again|needs a full sync", b.agent.log()[logged:]))
    a.redis.move_slots([slot], target)
    assert group.wait_equal().keys() == {(0, b"{b}moved"), (0, b"{b}stays")}


def test_a_holder_that_wakes_at_a_replaced_master_ships_no_write_again(lab):
    servers = lab.sentinel()
    a, b = group = lab.sites("a", "b", redis={"a": servers})
    standby, old, [replica] = a.add_agent(), servers.master(), servers.replicas()
    group.barrier()
    # The pause begins with the write, so its seal runs only at the old master, and after the failover.
    old.admin.pipeline().incr("count").execute_command("CLIENT", "PAUSE", 60_000, "WRITE").execute()
    wait_until(lambda: replica.admin.get("count") and old.admin.info("clients")["blocked_clients"])
    a.agent.freeze()
    servers.failover()
    standby.wait_for(lambda: b.client().get("count"), 60, "to ship the write from the new master")
    old.admin.client_unpause()
    a.agent.thaw()
    wait_until(lambda: a.agent.status()["shards"][0]["state"] == "standby")
    assert group.wait_equal()[0, b"count"].value == b"1"


def test_a_refused_write_is_logged_and_fetched_after_a_crash_and_a_move_of_its_slot(lab):
    a, b = group = lab.sites("a", "b", redis={"b": lab.cluster(2)}, start=False)
    (b.agent.directory / "sitecustomize.py").write_text(
        "import os, rreplay.backlog.conflicts as c; c.ConflictLog.add = lambda *_: os._exit(1)"
    )
    a.agent.start(wait=False)
    b.agent.start(env={"PYTHONPATH": str(b.agent.directory)})
    a.client().sadd("{a}source", 1)
    group.barrier()
    a.client().sunionstore("{b}union", "{a}source")
    assert b.agent.wait_exit() == 1
    b.redis.move_slots([key_slot(b"b")], b.masters()[1])
    b.agent.start()
    assert group.wait_equal()[0, b"{b}union"].value == {b"1"}
    assert [(r.reason, r.key) for r in ConflictLog(b.agent.data_dir).read()] == [("refused", b"{b}union")]


@pytest.mark.parametrize("flushed", [0, 1])
def test_a_flush_of_one_end_of_a_moving_slot_takes_the_same_keys_at_a_peer(lab, flushed):
    a, b = group = lab.sites("a", "b", redis={"a": lab.cluster(2)})
    (source, target), slot, keys = a.masters(), key_slot(b"b"), [b"{b}stays", b"{b}moved"]
    a.client().mset(dict.fromkeys(keys, 1))
    group.barrier()
    target.admin.execute_command("CLUSTER SETSLOT", slot, "IMPORTING", a.redis.node_id(source))
    source.admin.execute_command("CLUSTER SETSLOT", slot, "MIGRATING", a.redis.node_id(target))
    source.admin.migrate("127.0.0.1", target.port, keys[1:], 0, 30_000)
    b.client().set("{f}last", 1)  # the source's, so it parks the slot
    wait_until(lambda: "now has 8191 slots" in a.agent.log())
    after = ("{f}after", "{a}after")[flushed]
    (source, target)[flushed].admin.flushdb()
    for _ in range(2):  # the seal of the second write has what the agent made of the flush
        count = a.client().incr(after)
        wait_until(lambda count=count: b.client().get(after) == b"%d" % count)
    a.redis.move_slots([slot], target)
    wait_until(lambda: not b.client().exists(keys[flushed]))
    assert (0, keys[1 - flushed]) in group.wait_equal()


def test_counters_stay_exact_when_a_takeover_overflows_the_backlog(lab):
    a, _ = group = lab.sites("a", "b", redis={"a": lab.redis("--repl-backlog-size", "16kb")})
    standby = a.add_agent()
    with counting(group) as counters:
        a.agent.kill()
        counters.wait_for_more(500)
        standby.wait_for(lambda: "and shipped" in standby.log(), 60, "to end its full sync")
    counters.check(syncs=True)
