"""Real meshes on loopback, in one event loop."""

import asyncio
import contextlib
import functools
import inspect
import random
import time

import msgspec
import uvloop

from rreplay.backlog import Backlog
from rreplay.config.model import Config, Peer
from rreplay.core.frames import ALL_SLOTS, Frame, pack_part, site_uuid
from rreplay.core.sites.reports import Report
from rreplay.link import Mesh

SECRET = "s" * 32
MB = 1024 * 1024


def make_frame(origin, seq, size=20, targets=(None,), timestamp=None):
    """One part for each entry of `targets`, with a value that does not compress."""
    value = random.Random(f"{origin}{seq}").randbytes(size)
    parts = tuple(pack_part([(0, [[b"SET", b"key", value]])], sites) for sites in targets)
    path = (site_uuid(origin.partition("/")[0]),)
    return Frame(path, origin, seq, timestamp or seq, {}, ALL_SLOTS, "id", 0, 0, 0, 0, parts)


def make_report(site, seq, shard="0", applied=None):
    applied = applied or {}
    return Report(site, shard, ALL_SLOTS, f"{site}/{shard}/1", seq, applied, applied, "redis:6379", "1")


async def until(condition, timeout=20):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        await asyncio.sleep(0.005)


class Agent:
    def __init__(self, net, site, name, ring_size, settings):
        self.net, self.site, self.name, self.ring_size = net, site, name, ring_size
        self.directory = net.directory / f"{site}-{name}"
        self.origin = f"{site}/0/1"
        settings = {"secrets": (SECRET,), "listen": ("127.0.0.1", 0)} | settings
        self.config = Config(path=self.directory, site=site, redis=None, **settings)
        self.task = None

    async def start(self):
        self.backlog = Backlog(self.directory, self.ring_size)
        self.mesh = Mesh(self.config, self.backlog, self.name)
        self.task = self.net.tasks.create_task(self.mesh.run())
        await self.mesh.listening.wait()
        self.address = self.mesh.address
        self.config = msgspec.structs.replace(self.config, listen=self.address)
        return self

    async def stop(self):
        if self.task:
            self.task.cancel()
            await asyncio.wait([self.task])
            self.backlog.close()
            self.task = None

    def configure(self, **settings):
        self.config = msgspec.structs.replace(self.config, **settings)
        self.mesh.reload(self.config)

    def dial(self, other, through=None, **settings):
        peer = Peer(addresses=((through or other).address,), **settings)
        self.configure(peers=self.config.peers | {other.site: peer})

    def write(self, count=1, **shape):
        for _ in range(count):
            self.backlog.append(make_frame(self.origin, self.last(self) + 1, **shape))

    def last(self, writer):
        return self.backlog.last(writer.origin)

    def frame(self, writer, seq):
        return self.backlog.get(writer.origin, seq)

    def peer(self, site):
        return self.mesh.stats()["peers"].get(site, {})

    def error(self, site):
        return self.peer(site).get("last_error") or ""

    def rejected(self, reason):
        return self.mesh.stats()["rejected"].get(reason, 0)

    def frames_from_other_sites(self):
        peers = self.mesh.stats()["peers"]
        return sum(peer["frames_received"] for site, peer in peers.items() if site != self.site)


class Tunnel:
    """Passes bytes to an agent, unless it is told to swallow them or to stay shut."""

    def __init__(self, target):
        self.target, self.swallows, self.shut, self.writers = target, False, False, []

    async def start(self):
        self.server = await asyncio.start_server(self._join, "127.0.0.1", 0)
        self.address = self.server.sockets[0].getsockname()
        return self

    def cut(self):
        self.shut = True
        while self.writers:
            self.writers.pop().transport.abort()

    async def stop(self):
        self.cut()
        self.server.close()

    async def _join(self, reader, writer):
        self.writers.append(writer)
        with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.CancelledError):
            if not self.shut:
                far_reader, far_writer = await asyncio.open_connection(*self.target.address)
                self.writers.append(far_writer)
                await asyncio.gather(self._copy(reader, far_writer), self._copy(far_reader, writer))

    async def _copy(self, reader, writer):
        with contextlib.suppress(OSError, RuntimeError):
            while data := await reader.read(MB):
                if not self.swallows:
                    writer.write(data)
                    await writer.drain()
        if not self.swallows:
            writer.close()


class Net:
    def __init__(self, directory, tasks):
        self.directory, self.tasks, self.running = directory, tasks, []

    async def agent(self, site, name="1", ring_size=64 * MB, **settings):
        self.running.append(Agent(self, site, name, ring_size, settings))
        return await self.running[-1].start()

    async def tunnel(self, target):
        self.running.append(Tunnel(target))
        return await self.running[-1].start()

    async def sites(self, links):
        """Agents for links such as "ab bc", in the order of their names, once all know every link."""
        agents = {site: await self.agent(site) for site in sorted(set(links) - {" "})}
        for dialler, listener in links.split():
            agents[dialler].dial(agents[listener])
        await linked(agents.values(), len(links.split()))
        return list(agents.values())


async def linked(agents, count):
    """Wait until each agent sees this many live links, and has acted on that."""

    def seen(agent):
        topology = agent.mesh.topology
        return sum(len(topology.neighbours[name]) for name in topology.routes) // 2

    await until(lambda: all(seen(agent) == count for agent in agents))
    await asyncio.sleep(0)


async def caught_up(writer, *agents):
    await until(lambda: all(agent.last(writer) == writer.last(writer) for agent in agents))


def on_net(test):
    """Run an async test and hand it a Net as its first parameter."""

    async def run(tmp_path, **arguments):
        errors = []
        asyncio.get_running_loop().set_exception_handler(lambda _, context: errors.append(context))
        async with asyncio.TaskGroup() as tasks:
            net = Net(tmp_path, tasks)
            try:
                await test(net, **arguments)
            finally:
                for running in net.running:
                    await running.stop()
        assert not errors

    @functools.wraps(test)
    def wrapper(tmp_path, **arguments):
        uvloop.run(run(tmp_path, **arguments))

    signature = inspect.signature(test)
    net, *others = signature.parameters.values()
    wrapper.__signature__ = signature.replace(parameters=[net.replace(name="tmp_path"), *others])
    return wrapper
