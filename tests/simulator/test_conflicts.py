"""Two sites write during a partition: what they end with, and what they log."""

import pytest


def partitioned(runner, before, *turns, read):
    """The sites take turns, the first site first. Gives the reply to `read`, and the commands that lost."""
    result = []

    def scenario(world):
        def run(site, script):
            for line in script.split(";"):
                assert not isinstance(site.client(*line.split()), Exception), line
            world.now_us += 100_000
            for _ in range(9):
                site.step()

        run(world.sites[0], before)
        world.settle()
        for number, script in enumerate(turns):
            run(world.sites[number % 2], script)
        world.settle()
        world.contents()
        losers = [conflict.loser.command for site in world.sites for conflict in site.conflicts]
        unwrapped = (c[2] if len(c) > 2 and isinstance(c[2], list) else c for c in losers)
        result.extend([world.sites[0].client(*read.split()), {b" ".join(c).decode() for c in unwrapped}])

    runner.run(scenario, seed=1, sites=2)
    return result


def test_a_moved_element_outlasts_an_earlier_delete_of_its_destination(runner):
    turns = "DEL to", "LMOVE from to LEFT RIGHT; RPUSH to pushed; LMOVE from to LEFT LEFT"
    left, _ = partitioned(runner, "RPUSH from a b; RPUSH to old", *turns, read="LRANGE to 0 -1")
    assert left == [b"b", b"a", b"pushed"]


@pytest.mark.parametrize(
    "later", ["LSET list 0 y", "LSET list -3 y", "LPUSH list 0; LSET list 1 y; RPUSH list 0"]
)
def test_of_two_replacements_of_one_element_the_later_stays_and_the_other_is_logged(runner, later):
    turns = "LSET list 0 x; LSET list 2 z", later
    left, lost = partitioned(runner, "RPUSH list a b c", *turns, read="LRANGE list 0 -1")
    assert [element for element in left if element != b"0"] == [b"y", b"b", b"z"]
    assert lost == {"LSET list 0 x"}


def test_a_replacement_in_a_list_that_another_site_has_deleted_is_logged(runner):
    left, lost = partitioned(runner, "RPUSH list a b", "DEL list", "LSET list 0 x", read="LRANGE list 0 -1")
    assert (left, lost) == ([], {"LSET list 0 x"})


def test_an_acknowledgement_that_another_sites_read_undoes_is_logged(runner):
    before = "XADD s 1 n 1; XADD s 2 n 2; XGROUP CREATE s g 0; XREADGROUP GROUP g c COUNT 1 STREAMS s >"
    turns = "XACK s g 1-0", "XREADGROUP GROUP g c STREAMS s >"
    pending, lost = partitioned(runner, before, *turns, read="XPENDING s g")
    assert (pending[0], lost) == (2, {"XACK s g 1-0"})


def test_a_late_trim_spares_what_its_site_had_not_seen(runner):
    before = "XADD s 1 n 1; XADD s 2 n 2; XGROUP CREATE s g 0"
    turns = "XADD s 3 n 3; XREADGROUP GROUP g c STREAMS s >", "XADD s MAXLEN 1 4 n 4"
    entries, lost = partitioned(runner, before, *turns, read="XRANGE s - +")
    assert ([fields[1] for _, fields in entries], lost) == ([b"3", b"4"], set())


@pytest.mark.parametrize(
    ("before", "turns", "lost"),
    [
        ("SET n 0", [f"INCRBY n {2**62}"] * 2, {f"incrby n {2**62}"}),
        ("HSET n f 1", ["HSET n f text", "HINCRBY n f 2; HINCRBY n g 3"], {"hincrby n f 2"}),
        ("HSET n f text", ["HSET n f 1; HINCRBY n f 2", "HSET n f text2; HSET n f 5; HINCRBY n g 1"], None),
    ],
    ids=["overflow", "text", "overwritten"],
)
def test_an_increment_that_fails_only_once_merged_is_logged(runner, before, turns, lost):
    exists, found = partitioned(runner, before, *turns, read="EXISTS n")
    assert exists
    assert {line.lower() for line in found} == (lost or {"hset n f 1", "hincrby n f 2"})


def test_long_pushes_that_a_history_keeps_on_disk_run_again_whole(runner):
    jobs = [str(n) for n in range(100)]
    turns = f"SET list text; DEL list; RPUSH list {' '.join(jobs[:50])}", f"RPUSH list {' '.join(jobs[50:])}"
    left, _ = partitioned(runner, "RPUSH list old", *turns, read="LRANGE list 0 -1")
    assert sorted(left, key=int) == [job.encode() for job in jobs]


@pytest.mark.parametrize("turns", [("APPEND n x", "INCR n"), ("INCR n", "APPEND n x")])
def test_an_increment_beside_an_append_is_logged_only_if_it_is_lost(runner, turns):
    value, lost = partitioned(runner, "SET n 5", *turns, read="GET n")
    assert (value, {line.lower() for line in lost}) in [(b"6x", set()), (b"5x", {"incr n"})]


def test_of_opposite_infinities_the_one_that_does_not_stay_is_logged(runner):
    score, lost = partitioned(runner, "ZADD n 1 m", "ZINCRBY n inf m", "ZINCRBY n -inf m", read="ZSCORE n m")
    assert {line.lower() for line in lost} == {f"zincrby n {-float(score)} m"}
