import asyncio
from collections import deque
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest

from rreplay.agent.shard.tail import Tail
from rreplay.core.frames import ALL_SLOTS
from rreplay.core.merging.batch import Batch
from rreplay.core.seals import VERSION, Checkpoint, Seal, Verdict
from rreplay.store.connection import RedisError
from rreplay.store.shard import Shard


def test_an_expiry_stays_one_when_the_master_is_lost_during_its_review():
    expired, deleted = bytes([Verdict.EXPIRED]), bytes([Verdict.DELETED])
    stretch = SimpleNamespace(verdicts=None, recorded=False, seal=Mock(), end_offset=0)
    # The first verdict takes the keyspace events, so a second would find none.
    judge = Mock(verdicts=AsyncMock(return_value=expired), last_verdicts=Mock(return_value=deleted))
    capture = Mock(stretches=deque([stretch]), derive=list)
    tail = Tail(Mock(), Mock(), Mock(), capture, judge, Mock(), None)

    async def review(tail, _, verdicts):
        if not tail.orphaned:
            raise ConnectionError
        return verdicts

    tail.review, tail._deadlines = review, Mock(review=AsyncMock(side_effect=lambda _, verdicts: verdicts))
    with pytest.raises(ConnectionError):
        asyncio.run(tail.judge_stretches())
    tail.orphaned = True
    asyncio.run(tail.judge_stretches())
    assert stretch.verdicts == expired


def test_the_end_of_a_replaced_stream_stays_here_while_another_agent_may_have_shipped_it():
    capture = Mock(stretches=deque([SimpleNamespace(verdicts=b"")]), derive=list, has_unsealed_writes=False)
    tail = Tail(Mock(), Mock(), Mock(), capture, Mock(), Mock(), None)
    asyncio.run(tail.seal_alone(may_ship=lambda: False))
    capture.release.assert_not_called()
    asyncio.run(tail.seal_alone())
    capture.release.assert_called()


def test_a_new_term_gets_the_unreleased_frames_that_the_last_one_took():
    capture = Mock(stretches=deque([SimpleNamespace(frames=["held"])]), derive=lambda: ["held"])
    tail = Tail(Mock(), Mock(), Mock(), capture, Mock(), Mock(), None)
    tail.may_ship = lambda: False
    tail.ship()
    assert tail.take_frames() == ["held"]
    tail.offer_unreleased()
    assert tail.take_frames() == ["held"]


def tail_that_is_refused_its_first_verdict():
    """Its first seal closes a stretch with a lone DEL, and a client's script starts right after it."""
    capture = Mock(stretches=deque(), derive=list, last_seal=None, offset=0)

    async def run(seal, _):
        capture.last_seal = seal
        if not capture.stretches:
            capture.stretches.append(SimpleNamespace(verdicts=None, recorded=False, seal=seal, end_offset=1))
        return Mock(heard=True)

    judge = Mock(verdicts=AsyncMock(side_effect=[RedisError("BUSY"), bytes([Verdict.DELETED])]))
    return Tail(Mock(), Mock(run=run), Mock(), capture, judge, Mock(), None)


def test_a_batch_that_ran_is_never_reported_as_refused():
    tail = tail_that_is_refused_its_first_verdict()
    with pytest.raises(ConnectionError, match="a batch ran"):
        asyncio.run(tail.seal(Batch(advanced={"a/0/1": 1}), ALL_SLOTS, {}, {}))


def test_a_second_try_at_a_verdict_waits_for_no_events_that_the_first_took():
    tail = tail_that_is_refused_its_first_verdict()
    with pytest.raises(RedisError):
        asyncio.run(tail.seal_often(ALL_SLOTS, {}, {}))
    asyncio.run(tail.seal_often(ALL_SLOTS, {}, {}))
    assert [call.args[1] for call in tail.judge.verdicts.await_args_list] == [True, False]


def test_nothing_that_would_hide_a_flush_from_a_restart_is_stored_while_seals_are_unread():
    capture = Mock(stretches=deque([SimpleNamespace(verdicts=b"")]), derive=list, chunker=Mock(emptied=False))
    shard = Mock(run=AsyncMock())
    tail = Tail(Mock(), shard, Mock(), capture, Mock(), Mock(), None)

    async def is_behind_and_meets_a_flush():
        capture.release.reset_mock()
        capture.chunker.emptied = shard.run.await_count >= 2
        return False

    tail._reads_seals_soon, tail._read_seals = is_behind_and_meets_a_flush, AsyncMock()
    asyncio.run(tail.seal_often(ALL_SLOTS, {}, {}))
    assert shard.run.await_count == 2
    capture.release.assert_not_called()


def test_the_end_of_a_replaced_stream_is_judged_by_the_time_at_redis():
    last = Seal(VERSION, b"", "a/0/1", 0, (), {}, {}, {}, Checkpoint("", 0, 0, "a/0/1", 0, 0), {}, "", {})
    capture = Mock(stretches=deque(), last_seal=last, chunker=Mock(in_transaction=False))
    shard = Shard(Mock(), b"", {"redis_version": "7.0.0", "server_time_usec": "5000000"})
    asyncio.run(Tail(Mock(), shard, Mock(), capture, Mock(), Mock(), None).seal_alone())
    assert 5000 <= capture.seal_alone.call_args.args[1] < 65_000
