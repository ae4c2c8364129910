"""How far the window opens again for a frame that had not seen what was stable."""

from types import SimpleNamespace

import pytest

from rreplay.backlog.rows import DiskRows
from rreplay.core.frames import ALL_SLOTS, Frame, pack_part
from rreplay.core.merging.selection import Opener, Selector
from rreplay.core.merging.window import Window
from rreplay.core.sites.routing import KeyRules

A, B, C = "a/0/1", "b/0/1", "c/0/1"


def frame(origin, seq, second, seen, recovering=False):
    part = pack_part([(0, [[b"incr", b"key"]])], None, True)
    return Frame((), origin, seq, second * 10**6, seen, ALL_SLOTS, "", 0, 0, 0, 0, (part,), recovering)


@pytest.fixture
def window_over(tmp_path):
    def build(frames, stable):
        held = {(each.origin, each.seq): each for each in frames}
        rings = SimpleNamespace(get=lambda *place: held.get(place), first=lambda _: 1)
        window = Window({}, rings, Selector(Opener("z"), KeyRules(), ALL_SLOTS), rows)
        for each in frames:
            window.enter(each)
        window.advance(stable)
        return window, held

    rows = DiskRows(tmp_path / "rows")
    yield build
    rows.clear()


@pytest.mark.parametrize(("recovering", "floor"), [(False, 0), (True, 85)])
def test_a_site_that_awaits_its_sync_reopens_only_the_last_seconds(window_over, recovering, floor):
    window, _ = window_over([frame(A, seq, seq, {}) for seq in range(1, 101)], {A: 100})
    window.reopen(frame(B, 1, 101, {}, recovering))
    assert window.floor.position == {A: floor}


def test_a_frame_that_missed_a_stable_one_above_the_floor_reopens_what_that_one_had_missed(window_over):
    frames = [frame(A, 1, 1, {}), frame(A, 2, 2, {B: 1}), frame(B, 1, 3, {})]
    window, _ = window_over(frames, {A: 1, B: 1})
    assert window.floor.position == {A: 1, B: 0}
    window.reopen(frame(C, 1, 4, {A: 1}))
    assert window.floor.position == {A: 0, B: 0}


def test_a_damaged_frame_in_a_reopened_window_is_noticed(window_over):
    window, held = window_over([frame(A, seq, seq, {}) for seq in (1, 2, 3)], {A: 3})
    del held[A, 2]
    assert not window.has_hole
    window.reopen(frame(B, 1, 4, {}))
    assert len(window.writes(0, [b"key"])[b"key"]) == 2
    assert window.has_hole
