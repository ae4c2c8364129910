import pytest

from benchmarks import measures, workloads
from benchmarks.check import require_equal
from benchmarks.load import encode, marker, send_all
from benchmarks.systems import Native, Shape


@pytest.mark.parametrize("change", ["HSET h f other", "PEXPIREAT h 4000000000001", "RENAME h g", "MOVE h 1"])
def test_the_check_after_a_run_notices_one_changed_key(lab, change):
    servers = [lab.redis(), lab.redis()]
    for server in servers:
        server.admin.hset("h", "f", "v")
        server.admin.pexpireat("h", 4_000_000_000_000)
    assert require_equal(servers, with_deadlines=True).keys == 1
    servers[1].admin.execute_command(*change.split())
    with pytest.raises(AssertionError, match="differ"):
        require_equal(servers, with_deadlines=True)


def test_a_refused_write_fails_the_run(lab):
    [load] = encode(workloads.strings, 100)
    with pytest.raises(RuntimeError, match="OOM"):
        send_all([(lab.redis("--maxmemory", 1), load, "marker:0")])


def test_a_load_split_over_shards_leaves_the_same_values_as_on_one_server(lab):
    expected = measures.throughput(Native(lab, Shape()), 0.003, workloads.mixed).digest
    cluster = lab.cluster(3)
    loads = zip(cluster.masters(), encode(workloads.mixed, 3000, shards=3), strict=True)
    send_all([(master, load, marker("marker", n, 3)) for n, (master, load) in enumerate(loads)])
    assert require_equal([cluster], with_deadlines=True).values == expected


def test_the_check_notices_a_withheld_key_that_arrived(lab):
    servers = [lab.redis(), lab.redis()]
    servers[0].admin.mset({"set:1": 1, "other": 1})
    servers[1].admin.set("other", 1)
    assert require_equal(servers, with_deadlines=True, withheld=b"set:").keys == 2
    servers[1].admin.set("set:1", 1)
    with pytest.raises(AssertionError, match="differs"):
        require_equal(servers, with_deadlines=True, withheld=b"set:")
