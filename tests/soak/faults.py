"""The faults. Each is a generator: it names what it needs to itself, and then breaks, holds and mends it."""

import resource
import time
from functools import partial

import redis
from redis.crc import key_slot

from rreplay.backlog.ring import RingView
from rreplay.core.frames import covers
from rreplay.lab import wait_until
from rreplay.lab.host import LOOPBACK
from rreplay.store.own_keys import MAIN_KEY
from tests.soak.workloads import TAGS
from tests.soak.world import LINKS, seals_of, wait_replicated

FAULTS = {}
# Each ends in a full sync, where docs/guarantees.md lists faults of the product that are still open.
RECOVERIES = ("overflow", "two_failovers")
_LIVE_RINGS = 5  # one for each shard
_FILL_BACKLOG = "for _ = 1, 8 do redis.call('publish', 'filler', string.rep('x', 16384)) end"  # leaves no key


def fault(function):
    FAULTS[function.__name__] = function
    return function


def _hold(chance, longest_s=4.5):
    """Some are shorter than a lease or a node's timeout, and some longer."""
    time.sleep(chance.uniform(0.1, longest_s))


def _start(agent):
    agent.start(wait=False)
    agent.wait_for(lambda: _answers(agent), 60, "to answer")


def _answers(agent):
    try:
        return agent.get("/healthz")
    except OSError:
        return False


def _site(world, chance, *names):
    return world.group[chance.choice(names or [site.name for site in world.group])]


def _tailed_master(site, chance):
    """One whose replicas have a seal of its own in their backlog. To replace another is `two_failovers`."""
    place = chance.random()

    def tailed():
        wait_replicated(site.redis)
        masters = site.masters()
        master = masters[int(place * len(masters))]
        seals = seals_of(master)
        stream = master.admin.info("replication")["master_replid"]
        infos = [node.admin.info("replication") for node in getattr(site.redis, "nodes", [master])]
        start = max(
            info["repl_backlog_first_byte_offset"] for info in infos if info["master_replid"] == stream
        )
        places = (seal.checkpoint for seal in seals)
        return any(at.replication_id == stream and at.offset >= start - 1 for at in places) and master

    return wait_until(tailed, 120, f"an agent of {site} to seal", ignore=(redis.ConnectionError,))


@fault
def kill_agent(world, chance):
    yield [agent := chance.choice(world.mortal(world.group.agents))]
    agent.kill()
    _hold(chance)
    world.clients[agent.site].wait_served()
    _start(agent)


@fault
def stop_agent(world, chance):
    yield [agent := chance.choice(world.group.agents)]
    agent.freeze()
    _hold(chance)
    world.clients[agent.site].wait_served()
    agent.thaw()


@fault
def slow_agent(world, chance):
    yield [agent := chance.choice(world.group.agents)]
    for _ in range(chance.randrange(2, 12)):
        agent.freeze()
        _hold(chance, 0.5)
        agent.thaw()
        time.sleep(0.02)


def _cut(world, chance, **how):
    link = chance.choice(LINKS)
    yield [" to ".join(link)]
    world.group.cut(*chance.sample(link, 2), **how)
    _hold(chance)
    for site in link:
        world.clients[site].wait_served()
    world.group.heal(*link)


FAULTS["cut"] = _cut
FAULTS["one_way"] = lambda world, chance: _cut(world, chance, one_way=True)
FAULTS["silent"] = lambda world, chance: _cut(world, chance, silent=True)


@fault
def kill_master(world, chance):
    yield [site := _site(world, chance, "cluster", "sentinel")]
    _replace(site, _tailed_master(site, chance))


@fault
def two_failovers(world, chance):
    """With no seal between them, so that no server has the stream that the agents need."""
    site = _site(world, chance, "cluster", "sentinel")
    yield [site, *site.agents]
    master = _tailed_master(site, chance)
    for agent in site.agents:
        agent.freeze()
    _replace(site, _replace(site, master))
    for agent in site.agents:
        agent.thaw()


@fault
def kill_host(world, chance):
    """A master and an agent at once. The agent comes back with frames that nobody else may have seen."""
    site = _site(world, chance, "cluster", "sentinel")
    yield [site, agent := chance.choice(world.mortal(site.agents))]
    master = _tailed_master(site, chance)
    agent.kill()
    _replace(site, master)
    _hold(chance, 2)
    _start(agent)


def _replace(site, master):
    servers = site.redis
    if site.name == "cluster":
        promoted = servers.kill_master(master)
        master.start()
    else:
        promoted = servers.kill_master()
        master.start("--replicaof", LOOPBACK, promoted.port)
    wait_replicated(servers)
    return promoted


@fault
def stop_master(world, chance):
    yield [site := _site(world, chance)]
    master = _tailed_master(site, chance)
    master.freeze()
    _hold(chance)
    master.thaw()
    wait_replicated(site.redis)


