"""Orders of one key's writes that real servers seldom bring about."""

from rreplay.core.keys.canonical import canonical
from rreplay.core.keys.history import History
from rreplay.core.keys.mend import next_step
from rreplay.core.keys.steps import Moment
from rreplay.core.writes import Floor, Stamp


def write(timestamp, origin, seq, seen, *command):
    return Stamp(timestamp, origin, seq, seen).write(0, [command[0], b"key", *command[1:]])


def test_a_snapshot_with_a_later_deadline_outlives_a_concurrent_expiry():
    expired = write(10, "a/0/1", 1, {}, b"@expired", b"500")
    renewed, stale = (write(20, "b/0/1", 1, {}, b"@snap", b"value", at) for at in (b"900", b"400"))
    assert canonical([expired, renewed]).start is renewed
    assert canonical([expired, stale]).start is expired


def test_a_reopened_history_replays_the_older_writes_that_a_late_snapshot_lacks():
    older, newer = write(10, "a/0/1", 1, {}, b"rpush", b"1"), write(20, "a/0/1", 2, {}, b"rpush", b"2")
    history = History(0, b"key", Floor(15, {"a/0/1": 1}))
    history.load([newer])
    history.reopen(Floor(0, {}), [older, newer])
    history.add(snapshot := write(30, "b/0/1", 1, {}, b"@snap", b"", b"-2"))
    assert history.ran == [older, newer]
    assert canonical(history.writes)[:2] == (snapshot, [older, newer])


def test_a_reopened_history_gets_back_what_went_with_a_census_above_its_floor():
    seen = write(10, "a/0/1", 1, {}, b"rpush", b"1")
    push = write(20, "b/0/2", 1, {}, b"rpush", b"2")
    census = write(30, "b/0/2", 2, {}, b"@census", [[b"2"], 0, []], b"-1", b"")
    history = History(0, b"key", Floor(15, {"a/0/1": 1}))
    history.load([push, census])
    assert history.writes == []
    history.reopen(Floor(0, {}), [seen, push, census])
    assert history.writes == [seen, push, census]


def test_a_request_stands_until_a_snapshot_has_seen_it():
    history = History(0, b"key", Floor(0, {}))
    history.load([write(10, "a/0/1", 1, {}, b"@want"), write(20, "b/0/1", 1, {}, b"@snap", b"old", b"-1")])
    assert history.is_unanswered("a")
    assert not history.is_unanswered("b")
    history.add(write(30, "b/0/1", 2, {"a/0/1": 1}, b"@snap", b"new", b"-1"))
    assert not history.is_unanswered("a")


def test_a_refilled_queue_is_not_shipped_until_the_consumers_have_answered_its_census():
    history = History(0, b"key", Floor(0, {}))
    history.load([write(10, "a/0/1", 1, {}, b"@census", [[b"popped"], 0, []], b"-1", b"")])
    history.owes_snapshot = True
    assert next_step(history, Moment("a/0", 0, {}, history.floor)).waiting
    assert next_step(history, Moment("a/0", 0, {"a/0/1": 1}, history.floor)).note == [b"@snap", b"key"]


def late_increment():
    """Site a counts before it hears of b's deadline, and after b's copy has seen its last."""
    return [
        write(1000, "a/0/1", 1, {}, b"@expired", b"1"),
        write(2000, "b/0/1", 1, {"a/0/1": 1}, b"@expire", b"5"),
        write(3000, "a/0/1", 2, {}, b"incr"),
        write(6000, "b/0/1", 2, {"a/0/1": 1}, b"@expired", b"6"),
    ]


def test_a_late_increment_ends_whether_or_not_an_older_expiry_is_remembered():
    writes = late_increment()
    assert canonical(writes).rest == canonical(writes[1:]).rest == []


def test_a_late_increment_stays_ended_once_its_deadline_is_forgotten():
    history = History(0, b"key", Floor(0, {}))
    history.load(late_increment())
    history.trim(Floor(2500, {"a/0/1": 1, "b/0/1": 1}))
    assert canonical(history.writes).rest == []


def test_a_replay_sets_a_stray_counters_deadline_once_there_is_a_key():
    history = History(0, b"key", Floor(0, {}))
    doom = write(2000, "a/0/1", 2, {}, b"@expire", b"900", b"doom")
    history.load([write(1000, "a/0/1", 1, {}, b"incr"), doom, write(3000, "a/0/1", 3, {}, b"incr")])
    history.add(write(4000, "b/0/1", 1, {"a/0/1": 1}, b"@expired", b"4"))
    step = next_step(history, Moment("a/0", 5, {}, history.floor))
    assert [command[0] for command in step.commands[1:]] == [b"del", b"incr", b"@expire"]


def counter_whose_deadline_came_as_it_expired(*between):
    """Site a gives a stray counter a deadline and counts on, while b's copy of it expires."""
    history = History(0, b"key", Floor(0, {}))
    history.load(
        [
            write(1000, "a/0/1", 1, {}, b"incr"),
            write(2000, "a/0/1", 2, {}, b"@expire", b"900", b"doom"),
            write(3000, "a/0/1", 3, {}, b"incr"),
            write(4000, "b/0/1", 1, {"a/0/1": 1}, b"@expired", b"4"),
            *between,
        ]
    )
    return history


def test_a_stray_counters_deadline_that_found_no_key_runs_again_after_the_next_increment():
    history = counter_whose_deadline_came_as_it_expired()
    history.expiry.found_no_key = True
    step = next_step(history, Moment("b/0", 5, {}, history.floor))
    assert [command[0] for command in step.commands[1:]] == [b"del", b"incr", b"@expire"]


def test_a_stray_counter_gets_another_deadline_if_a_snapshot_of_no_key_ended_the_first():
    empty = write(5000, "b/0/1", 2, {"a/0/1": 2}, b"@snap", b"", b"-2")
    history = counter_whose_deadline_came_as_it_expired(empty)
    assert next_step(history, Moment("a/0", 5, {}, history.floor)).note[0] == b"@doom"
