"""The checker on histories small enough to read."""

import pytest

from rreplay.lab import Entry
from tests.soak import workloads
from tests.soak.history import Fate, Op, settle_fates
from tests.soak.workloads import Outcome

KEY = b"k"


def op(action, value=None, reply=1, site="a", fate=Fate.KEPT, **more):
    return Op(site, action, KEY, value=value, reply=reply, fate=fate, **{"stream": site} | more)


def findings(kind, ops, value, deadline=None):
    contents = {} if value is None else {KEY: Entry("", value, deadline)}
    return list(kind(1, ["a", "b"]).check(ops, Outcome(contents)))


@pytest.mark.parametrize(
    ("total", "right"), [(1, True), (5, True), (4, False), (2, False), (9, False), (17, False)]
)
def test_an_increment_counts_once_and_an_unanswered_one_at_most_once(total, right):
    ops = [op("add", 0), op("add", 1, fate=Fate.UNKNOWN)]
    assert (not findings(workloads.Counters, ops, total)) == right


@pytest.mark.parametrize(
    ("first", "second", "may_win"),
    [
        ({"offset": 1}, {"offset": 2}, False),
        ({}, {"site": "b", "reply": b"1"}, False),
        ({"stamped_by": 5}, {"site": "b", "start": 6}, False),
        ({"stamped_by": 5}, {"site": "b", "start": 4}, True),
        ({"offset": 1}, {"offset": 2, "fate": Fate.EXCUSED}, True),
    ],
)
def test_an_earlier_write_wins_only_where_its_timestamp_may_be_later(first, second, may_win):
    ops = [op("SET", b"1", **first), op("SET", b"2", **second)]
    assert (not findings(workloads.Registers, ops, b"1")) == may_win
    assert not findings(workloads.Registers, ops, b"2")
    assert findings(workloads.Registers, ops, None)


def test_a_deleted_key_may_not_come_back():
    assert findings(workloads.Registers, [op("SET", b"1", offset=1), op("DEL", offset=2)], b"1")


@pytest.mark.parametrize(
    ("pops", "left", "right"),
    [
        ([], [b"1"], True),
        ([], [], False),
        ([], [b"1", b"1"], False),
        ([{"fate": Fate.UNKNOWN}], [], True),
        ([{}], [b"1"], False),
        ([{}, {}], [], False),
        ([{}, {"site": "b"}], [], True),
    ],
)
def test_a_job_stays_until_it_is_taken_and_no_site_takes_it_twice(pops, left, right):
    ops = [op("push", b"1"), *(op("pop", reply=b"1", **pop) for pop in pops)]
    assert (not findings(workloads.Queues, ops, left)) == right


@pytest.mark.parametrize("renewed", [0, 1])
def test_a_session_is_there_if_and_only_if_it_was_renewed(renewed):
    ops = [op("open"), op("renew", reply=renewed)]
    assert not findings(workloads.Sessions, ops, KEY if renewed else None, deadline=1)
    assert findings(workloads.Sessions, ops, None if renewed else KEY, deadline=1)


def test_half_a_transaction_is_a_finding():
    assert findings(workloads.Transactions, [op("read", reply=[b"1", None])], None)


@pytest.mark.parametrize(
    ("replica_had", "agent_had", "kept"), [(10, 0, 1), (10, 20, 2), (20, 10, 2), (0, 0, 0)]
)
def test_only_what_neither_the_new_master_nor_an_agent_had_is_excused(replica_had, agent_had, kept):
    ops = [op("add", stream="old", offset=offset) for offset in (10, 20, 30)] + [
        op("add", stream="new", offset=40)
    ]
    settle_fates(ops, {"old": ("new", replica_had)}, {"new"}, lambda: {"old": agent_had})
    assert [each.fate for each in ops] == [Fate.KEPT] * kept + [Fate.EXCUSED] * (3 - kept) + [Fate.KEPT]
