import asyncio
from collections import deque
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest

from rreplay.agent.tail import Tail
from rreplay.core.seals import Verdict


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

    tail.review, tail._deadlines = review, Mock(review=lambda _, verdicts: verdicts)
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
