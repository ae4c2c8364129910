from collections import Counter

import pytest

from rreplay.repair.own_lists import OwnList, pushes_in, regular_pushes, unread_push


def words(text):
    return text.encode().split()


@pytest.mark.parametrize(
    ("here", "popped", "added"),
    [
        ("old2 own", 1, [[b"rpush", b"k", b"newer"]]),
        ("", 3, [[b"rpush", b"k", b"newer"]]),
        ("old2 own newer", 1, []),
        ("own", 0, None),  # it was never copied
        ("", 1, None),
    ],
)
def test_a_list_that_was_copied_before_gets_only_the_pushes_since(here, popped, added):
    assert rejoining(here, popped) == added


def rejoining(here, popped, regular=True, popped_meanwhile=0):
    own = OwnList(pushed=Counter([b"own"]), known=Counter([b"own"]), popped=popped)
    before = own.so_far()
    own.popped += popped_meanwhile
    return own.rejoining(
        b"k", words("old1 old2 own newer"), words(here), before, Counter([b"newer"]), regular
    )


def test_pops_must_account_for_what_a_list_lacks_if_more_than_pushes_and_pops_happened_to_it():
    assert rejoining("old2 own", 0, regular=False) is None
    assert rejoining("old2 own", 0, regular=False, popped_meanwhile=1) == [[b"rpush", b"k", b"newer"]]


def test_only_lists_with_nothing_but_pushes_and_pops_can_catch_up():
    commands = [words(text) for text in ("RPUSH a 1", "@pop a L 1", "@pop b L 1", "RPUSH c 1", "del c")]
    assert regular_pushes([(0, commands)]) == {(0, b"a"): commands[:1], (0, b"b"): []}
    assert pushes_in([(0, commands), None]) is None


@pytest.mark.parametrize(
    ("elements", "before", "unread"),
    [
        ("ancient known new1 new2 since", "RPUSH k known", "rpush k new1 new2"),
        ("new since", "RPUSH k popped", "rpush k new"),
        ("new2 new1 known ancient", "LPUSH k known", "lpush k new1 new2"),
        ("ancient known since", "RPUSH k known", None),
    ],
)
def test_unread_pushes_are_those_behind_a_known_element_that_no_frame_has(elements, before, unread):
    since = [[words(before)[0], b"k", b"since"]]
    assert unread_push(b"k", words(elements), [words(before)], since) == (unread and words(unread))
