"""Orders of one key's writes that only a recovery brings about."""

from rreplay.core.canonical import canonical
from rreplay.core.history import History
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
