"""What the soak has found where a Redis is lost beside another fault."""

import shutil

import pytest
from sync_kit import stamped, wait_syncs
from test_combined_faults import shipped
from test_failover import cut_off
from test_full_sync import SMALL_BACKLOG, overflow_backlog
from topology_kit import wait_stable

from rreplay.core.seals import decode_seal
from rreplay.lab import wait_until
from rreplay.lab.host import LOOPBACK
from rreplay.store.own_keys import MAIN_KEY


def start_with(agent, code):
    (agent.directory / "sitecustomize.py").write_text(code)
    agent.start(wait=False, env={"PYTHONPATH": str(agent.directory), "PYTHONDONTWRITEBYTECODE": "1"})


def lose_redis(site):
    site.redis.kill()
    site.redis.start()
    wait_until(lambda: site.redis.admin.hexists(MAIN_KEY, "seal"), 30)


def test_jobs_stay_popped_when_an_agent_dies_in_the_middle_of_a_refill(new_pair):
    a, b = group = new_pair(start=False)
    start_with(
        b.agent,
        "import os, rreplay.agent.sync.attempt as a; a.Attempt._adopt_position = lambda *_: os._exit(1)",
    )
    group.start()
    stamped(a, "RPUSH jobs old1 old2")
    group.barrier()
    group.cut(a, b)
    lose_redis(b)
    stamped(b, "RPUSH jobs popped own", "LPOP jobs")
    group.heal()
    assert b.agent.wait_exit() == 1
    assert b.client().lpop("jobs") == b"old1"
    stamped(a, "RPUSH jobs newer")
    b.agent.start()
    assert sorted(group.wait_equal()[0, b"jobs"].value) == [b"newer", b"old2", b"own"]


def test_jobs_stay_popped_through_a_refill_that_is_cut_short_again_and_again(new_pair):
    a, b = group = new_pair()
    stamped(a, "RPUSH jobs 0 1")
    group.barrier()
    group.cut(a, b)
    lose_redis(b)
    b.agent.stop()
    group.heal()
    for job, step in enumerate(["attempt.Attempt._adopt_position", "recovery.fetch", "recovery.fetch"]):
        die = f"sync.{step} = lambda *_: os._exit(1)"
        start_with(b.agent, f"import os, rreplay.agent.sync.recovery, rreplay.agent.sync as sync; {die}")
        assert b.agent.wait_exit() == 1
        assert b.client().pipeline().lpop("jobs").lpop("jobs").execute() == [
            b"%d" % (2 * job + n) for n in (0, 1)
        ]
        stamped(a, f"RPUSH jobs {2 * job + 2} {2 * job + 3}")
    b.agent.start()
    assert group.wait_equal()[0, b"jobs"].value == [b"6", b"7"]


def test_a_crash_before_the_seal_that_tells_of_a_flush_still_ends_in_a_refill(new_pair):
    a, b = group = new_pair()
    stamped(a, "SET kept 1")
    group.barrier()
    b.agent.stop()
    b.client().pipeline().flushall().set("after", 1).execute()
    start_with(
        b.agent, "import os, rreplay.agent.shard.term as t; t.Term._note_flush = lambda _: os._exit(1)"
    )
    assert b.agent.wait_exit() == 1
    b.agent.start()
    assert group.wait_equal().keys() == {(0, b"kept"), (0, b"after")}


def test_a_renewed_key_outlives_its_only_copy(new_pair):
    a, b = group = new_pair()
    stamped(a, "SET session kept PX 600000")
    group.barrier()
    wait_stable(a, b)
    group.cut(a, b)
    stamped(a, "PEXPIRE session 50")
    stamped(b, "PEXPIRE session 3600000")
    wait_until(lambda: not a.client().exists("session"))
    lose_redis(b)
    group.heal()
    wait_until(lambda: all(site.client().get("session") == b"kept" for site in group), 30)
    assert group.wait_equal()[0, b"session"].deadline


def test_a_renewal_that_came_too_late_is_replayed_after_a_restart_though_its_master_is_lost(new_pair):
    a, b = group = new_pair()
    a.agent.stop()
    start_with(a.agent, "import os, rreplay.core.keys.mend as m; m._replay = lambda *_: os._exit(1)")
    group.barrier()
    group.cut(a, b)
    stamped(b, "SET session kept PX 300", "PEXPIRE session 3600000", "SET brief 1 PX 300")
    wait_until(lambda: not b.client().exists("brief"))
    group.heal()
    assert a.agent.wait_exit() == 1
    lose_redis(b)
    a.agent.start()
    wait_until(lambda: all(site.client().get("session") == b"kept" for site in group), 30)


def test_a_set_that_arrives_after_its_deadline_needs_no_notice_from_its_lost_master(new_pair):
    a, b = group = new_pair()
    group.cut(a, b)
    stamped(b, "SET brief 1 PX 500", "SET clock 1")
    deadline_ms = b.client().pexpiretime("brief")
    lose_redis(b)
    wait_until(lambda: a.client().time()[0] * 1000 > deadline_ms)
    group.heal()
    wait_syncs(b, "refill")
    assert group.wait_equal().keys() == {(0, b"clock")}


