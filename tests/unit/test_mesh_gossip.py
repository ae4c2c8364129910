import time

import pytest
from mesh_kit import caught_up, linked, make_report, on_net, until

from rreplay.errors import UserError


@on_net
async def test_sites_and_reports_are_learned_through_relays_and_kept_across_a_restart(net):
    a, _, c = await net.sites("ab bc")
    changes = []
    c.mesh.on_change.append(lambda: changes.append(dict(c.mesh.reports())))
    a.mesh.announce("routes", {"keys": [b"\xff", 1]})
    a.mesh.publish(report := make_report("a", 7, applied={"b/0/1": 3}))
    await until(lambda: {("a", "0"): report} in changes)
    assert (c.mesh.sites(), c.mesh.reachable("a"), c.mesh.agents("a")) == (set("abc"), True, ["1"])
    await a.stop()
    await until(lambda: not c.mesh.reachable("a"))
    for running in net.running:
        await running.stop()
    await c.start()
    assert (c.mesh.sites(), c.mesh.agents("a")) == (set("abc"), [])
    assert c.mesh.reports() == {("a", "0"): report}
    assert c.mesh.announcements("routes") == {"a": {"keys": [b"\xff", 1]}}


@on_net
async def test_reports_travel_as_coalesced_deltas_and_can_be_withdrawn(net):
    a, b, c = await net.sites("ab bc")
    applied = {f"x/{shard}/1": 1 for shard in range(500)}
    a.mesh.publish(make_report("a", 0, applied=applied))
    await until(c.mesh.reports)
    before = c.peer("b")["bytes_received"]
    del applied["x/3/1"]
    for seq in range(1, 101):
        a.mesh.publish(report := make_report("a", seq, applied=applied | {"x/7/1": seq, "y/0/1": 1}))
    await until(lambda: c.mesh.reports()["a", "0"] == report)
    assert c.peer("b")["bytes_received"] - before < 1000
    a.mesh.withdraw("0")
    await until(lambda: not b.mesh.reports() and not c.mesh.reports())


@on_net
async def test_a_report_lost_on_a_silent_link_comes_another_way(net):
    a, b, c = await net.sites("ab bc")
    a.dial(c, through=(tunnel := await net.tunnel(c)))
    await linked([a, b, c], 3)
    tunnel.swallows = True
    a.mesh.publish(make_report("a", 1))
    a.write(3)
    await until(c.mesh.reports)
    await caught_up(a, c)
    await until(lambda: a.peer("c")["state"] == "down")
    assert "nothing heard" in a.error("c")


@on_net
async def test_an_agent_without_its_disk_and_with_a_slow_clock_replaces_its_old_news(net, monkeypatch):
    a, b = await net.sites("ab")
    a.mesh.announce("instance", "old")
    await until(lambda: b.mesh.announcements("instance"))
    await a.stop()
    (a.directory / "mesh.state").write_bytes(b"damaged")
    monkeypatch.setattr(time, "time_ns", lambda now=time.time_ns: now() - 600 * 10**9)
    await a.start()
    a.mesh.announce("instance", "new")
    await until(lambda: b.mesh.announcements("instance") == {"a": "new"} and b.mesh.reachable("a"))


@on_net
async def test_live_agents_of_one_site_that_disagree_are_visible(net):
    one, two, b = await net.agent("a", "1"), await net.agent("a", "2"), await net.agent("b")
    for agent in (one, two):
        agent.dial(b)
        agent.mesh.announce("instance", agent.name)
    await until(
        lambda: b.mesh.conflicts("instance") == one.mesh.conflicts("instance") == {"a": {"1": "1", "2": "2"}}
    )
    await two.stop()
    await until(lambda: not b.mesh.conflicts("instance"))
    assert b.mesh.announcements("instance") == {"a": "1"}


@on_net
async def test_a_forgotten_site_is_dropped_everywhere_until_it_starts_anew(net):
    a, b, c = await net.sites("ab cb")
    c.mesh.publish(make_report("c", 1))
    await until(a.mesh.reports)
    a.mesh.forget("c")
    await until(lambda: b.rejected("forgotten") >= 2 and "was forgotten" in c.error("b"))
    assert a.mesh.sites() == b.mesh.sites() == set("ab")
    assert a.mesh.reports() == b.mesh.reports() == {}
    await c.stop()
    await c.start()
    await until(lambda: a.mesh.reachable("c") and a.mesh.reports())
    for site in ("a", "typo"):
        with pytest.raises(UserError, match="name one of: b, c"):
            a.mesh.forget(site)


@on_net
async def test_a_pause_lasts_through_a_restart_until_it_is_resumed(net):
    a, b = await net.sites("ba")
    a.mesh.pause("b")
    await a.stop()
    await a.start()
    a.write()
    await until(lambda: a.rejected("paused") and "paused" in b.error("a"))
    assert b.last(a) == 0
    assert a.peer("b")["state"] == "paused"
    a.mesh.resume("b")
    await caught_up(a, b)
