import os
import random
from pathlib import Path

import pytest

from rreplay.backlog import spool
from rreplay.backlog.spool import Spool
from rreplay.core.frames import pack_part, unpack_part


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(spool, "MEMORY_BYTES", 10_000)
    monkeypatch.setattr(spool, "_FILE_BYTES", 20_000)


def runs(size):
    return [(0, [[b"set", b"key", random.Random(size).randbytes(size)]])]


def descriptors():
    return len(os.listdir("/dev/fd"))


def test_parts_past_the_bound_go_to_files_that_vanish_with_them(tmp_path):
    before, holder = descriptors(), Spool(tmp_path)
    sizes = [6000, 6001, 9000, 9001, 50_000, 10]
    parts = [holder.hold(pack_part(runs(size))) for size in sizes]
    holder.shed()
    holder.start_over()
    assert [isinstance(part.body.obj, bytes) for part in parts] == [True] + [False] * 5
    assert list(map(unpack_part, parts)) == list(map(runs, sizes))
    assert descriptors() > before
    del parts
    assert (descriptors(), list(tmp_path.iterdir())) == (before, [])


def test_a_disk_that_takes_nothing_leaves_the_part_in_memory():
    part = Spool(Path("/dev/null")).hold(pack_part(runs(20_000)))
    assert unpack_part(part) == runs(20_000)
