import asyncio
import errno
import os
import random
import shutil

import pytest
from mesh_kit import MB, caught_up, linked, make_frame, on_net, until

from rreplay.config.model import Peer
from rreplay.core.frames import site_uuid, unpack_part


def commands(frame):
    return [sum(len(run) for _, run in unpack_part(part)) for part in frame.parts]


def flip_byte(agent, writer, seq):
    body = make_frame(writer.origin, seq).parts[0].body
    (path,) = agent.directory.glob(f"{writer.site}*/*.seg")
    data = bytearray(path.read_bytes())
    data[data.index(body) + len(body) // 2] ^= 1
    path.write_bytes(data)


@on_net
async def test_frames_cross_a_chain_both_ways_and_gather_its_uuids(net):
    a, b, c = await net.sites("ab cb")
    a.write(100)
    c.write(3)
    await caught_up(a, b, c)
    await caught_up(c, a, b)
    assert c.frame(a, 100).parts == a.frame(a, 100).parts
    assert c.frame(a, 100).path == tuple(map(site_uuid, "abc"))
    assert a.frame(c, 1).path == tuple(map(site_uuid, "cba"))


@on_net
async def test_a_full_mesh_gets_one_copy_of_each_frame(net):
    agents = await net.sites("ab ac ad bc bd cd")
    for _ in range(20):
        for agent in agents:
            agent.write(10)
        for agent in agents:
            await caught_up(agent, *agents)
    assert [agent.frames_from_other_sites() for agent in agents] == [600] * 4


@on_net
async def test_a_frame_enters_a_site_once_and_reaches_siblings_unchanged(net):
    a, first, second = await net.agent("a"), await net.agent("b", "1"), await net.agent("b", "2")
    first.mesh.set_siblings([first.address, second.address])
    a.configure(peers={"b": Peer(addresses=(first.address, second.address))})
    await linked([a, first, second], 3)
    a.write(50)
    await caught_up(a, first, second)
    assert first.frames_from_other_sites() + second.frames_from_other_sites() == 50
    assert first.frame(a, 50) == second.frame(a, 50)
    await first.stop()
    a.write(50)
    await caught_up(a, second)


@on_net
async def test_a_standby_goes_on_with_its_sibling_s_origin(net):
    active, standby, b = await net.agent("a", "1"), await net.agent("a", "2"), await net.agent("b")
    active.mesh.set_siblings([standby.address])
    b.configure(peers={"a": Peer(addresses=(active.address, standby.address))})
    active.write(5)
    await caught_up(active, standby, b)
    standby.write(5)
    await caught_up(standby, active, b)
    assert b.last(active) == 10


@on_net
async def test_frames_go_round_a_dead_relay(net):
    a, b, c, d, e = await net.sites("ab bc cd de ea")
    a.write(10)
    await caught_up(a, c)
    await b.stop()
    a.write(10)
    await caught_up(a, c, d, e)
    assert c.frame(a, 20).path == tuple(map(site_uuid, "aedc"))


@on_net
async def test_a_restarted_agent_resumes_from_its_ring(net):
    a, b = await net.sites("ab")
    a.write(10)
    await caught_up(a, b)
    await b.stop()
    a.write(5)
    await b.start()
    await caught_up(a, b)
    assert b.frames_from_other_sites() == 5


@on_net
async def test_the_last_frames_of_a_dead_site_reach_every_site(net):
    a, b, c, d = await net.sites("ab ac bc cd")
    await c.stop()
    a.write(10)
    await caught_up(a, b)
    await a.stop()
    await c.start()
    await until(lambda: c.last(a) == d.last(a) == 10)


@pytest.mark.parametrize("direction", ["both", "send"])
@on_net
async def test_a_site_that_lost_its_disk_gets_its_own_frames_back(net, direction):
    a, b = await net.agent("a"), await net.agent("b")
    a.dial(b, direction=direction)
    a.write(10)
    await caught_up(a, b)
    await a.stop()
    shutil.rmtree(a.directory)
    await a.start()
    await until(lambda: a.last(a) == 10)
    before = a.frames_from_other_sites()
    a.write(10)
    await caught_up(a, b)
    assert a.frames_from_other_sites() == before


@on_net
async def test_what_a_relay_overwrote_comes_from_a_further_agent(net):
    a, b, c = await net.agent("a"), await net.agent("b", ring_size=MB), await net.agent("c")
    a.dial(b)
    a.write(300, size=10_000)
    await caught_up(a, b)
    assert b.backlog.first(a.origin) > 1
    c.dial(b)
    await caught_up(a, c)
    assert c.backlog.first(a.origin) == 1
    a.write()
    await caught_up(a, c)
    assert c.frame(a, 301).path == tuple(map(site_uuid, "abc"))


@on_net
async def test_when_nobody_holds_the_next_frame_the_ring_restarts_at_the_oldest_offered(net):
    a, b = await net.agent("a", ring_size=2 * MB), await net.agent("b", ring_size=MB)
    c = await net.agent("c")
    a.dial(b)
    for _ in range(10):
        a.write(50, size=10_000)
        await caught_up(a, b)
    c.dial(b)
    await caught_up(a, c)
    assert 1 < c.backlog.first(a.origin) == a.backlog.first(a.origin) < b.backlog.first(a.origin)


@on_net
async def test_a_flipped_byte_is_mended_from_another_agent(net):
    a, b = await net.sites("ab")
    a.write(10)
    await caught_up(a, b)
    await b.stop()
    flip_byte(b, a, 4)
    await b.start()
    mended = []
    b.backlog.on_mend.append(mended.append)
    assert b.frame(a, 4) is None
    await until(lambda: mended)
    assert b.frame(a, 4).parts == a.frame(a, 4).parts


@on_net
async def test_a_damaged_frame_that_nobody_else_holds_is_reported_lost_and_skipped(net):
    a, b = await net.agent("a"), await net.agent("b")
    a.write(10)
    await a.stop()
    flip_byte(a, a, 4)
    await a.start()
    a.dial(b)
    await caught_up(a, b)
    assert b.backlog.first(a.origin) == 5
    await until(lambda: a.mesh.lost() == {(a.origin, 4)})


@on_net
async def test_frames_wait_while_the_disk_is_full(net, monkeypatch):
    a, b = await net.sites("ab")
    a.write(10)

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "pwritev", full)
        await until(lambda: b.mesh.stats()["disk_errors"] >= 2)
    await caught_up(a, b)
    assert b.peer("a")["connects"] == 1


