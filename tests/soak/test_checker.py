"""The checker on histories small enough to read."""

import pytest
import redis

from rreplay.backlog.conflicts import Record, Side
from rreplay.lab import Entry
from tests.soak import workloads
from tests.soak.growth import growth
from tests.soak.history import Fate, Op, settle_fates
from tests.soak.service import Outage, hindrances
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
    settle_fates(ops, {"old": ("new", replica_had)}, {"new"}, lambda: {"old": [(0, agent_had)]})
    assert [each.fate for each in ops] == [Fate.KEPT] * kept + [Fate.EXCUSED] * (3 - kept) + [Fate.KEPT]


def test_only_a_write_in_a_gap_of_a_broken_stream_is_unread():
    ops = [op("add", offset=offset) for offset in (10, 20, 30)] + [op("add", site="b", offset=20)]
    settle_fates(ops, {}, {"a", "b"}, lambda: {"a": [(0, 10), (25, 30)]}, broken={"a"})
    assert [each.unread for each in ops] == [False, True, False, False]


@pytest.mark.parametrize(("shipped_at", "fate"), [(15, Fate.EXCUSED), (28, Fate.KEPT)])
def test_an_unread_write_that_redis_lost_is_excused_unless_a_recovery_had_shipped_it(shipped_at, fate):
    ops = [op("add", offset=offset) for offset in (10, 20, 30)]
    settle_fates(ops, {}, {"new"}, lambda: {"a": [(0, 10), (25, 30)]}, {"a"}, {("a", KEY): shipped_at})
    assert [each.fate for each in ops] == [Fate.KEPT, fate, Fate.KEPT]


@pytest.mark.parametrize(
    ("read", "logged", "right"), [(b"1", b"", True), (None, b"1", True), (None, b"3", False)]
)
def test_a_value_that_no_client_replaced_must_be_in_the_conflict_log(read, logged, right):
    ops = [op("SET", b"1", reply=None), op("SET", b"2", reply=read, site="b")]
    record = Record(1, "lost", 0, KEY, Side("a", 0, "set", [b"SET", KEY, logged]))
    outcome = Outcome({KEY: Entry("", b"2", None)}, conflicts=(record,))
    assert (not list(workloads.Registers(1, ["a", "b"]).check_log(ops, outcome))) == right


@pytest.mark.parametrize(
    ("error", "outages", "served_elsewhere", "right"),
    [
        (redis.TimeoutError(), [], 50, False),
        (redis.TimeoutError(), [], 0, True),
        (redis.TimeoutError(), [Outage("a", 9, 11)], 50, True),
        (redis.TimeoutError(), [Outage("b", 9, 11), Outage("a", 1, 2)], 50, False),
        (redis.ResponseError("BUSY"), [], 0, False),
    ],
)
def test_only_its_own_redis_or_the_machine_may_hold_a_client_up(error, outages, served_elsewhere, right):
    others = [op("add", site="b", start=11, end=11)] * served_elsewhere
    ops = [op("add", reply=error, fate=Fate.UNKNOWN, start=10, end=12), *others]
    assert (not list(hindrances(ops, outages))) == right


@pytest.mark.parametrize(
    ("memory", "old_origins", "flat"),
    [
        ([80, 100, 105, 104, 125, 106, 107], 10, True),
        ([80, 100, 105, 104, 104, 106, 107], 30, False),
        ([80, 91, 102, 113, 124, 135, 144], 10, False),
    ],
)
def test_a_figure_may_rise_only_while_the_rings_fill(memory, old_origins, flat):
    rest = dict.fromkeys(["peak_memory_mb", "objects", "handles", "rings_kb", "other_files_kb"], 1)
    usage = [
        rest | {"seconds": 40 + 130 * at, "memory_mb": mb, "old_origins": old_origins}
        for at, mb in enumerate(memory)
    ]
    assert (not list(growth(usage))) == flat
