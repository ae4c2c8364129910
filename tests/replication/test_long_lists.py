from itertools import takewhile

import pytest
from sites_kit import partition, run, settled
from sync_kit import behind_the_stream


@pytest.mark.parametrize("stale", ["a", "b"])
def test_a_copy_with_many_taken_jobs_that_no_write_explains_drops_them(pair, stale):
    """As when the pops that a site skipped have left its history."""
    jobs = [str(number) for number in range(5000)]
    pair["a"].client().rpush("jobs", *jobs)
    with partition(pair):
        behind_the_stream(pair[stale], "LPUSH", "jobs", *(f"taken{number}" for number in range(78)))
        for site in pair:
            run(site, "RPOP jobs")
    assert settled(pair) == {"jobs": jobs[:-1]}


LONG = 60_000


def elements_read(site):
    """The most in one LRANGE of the list while it was long."""
    commands = [entry["command"].split() for entry in reversed(site.redis.admin.slowlog_get(-1))]
    while_long = takewhile(lambda command: [word.lower() for word in command] != [b"del", b"jobs"], commands)
    ranges = [command[2:] for command in while_long if command[:2] == [b"lrange", b"jobs"]]
    return max((int(last) % LONG - int(first) % LONG for first, last in ranges), default=0)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("LSET jobs 30000 x", "LPUSH jobs y", lambda jobs: ["y", *jobs[:30000], "x", *jobs[30001:]]),
        ("LSET jobs -30000 x", "LSET jobs 30000 y", lambda jobs: [*jobs[:30000], "y", *jobs[30001:]]),
        ("LREM jobs 1 30000", "RPUSH jobs y", lambda jobs: [*jobs[:30000], *jobs[30001:], "y"]),
        ("DEL jobs", "RPUSH jobs x y; RPOP jobs; LMOVE from jobs LEFT RIGHT", lambda _: ["x", "moved"]),
    ],
    ids=["lset-push", "lset-lset", "lrem-push", "del-move"],
)
def test_a_conflict_on_a_long_list_is_mended_without_reading_all_of_it(new_pair, first, second, expected):
    a, b = group = new_pair()
    jobs = [str(number) for number in range(LONG)]
    for site in group:  # as if it had been there for long, so that no history has its pushes
        for at in range(0, LONG, 5000):
            behind_the_stream(site, "RPUSH", "jobs", *jobs[at : at + 5000])
    run(a, "RPUSH from moved")
    with partition(group):
        for site in group:
            site.redis.admin.config_set("slowlog-max-len", 100_000, "slowlog-log-slower-than", 0)
        run(a, first)
        run(b, second)
    assert settled(group)["jobs"] == expected(jobs)
    assert 0 < max(map(elements_read, group)) < LONG / 4


def test_a_removal_spares_the_same_element_that_another_site_pushes(pair):
    run(pair["a"], "RPUSH jobs x kept x")
    with partition(pair):
        run(pair["b"], "RPUSH jobs x; LPUSH jobs other")
        run(pair["a"], "LREM jobs 0 x")
    assert sorted(settled(pair)["jobs"]) == ["kept", "other", "x"]
