import json
import shutil
import signal
from collections import Counter

from cluster_kit import counting, holders

from rreplay.lab import wait_until
from rreplay.store.own_keys import MAIN_KEY


def test_a_standby_goes_on_where_a_lost_agent_stopped(lab):
    a, _ = group = lab.sites("a", "b")
    standby = a.add_agent()
    with counting(group) as counters:
        a.agent.kill()
        shutil.rmtree(a.agent.data_dir)
        wait_until(lambda: "tailing" in standby.log())
        counters.wait_for_more()
    counters.check()
    assert "now has master" in group["b"].agent.log()


def test_an_agent_with_a_fresh_data_dir_gets_its_rings_back(lab):
    a, _ = group = lab.sites("a", "b")
    with counting(group) as counters:
        a.agent.kill()
        shutil.rmtree(a.agent.data_dir)
        a.agent.start()
        counters.wait_for_more()
    counters.check()


def test_a_frozen_agent_that_wakes_after_the_takeover_writes_nothing(lab):
    a, _ = group = lab.sites("a", "b")
    standby = a.add_agent()
    with counting(group) as counters:
        a.agent.signal(signal.SIGSTOP)
        wait_until(lambda: "tailing" in standby.log())
        counters.wait_for_more()
        a.agent.signal(signal.SIGCONT)
        wait_until(lambda: a.agent.status()["shards"][0]["state"] == "standby")
    counters.check()
    assert list(holders(a).values()) == [standby]
    assert a.agent.log().count("tailing") == 1


def test_an_agent_that_froze_with_a_batch_in_flight_stands_by(lab):
    a, b = group = lab.sites("a", "b")
    standby, [master] = a.add_agent(), a.masters()
    group.barrier()
    # The pause begins with the write, so the seal that follows it is held up.
    master.admin.pipeline().incr("count").execute_command("CLIENT", "PAUSE", 60_000, "WRITE").execute()
    wait_until(lambda: master.admin.info("clients")["blocked_clients"])
    a.agent.signal(signal.SIGSTOP)
    master.admin.client_unpause()
    wait_until(lambda: "tailing" in standby.log())
    a.agent.signal(signal.SIGCONT)
    wait_until(lambda: a.agent.status()["shards"][0]["state"] == "standby")
    group.wait_equal()
    assert b.client().get("count") == b"1"


def test_agents_share_the_shards_and_hand_them_over(lab):
    a, _ = group = lab.sites("a", "b", redis={"a": lab.cluster(4)})
    refused = a.agent.cli("handover")
    assert refused.returncode == 1
    assert "no other agent" in refused.stderr
    with counting(group) as counters:
        second = a.add_agent()
        wait_until(lambda: Counter(holders(a).values()) == {a.agent: 2, second: 2})
        assert len(json.loads(a.agent.cli("handover", "--json").stdout)["shards"]) == 2
        counters.wait_for_more(300)
        assert set(holders(a).values()) == {second}
    counters.check()


def test_a_holder_that_reaches_no_peer_yields(lab):
    a, b = group = lab.sites("a", "b", cuttable=False)
    standby = a.add_agent()
    with counting(group) as counters:
        # Neither side has an address for the link between b and the holder any more.
        for agent, gone in ((b.agent, a.agent), (a.agent, b.agent)):
            config = agent.config_path.read_text().replace(
                f"127.0.0.1:{gone.port}", f"127.0.0.1:{lab.port()}"
            )
            agent.config_path.write_text(config)
        a.agent.reload()
        b.agent.restart()
        wait_until(lambda: list(holders(a).values()) == [standby])
    counters.check()


def test_a_promotion_holds_until_no_agent_is_configured_read_only(lab):
    a, b = group = lab.sites("a", "b", site_settings={"a": {"read_only": True}})
    standby = a.add_agent()

    def read_only():
        return [agent["read_only"] for agent in a.agent.status()["topology"]["a"]["agents"].values()]

    def reload(agent):
        count = agent.log().count("reloaded")
        agent.reload()
        wait_until(lambda: agent.log().count("reloaded") > count)

    a.agent.ask("promote")
    wait_until(lambda: read_only() == [False, False])
    a.configure(read_only=None)
    reload(standby)
    standby.ask("wait", {"site": "b", "timeout_s": 20})  # a call to the holder, behind the reload's gossip
    a.client().set("kept", 1)
    wait_until(lambda: b.client().get("kept"))

    reload(a.agent)
    group.barrier()
    a.configure(read_only=True)
    reload(a.agent)
    wait_until(lambda: True in read_only())


def test_a_holder_fences_the_new_master_before_it_ships_the_old_ones_last_writes(lab):
    """A standby that has read the lease there would ship the same writes from the new master."""
    servers = lab.sentinel()
    a, b = group = lab.sites("a", "b", redis={"a": servers})
    master, [replica] = servers.master(), servers.replicas()
    group.wait_equal()
    a.agent.signal(signal.SIGSTOP)
    master.admin.incr("count")
    wait_until(lambda: replica.admin.get("count"))
    servers.kill_master()
    read_by_a_standby = replica.admin.hget(MAIN_KEY, "end")
    replica.admin.execute_command("ACL", "SETUSER", "default", "-hset")  # no seal can run
    a.agent.signal(signal.SIGCONT)
    wait_until(lambda: b.client().get("count"))
    assert replica.admin.hget(MAIN_KEY, "end") != read_by_a_standby
