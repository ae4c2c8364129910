import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import redis

from rreplay.config import load_config
from rreplay.errors import UserError
from rreplay.lab import Lab, differences, dump, wait_until


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_a_server_restarts_on_its_port_and_leaves_nothing_behind():
    with Lab() as lab:
        server = lab.redis("--repl-backlog-size", "32kb", password="p@ss /%word")
        assert server.client().config_get("repl-backlog-size") == {"repl-backlog-size": "32768"}
        server.client().set("k", 1)
        server.kill()
        server.start()
        assert redis.Redis.from_url(server.url).dbsize() == 0
        impatient = server.client(socket_timeout=0.1)
        server.freeze()
        with pytest.raises(redis.TimeoutError):
            impatient.ping()
    assert not listening(server.port)
    assert not lab.dir.exists()


def test_servers_end_when_their_lab_is_killed():
    code = "from rreplay.lab import Lab; lab = Lab(); print(lab.redis().port, lab.dir, flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        port, folder = child.stdout.readline().decode().split()
        assert listening(int(port))
        child.kill()
    wait_until(lambda: not listening(int(port)) and not Path(folder).exists())


def test_a_server_that_cannot_start_says_why(lab):
    with pytest.raises(ChildProcessError, match="no-such-option"):
        lab.redis("--no-such-option", "1")
    with pytest.raises(UserError, match="found no absent-server"):
        lab.redis(binary="absent-server")


def test_dump_reads_every_type_and_database_but_not_the_agents_keys(lab):
    server = lab.redis()
    client = server.client()
    client.set("__rreplay:x", 1)
    client.set(b"\xff s", b"", pxat=4_000_000_000_000)
    client.rpush("l", "b", "a")
    client.sadd("s", "a")
    client.zadd("z", {"m": 0.1})
    client.xadd("x", {"f": "v"}, id="1-1")
    client.xgroup_create("x", "g", 0)
    client.xreadgroup("g", "c", {"x": ">"})
    server.client(3).hset("h", "f", "v")
    groups = {b"g": {"last_delivered": b"1-1", "pending": [b"1-1"]}}
    assert dump(server) == {
        (0, b"\xff s"): ("string", b"", 4_000_000_000_000),
        (0, b"l"): ("list", [b"b", b"a"], None),
        (0, b"s"): ("set", {b"a"}, None),
        (0, b"z"): ("zset", {b"m": 0.1}, None),
        (0, b"x"): ("stream", {"entries": [(b"1-1", [b"f", b"v"])], "groups": groups}, None),
        (3, b"h"): ("hash", {b"f": b"v"}, None),
    }


def test_dump_reads_field_deadlines(lab):
    server = lab.redis()
    if server.admin.execute_command("COMMAND INFO", "HPEXPIREAT") == [None]:
        pytest.skip("this server has no hash-field deadlines")
    server.admin.hset("h", mapping={"a": 1, "b": 2})
    server.admin.hpexpireat("h", 4_000_000_000_000, "b")
    assert dump(server)[0, b"h"].value == {b"a": b"1", b"b": (b"2", 4_000_000_000_000)}


def test_hyperloglogs_compare_by_registers(lab):
    sparse, dense = lab.redis(), lab.redis("--hll-sparse-max-bytes", 0)
    for server in (sparse, dense):
        server.admin.pfadd("h", *range(300))
    dense.admin.pfcount("h")
    assert sparse.admin.strlen("h") < dense.admin.strlen("h")
    assert dump(sparse) == dump(dense)
    dense.admin.pfadd("h", *range(400))
    assert differences({"a": dump(sparse), "b": dump(dense)}).startswith("1 keys differ\ndb 0, key b'h'")


def test_a_cluster_keeps_its_data_through_failover_and_resharding(lab):
    cluster = lab.cluster(3, replicas=1)
    client = cluster.client()
    for number in range(100):
        client.set(f"k{number}", number)
    before = dump(cluster)
    assert len(before) == 100
    promoted = cluster.failover(cluster.master_of("k1"))
    assert cluster.master_of("k1") is promoted
    cluster.wait_settled()
    target = next(master for master in cluster.masters() if master is not promoted)
    cluster.move_slots([client.keyslot("k1")], target)
    assert target.admin.get("k1") == b"1"
    assert dump(cluster) == before


def test_a_sentinel_group_promotes_its_replica(lab):
    group = lab.sentinel(password="secret word")
    client = group.client()
    client.set("k", 1)
    [replica] = group.replicas()
    wait_until(lambda: replica.admin.get("k"))
    assert group.failover() is replica
    assert group.client().incr("k") == 2
    assert replica.admin.get("k") == b"2"


def test_configs_follow_the_links_and_settings(lab):
    group = lab.sites(
        "a",
        "b",
        "c",
        links=[("a", "b"), ("c", "b")],
        settings={"backlog_size": "4mb"},
        site_settings={"b": {"peers": {"c": {"direction": "send"}}}},
        cuttable=False,
        start=False,
    )
    standby = group["c"].add_agent(start=False)
    a, b, c = (load_config(site.agent.config_path) for site in group)
    assert (set(a.peers), set(b.peers), set(c.peers)) == ({"b"}, {"a", "c"}, {"b"})
    assert b.peers["c"].addresses == (c.listen, load_config(standby.config_path).listen)
    assert (b.peers["c"].direction, a.backlog_size, a.warnings) == ("send", 4 << 20, ())


def test_sites_that_do_not_replicate_are_never_called_equal(lab):
    group = lab.sites("a", "b", start=False)
    with pytest.raises(AssertionError, match="a write at a to reach b"):
        group.wait_equal(0.1)
    group["a"].client().set("only-here", 1)
    with pytest.raises(AssertionError, match="only-here"):
        group.wait_equal(0.1, barrier=False)


@pytest.fixture
def link(lab):
    """Two sites without agents, and a way to dial from a to a socket that stands in for b's agent."""
    group = lab.sites("a", "b", start=False)
    [address] = load_config(group["a"].agent.config_path).peers["b"].addresses
    with socket.create_server(("127.0.0.1", group["b"].agent.port)) as listener:
        listener.settimeout(10)

        def dial():
            ends = socket.create_connection(address), listener.accept()[0]
            for end in ends:
                lab.host.cleanup.enter_context(end).settimeout(10)
            return ends

        yield group, dial


def test_a_cut_closes_connections_until_it_heals(link):
    group, dial = link
    near, far = dial()
    near.sendall(b"abc")
    assert far.recv(9) == b"abc"
    assert (group.bytes_carried("a", "b"), group.bytes_carried("b", "a")) == (3, 0)
    group.cut("b", "a")
    assert near.recv(9) == far.recv(9) == b""
    group.heal()
    near, far = dial()
    far.sendall(b"back")
    far.close()
    assert (near.recv(9), near.recv(9)) == (b"back", b"")


def test_a_one_way_cut_holds_bytes_in_silence(link):
    group, dial = link
    near, far = dial()
    group.cut("a", "b", one_way=True)
    near.sendall(b"held")
    far.sendall(b"passes")
    assert near.recv(9) == b"passes"
    assert group.bytes_carried("a", "b") == 0
    group.heal("a")
    assert far.recv(9) == b"held"


def test_a_delayed_byte_does_not_arrive_early(link):
    group, dial = link
    near, far = dial()
    group.delay("a", "b", 0.1)
    sent = time.monotonic()
    near.sendall(b"x")
    assert far.recv(1) == b"x"
    assert time.monotonic() - sent > 0.09