def test_ended_origins_leave_the_seals_and_an_old_data_dir_runs_none_of_their_frames_again(
    new_pair, tmp_path
):
    a, b = group = new_pair(start=False, settings={"retention": "1s"})
    start_with(b.agent, "import rreplay.agent.shard.retiring as r; r.ENDED_MS = 0; r.FEWEST = 2")
    group.start()
    for losses in (1, 2):
        stamped(b, "INCR count")
        group.barrier()
        if losses == 1:
            shutil.copytree(
                a.agent.data_dir / "rings", tmp_path / "rings", ignore=shutil.ignore_patterns("*.new")
            )
        lose_redis(b)
        wait_syncs(b, "refill", losses)
    stamped(b, "INCR count")

    def origins(site):
        seal = decode_seal(site.redis.admin.hget(MAIN_KEY, "seal"))
        return [origin for origin in seal.applied if origin.startswith("b/")]

    wait_until(lambda: all(len(origins(site)) == 2 for site in group), 30)
    wait_until(lambda: len(list(a.agent.data_dir.glob("rings/b%2F*"))) == 1, 30)
    group.cut(a, b)
    a.agent.stop()
    shutil.rmtree(a.agent.data_dir / "rings")
    shutil.copytree(tmp_path / "rings", a.agent.data_dir / "rings")
    a.agent.start()
    stamped(a, "INCR count")
    group.heal()
    assert group.wait_equal()[0, b"count"].value == b"4"
    assert "full sync" not in a.agent.log()


@pytest.mark.parametrize("stays_up", [False, True])
def test_a_host_that_was_lost_with_its_master_brings_back_only_what_the_standby_did_not_ship(lab, stays_up):
    servers = lab.sentinel()
    a, b = group = lab.sites("a", "b", redis={"a": servers})
    standby, master, [replica] = a.add_agent(), servers.master(), servers.replicas()
    group.barrier()
    wait_until(lambda: any(a.agent.data_dir.glob("shards/*/seal")))
    wait_until(lambda: (a.agent.data_dir / "rings/mesh.state").read_bytes().count(b"\xa4node") == 3)
    standby.kill()
    group.cut(a, b)
    a.agent.freeze()  # so that one seal closes both writes
    master.admin.incr("count")
    wait_until(lambda: replica.admin.get("count"))
    cut_off(replica, master)
    master.admin.incrby("count", 10)
    a.agent.thaw()
    wait_until(lambda: shipped(a, b"count"))
    if stays_up:
        master.kill()
        wait_until(lambda: f"waiting for Redis at {LOOPBACK}:{master.port}" in a.agent.log())
    (a.agent.freeze if stays_up else a.agent.kill)()
    servers.kill_master()
    group.heal()
    standby.start()
    wait_until(lambda: b.client().get("count") == b"1")
    (a.agent.thaw if stays_up else a.agent.start)()
    wait_until(lambda: b.client().get("count") != b"1")
    assert group.wait_equal()[0, b"count"].value == b"11"


def test_a_standby_brings_back_no_deleted_key_from_a_replica_that_never_got_a_seal(lab):
    servers = lab.sentinel()
    master, [replica] = servers.master(), servers.replicas()
    master.admin.set("deleted", 1)
    wait_until(lambda: replica.admin.exists("deleted"))
    cut_off(replica, master)
    a, b = group = lab.sites("a", "b", redis={"a": servers})
    a.add_agent()
    group.wait_equal()
    b.client().delete("deleted")
    group.wait_equal()
    a.agent.kill()
    servers.kill_master()
    assert group.wait_equal() == {}


def test_a_push_that_no_agent_read_is_not_taken_for_a_job_that_another_site_popped(new_pair):
    a, b = group = new_pair(b=SMALL_BACKLOG)
    stamped(b, "RPUSH jobs both kept")
    group.barrier()
    b.agent.stop()
    b.client().pipeline().lpop("jobs").rpush("jobs", "unread").execute()
    overflow_backlog(b)
    stamped(a, "LPOP jobs")
    b.agent.start()
    wait_syncs(b, "resume")
    group.wait_equal()
    assert group.wait_equal()[0, b"jobs"].value == [b"kept", b"unread"]


def test_a_standby_that_lacks_the_holders_last_frames_lets_no_expiry_end_a_renewed_key(new_pair):
    a, b = group = new_pair()
    standby = a.add_agent()
    stamped(b, "SET session kept PX 600000")
    group.barrier()
    wait_stable(a, b)
    standby.stop()
    for ring in standby.data_dir.glob("rings/a%2F*"):  # as if the epoch had begun since
        shutil.rmtree(ring)
    group.cut(a, b)
    stamped(b, "PEXPIRE session 50")
    stamped(a, "PEXPIRE session 3600000")
    wait_until(lambda: not b.client().exists("session"))
    stamped(a, "SET before 1")
    stamped(a, "SET before 2")
    a.agent.kill()
    a.client().set("after", 1)
    standby.start(wait=False)
    wait_until(lambda: "remote writes wait" in standby.log(), 30)
    group.heal()
    a.agent.start(wait=False)
    wait_until(lambda: b.client().get("session") == b"kept", 30)
    assert group.wait_equal()[0, b"session"].value == b"kept"
