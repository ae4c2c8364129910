"""Two clocks that hear each other's timestamps ten times a second, and their wall clocks once."""

from rreplay.core.clock import HybridClock

S = 1_000_000


def converse(clocks, offsets_s, start_s, seconds, linked=True):
    for tenth in range(start_s * 10, (start_s + seconds) * 10):
        walls = [tenth * S // 10 + offset * S for offset in offsets_s]
        for at, clock in enumerate(clocks):
            if tenth % 10 == at:
                clock.follow(max(walls) - walls[at] if linked else 0, linked, walls[at])
            if linked:
                assert clock.observe(clocks[1 - at].now(walls[1 - at]), walls[at])
    return [round(clock.lead_us / S, 2) for clock in clocks]


def test_jumps_of_a_wall_clock_leave_no_lead_behind():
    clocks = [HybridClock(60 * S), HybridClock(60 * S)]
    for start_s in range(100, 1600, 50):
        assert converse(clocks, [-3, 0], start_s, 10) == [3, 0]
        assert converse(clocks, [0, 0], start_s + 10, 40) == [0, 0]


def test_the_lead_of_a_clock_that_is_still_fast_outlasts_a_partition():
    clocks = [HybridClock(60 * S), HybridClock(60 * S)]
    assert converse(clocks, [0, 5], 100, 60) == [5, 0]
    assert converse(clocks, [0, 5], 160, 600, linked=False) == [5, 0]
