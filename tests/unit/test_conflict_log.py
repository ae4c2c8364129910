import fcntl
import resource
from contextlib import contextmanager

import pytest

from rreplay.backlog import conflicts
from rreplay.backlog.conflicts import ConflictLog, Record, Side
from rreplay.backlog.files import opened, replace_file

RECORDS = [Record(1, "lost", 0, b"key %d" % number, Side("a", 1, "set")) for number in range(6)]


@contextmanager
def room_for(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_disk_that_fills_at_any_byte_neither_loses_nor_repeats_a_conflict(tmp_path):
    log = ConflictLog(tmp_path)
    for size in range(250):
        log.path.unlink(missing_ok=True)
        with room_for(size):
            log.write(RECORDS[:3])
            log.write(RECORDS[3:])
        assert "File too large" in log.problems()[0]
        log.write([])
        assert (list(log.read()), log.problems()) == (RECORDS, [])


def test_conflicts_that_could_not_wait_for_the_disk_are_reported(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(conflicts, "MOST_WAITING", 2)
    log = ConflictLog(tmp_path)
    with room_for(0):
        log.write(RECORDS)
    log.write([])
    assert list(log.read()) == RECORDS[-2:]
    assert "lacks 4 conflicts" in caplog.text


@pytest.mark.timeout(10)
def test_a_process_frozen_in_a_rotation_holds_no_other_up(tmp_path):
    log = ConflictLog(tmp_path)
    log.file_bytes = 1
    with opened(tmp_path) as directory:
        fcntl.flock(directory, fcntl.LOCK_EX)
        log.write(RECORDS[:3])
        assert log.path.exists()
    log.write(RECORDS[3:])
    assert not log.path.exists()
    assert list(log.read()) == RECORDS


def test_a_full_disk_leaves_a_replaced_file_as_it_was(tmp_path):
    replace_file(path := tmp_path / "file", b"old")
    with pytest.raises(OSError, match="too large"), room_for(2):
        replace_file(path, b"new")
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (b"old", [path])
