import asyncio
from collections import deque
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest

from rreplay.agent.tail import Tail
from rreplay.core.seals import Verdict


def test_an_expiry_stays_one_when_the_master_is_lost_during_its_review():
    expired, deleted = bytes([Verdict.EXPIRED]), bytes([Verdict.DELETED])
    stretch = SimpleNamespace(verdicts=None, recorded=False, seal=Mock())
    # The first verdict takes the keyspace events, so a second would find none.
    judge = Mock(verdicts=AsyncMock(return_value=expired), last_verdicts=Mock(return_value=deleted))
    capture = Mock(stretches=deque([stretch]), derive=list)
    tail = Tail(Mock(), Mock(), Mock(), capture, judge, Mock(), None)

    async def review(tail, _, verdicts):
        if not tail.orphaned:
            raise ConnectionError
        return verdicts

    tail.review = review
    with pytest.raises(ConnectionError):
        asyncio.run(tail.judge_stretches())
    tail.orphaned = True
    asyncio.run(tail.judge_stretches())
    assert stretch.verdicts == expired
