import threading

import pytest
from cluster_kit import counting

from rreplay.lab import wait_until


def test_three_shards_and_four_count_exactly(lab):
    group = lab.sites("a", "b", redis={"a": lab.cluster(3), "b": lab.cluster(4)})
    with counting(group) as counters:
        counters.wait_for_more(500)
    counters.check()
    shards = group["b"].agent.status()["shards"]
    assert {shard["master"] for shard in shards} == {f"127.0.0.1:{m.port}" for m in group["b"].masters()}
    assert all(shard["holder"] for shard in shards)


@pytest.fixture
def mixed(lab):
    return lab.sites("alone", "cluster", redis={"cluster": lab.cluster(3)})


def test_commands_across_slots_reach_a_cluster(mixed):
    alone, cluster = (site.client() for site in mixed)
    with counting(mixed) as counters:
        for n in range(20):
            alone.mset({f"m{n}:{part}": part for part in range(5)})
            alone.rpush(f"old{n}", "x", "y")
            alone.rename(f"old{n}", f"new{n}")
            alone.sadd(f"left{n}", 1, 2)
            alone.sadd(f"right{n}", 2, 3)
            alone.sunionstore(f"union{n}", f"left{n}", f"right{n}")
            alone.eval("for i = 1, 5 do redis.call('incrby', 'undeclared' .. i, i) end", 0)
    counters.check()
    for n in range(20):
        assert [cluster.get(f"m{n}:{part}") for part in range(5)] == [b"0", b"1", b"2", b"3", b"4"]
        assert (cluster.exists(f"old{n}"), cluster.lrange(f"new{n}", 0, -1)) == (0, [b"x", b"y"])
        assert cluster.smembers(f"union{n}") == {b"1", b"2", b"3"}
    assert [int(cluster.get(f"undeclared{i}")) for i in range(1, 6)] == [20, 40, 60, 80, 100]


def test_a_transaction_in_one_slot_is_never_seen_half_applied(mixed):
    alone, cluster = (site.client() for site in mixed)

    def transfer():
        for _ in range(1500):
            alone.pipeline().decr("{bank}from").incr("{bank}to").execute()

    writer = threading.Thread(target=transfer)
    writer.start()
    seen = set()

    def finished():
        for _ in range(50):
            seen.add(tuple(int(value or 0) for value in cluster.mget("{bank}from", "{bank}to")))
        return (-1500, 1500) in seen

    wait_until(finished)
    writer.join()
    assert len(seen) > 2
    assert {sum(pair) for pair in seen} == {0}


def test_a_write_to_database_three_is_refused_by_a_cluster_and_named(mixed):
    alone, cluster = mixed
    alone.client(3).mset({"a": 1, "b": 2})
    alone.client().set("after", 1)
    wait_until(lambda: cluster.client().get("after"))
    message = "2 writes to database 3 at site alone were refused"
    wait_until(lambda: any(message in line for line in cluster.agent.status()["problems"]))
    assert (cluster.agent.data_dir / "conflicts.jsonl").read_text().count('"db":3') == 2
    assert cluster.client().exists("a") == 0


def test_uncovered_slots_are_named_and_their_writes_wait(lab):
    servers = lab.cluster(2, args=["--cluster-require-full-coverage", "no"])
    owner = servers.master_of("key")
    for node in servers.nodes:
        node.admin.execute_command("CLUSTER DELSLOTS", 12539)
    alone, cluster = lab.sites("alone", "cluster", redis={"cluster": servers}, start=False)
    alone.agent.start(wait=False)
    cluster.agent.start(wait=False)
    wait_until(lambda: "no master serves slots 12539-12539" in cluster.agent.log())
    assert not cluster.agent.ready()
    alone.client().set("key", "kept")
    owner.admin.execute_command("CLUSTER ADDSLOTS", 12539)
    wait_until(lambda: owner.admin.get("key") == b"kept")


def test_a_second_site_on_one_redis_stops_and_says_why(lab):
    server = lab.redis()
    a, b = lab.sites("a", "b", redis={"a": server, "b": server}, start=False)
    a.agent.start(wait=False)
    wait_until(lambda: "tailing" in a.agent.log())
    b.agent.start(wait=False)
    wait_until(lambda: not b.agent.running)
    assert "belongs to site a" in b.agent.log()
    assert a.agent.running


def test_two_sites_with_one_name_are_told_so(lab):
    a, _ = lab.sites("a", "b")
    twin = a.add_agent(start=False)
    twin.config_path.write_text(twin.config_path.read_text().replace(a.redis.url, lab.redis().url))
    twin.start(wait=False)
    wait_until(lambda: "is also named site a but has another Redis" in twin.log())
