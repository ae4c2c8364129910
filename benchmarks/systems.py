"""The replicators under test. Each starts its servers first, and replication on `link()`."""

import shutil
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any

from rreplay.lab import Agent, Deployment, Lab, Server, wait_until
from rreplay.lab.host import LOOPBACK, Process
from rreplay.lab.network import Network


@dataclass(frozen=True)
class Shape:
    sites: int = 2
    shards: int = 1
    replicas: int = 0  # of each shard
    chain: bool = False  # otherwise a full mesh
    all_write: bool = False
    proxied: bool = False  # counts bytes, at some cost in CPU
    delay: float = 0  # seconds each way; needs `proxied`
    settings: Mapping[str, Any] = field(default_factory=dict)  # of every agent
    withheld: bytes = b""  # the settings keep keys with this prefix from the last site


class System(ABC):
    name: str
    exact_deadlines = True
    sites: list[Deployment]

    def __init__(self, lab: Lab, shape: Shape) -> None:
        self.lab, self.shape = lab, shape
        self.agents: list[Agent] = []

    @classmethod
    def can_run(cls, shape: Shape) -> bool:
        return True

    @cached_property
    def masters(self) -> list[list[Server]]:
        return [site.masters() for site in self.sites]

    def writer(self, site: int) -> Deployment:
        """Where the writes meant for a site go."""
        return self.sites[site]

    @abstractmethod
    def link(self) -> None:
        """Start replication, without waiting for it."""

    def wait_linked(self, timeout: float) -> None:  # noqa: B027
        """Wait for the system's own word that its first sync is over, if it has one."""

    def link_bytes(self) -> int:
        raise NotImplementedError


class Native(System):
    """The yardstick: one standalone master takes every write, whatever the shape's shards and writers."""

    name = "redis"

    def __init__(self, lab: Lab, shape: Shape) -> None:
        super().__init__(lab, shape)
        self.servers = [lab.redis("--replica-read-only", "no") for _ in range(shape.sites)]
        self.sites = list(self.servers)
        self.network = Network(lab.host) if shape.proxied else None

    def writer(self, site: int) -> Deployment:
        return self.sites[0]

    def link(self) -> None:
        for previous, replica in pairwise(self.servers):
            port = (previous if self.shape.chain else self.servers[0]).port
            if self.network:
                port = self.network.route("replica", "master", port)
                self.network.change("replica", "master", delay=self.shape.delay)
                self.network.change("master", "replica", delay=self.shape.delay)
            replica.admin.replicaof(LOOPBACK, port)

    def wait_linked(self, timeout: float) -> None:
        def linked() -> bool:
            return all(s.admin.info("replication")["master_link_status"] == "up" for s in self.servers[1:])

        wait_until(linked, timeout, "the replicas")

    def link_bytes(self) -> int:
        assert self.network
        return self.network.carried("master", "replica") + self.network.carried("replica", "master")


class Rreplay(System):
    name = "rreplay"

    def __init__(self, lab: Lab, shape: Shape) -> None:
        super().__init__(lab, shape)
        names = [f"site{number}" for number in range(shape.sites)]
        self.sites = _deployments(lab, shape)
        self.group = lab.sites(
            *names,
            links=pairwise(names) if shape.chain else None,
            redis=dict(zip(names, self.sites, strict=True)),
            settings=shape.settings,
            cuttable=shape.proxied,
            start=False,
        )
        self.agents = self.group.agents
        if shape.delay:
            self.group.delay(names[0], names[1], shape.delay)

    def link(self) -> None:
        for agent in self.agents:
            agent.start(wait=False)

    def wait_linked(self, timeout: float) -> None:
        for agent in self.agents:
            agent.wait_ready(timeout)

    def link_bytes(self) -> int:
        return self.group.bytes_carried()


class RedisShake(System):
    name = "redis-shake"
    exact_deadlines = False  # its first sync sends the time left

    def __init__(self, lab: Lab, shape: Shape) -> None:
        super().__init__(lab, shape)
        self.sites = _deployments(lab, shape)

    @classmethod
    def can_run(cls, shape: Shape) -> bool:
        return bool(shutil.which("redis-shake")) and shape == Shape(shards=shape.shards)

    def link(self) -> None:
        process = Process(self.lab.host, "redis-shake")
        cluster = str(self.shape.shards > 1).lower()
        tables = [
            f'[{table}]\ncluster = {cluster}\naddress = "{LOOPBACK}:{site.masters()[0].port}"\n'
            for table, site in zip(("sync_reader", "redis_writer"), self.sites, strict=True)
        ]
        config = process.directory / "shake.toml"
        config.write_text("".join(tables) + f'[advanced]\ndir = "{process.directory / "data"}"\n')
        process.spawn(["redis-shake", str(config)])


class _KeyDBServer(Server):
    def command(self) -> list[str]:
        command = super().command()
        newer = command.index("--enable-debug-command")  # KeyDB comes from Redis 6
        return command[:newer] + command[newer + 2 :]


class KeyDB(System):
    name = "keydb"
    exact_deadlines = False  # it has no PEXPIRETIME

    def __init__(self, lab: Lab, shape: Shape) -> None:
        super().__init__(lab, shape)
        self.servers = [_KeyDBServer(lab.host, ["--active-replica", "yes"], "keydb-server") for _ in range(2)]
        self.sites = list(self.servers)
        for server in self.servers:
            server.start()

    @classmethod
    def can_run(cls, shape: Shape) -> bool:
        return bool(shutil.which("keydb-server")) and shape == Shape()

    def link(self) -> None:
        for replica, master in (self.servers[::-1], self.servers):
            replica.admin.replicaof(LOOPBACK, master.port)


def _deployments(lab: Lab, shape: Shape) -> list[Deployment]:
    if shape.shards == 1:
        return [lab.redis() for _ in range(shape.sites)]
    options = ["--cluster-node-timeout", 1500] if shape.replicas else []
    return [lab.cluster(shape.shards, shape.replicas, options) for _ in range(shape.sites)]


SYSTEMS: list[type[System]] = [Native, Rreplay, RedisShake, KeyDB]
