import asyncio
import contextlib
import itertools

import pytest
from mesh_kit import MB, caught_up, on_net, until

from rreplay.link import CallError
from rreplay.link.calls import WINDOW_BYTES


class Endless:
    def __init__(self):
        self.sent, self.stopped = 0, False

    async def __call__(self, caller, request):
        try:
            for self.sent in itertools.count(1):
                yield bytes(MB // 8)
        finally:
            self.stopped = True


async def echo(caller, request):
    yield caller
    yield request


async def collect(caller, *arguments, **options):
    return [reply async for reply in caller.mesh.call(*arguments, **options)]


@on_net
async def test_calls_reach_far_sites_siblings_and_the_agent_itself(net):
    a, _, c = await net.sites("ab bc")
    sibling = await net.agent("a", "2")
    sibling.mesh.set_siblings([a.address])
    await until(lambda: sibling.mesh.reachable("c"))
    request = {"bytes": b"\xff" * 10 * MB, "text": "é", "list": [1, None]}
    for agent in (a, c, sibling):
        agent.mesh.serve("echo", echo)
        assert await collect(sibling, agent.site, "echo", request, agent=agent.name) == ["a", request]
    assert await collect(c, "c", "echo", 1) == ["c", 1]


@on_net
async def test_failures_reach_the_caller(net):
    a, _, c = await net.sites("ab bc")

    async def failing(caller, request):
        yield 1
        raise KeyError("oops")

    c.mesh.serve("failing", failing)
    for site, name, agent, message in [
        ("c", "failing", None, "failed at site c: KeyError"),
        ("c", "unknown", None, "does not serve"),
        ("x", "failing", None, "site x is not reachable"),
        ("c", "failing", "9", "agent 9 of site c"),
    ]:
        with pytest.raises(CallError, match=message):
            await collect(a, site, name, None, agent=agent)
    assert c.peer("b")["connects"] == 1


@pytest.mark.parametrize("site", "ac")
@on_net
async def test_a_slow_caller_holds_the_handler_back_and_closing_stops_it(net, site):
    agents = a, _, c = await net.sites("ab bc")
    handler, window = Endless(), WINDOW_BYTES // (MB // 8)
    (a if site == "a" else c).mesh.serve("endless", handler)
    async with contextlib.aclosing(a.mesh.call(site, "endless", None)) as replies:
        await anext(replies)
        await until(lambda: handler.sent >= window)
        for _ in range(10):
            c.write()
            await caught_up(c, a)
        assert handler.sent == window
        for _ in range(3 * window):
            await anext(replies)
    await until(lambda: handler.stopped and not any(agent.mesh.stats()["calls"] for agent in agents))


@pytest.mark.parametrize("victim", [1, 2])
@on_net
async def test_a_broken_path_ends_the_call_at_both_ends(net, victim):
    agents = a, _, c = await net.sites("ab bc")
    c.mesh.serve("endless", handler := Endless())
    replies = a.mesh.call("c", "endless", None)
    await anext(replies)
    await agents[victim].stop()
    with pytest.raises(CallError, match=r"broke|stopped"):
        async for _ in replies:
            pass
    await until(lambda: handler.stopped)


@on_net
async def test_frames_pass_a_bulk_call_on_a_capped_link(net):
    a, b = await net.agent("a"), await net.agent("b")
    a.dial(b, bandwidth=MB)
    a.mesh.serve("endless", handler := Endless())
    await until(lambda: b.mesh.reachable("a"))
    call = asyncio.create_task(collect(b, "a", "endless", None))
    await until(lambda: handler.sent * MB // 8 >= WINDOW_BYTES)
    a.write(500)
    await caught_up(a, b)
    assert b.peer("a")["bytes_received"] < WINDOW_BYTES // 2
    call.cancel()
    await until(lambda: handler.stopped)
