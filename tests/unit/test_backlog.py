import errno
import os
import random
import shutil
import stat
import time
import zlib
from types import SimpleNamespace

import pytest
from mesh_kit import MB, make_frame

from rreplay.backlog import Backlog, BacklogReader, rings
from rreplay.backlog.segment import HEAD_BYTES, HEADER_BYTES
from rreplay.core.frames import encode_frame
from rreplay.errors import UserError

A, B = "a/0/1", "b/0/1"


@pytest.fixture(autouse=True)
def no_cache(monkeypatch):
    monkeypatch.setattr(rings, "CACHE_BYTES", 0)


@pytest.fixture
def open_backlog(tmp_path):
    backlogs = []

    def open_backlog(ring_size=MB, budget=None):
        backlogs.append(Backlog(tmp_path / "rings", ring_size, budget))
        return backlogs[-1]

    yield open_backlog
    for backlog in backlogs:
        backlog.close()


def fill(backlog, count, origin=A, size=1000, timestamp=None):
    for _ in range(count):
        backlog.append(make_frame(origin, backlog.last(origin) + 1, size, timestamp=timestamp))


def segments(backlog):
    return sorted(backlog.directory.glob("*/*.seg"))


def on_disk(backlog):
    return sum(path.stat().st_size for path in segments(backlog))


def held(backlog, origin=A):
    return range(backlog.first(origin), backlog.last(origin) + 1)


def test_frames_read_back_in_any_order_after_a_restart(open_backlog):
    backlog = open_backlog()
    assert (backlog.origins(), backlog.first(A), backlog.last(A), backlog.get(A, 1)) == ([], 1, 0, None)
    fill(backlog, 600)
    backlog.close()
    backlog = open_backlog()
    fill(backlog, 10)
    assert (backlog.origins(), held(backlog)) == ([A], range(1, 611))
    for seq in [*held(backlog), *random.Random(1).sample(held(backlog), 610)]:
        assert backlog.get(A, seq) == make_frame(A, seq, 1000)
    assert backlog.get(A, 0) is backlog.get(A, 611) is None


def test_the_cache_serves_recent_frames_and_is_bounded(open_backlog, monkeypatch):
    monkeypatch.setattr(rings, "CACHE_BYTES", 50_000)
    backlog, frames = open_backlog(), []
    backlog.on_append.append(frames.append)
    fill(backlog, 100)
    cached = [frame.seq for frame in frames if backlog.get(A, frame.seq) is frame]
    assert cached[-1] == 100
    assert len(cached) < 50


def test_a_full_ring_announces_and_overwrites_its_oldest_frames(open_backlog):
    backlog, discarded = open_backlog(), []
    backlog.before_discard = lambda origin, first, last: discarded.extend(
        backlog.get(origin, seq).seq for seq in range(first, last + 1)
    )
    fill(backlog, 3000)
    assert discarded + list(held(backlog)) == list(range(1, 3001))
    assert 0.75 * MB < on_disk(backlog) == backlog.describe()[A].bytes <= MB


def test_a_frame_larger_than_the_ring_fits_and_outlives_the_next_append(open_backlog):
    backlog = open_backlog()
    fill(backlog, 1, size=3 * MB)
    fill(backlog, 5)
    assert backlog.get(A, 1) == make_frame(A, 1, 3 * MB)
    fill(backlog, 4, size=3 * MB)
    assert on_disk(backlog) < 4 * MB


def test_a_gap_restarts_the_ring_even_if_a_crash_leaves_the_old_segments(open_backlog):
    backlog, discarded = open_backlog(), []
    backlog.before_discard = lambda *stretch: discarded.append(stretch)
    fill(backlog, 5)
    old = {path: path.read_bytes() for path in segments(backlog)}
    backlog.append(make_frame(A, 50))
    assert (held(backlog), discarded, backlog.get(A, 5)) == (range(50, 51), [(A, 1, 5)], None)
    with pytest.raises(ValueError, match="not after"):
        backlog.append(make_frame(A, 50))
    backlog.close()
    for path, data in old.items():
        path.write_bytes(data)
    assert held(open_backlog()) == range(50, 51)
    assert len(segments(backlog)) == 1


