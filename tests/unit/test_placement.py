import math

import pytest

from rreplay.agent.service.placement import cgroup_limits, default_count, place

GB = 1024**3


@pytest.mark.parametrize(
    ("shards", "cores", "memory_bytes", "count"),
    [
        (1, 64, 64 * GB, 1),
        (3, 64, 64 * GB, 1),
        (100, 2, 64 * GB, 1),
        (100, 0.5, 64 * GB, 1),
        (100, 8, 64 * GB, 4),
        (6, 16, 64 * GB, 3),
        (100, 16, GB, 2),
        (100, 64, 64 * GB, 8),
    ],
)
def test_the_default_number_of_processes(shards, cores, memory_bytes, count):
    assert default_count(shards, cores, memory_bytes) == count


def test_the_main_process_gets_the_fewest_shards():
    assert place(set("abcde"), {}, {}, 3) == {"a": 2, "b": 1, "c": 0, "d": 2, "e": 1}


def test_a_new_shard_moves_no_other():
    assert place(set("abcd"), {"b": 1, "c": 1, "d": 0}, {}, 2) == {"a": 0, "b": 1, "c": 1, "d": 0}


def test_a_restart_moves_shards_only_to_fit_another_number_of_processes():
    former = {"a": 0, "b": 0, "c": 1, "d": 1}
    assert place(set("abcd"), {}, former, 2) == former
    assert sorted(place(set("abcd"), {}, former, 4).values()) == [0, 1, 2, 3]
    assert place(set("abcd"), {}, former, 1) == dict.fromkeys("abcd", 0)


@pytest.mark.parametrize(
    ("groups", "files", "limits"),
    [
        (None, {}, (math.inf, math.inf)),
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, (math.inf, math.inf)),
        ("0::/", {"cpu.max": "250000 100000", "memory.max": "4096"}, (2.5, 4096)),
        ("0::/a/b", {"a/cpu.max": "100000 100000", "a/b/cpu.max": "400000 100000"}, (1, math.inf)),
        (
            "4:memory:/docker/1\n1:cpu,cpuacct:/docker/1",
            {
                "cpu,cpuacct/cpu.cfs_quota_us": "300000",
                "cpu,cpuacct/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": "8192",
            },
            (3, 8192),
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, (math.inf, math.inf)),
    ],
)
def test_control_groups_limit_cores_and_memory(tmp_path, groups, files, limits):
    paths = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (paths | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert cgroup_limits(tmp_path) == limits
