import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from cluster_kit import counting

from rreplay.lab import wait_until

QUICK = ["--cluster-node-timeout", 1500]


def deployment(lab, kind):
    return lab.cluster(3, 1, QUICK) if kind == "cluster" else lab.sentinel()


@pytest.mark.parametrize("kind", ["cluster", "sentinel"])
@pytest.mark.parametrize("how", ["failover", "kill_master"])
@pytest.mark.parametrize("where", ["a", "ab"])
def test_counters_stay_exact_through_a_change_of_master(lab, kind, how, where):
    """Both sites write, so the one that fails over is a source and a destination."""
    redis = {name: deployment(lab, kind) for name in where}
    group = lab.sites("a", "b", redis=redis)
    with counting(group) as counters, ThreadPoolExecutor() as pool:
        promoted = list(pool.map(lambda servers: getattr(servers, how)(), redis.values()))
        counters.wait_for_more(200)
    counters.check(may_lose=how == "kill_master")
    assert f"now has master 127.0.0.1:{promoted[0].port}" in group["b"].agent.log()


def cut_off(replica, master):
    """The replica stays behind, since its master no longer lets it in."""
    replica.admin.config_set("masterauth", "wrong")
    replica.admin.config_set("masteruser", "nobody")
    replica.admin.execute_command("CLIENT", "KILL", "TYPE", "master")
    wait_until(lambda: not replica.follows(master))


@pytest.mark.parametrize("kind", ["cluster", "sentinel"])
def test_the_tail_that_a_lagging_replica_missed_comes_back(lab, kind):
    servers = deployment(lab, kind)
    a, b = group = lab.sites("a", "b", redis={"a": servers})
    master = servers.masters()[0]
    replica = (servers.replicas(master) if kind == "cluster" else servers.replicas())[0]
    with counting(group) as counters:
        wait_until(lambda: replica.admin.keys("__rreplay*"))  # one that has no seal is refilled instead
        cut_off(replica, master)
        counters.wait_for_more(300)
        a.client().set("{b}missed", "yes")
        wait_until(lambda: b.client().get("{b}missed"))
        assert servers.kill_master() is replica
    counters.check(may_lose=True)
    assert replica.admin.get("{b}missed") == b"yes"
    assert "lacks writes that this site has shipped" in a.agent.log()


def test_a_frame_that_the_replica_has_half_of_is_finished_once(lab):
    servers = lab.sentinel()
    a, b = group = lab.sites("a", "b", redis={"a": servers})
    master, [replica] = servers.master(), servers.replicas()
    group.barrier()
    a.agent.signal(signal.SIGSTOP)  # so that one seal closes both halves
    for round_ in ("kept", "missed"):
        for _ in range(10):
            master.admin.incr("count")
            master.admin.rpush("log", round_)
        master.admin.set(round_, 1)
        if round_ == "kept":
            wait_until(lambda: replica.admin.get("kept"))
            cut_off(replica, master)
    a.agent.signal(signal.SIGCONT)
    wait_until(lambda: b.client().get("missed"))
    servers.kill_master()
    group.wait_equal()
    assert replica.admin.get("count") == b"20"
    assert replica.admin.lrange("log", 0, -1) == [b"kept"] * 10 + [b"missed"] * 10


def test_writes_that_were_received_but_never_sealed_survive(lab):
    servers = lab.sentinel()
    _, b = group = lab.sites("a", "b", redis={"a": servers})
    master, [replica] = servers.master(), servers.replicas()
    group.barrier()
    master.admin.incr("count")
    wait_until(lambda: replica.admin.get("count"))
    cut_off(replica, master)
    # The pause begins with the writes, so no seal can follow them.
    master.admin.pipeline().incrby("count", 10).execute_command("CLIENT", "PAUSE", 60_000, "WRITE").execute()
    wait_until(lambda: master.admin.info("clients")["blocked_clients"])
    assert b.client().get("count") != b"11"
    servers.kill_master()
    group.wait_equal()
    assert [site.client().get("count") for site in group] == [b"11", b"11"]


def test_unsealed_writes_that_the_replica_has_are_shipped_once_by_a_worker_that_starts_over(lab):
    servers = deployment(lab, "cluster")
    a, b = group = lab.sites("a", "b", redis={"a": servers})
    master = servers.masters()[0]
    [replica] = servers.replicas(master)
    group.barrier()
    pipeline = master.admin.pipeline(transaction=False).execute_command("MULTI").incr("{b}count")
    pipeline.execute_command("CLIENT", "PAUSE", 60_000, "WRITE").execute_command("EXEC").execute()
    wait_until(lambda: master.admin.info("clients")["blocked_clients"])
    wait_until(lambda: replica.admin.keys("{b}count"))
    replica.admin.config_set("min-replicas-to-write", 9)  # it refuses the first seal after the failover
    assert servers.kill_master() is replica
    wait_until(lambda: b.client().get("{b}count") and "NOREPLICAS" in a.agent.log())
    replica.admin.config_set("min-replicas-to-write", 0)
    replica.admin.set("{b}after", 1)
    wait_until(lambda: b.client().get("{b}after"))
    group.wait_equal()
    assert [site.client().get("{b}count") for site in group] == [b"1", b"1"]


