import pytest

from rreplay.core.merging.refusals import Entry
from rreplay.core.sites.reconcile import Failure, Standing, undoable, verdicts

ORIGIN = "a/0/1"
FIRST, SECOND = Entry(ORIGIN, 1, b"key"), Entry(ORIGIN, 2, b"key")


def standing(*entries, final=True, highest=9, audience=None):
    return Standing({ORIGIN: highest}, [Failure(entry, final, audience) for entry in entries])


def judge(quorum, **standings):
    return list(verdicts(standings, {"a": "bc"}, {"a": quorum}))


@pytest.mark.parametrize(
    ("quorum", "others", "state", "outcome"),
    [
        (1, {"c": standing(FIRST)}, "refused", "succeeded"),
        (2, {"c": standing()}, "applied", "succeeded"),
        (2, {"c": standing(highest=0)}, "lacking", "pending"),
        (2, {}, "unknown", "pending"),
        (2, {"c": standing(FIRST, final=False)}, "retrying", "pending"),
        (2, {"c": standing(FIRST)}, "refused", "failed"),
        (3, {}, "unknown", "failed"),
    ],
)
def test_an_entry_fails_only_when_final_refusals_leave_no_quorum(quorum, others, state, outcome):
    [verdict] = judge(quorum, b=standing(FIRST), **others)
    assert (verdict.states, verdict.outcome) == ({"b": "refused", "c": state}, outcome)


def test_a_site_that_a_route_leaves_out_does_not_make_up_the_quorum():
    [verdict] = judge(2, b=standing(FIRST, audience=frozenset("ab")), c=standing())
    assert (verdict.states, verdict.outcome) == ({"b": "refused"}, "failed")


def test_a_rollback_never_takes_back_an_entry_that_succeeded():
    found = judge(2, b=standing(FIRST, SECOND), c=standing(FIRST))
    assert undoable(found, "bc") == {"c": [FIRST]}
    assert undoable(found, "b") == {}