def test_a_tail_torn_at_any_byte_is_cut_off(open_backlog):
    backlog = open_backlog()
    fill(backlog, 3, size=20)
    (path,) = segments(backlog)
    data = path.read_bytes()
    ends = [HEADER_BYTES + backlog.offset_after(A, seq) for seq in (1, 2, 3)]
    for length in range(len(data)):
        for padding in (0, len(data) - length):
            torn = data[:length] + bytes(padding)
            path.write_bytes(torn)
            assert open_backlog().last(A) == sum(torn[:end] == data[:end] for end in ends)
    path.write_bytes(data[:-30])
    fill(reopened := open_backlog(), 2, size=20)
    assert [reopened.get(A, seq) for seq in held(reopened)] == [make_frame(A, seq) for seq in range(1, 5)]


@pytest.mark.parametrize("closed", [True, False])
def test_any_flipped_byte_costs_one_frame_at_most(open_backlog, closed):
    backlog = open_backlog()
    fill(backlog, 3, size=20)
    if closed:
        backlog.close()
    (path,) = segments(backlog)
    data = path.read_bytes()
    ends = [HEADER_BYTES + backlog.offset_after(A, seq) for seq in range(4)]
    for position in range(len(data)):
        path.write_bytes(data[:position] + bytes([data[position] ^ 0x40]) + data[position + 1 :])
        hit = sum(end <= position for end in ends)
        reopened = open_backlog()
        for seq in (1, 2, 3):
            assert reopened.get(A, seq) == (None if seq == hit else make_frame(A, seq))


def test_a_mended_frame_stays_mended(open_backlog):
    backlog = open_backlog()
    fill(backlog, 300)
    backlog.close()
    with segments(backlog)[0].open("r+b") as file:
        file.seek(HEADER_BYTES + backlog.offset_after(A, 6))
        file.write(bytes(HEAD_BYTES))
    backlog, reader = open_backlog(), BacklogReader(backlog.directory)
    assert (backlog.get(A, 7), backlog.damaged, list(reader.check(A))) == (None, {(A, 7)}, [7])
    backlog.mend(make_frame(A, 7, 1000))
    assert (open_backlog().get(A, 7), list(reader.check(A))) == (make_frame(A, 7, 1000), [])
    fill(backlog, 1000)
    assert not list(backlog.directory.glob("*/*.frame"))


@pytest.mark.parametrize("seq", [4, 40])
def test_a_full_disk_leaves_the_ring_whole(open_backlog, monkeypatch, seq):
    backlog = open_backlog()
    fill(backlog, 3)
    pwrite = os.pwrite

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "pwritev", lambda file, pieces, at: pwrite(file, b"".join(pieces)[:100], at))
        patch.setattr(os, "pwrite", full)
        backlog.append(make_frame(A, seq, 1000))
    assert on_disk(backlog) == backlog.size()
    fill(backlog, 1)
    assert [open_backlog().get(A, seq).seq for seq in held(backlog)] == [1, 2, 3, 4]


def test_retention_erases_only_what_is_stable_and_old(open_backlog):
    backlog, now = open_backlog(), int(time.time() * 1e6)
    fill(backlog, 300, timestamp=now - 7200 * 10**6)
    fill(backlog, 300, B, timestamp=now)
    backlog.trim({A: 300, B: 300}, None)
    backlog.trim({}, 3600)
    assert backlog.first(A) == 1
    backlog.trim({A: 200, B: 300}, 3600)
    assert 1 < backlog.first(A) <= 201
    backlog.trim({A: 300, B: 300}, 3600)
    backlog.close()
    backlog = open_backlog()
    assert (backlog.first(A), backlog.last(A), backlog.first(B)) == (301, 300, 1)
    fill(backlog, 1)
    assert backlog.get(A, 301) == make_frame(A, 301, 1000)


