import pytest
from mesh_kit import MB, make_frame
from msgspec.structs import replace

from rreplay.backlog import Backlog
from rreplay.core.sites.retirement import Retired, origin_at, retirable

FIRST, SECOND, THIRD = (origin_at("a/0", time_ms, "ff") for time_ms in (9, 10, 1000))
TO_FIRST, TO_SECOND = (origin.replace("/0/", "/0/to-") for origin in (FIRST, SECOND))
OTHER = origin_at("b/0", 1, "ff")


@pytest.fixture
def backlog(tmp_path):
    backlog = Backlog(tmp_path, MB)
    backlog.skip(FIRST, 3)
    backlog.skip(SECOND, 4)
    yield backlog
    backlog.close()


@pytest.mark.parametrize(
    ("position", "count"),
    [
        ({FIRST: 3, SECOND: 4}, 7),
        ({TO_FIRST: 3, SECOND: 4}, 7),
        ({TO_SECOND: 7, TO_FIRST: 3, FIRST: 3, SECOND: 4}, 7),
        ({FIRST: 3, SECOND: 1}, 4),
    ],
)
def test_a_sum_counts_each_retired_frame_of_a_position_once(position, count):
    retired, rest = Retired(), {THIRD: 5, OTHER: 6}
    retired.learn({TO_SECOND: 7})
    assert not retired.learn(position)
    assert retired.fold(position | rest) == {TO_SECOND: count} | rest


@pytest.mark.parametrize(
    ("elsewhere", "before_ms", "sums"),
    [
        ({FIRST: 3, SECOND: 4}, 1000, {TO_SECOND: 7}),
        ({FIRST: 3, SECOND: 4}, 999, {TO_FIRST: 3}),
        ({FIRST: 3, SECOND: 3}, 1000, {TO_FIRST: 3}),
        ({FIRST: 3, SECOND: 5}, 1000, {TO_FIRST: 3}),
        ({SECOND: 4}, 1000, {}),
    ],
)
def test_only_epochs_that_ended_and_that_every_worker_has_handled_retire(backlog, elsewhere, before_ms, sums):
    assert retirable([THIRD], backlog, [{FIRST: 3, SECOND: 4}, elsewhere], before_ms)[0] == sums


def test_an_epoch_with_frames_in_its_ring_stays(backlog):
    backlog.append(make_frame(SECOND, 5))
    assert retirable([THIRD], backlog, [{FIRST: 3, SECOND: 5}], 1000) == ({TO_FIRST: 3}, 1)


def test_a_frame_that_names_a_sum_retires_its_origins_here_too(backlog):
    backlog.append(replace(make_frame(OTHER, 1), seen={FIRST: 3, SECOND: 4}))
    backlog.append(replace(make_frame(OTHER, 2), seen={TO_SECOND: 7}))
    backlog.append(make_frame(FIRST, 1))
    backlog.trim({}, None)
    assert backlog.get(OTHER, 1).seen == {TO_SECOND: 7}
    assert (backlog.first(TO_SECOND), backlog.last(TO_SECOND)) == (8, 7)
    assert len(list(backlog.directory.iterdir())) == 1
    assert backlog.origins() == [OTHER, TO_SECOND]