def test_the_pops_in_the_missed_half_of_a_frame_take_no_other_job(lab):
    servers = lab.sentinel()
    a, _ = group = lab.sites("a", "b", redis={"a": servers})
    master, [replica] = servers.master(), servers.replicas()
    group.barrier()
    a.agent.signal(signal.SIGSTOP)  # so that one seal closes both halves
    master.admin.rpush("jobs", "first")
    master.admin.lpop("jobs")
    master.admin.set("kept", 1)
    wait_until(lambda: replica.admin.get("kept"))
    cut_off(replica, master)
    master.admin.rpush("jobs", "second")
    master.admin.lpop("jobs")
    master.admin.set("missed", 1)
    a.agent.signal(signal.SIGCONT)
    wait_until(lambda: group["b"].client().get("missed"))
    a.agent.kill()
    servers.kill_master()
    replica.admin.rpush("jobs", "untaken")
    a.agent.start()
    wait_until(lambda: replica.admin.get("missed"))
    group.wait_equal()
    assert b"untaken" in replica.admin.lrange("jobs", 0, -1)


@pytest.mark.parametrize(("kind", "writers"), [("sentinel", "b"), ("cluster", "ab")])
def test_a_promoted_replica_that_never_got_a_seal_gets_every_write(lab, kind, writers):
    servers = deployment(lab, kind)
    master = servers.masters()[0]
    replica = (servers.replicas(master) if kind == "cluster" else servers.replicas())[0]
    cut_off(replica, master)
    a, b = group = lab.sites("a", "b", redis={"a": servers})
    for name in writers:
        group[name].client().incr("{b}count")
    wait_until(lambda: master.admin.get("{b}count") == b.client().get("{b}count") == b"%d" % len(writers))
    a.agent.signal(signal.SIGSTOP)
    assert servers.kill_master() is replica
    replica.admin.incr("{b}count")
    a.agent.signal(signal.SIGCONT)
    total = b"%d" % (len(writers) + 1)
    wait_until(lambda: replica.admin.get("{b}count") == b.client().get("{b}count") == total)
    assert len(group.wait_equal()) == 1


@pytest.mark.parametrize("missed", [False, True])
def test_a_flush_that_took_the_seal_just_before_a_failover_stands(lab, missed):
    servers = lab.sentinel()
    a, b = group = lab.sites("a", "b", redis={"a": servers})
    master, [replica] = servers.master(), servers.replicas()
    b.client().incr("flushed")
    group.wait_equal()
    wait_until(lambda: replica.admin.get("flushed"))
    a.agent.signal(signal.SIGSTOP)
    master.admin.flushdb()
    wait_until(lambda: not replica.admin.dbsize())
    cut_off(replica, master)
    if missed:
        a.agent.signal(signal.SIGCONT)
        wait_until(lambda: not b.client().exists("flushed"))
        b.client().incr("count")
        wait_until(lambda: master.admin.get("count"))
    servers.kill_master()
    a.agent.signal(signal.SIGCONT)
    wait_until(lambda: not b.client().exists("flushed"))
    b.client().incr("count")
    assert len(group.wait_equal()) == 1
    assert replica.admin.get("count") == b"%d" % (1 + missed)


def test_an_old_master_is_read_on_even_if_its_replica_never_got_a_seal(lab):
    servers = lab.sentinel()
    master, [replica] = servers.master(), servers.replicas()
    cut_off(replica, master)
    a, b = group = lab.sites("a", "b", redis={"a": servers})
    master.admin.incr("count")
    servers.failover()
    wait_until(lambda: a.agent.log().count("tailing") == 2)
    master.admin.incr("count")
    wait_until(lambda: replica.admin.get("count") == b.client().get("count") == b"2")
    assert len(group.wait_equal()) == 1


def test_another_sites_pops_take_no_job_that_the_kept_half_of_a_frame_pushed(lab):
    servers = lab.sentinel()
    a, b = group = lab.sites("a", "b", redis={"a": servers})
    master, [replica] = servers.master(), servers.replicas()
    b.client().rpush("jobs", "first")
    group.wait_equal()
    a.agent.signal(signal.SIGSTOP)  # so that one seal closes both halves, after b's writes
    master.admin.rpush("jobs", "kept")
    wait_until(lambda: replica.admin.llen("jobs") == 2)
    cut_off(replica, master)
    master.admin.set("missed", 1)
    captured = b.agent.metric("rreplay_commands_captured_total")
    b.client().pipeline().rpush("jobs", "second").lpop("jobs").lpop("jobs").execute()
    wait_until(lambda: b.agent.metric("rreplay_commands_captured_total") >= captured + 3)
    a.agent.signal(signal.SIGCONT)
    wait_until(lambda: b.client().get("missed"))
    servers.kill_master()
    group.wait_equal()
    assert replica.admin.lrange("jobs", 0, -1) == [b"kept"]
