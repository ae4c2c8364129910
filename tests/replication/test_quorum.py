import threading

import pytest
import redis
from topology_kit import (
    PATIENCE,
    PATIENCE_MS,
    pass_writes,
    problems,
    refuse_writes,
    wait_problem,
    wait_value,
)

from rreplay.lab import wait_until

SHORT_MS = 700


def writer(site):
    return site.masters()[0].client(single_connection_client=True)


def test_wait_confirms_a_write_that_the_peer_can_read_and_times_out_while_cut(lab):
    a, b = group = lab.sites("a", "b", settings={"write_quorum": 2})
    group.delay(a, b, 0.005)
    client, peer = writer(a), b.client()
    for number in range(50):
        client.set("key", number)
        assert client.wait(1, PATIENCE_MS) == 1
        assert peer.get("key") == b"%d" % number

    group.cut(a, b)
    client.set("key", "cut")
    assert client.wait(1, SHORT_MS) == 0
    a.agent.restart()
    assert client.wait(1, SHORT_MS) == 0
    group.heal()
    assert client.wait(1, PATIENCE_MS) == 1
    assert peer.get("key") == b"cut"


def test_destroying_the_origin_loses_no_confirmed_write(lab):
    a, b, c = group = lab.sites(*"abc", settings={"write_quorum": 2})
    group.delay(a, b, 0.01)
    group.delay(a, c, 0.05)
    confirmed = []

    def write(name):
        client = writer(a)
        with pytest.raises(redis.ConnectionError):
            for number in range(10**6):
                client.set(key := f"{name}:{number}", 1)
                if client.wait(1, 2000):
                    confirmed.append(key)

    threads = [threading.Thread(target=write, args=[name]) for name in range(8)]
    for thread in threads:
        thread.start()
    wait_until(lambda: len(confirmed) > 300, PATIENCE, "confirmed writes")
    group.isolate(a)
    a.agent.kill()
    a.redis.kill()
    for thread in threads:
        thread.join()
    contents = group.wait_equal(sites=[b, c])
    assert [key for key in confirmed if (0, key.encode()) not in contents] == []


def test_a_confirmed_write_is_readable_at_every_shard_of_a_cluster(lab):
    a, b = lab.sites("a", "b", redis={"b": lab.cluster(3)}, settings={"write_quorum": 2})
    client, peer = writer(a), b.client()
    keys = [f"key:{number}" for number in range(20)]
    for number in range(10):
        client.mset(dict.fromkeys(keys, number))
        assert client.wait(1, PATIENCE_MS) == 1
        assert peer.mget_nonatomic(keys) == [b"%d" % number] * len(keys)
    paused = b.masters()[1].admin
    paused.client_pause(PATIENCE_MS, all=False)
    client.mset(dict.fromkeys(keys, "paused"))
    assert client.wait(1, SHORT_MS // 2) == 0
    paused.client_unpause()
    assert client.wait(1, PATIENCE_MS) == 1


@pytest.mark.parametrize(
    "narrowing",
    [
        {"settings": {"routes": [{"keys": "ac:*", "sites": ["a", "c"]}]}},
        {"site_settings": {"b": {"filter": {"exclude": ["ac:*"]}}}},
    ],
    ids=["route", "filter"],
)
def test_a_site_that_a_write_is_not_for_does_not_count(lab, narrowing):
    a, b, c = group = lab.sites(*"abc", **narrowing, start=False)
    a.configure(write_quorum=2)
    group.start()
    group.wait_equal()
    group.isolate(c)
    client = writer(a)
    client.set("everywhere", 1)
    assert client.wait(1, PATIENCE_MS) == 1
    client.set("ac:1", 1)
    pass_writes(a, b)
    assert client.wait(1, SHORT_MS) == 0
    group.heal()
    assert client.wait(1, PATIENCE_MS) == 1
    assert c.client().get("ac:1") == b"1"


def test_a_site_that_refused_a_write_counts_only_once_it_has_it(lab):
    a, b = lab.sites("a", "b", settings={"write_quorum": 2, "refusal_timeout": "1s"})
    pass_writes(a, b)
    refuse_writes(b, allowed="mark:*")
    client = writer(a)
    client.set("key", 1)
    pass_writes(a, b)
    assert client.wait(1, SHORT_MS) == 0
    wait_problem(b, "still refuses writes")
    assert client.wait(1, SHORT_MS) == 0
    wait_until(lambda: "refused a write" in a.agent.cli("wait", "--to", "b", "--timeout", "500ms").stderr)
    refuse_writes(b, allowed="*")
    assert client.wait(1, PATIENCE_MS) == 1
    assert b.client().get("key") == b"1"


def test_a_write_that_is_routed_to_an_unknown_site_is_not_confirmed(lab):
    routes = [{"keys": "ac:*", "sites": ["a", "c"]}]
    a, b = lab.sites("a", "b", settings={"write_quorum": 2, "routes": routes})
    client = writer(a)
    client.set("everywhere", 1)
    assert client.wait(1, PATIENCE_MS) == 1
    client.set("ac:1", 1)
    pass_writes(a, b)
    assert client.wait(1, SHORT_MS) == 0


def test_a_quorum_above_the_number_of_sites_is_reported_and_never_met(lab):
    a, b = group = lab.sites("a", "b", settings={"write_quorum": 3})
    client = writer(a)
    client.set("key", 1)
    wait_value([b], "key", b"1")
    assert client.wait(1, SHORT_MS) == 0
    wait_problem(a, "write_quorum is 3 but writes made here reach only")
    group.add_site("c")
    assert client.wait(1, PATIENCE_MS) == 1
    assert "write_quorum" not in problems(a)


def add_replica(lab, site):
    replica = lab.redis("--replicaof", "127.0.0.1", site.redis.port)
    replica.wait_following(site.redis)
    return replica


def test_with_a_real_replica_the_quorum_is_one_more(lab):
    a, b = group = lab.sites("a", "b", settings={"write_quorum": 2})
    add_replica(lab, a)
    group.cut(a, b)
    client = writer(a)
    client.set("key", 1)
    assert client.wait(1, PATIENCE_MS) == 1
    assert client.wait(2, SHORT_MS) == 1
    group.heal()
    assert client.wait(2, PATIENCE_MS) == 2


@pytest.mark.parametrize("holder", ["a", "b"], ids=["origin", "relay"])
def test_a_write_leaves_a_site_only_after_its_replica_has_it(lab, holder):
    a, _, c = group = lab.sites(*"abc", links=["ab", "bc"], start=False)
    site = group[holder]
    replica = add_replica(lab, site)
    site.configure(ship_after_replicas=1)
    group.start()
    for number in range(10):
        a.client().set("key", number)
        wait_value([c], "key", b"%d" % number)
        assert replica.admin.get("key") == b"%d" % number

    replica.freeze()
    a.client().set("key", "held")
    wait_value([site], "key", b"held")
    assert writer(c).blpop("never", 2) is None  # long enough for a peer to look for another path
    assert c.client().get("key") == b"9"
    replica.kill()
    wait_problem(site, "ship_after_replicas is 1 but Redis")
    assert c.client().get("key") == b"9"
    replica.start()
    wait_value([c], "key", b"held")