def test_the_budget_takes_stable_segments_first_and_others_if_it_must(open_backlog):
    backlog = open_backlog(budget=MB)
    fill(backlog, 700, A)
    fill(backlog, 700, B, timestamp=10**6)
    backlog.trim({B: 700}, None)
    assert backlog.first(A) == 1
    assert on_disk(backlog) <= MB
    backlog.disk_budget = MB // 4
    backlog.trim({}, None)
    assert 0 < on_disk(backlog) <= MB // 4
    assert backlog.last(A) == backlog.last(B) == 700


@pytest.mark.parametrize(("free_mb", "emptied"), [(500, []), (40, [B]), (1, [A, B])])
def test_a_nearly_full_disk_is_given_room(open_backlog, monkeypatch, free_mb, emptied):
    backlog = open_backlog()
    fill(backlog, 300, A)
    fill(backlog, 300, B)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=1000 * MB, free=free_mb * MB))
    backlog.trim({B: 300}, None)
    assert [origin for origin in (A, B) if not held(backlog, origin)] == emptied


def test_a_clean_start_reads_one_header_for_each_ring(open_backlog, monkeypatch):
    fill(backlog := open_backlog(), 2000)
    backlog.close()
    reads, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda *arguments: reads.append(arguments[1]) or pread(*arguments))
    assert open_backlog().last(A) == 2000
    assert reads == [HEADER_BYTES]


def test_files_are_private_and_stay_inside_the_directory(open_backlog, tmp_path):
    backlog = open_backlog()
    for origin in ("../../up/1", "..", A):
        fill(backlog, 1, origin)
    assert sorted(open_backlog().origins()) == ["..", "../../up/1", A]
    assert list(tmp_path.iterdir()) == [backlog.directory]
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")} == {0o600, 0o700}


def test_a_newer_format_is_refused(open_backlog):
    fill(backlog := open_backlog(), 1)
    backlog.close()
    (path,) = segments(backlog)
    data = path.read_bytes()
    fields = data[:7] + b"\x02" + data[8 : HEADER_BYTES - 4]
    path.write_bytes(fields + zlib.crc32(fields).to_bytes(4) + data[HEADER_BYTES:])
    with pytest.raises(UserError, match="ring format 2"):
        open_backlog()


def test_the_reader_follows_a_ring_that_is_being_written(open_backlog):
    fill(backlog := open_backlog(), 500)
    reader = BacklogReader(backlog.directory)
    assert reader.describe() == backlog.describe()
    offset = sum(HEAD_BYTES + len(encode_frame(backlog.get(A, seq))) for seq in range(1, 300))
    assert reader.offset_after(A, 299) == backlog.offset_after(A, 299) == offset
    for start in ({"seq": 300}, {"offset": offset}, {"timestamp": 300}):
        assert [entry.frame.seq for entry in reader.scan(A, **start)] == list(range(300, 501))
    scan = reader.scan(A)
    assert next(scan).seq == 1
    fill(backlog, 700)
    rest = list(scan)
    assert all(entry.frame == make_frame(A, entry.seq, 1000) for entry in rest)
    assert rest[-1].seq == 500
    with pytest.raises(UserError, match="no ring"):
        list(reader.scan(B))


def test_retention_goes_on_when_the_disk_takes_no_new_segment(open_backlog, monkeypatch):
    backlog, now = open_backlog(), int(time.time() * 1e6)
    for origin, ages_s in ((A, (7200, 0)), (B, (7200,))):
        for age_s in ages_s:
            fill(backlog, 1, origin, timestamp=now - age_s * 10**6)

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "write", full)
        backlog.trim({A: 2, B: 1}, 3600)
    assert (backlog.first(A), backlog.first(B)) == (1, 2)


@pytest.mark.parametrize("before", [0, 2])
def test_the_frames_of_a_hole_count_as_damaged_until_they_come(open_backlog, before):
    backlog = open_backlog()
    fill(backlog, before)
    backlog.append(make_frame(A, 5), leaves_hole=True)
    backlog.close()
    backlog = open_backlog()
    assert [seq for seq in held(backlog) if not backlog.get(A, seq)] == [*range(before + 1, 5)]
    for seq in range(before + 1, 5):
        backlog.mend(make_frame(A, seq))
    assert [backlog.get(A, seq).seq for seq in held(backlog)] == [1, 2, 3, 4, 5]
