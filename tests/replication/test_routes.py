import time

from topology_kit import (
    PATIENCE,
    one_way,
    pass_writes,
    problems,
    reconfigure,
    stamped,
    wait_problem,
    wait_stable,
    wait_value,
)

from rreplay.backlog import Backlog
from rreplay.core.frames import unpack_part
from rreplay.lab import wait_until


def route(keys, sites):
    return {"routes": [{"keys": keys, "sites": list(sites)}]}


class Watcher:
    """Hears of every write to a site's keys, however short-lived."""

    def __init__(self, site):
        self.client = site.client()
        flags = self.client.config_get("notify-keyspace-events")["notify-keyspace-events"]
        self.client.config_set("notify-keyspace-events", flags + "EA")
        self.events = self.client.pubsub()
        self.events.psubscribe("__keyevent@*")
        assert self.events.get_message(timeout=PATIENCE)

    def written(self):
        self.client.publish("__keyevent@end", "")
        return set(iter(lambda: self.events.get_message(timeout=PATIENCE)["data"], b""))


def unseen_delete(site, key):
    site.client().eval("redis.set_repl(redis.REPL_NONE) redis.call('del', KEYS[1])", 1, key)


def keys_in_rings(site):
    site.agent.stop()
    backlog = Backlog(site.agent.data_dir / "rings", 1 << 30)
    frames = [
        backlog.get(o, n) for o in backlog.origins() for n in range(backlog.first(o), backlog.last(o) + 1)
    ]
    backlog.close()
    return {c[1] for frame in frames for part in frame.parts for _, run in unpack_part(part) for c in run}


def test_a_routed_key_crosses_a_relay_without_entering_its_redis(lab):
    a, b, c, d = lab.sites(*"abcd", links=["ab", "bc", "cd"], settings=route("ac:*", "ac"))
    watcher = Watcher(b)
    a.client().incr("ac:total")
    c.client().incr("ac:total")
    wait_value([a, c], "ac:total", b"2")
    pass_writes(a, b, d)
    pass_writes(c, b, d)
    wait_stable(a, b, c, d)
    assert {key for key in watcher.written() if not key.startswith(b"__rreplay")} == {b"mark:a", b"mark:c"}
    assert b"ac:total" in keys_in_rings(b)
    assert keys_in_rings(d) == {b"mark:a", b"mark:c"}


def test_full_sync_and_repair_keep_a_routed_key_out_of_the_relay(lab):
    a, b, c = group = lab.sites(*"abc", links=["ab", "bc"], settings=route("ac:*", "ac"), start=False)
    a.client().mset({"ac:old": 1, "shared": 1})
    watcher = Watcher(b)
    group.start()
    a.client().set("ac:new", 1)
    wait_value([c], "ac:new", b"1")
    wait_value([c], "ac:old", b"1")
    wait_value([b, c], "shared", b"1")

    c.redis.kill()
    c.redis.start()
    wait_until(lambda: c.client().exists("ac:old", "ac:new", "shared") == 3, PATIENCE, "c to be refilled")
    group.barrier()

    wait_stable(a, b, c)
    unseen_delete(c, "ac:old")
    assert c.client().get("ac:old") is None
    assert a.agent.cli("verify").returncode != 0
    repaired = a.agent.cli("repair", "--yes")
    assert repaired.returncode == 0, repaired.stdout + repaired.stderr
    wait_value([c], "ac:old", b"1")
    group.barrier()
    assert b.agent.cli("verify").returncode == 0
    assert b.agent.cli("repair", "--yes").returncode == 0
    written = watcher.written()
    assert b"shared" in written
    assert not [key for key in written if key.startswith(b"ac:")]