@pytest.mark.parametrize("dialler", ["sender", "receiver"])
@on_net
async def test_a_one_way_link_carries_frames_one_way_and_gossip_both_ways(net, dialler):
    a, b = await net.agent("a"), await net.agent("b")
    b.write(3)
    b.mesh.announce("fact", 1)
    a.dial(b, direction="send") if dialler == "sender" else b.dial(a, direction="receive")
    a.write(3)
    await caught_up(a, b)
    await until(lambda: a.mesh.announcements("fact") == {"b": 1} and a.peer("b")["round_trip_s"] is not None)
    assert a.last(b) == 0
    assert b.peer("a")["frames_sent"] == 0


@on_net
async def test_a_frame_larger_than_the_ring_and_the_cache_crosses_a_relay(net):
    a, b, c = await net.sites("ab bc")
    a.write(size=100 * MB)
    a.write(3)
    await caught_up(a, c)
    assert c.frame(a, 1).parts == a.frame(a, 1).parts
    assert b.peer("a")["connects"] == b.peer("c")["connects"] == 1


@on_net
async def test_a_routed_part_goes_as_far_as_its_last_target_and_no_further(net):
    a, b, c, d, e = await net.sites("ab bc cd be")
    a.write(targets=[("a", "c"), None, ("a",)])
    await caught_up(a, b, c, d, e)
    held = [commands(agent.frame(a, 1)) for agent in (b, c, d, e)]
    assert held == [[1, 1, 0], [1, 1, 0], [0, 1, 0], [0, 1, 0]]


@on_net
async def test_a_routed_part_takes_a_longer_path_of_targets(net):
    a, b, c, d, e = await net.sites("ab bc ad de ec")
    a.write(5, targets=[("a", "c", "d", "e")])
    await caught_up(a, b, c, d, e)
    assert commands(b.frame(a, 5)) == [0]
    assert commands(c.frame(a, 5)) == [1]
    assert c.frame(a, 5).path == tuple(map(site_uuid, "adec"))


@on_net
async def test_a_routed_part_waits_for_a_link_that_is_down(net):
    a, b, c = await net.sites("ab bc ac")
    a.mesh.pause("c")
    await linked([a, b, c], 2)
    asked = []
    serve = a.mesh._calls.handlers["mesh.frames"]
    a.mesh.serve("mesh.frames", lambda *arguments: asked.append(1) or serve(*arguments))
    a.write()
    a.write(targets=[("a", "c")])
    a.write()
    await until(lambda: len(asked) >= 6)
    assert (b.last(a), c.last(a)) == (3, 1)
    assert commands(b.frame(a, 2)) == [0]
    a.mesh.resume("c")
    await caught_up(a, c)
    assert commands(c.frame(a, 2)) == [1]


@on_net
async def test_a_target_that_joins_late_gets_parts_that_its_relay_was_not_given(net):
    a, b = await net.sites("ab")
    a.write(3, targets=[("c",)])
    await caught_up(a, b)
    assert commands(b.frame(a, 1)) == [0]
    c = await net.agent("c")
    c.dial(b)
    await caught_up(a, c)
    assert [commands(c.frame(a, seq)) for seq in (1, 2, 3)] == [[1]] * 3


@pytest.mark.parametrize("seed", range(3))
@on_net
async def test_random_graphs_deliver_every_part_to_its_targets_through_restarts(net, seed):
    rng = random.Random(seed)
    names = "abcdefgh"
    links = {rng.choice(names[:index]) + name for index, name in enumerate(names) if index}
    links |= {"".join(sorted(rng.sample(names, 2))) for _ in range(4)}
    agents = await net.sites(" ".join(sorted(links)))
    for _ in range(6):
        victim = rng.choice(agents)
        await victim.stop()
        for _ in range(20):
            writer = rng.choice([agent for agent in agents if agent is not victim])
            writer.write(targets=[None, tuple(rng.sample(names, 3))][: rng.choice([1, 1, 2])])
            await asyncio.sleep(0)
        await victim.start()
    for writer in agents:
        await caught_up(writer, *agents)
        for agent in agents:
            for seq in range(1, writer.last(writer) + 1):
                for sent, got in zip(
                    writer.frame(writer, seq).parts, agent.frame(writer, seq).parts, strict=True
                ):
                    assert got == sent or agent.site not in sent.targets


@on_net
async def test_a_new_agent_learns_how_far_an_erased_ring_went(net):
    a, b = await net.agent("a"), await net.agent("b")
    a.write(5)
    a.backlog.trim({a.origin: 5}, older_than=1)
    b.dial(a)
    await caught_up(a, b)
    assert b.backlog.first(a.origin) == 6
    a.write()
    await until(lambda: b.frame(a, 6))
