"""The entry point: `with Lab() as lab:` owns everything that is started through it."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Self

from rreplay.lab.agents import Agent
from rreplay.lab.cluster import Cluster
from rreplay.lab.host import Host
from rreplay.lab.sentinel import Sentinel
from rreplay.lab.servers import Deployment, Server
from rreplay.lab.sites import Group, Settings


class Lab:
    """Files go to `dir` and stay there, or to a temporary directory that is removed."""

    def __init__(self, dir: Path | None = None) -> None:
        self.host = Host(dir)
        self.dir = self.host.directory
        self._groups: list[Group] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.host.cleanup.close()

    @property
    def agents(self) -> list[Agent]:
        return [agent for group in self._groups for agent in group.agents]

    def port(self) -> int:
        """A free loopback port, kept from other labs until this one closes."""
        return self.host.port()

    def redis(self, *args: object, binary: str | None = None, password: str | None = None) -> Server:
        """A standalone server. `args` are as on its command line: "--maxmemory", "10mb"."""
        server = Server(self.host, args, binary, password)
        server.start()
        return server

    def cluster(
        self,
        shards: int = 3,
        replicas: int = 0,
        args: Sequence[object] = (),
        binary: str | None = None,
        password: str | None = None,
    ) -> Cluster:
        return Cluster(self.host, shards, replicas, args, binary, password)

    def sentinel(
        self,
        replicas: int = 1,
        sentinels: int = 3,
        args: Sequence[object] = (),
        binary: str | None = None,
        password: str | None = None,
    ) -> Sentinel:
        return Sentinel(self.host, replicas, sentinels, args, binary, password)

    def sites(
        self,
        *names: str,
        links: Iterable[Sequence[str]] | None = None,
        redis: Mapping[str, Deployment] | None = None,
        settings: Settings | None = None,
        site_settings: Mapping[str, Settings] | None = None,
        clock_offsets: Mapping[str, float] | None = None,
        cuttable: bool = True,
        start: bool = True,
    ) -> Group:
        """Linked sites, in a full mesh unless `links` lists pairs. Each gets a server unless given one."""
        group = Group(self.host, settings or {}, cuttable)
        self._groups.append(group)
        redis, site_settings, clock_offsets = redis or {}, site_settings or {}, clock_offsets or {}
        pairs = None if links is None else [set(pair) for pair in links]
        if unknown := set(redis).union(site_settings, clock_offsets, *pairs or ()) - set(names):
            raise ValueError(f"no such sites: {sorted(unknown)}")
        for name in names:
            linked = [site for site in group if pairs is None or {name, site.name} in pairs]
            site = group.add_site(name, linked, redis.get(name), site_settings.get(name), start=False)
            site.agent.clock_offset = clock_offsets.get(name, 0)
        if start:
            group.start()
        return group