def test_a_routed_key_takes_no_detour_before_a_path_of_targets_has_first_come_up(lab):
    group = lab.sites(*"abcd", links=["ab", "bc", "ad", "dc"], settings=route("acd:*", "acd"), start=False)
    a, b, c, d = group
    c.configure(peers={"d": None})  # so that only d itself knows of that link
    for site in (a, b, c):
        site.agent.start(wait=False)
    for site in (a, b, c):
        site.agent.wait_ready()
    pass_writes(a, b, c)
    a.client().set("acd:1", 1)
    pass_writes(a, b)
    wait_problem(a, "names site d, which has never been reached")
    d.agent.start()
    wait_value([c, d], "acd:1", b"1")
    assert keys_in_rings(b) == {b"mark:a"}


def test_a_key_may_name_its_own_sites(lab):
    a, b, c = lab.sites(*"abc", settings={"routes": [{"keys": "to:*", "sites_from_key": True}]})
    keys = ["to:b:x", "to:b,c:x", "to:nowhere:x"]
    a.client().mset(dict.fromkeys(keys, 1))
    pass_writes(a, b, c)
    assert (b.client().mget(keys), c.client().mget(keys)) == ([b"1", b"1", None], [None, b"1", None])
    wait_problem(a, "names the unknown site 'nowhere'")


def test_a_flush_spares_what_the_flushing_site_does_not_hold(lab):
    a, b, c = lab.sites(*"abc", settings=route("ac:*", "ac"))
    a.client().mset({"ac:1": 1, "shared": 1})
    pass_writes(a, b, c)
    b.client().flushdb()
    pass_writes(b, a, c)
    assert a.client().mget("ac:1", "shared") == c.client().mget("ac:1", "shared") == [b"1", None]


def test_where_rules_disagree_the_narrower_apply_and_both_sites_say_so(lab):
    settings = {"a": route("ab:*", "ab"), "c": {"filter": {"exclude": ["tmp:*"]}}}
    a, b, c = lab.sites(*"abc", site_settings=settings)
    wait_problem(a, "the routes of sites a and b differ")
    wait_problem(b, "the routes of sites b and a differ")
    wait_problem(b, "the filters of sites b and c differ")
    wait_problem(c, "the filters of sites c and b differ")
    b.client().mset({"ab:1": 1, "tmp:b": 1})
    c.client().set("tmp:c", 1)
    pass_writes(b, a, c)
    pass_writes(c, a, b)
    keys = ["ab:1", "tmp:b", "tmp:c"]
    assert a.client().mget(keys) == b.client().mget(keys) == [b"1", b"1", None]
    assert c.client().mget(keys) == [None, None, b"1"]


def test_a_changed_route_fills_the_site_that_it_gains(lab):
    a, b, c = group = lab.sites(*"abc", settings=route("eu:*", "ab"))
    a.client().mset({f"eu:{number}": number for number in range(2000)})
    b.client(2).hset("eu:hash", "field", 1)
    b.client(2).expire("eu:hash", 1000)
    group.barrier()
    assert not c.client().keys("eu:*")

    a.agent.stop()  # it learns of the change only by starting with it
    a.configure(**route("eu:*", "abc"))
    reconfigure([b, c], **route("eu:*", "abc"))
    a.agent.start(wait=False)
    counter, gained = b.client(), c.client(2)
    counted, deadline = 0, time.monotonic() + PATIENCE
    while not gained.exists("eu:hash"):
        counted = counter.incr("eu:total")
        assert time.monotonic() < deadline
    contents = group.wait_equal()
    assert contents[0, b"eu:total"].value == b"%d" % counted
    assert len(contents) == 2002
    wait_until(lambda: "differ" not in problems(c), PATIENCE, "the sites to agree")


def test_unknown_sites_and_targets_without_a_path_are_named(lab):
    settings = {"routes": [{"keys": "x:*", "sites": ["a", "b", "mars"]}]}
    a, b = lab.sites("a", "b", settings=settings, site_settings={"a": one_way("b")})
    wait_problem(a, "the route for 'x:*' names the unknown site 'mars'")
    wait_problem(b, "the route for 'x:*' names site a, but no path leads there")
    stamped(a, "SET", "x:1", 1)
    wait_value([b], "x:1", b"1")
