import asyncio
from types import SimpleNamespace

import pytest

from rreplay.agent.shard import resume
from rreplay.core import seals
from rreplay.core.seals import Checkpoint, Seal

ORIGIN = "a/0/old"
SEAL = Seal(
    seals.VERSION,
    b"",
    ORIGIN,
    0,
    (),
    {ORIGIN: 5},
    {},
    {},
    Checkpoint("id", 0, 0, ORIGIN, 5, 0),
    {},
    "other",
    {},
)


def await_rings(monkeypatch, held, offered):
    """No more frames arrive, as on a full disk."""
    monkeypatch.setattr(resume, "_PATIENCE_S", 0)
    context = SimpleNamespace(
        backlog=SimpleNamespace(last=lambda _: held, renamed=dict), mesh=SimpleNamespace(reports=dict)
    )
    try:
        asyncio.run(resume.await_rings(context, SEAL, {ORIGIN: offered}))
    except ConnectionError:
        return "yields"
    return "starts"


@pytest.mark.parametrize(
    ("held", "offered", "outcome"), [(5, 6, "yields"), (0, 6, "yields"), (6, 6, "starts"), (0, 5, "starts")]
)
def test_an_agent_yields_a_new_master_to_one_with_more_frames_past_the_seal(
    monkeypatch, held, offered, outcome
):
    assert await_rings(monkeypatch, held, offered) == outcome
