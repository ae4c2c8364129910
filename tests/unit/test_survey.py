import asyncio
from unittest.mock import AsyncMock, Mock

from rreplay.agent.service import roster
from rreplay.agent.shard import survey
from rreplay.agent.shard.tail import Tail
from rreplay.core.frames import ALL_SLOTS
from rreplay.store.topology import Layout


def test_a_replaced_master_is_answered_for_by_its_successor_which_may_have_got_the_key(monkeypatch):
    monkeypatch.setattr(survey, "own_layout", AsyncMock(return_value=Layout(ALL_SLOTS)))
    capture = Mock(unreleased=lambda _: (), unreleased_slots=set, last_seal=None)
    tail = Tail(Mock(), Mock(), Mock(), capture, Mock(), Mock(), None)
    tail.orphaned, tail.successor = True, Mock(pipeline=AsyncMock(return_value=[b"OK", 1]))
    question = survey.Question("source", keys=[(0, b"key")], replaced=True)
    answer = asyncio.run(survey.Survey(Mock())._answer("target", tail, question))
    assert answer.moved_here == {(0, b"key")}


def test_no_survey_is_complete_while_a_master_that_this_agent_has_never_met_is_down(monkeypatch):
    monkeypatch.setattr(roster, "_stored_name", AsyncMock(return_value="up"))
    seats = [
        Mock(node_id="1", failing=False, layout=Layout(((0, 99),))),
        Mock(node_id="2", failing=True, layout=Layout(((100, 16383),))),
    ]
    found = asyncio.run(roster.Lookout(Mock())._roster(0, seats))
    assert found.answering > found.shards == {"up"}