@fault
def failover(world, chance):
    yield [site := _site(world, chance, "cluster", "sentinel")]
    site.redis.failover(*[_tailed_master(site, chance)] * (site.name == "cluster"))
    wait_replicated(site.redis)


@fault
def reshard(world, chance):
    yield [site := world.group["cluster"]]
    for tag in chance.sample(TAGS, 3):
        site.redis.move_slots([key_slot(tag)], chance.choice(site.masters()))
        site.redis.wait_settled()
        _hold(chance, 0.5)


@fault
def clock_jump(world, chance):
    agent = chance.choice(world.group.agents)
    yield [f"the clock of {agent}"]
    jump_s = chance.uniform(-3, 3)
    world.skew_s += abs(jump_s)  # a lead that a clock has learned stays
    world.set_clock(agent, jump_s)
    _hold(chance)
    world.set_clock(agent, 0)


@fault
def full_disk(world, chance):
    """Every write to a file fails, with no need for a file system of its own."""
    yield [agent := chance.choice(world.group.agents)]
    before = resource.prlimit(agent.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(agent.pid, resource.RLIMIT_FSIZE, (0, before[1]))
    _hold(chance)
    resource.prlimit(agent.pid, resource.RLIMIT_FSIZE, before)
    time.sleep(1.2)  # conflicts wait in memory until the next try, and a kill would lose them: a stated limit


def _wait_copied(site):
    """Losing the only copy of a history is a stated limit, so both agents must first be keeping up."""

    def heads(agent):
        return {ring.name: RingView(ring).last for ring in agent.data_dir.glob(f"rings/{site}%2F*.ring")}

    erasing = (FileNotFoundError,)
    goals = [
        wait_until(partial(heads, agent), 60, f"{agent} to hold rings", erasing) for agent in site.agents
    ]

    def has_copied(agent, other, goal):
        held = heads(other)  # less the origins that were retired meanwhile
        return covers(heads(agent), {name: last for name, last in goal.items() if name in held})

    for agent, other, goal in zip(site.agents, reversed(site.agents), reversed(goals), strict=True):
        wait_until(partial(has_copied, agent, other, goal), 60, f"{agent} to copy its site's rings", erasing)


@fault
def delete_data_dir(world, chance):
    site = _site(world, chance)
    agent = chance.choice(world.mortal(site.agents))
    yield sorted(site.agents, key=lambda other: other is not agent)
    _wait_copied(site)
    agent.kill()
    world.erase(agent)
    _start(agent)
    _wait_copied(site)


@fault
def flip_byte(world, chance):
    site = _site(world, chance)
    agent = chance.choice(world.mortal(site.agents))
    yield sorted(site.agents, key=lambda other: other is not agent)
    _wait_copied(site)
    agent.kill()  # or its cache would hide the damage
    segments = sorted(path for path in agent.data_dir.glob("rings/*/*.seg") if path.stat().st_size)
    newest = sorted(segments, key=lambda path: path.stat().st_mtime)[-_LIVE_RINGS:]
    path = chance.choice(chance.choice([segments, newest, newest]))
    with path.open("r+b") as file:
        size = path.stat().st_size
        file.seek(at := size - 1 - chance.randrange(min(size, 20_000)))  # recent frames are still needed
        flipped = file.read(1)[0] ^ 0xFF
        file.seek(at)
        file.write(bytes([flipped]))
    _start(agent)
    _wait_copied(site)


@fault
def maxmemory(world, chance):
    yield [site := _site(world, chance)]
    master = chance.choice(site.masters())
    master.admin.config_set("maxmemory", 1)
    _hold(chance, 3)
    master.admin.config_set("maxmemory", 0)


@fault
def overflow(world, chance):
    """Redis's backlog is too short for the time that the site's agents are away."""
    site = _site(world, chance)
    yield [site, *site.agents]
    master = chance.choice(site.masters())
    before = master.admin.config_get("repl-backlog-size")["repl-backlog-size"]
    for agent in site.agents:
        agent.freeze()
    master.admin.config_set("repl-backlog-size", "16kb")
    master.admin.client_kill_filter(_type="replica")
    _hold(chance, 2)
    master.admin.eval(_FILL_BACKLOG, 0)
    world.clients[site.name].wait_served()
    master.admin.config_set("repl-backlog-size", before)
    for agent in site.agents:
        agent.thaw()
    wait_replicated(site.redis)


@fault
def empty_restart(world, chance):
    yield [site := world.group["relay"]]
    site.redis.kill()
    # Writes between an empty Redis's start and the agent's return have no history: a stated limit.
    with world.clients["relay"].resting():
        _hold(chance, 1)
        site.redis.start()
        wait_until(lambda: site.redis.admin.hexists(MAIN_KEY, "seal"), 90, "an agent to return")
