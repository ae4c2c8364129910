import asyncio
from unittest.mock import Mock

from rreplay.agent.sync.donors import await_readable


def test_a_refill_waits_for_a_damaged_frame_between_its_attempts():
    backlog = Mock(first=lambda _: 1, last=lambda _: 9, get=Mock(side_effect=["two", None, None, "three"]))
    asyncio.run(await_readable(backlog, {"a/0/1": 1}, {"a/0/1": 3}))
    assert [call.args[1] for call in backlog.get.call_args_list] == [2, 3, 3, 3]
