import asyncio
from unittest.mock import AsyncMock, Mock

import pytest

from rreplay.agent.service import roster
from rreplay.agent.shard import survey
from rreplay.agent.shard.resharding import Resharding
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


def test_a_tail_whose_stream_has_broken_stops_waiting_for_answers():
    tail = Mock(orphaned=False, replica=Mock(error=OSError("disk full")))
    with pytest.raises(OSError, match="disk full"):
        asyncio.run(survey.Survey(Mock()).ask(survey.Question("a"), tail))


def test_a_cycle_is_found_though_a_shard_answers_from_two_agents():
    answers = [Mock(shard="b", waits_for={"a"}), Mock(shard="b", waits_for=set())]
    assert Resharding(Mock(), "a", Mock())._must_go_first({"b"}, answers)
