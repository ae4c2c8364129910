"""Sites, each a deployment with its agents, and the links between them."""

import itertools
import secrets
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from rreplay.lab.agents import Agent
from rreplay.lab.barrier import pass_barrier
from rreplay.lab.contents import Contents, differences, dump
from rreplay.lab.host import LOOPBACK, Host
from rreplay.lab.network import Network
from rreplay.lab.servers import Deployment, Server
from rreplay.lab.waiting import wait_until

Settings = Mapping[str, Any]


def merged(base: Settings, over: Settings) -> dict[str, Any]:
    """Tables merge, other values replace, and None removes a setting from the file."""
    both = {name for name in over if isinstance(over[name], Mapping) and isinstance(base.get(name), Mapping)}
    return {**base, **over, **{name: merged(base[name], over[name]) for name in both}}


class Site:
    def __init__(self, group: "Group", name: str, redis: Deployment, settings: Settings) -> None:
        self.group, self.name, self.redis, self.settings = group, name, redis, settings
        self.agents = [Agent(group.host, name)]

    def __str__(self) -> str:
        return self.name

    @property
    def agent(self) -> Agent:
        return self.agents[0]

    def client(self, db: int = 0, **options: Any) -> Any:
        return self.redis.client(db, **options)

    def masters(self) -> list[Server]:
        return self.redis.masters()

    def configure(self, **settings: Any) -> None:
        """Change this site's config files. Its agents see that at their next reload or start."""
        self.settings = merged(self.settings, settings)
        self.group.write_configs([self])

    def add_agent(self, start: bool = True) -> Agent:
        """Add a standby. Running neighbours learn its address by SIGHUP."""
        agent = Agent(self.group.host, self.name)
        self.agents.append(agent)
        self.group.announce(self)
        if start:
            agent.start()
        return agent


class Group:
    """Unpacks into its sites. Methods take a site or its name."""

    def __init__(self, host: Host, settings: Settings, cuttable: bool) -> None:
        self.host = host
        self.settings = merged({"secret": secrets.token_hex(32)}, settings)
        self._sites: dict[str, Site] = {}
        self._links: set[frozenset[str]] = set()
        self._network = Network(host) if cuttable else None

    def __iter__(self) -> Iterator[Site]:
        return iter(self._sites.values())

    def __len__(self) -> int:
        return len(self._sites)

    def __getitem__(self, site: Site | str) -> Site:
        return self._sites[str(site)]

    @property
    def agents(self) -> list[Agent]:
        return [agent for site in self for agent in site.agents]

    def add_site(
        self,
        name: str,
        links: Iterable[Site | str] | None = None,
        redis: Deployment | None = None,
        settings: Settings | None = None,
        start: bool = True,
    ) -> Site:
        """Add a site linked to `links` (default: all). Running neighbours learn of it by SIGHUP."""
        if redis is None:
            redis = server = Server(self.host)
            server.start()
        self._links |= {frozenset((name, self[other].name)) for other in (self if links is None else links)}
        site = self._sites[name] = Site(self, name, redis, settings or {})
        self.announce(site)
        if start:
            site.agent.start()
        return site

    def start(self, timeout: float = 60) -> None:
        """Start every agent that is not running, all at once, since one may need another to get ready."""
        stopped = [agent for agent in self.agents if not agent.running]
        for agent in stopped:
            agent.start(wait=False)
        for agent in stopped:
            agent.wait_ready(timeout)

    def neighbours(self, site: Site | str) -> list[Site]:
        return [other for other in self if frozenset((str(site), other.name)) in self._links]

    def announce(self, site: Site) -> None:
        neighbours = self.neighbours(site)
        self.write_configs([site, *neighbours])
        for agent in (agent for neighbour in neighbours for agent in neighbour.agents if agent.running):
            agent.reload()

    def write_configs(self, sites: Iterable[Site]) -> None:
        for site in sites:
            peers = {
                peer.name: {"addresses": [self._address(site, agent) for agent in peer.agents]}
                for peer in self.neighbours(site)
            }
            settings = merged(merged({"redis": site.redis.url, "peers": peers}, self.settings), site.settings)
            for agent in site.agents:
                agent.write_config(settings)

    def _address(self, dialler: Site, agent: Agent) -> str:
        port = self._network.route(dialler.name, agent.site, agent.port) if self._network else agent.port
        return f"{LOOPBACK}:{port}"

    def cut(self, a: Site | str, b: Site | str, silent: bool = False, one_way: bool = False) -> None:
        """Close the link's connections and refuse new ones.

        A silent cut leaves them open and lets no byte pass. A one-way cut does that from `a` to `b` only.
        """
        state = {"silenced" if silent or one_way else "refused": True}
        self._change([(a, b)] if one_way else self._directions(a, b), **state)

    def isolate(self, site: Site | str, silent: bool = False) -> None:
        for neighbour in self.neighbours(site):
            self.cut(site, neighbour, silent)

    def heal(self, a: Site | str | None = None, b: Site | str | None = None) -> None:
        """End the cuts of one link, of one site's links, or of all. Delays stay."""
        self._change(self._directions(a, b), refused=False, silenced=False)

    def delay(self, a: Site | str, b: Site | str, seconds: float, one_way: bool = False) -> None:
        """Add `seconds` to each direction, so twice that to a round trip."""
        self._change([(a, b)] if one_way else self._directions(a, b), delay=seconds)

    def bytes_carried(self, source: Site | str | None = None, target: Site | str | None = None) -> int:
        """Bytes from `source` to `target`, TLS included. One that is left out means every site."""
        assert self._network, "only cuttable links count bytes"
        sources, targets = ([self[end]] if end else list(self) for end in (source, target))
        return sum(self._network.carried(a.name, b.name) for a, b in itertools.product(sources, targets))

    def _directions(self, *ends: Site | str | None) -> list[tuple[str, str]]:
        named = {self[end].name for end in ends if end}
        return [pair for pair in itertools.permutations(self._sites, 2) if named <= set(pair)]

    def _change(self, directions: Sequence[tuple[Site | str, Site | str]], **state: float) -> None:
        assert self._network, "these links are not cuttable"
        for source, target in directions:
            self._network.change(self[source].name, self[target].name, **state)

    def barrier(self, timeout: float = 30, sites: Iterable[Site | str] | None = None) -> None:
        """Wait until a `barrier:` key written now at each site that is not read-only is at all the others."""
        chosen = [self[site] for site in sites or self]
        writers = [site.name for site in chosen if not merged(self.settings, site.settings).get("read_only")]
        pass_barrier({site.name: site.redis for site in chosen}, writers, time.monotonic() + timeout)

    def wait_equal(
        self, timeout: float = 30, sites: Iterable[Site | str] | None = None, barrier: bool = True
    ) -> Contents:
        """Wait until the sites hold the same data, and return it.

        The barrier comes first because sites also look equal while like writes are on their way both ways.
        """
        chosen = [self[site] for site in sites or self]
        deadline = time.monotonic() + timeout
        dumps: dict[str, Contents] = {}

        def equal() -> bool:
            dumps.update((site.name, dump(site)) for site in chosen)
            return all(contents == dumps[chosen[0].name] for contents in dumps.values())

        try:
            if barrier:
                self.barrier(timeout, chosen)
            wait_until(equal, deadline - time.monotonic(), "the sites to be equal")
        except TimeoutError as error:
            dumps = dumps or {site.name: dump(site) for site in chosen}
            logs = [agent.log_tail(15) for agent in self.agents]
            raise AssertionError("\n".join([str(error), differences(dumps), *logs])) from None
        return dumps[chosen[0].name]
