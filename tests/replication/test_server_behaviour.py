"""Settings and habits of real servers that the agent must allow for."""

import asyncio
import random
from contextlib import closing

import msgpack
import pytest
from msgspec.structs import replace

from rreplay.config import Config
from rreplay.config.values import redis_url
from rreplay.core.seals import Verdict
from rreplay.core.sites.globs import matcher
from rreplay.errors import UserError
from rreplay.lab.host import LOOPBACK
from rreplay.store import script
from rreplay.store.connection import Connection, Node
from rreplay.store.events import Listener
from rreplay.store.topology import Locator


def seats(url, **changes):
    async def locate():
        with closing(Locator()) as locator:
            return await locator.seats(Config(path=None, site="a", redis=replace(redis_url(url), **changes)))

    return asyncio.run(locate())


def test_globs_match_the_keys_that_the_server_matches(lab):
    client, chance = lab.redis().client(), random.Random(0)
    keys = {"".join(chance.choices("abc![]^-\\*\n", k=chance.randint(1, 3))).encode() for _ in range(500)}
    client.mset(dict.fromkeys(keys, 1))
    globs = ["".join(chance.choices("abc![[]]^-\\**?", k=chance.randint(1, 6))) for _ in range(1500)]
    for glob in ["[!a]", "[c-a]", "[ab", "[a\\]]", "[]", "[^]", "a\\", "*a*b*", *globs]:
        assert set(filter(matcher([glob]), keys)) == set(client.keys(glob)), glob


def test_no_key_makes_a_glob_backtrack():
    assert not matcher(["*a" * 20 + "*b"])(b"a" * 10_000)


def test_masters_that_never_fail_over_are_not_taken_for_failed(lab):
    cluster = lab.cluster(2, args=("--cluster-replica-no-failover", "yes"))
    assert b"nofailover" in cluster.masters()[0].admin.execute_command("CLUSTER", "NODES")
    assert [seat.failing for seat in seats(cluster.url)] == [False, False]


def test_a_sentinel_that_has_lost_the_master_is_passed_over(lab):
    group = lab.sentinel(replicas=0, sentinels=2)
    name = redis_url(group.url).master_name
    group.sentinels[0].admin.execute_command("SENTINEL", "REMOVE", name)
    assert [seat.node.address for seat in seats(group.url)] == [(LOOPBACK, group.nodes[0].port)]
    with pytest.raises(UserError, match="no master named"):
        seats(group.url, master_name="other")


def test_the_listener_outlives_a_look_alike_event_and_gives_up_when_dropped(lab):
    server = lab.redis()

    async def listen():
        listener = Listener(await Connection.open(Node((LOOPBACK, server.port))))
        listener.enabled = True
        listener.subscribe(b"own")
        while not server.admin.spublish("own", "first"):
            await asyncio.sleep(0.01)
        for channel in ("__keyevent@0__:x__:expired", f"__keyevent@{'1' * 5000}__:expired"):
            assert server.admin.publish(channel, "key") == 1
        server.admin.spublish("own", "second")
        assert (await listener.until(b"second")).counted() == {}
        assert listener.unclaimed() is None  # what came before the first mark was not heard
        assert await listener.until(b"first") is None
        assert listener.unclaimed() == {}
        server.admin.client_kill_filter(_type="pubsub")
        assert await listener.until(b"never sent") is None

    asyncio.run(listen())


def test_an_expiry_counts_once_if_it_came_before_a_batch_and_not_at_all_inside_one(lab):
    server = lab.redis()
    client = server.admin
    client.config_set("notify-keyspace-events", "Ex")

    def run_batch(nonce, *commands):
        body = msgpack.packb([[0, commands]] if commands else [], use_bin_type=False)
        client.eval(script.APPLY.source, 0, "own", client.hget("own", "end") or "", "1", nonce, "seal", body)

    async def listen():
        listener = Listener(await Connection.open(Node((LOOPBACK, server.port))))
        listener.enabled = True
        listener.subscribe(b"own")
        while not client.spublish("own", "first"):
            await asyncio.sleep(0.01)
        client.set("before", 1, px=1)
        while client.exists("before"):
            await asyncio.sleep(0.01)
        client.set("before", 2, ex=100)
        # The agent ends the first key itself, for which Redis sends no event. The second expires on a read.
        ended = [b"@expired", b"before", b"%d" % 2**50]
        run_batch("second", ended, [b"set", b"inside", b"1", b"PXAT", b"1"], [b"incr", b"inside"])
        heard, delete = await listener.until(b"second"), (0, b"before")
        assert heard.counted() == {(*delete, Verdict.EXPIRED): 1}
        assert heard.are_expiries_of([delete])
        assert not any(map(heard.are_expiries_of, ([], [delete, delete], [(1, b"before")], [(0, b"inside")])))

    asyncio.run(listen())
