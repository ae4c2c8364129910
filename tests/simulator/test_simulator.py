"""Short seeded runs. `python -m tests.simulator` does long ones and replays a seed."""

import itertools

import pytest

from rreplay.core.keys import copies, history
from rreplay.core.merging import contests, merger
from tests.simulator import scenarios

FEWER_SEEDS = {
    scenarios.jobs_outlast_repairs_and_purges: 20,
    scenarios.moved_jobs_outlast_earlier_purges: 10,
    scenarios.latest_replacement_wins: 10,
    scenarios.caps_hold_beside_a_busy_group: 10,
    scenarios.busy_windows_end: 3,
}


@pytest.mark.parametrize("scenario", scenarios.SCENARIOS)
def test_promise_holds_on_small_graphs(runner, scenario):
    for seed in range(FEWER_SEEDS.get(scenario, 30)):
        runner.run(scenario, seed)


@pytest.mark.parametrize("sites", [8, 16])
def test_promise_holds_on_large_graphs(runner, sites):
    runner.run(scenarios.latest_wins_and_counters_add, seed=sites, sites=sites)
    runner.run(scenarios.queues_lose_nothing, seed=sites, sites=sites)


def test_a_spoiled_derived_key_keeps_the_writes_of_the_frame_that_spoiled_it(runner):
    runner.run(scenarios.every_command_converges, seed=197)


def test_a_merge_of_a_contended_sketch_ends_equal(runner):
    runner.run(scenarios.every_command_converges, seed=46)


@pytest.mark.parametrize("seed", [91, 110, 114, 202, 386, 488, 707, 822])
def test_a_key_that_is_renewed_while_its_copies_expire_elsewhere_stays_whole(runner, seed):
    runner.run(scenarios.expiry_is_safe, seed)


@pytest.mark.parametrize("seed", [68, 313, 556, 869])
def test_a_counter_keeps_a_deadline_through_snapshots_of_expiring_copies(runner, seed):
    runner.run(scenarios.expiry_is_safe, seed)


def test_a_renewal_that_has_expired_itself_keeps_no_counter(runner):
    runner.run(scenarios.busy_windows_end, seed=96, sites=2)


@pytest.mark.parametrize("seed", [46, 57, 67])
def test_a_move_in_the_instant_before_a_remote_delete_takes_effect_once(runner, seed):
    runner.run(scenarios.moved_jobs_outlast_earlier_purges, seed)


def test_a_queue_that_has_just_changed_type_delivers_no_job_twice(runner):
    runner.run(scenarios.queues_lose_nothing, seed=155)


def test_no_snapshot_of_a_queue_leaves_before_its_consumer_has_answered(runner):
    runner.run(scenarios.jobs_outlast_repairs_and_purges, seed=127)


@pytest.mark.parametrize(
    "commands",
    [lambda n: [("APPEND", "hot", n)], lambda n: [("RPUSH", "hot", n), ("LPOP", "hot")]],
    ids=["string", "queue"],
)
def test_a_key_that_never_settles_keeps_a_short_history(runner, commands):
    def both_write_all_the_time(world):
        world.sites[0].client(*commands("first")[0], *(range(3000) if len(commands(0)) > 1 else ()))
        world.settle()
        numbers, longest = itertools.count(), 0
        for round_number in range(300):
            world.now_us += 2000
            for _, site in itertools.product(range(3), world.sites):
                for command in commands(f"n{next(numbers)}"):
                    site.client(*command)
                site.step()
            for site in world.sites:
                while not site.idle:
                    site.step()
                if round_number % 5 == 0:
                    site.report()
                if hot := site.merger.contests.get(0, b"hot"):
                    longest = max(longest, len(hot.writes))
            for link in world.links:
                world.carry(*link)
        world.settle()
        world.contents()
        assert 0 < longest < next(numbers) * len(commands(0)) / 4

    runner.run(both_write_all_the_time, seed=3, sites=2)


@pytest.mark.parametrize("seed", [9, 57])
def test_a_site_that_skipped_a_pop_and_lacks_the_key_holds_nobody_up(runner, seed):
    runner.run(scenarios.every_command_converges, seed)


@pytest.mark.parametrize("contended", [False, True])
def test_a_pop_with_the_highest_count_holds_nobody_up(runner, contended):
    def drain(world):
        consumer, other = world.sites
        consumer.client("RPUSH", "jobs", 1, 2, 3)
        world.settle()
        if contended:
            other.client("LPUSH", "jobs", 4)
        consumer.client("LPOP", "jobs", 2**63 - 1)
        world.settle()
        world.contents()
        assert other.client("LRANGE", "jobs", 0, -1) == [b"4"] * contended

    runner.run(drain, seed=1, sites=2)


def test_a_set_that_one_site_empties_agrees_on_its_deadline_in_a_flood_of_conflicts(runner, monkeypatch):
    monkeypatch.setattr(contests, "_MOST_UNCHECKED", 0)

    def one_empties_while_another_adds(world):
        first, second = world.sites
        first.client("SADD", "tags", "old")
        first.client("PEXPIREAT", "tags", first.now_ms + scenarios.FAR_MS)
        world.settle()
        first.client("SREM", "tags", "old")
        first.step()
        second.client("SADD", "tags", "new")
        second.step()
        world.settle()
        world.contents()
        assert list(first.client("SMEMBERS", "tags")) == [b"new"]

    runner.run(one_empties_while_another_adds, seed=3, sites=2)


def test_a_seed_gives_the_same_run_again(runner, capsys):
    traces = []
    for _ in range(2):
        runner.run(scenarios.latest_wins_and_counters_add, seed=5, trace=True)
        traces.append(capsys.readouterr().out)
    assert traces[0] == traces[1]
    assert "batch" in traces[0]


@pytest.mark.parametrize(
    ("scenario", "owner", "name", "replacement"),
    [
        (scenarios.latest_wins_and_counters_add, merger.Contests, "_take", lambda *_: None),
        (scenarios.queues_lose_nothing, merger, "guards_for", lambda *_: {}),
        (scenarios.queues_lose_nothing, history.Lanes, "add", lambda *_: False),
        (scenarios.expiry_is_safe, copies, "kept", lambda *_: None),
    ],
    ids=["mends", "guards", "disputes", "renewals"],
)
def test_removing_a_rule_breaks_a_promise(runner, monkeypatch, scenario, owner, name, replacement):
    monkeypatch.setattr(owner, name, replacement)
    with pytest.raises(AssertionError):
        for seed in [91, 822] if owner is copies else range(200):
            runner.run(scenario, seed)


@pytest.mark.parametrize("seed", [10, 16])
def test_a_replay_keeps_the_deadline_of_a_counter_whose_first_value_is_superseded(runner, seed):
    runner.run(scenarios.busy_windows_end, seed)
