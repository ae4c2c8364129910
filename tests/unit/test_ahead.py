"""Frames that wait are folded only where that cannot change their effect."""

import pytest

from rreplay import rdb
from rreplay.core.frames import ALL_SLOTS, Frame, pack_part
from rreplay.core.merging.ahead import Ahead
from rreplay.core.merging.selection import Opener, Selector
from rreplay.core.sites.routing import KeyRules

REPEATS = [[b"INCR", b"counter"]] * 50
A_LIST = rdb.payload_of(b"\x01\x01\x03job", 10)


def folded_ahead(commands):
    ahead = Ahead(Selector(Opener("b"), KeyRules(), ALL_SLOTS))
    ahead.add(Frame((), "a/0/1", 1, 1, {}, ALL_SLOTS, "id", 0, 0, 0, 0, (pack_part([(0, commands)]),)))
    folded = ahead.take({})
    return folded and [command for _, commands in folded.runs for command in commands]


def test_waiting_increments_are_folded():
    assert folded_ahead(REPEATS) == [[b"incrby", b"counter", b"50"]]


@pytest.mark.parametrize("command", [[b"@pop", b"jobs", b"L", b"1"], [b"@snap", b"jobs", A_LIST, b"-1"]])
def test_a_frame_that_needs_a_guard_is_not_folded_ahead(command):
    assert folded_ahead([*REPEATS, command]) is None


def test_functions_are_not_folded_out_of_their_order_with_a_flush():
    load = [b"@function", b"__rreplay:function:library", b"load", b"REPLACE", b"code"]
    flush = [b"@function", b"__rreplay:function::flush", b"flush"]
    assert folded_ahead([*REPEATS, load, flush, load]) is None
