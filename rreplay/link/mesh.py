"""This agent's node of the mesh: joins the network, the gossip, the rings and the calls."""

import asyncio
import secrets
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping
from contextlib import aclosing, nullcontext
from types import MappingProxyType
from typing import Any

from rreplay.backlog import Backlog
from rreplay.config import Config
from rreplay.core.frames import Origin, Position
from rreplay.core.sites.reports import Report
from rreplay.core.sites.topology import Node, NodeId, Topology, node_id
from rreplay.errors import UserError
from rreplay.link.calls import CallError, Calls, Handler
from rreplay.link.connection import TICK_S, Link
from rreplay.link.intake import Intake
from rreplay.link.knowledge import Knowledge
from rreplay.link.network import Address, Network, Refusal
from rreplay.link.recovery import Recovery
from rreplay.link.stats import mesh_stats
from rreplay.link.traffic import Traffic

STATE_FILE = "mesh.state"
ASK_TIMEOUT_S = 10.0
_CONFIGURED_READ_ONLY = "read_only"


class Mesh:
    def __init__(self, config: Config, backlog: Backlog, agent_id: str) -> None:
        self.on_change: list[Callable[[], None]] = []
        self.listening = asyncio.Event()
        self._config = config
        self._backlog = backlog
        self._agent = agent_id
        self._instance = secrets.token_hex(8)
        self._network = Network(config, agent_id, self._instance, self._veto, self._link_up, self._link_down)
        self._knowledge = Knowledge(
            self._node(config.read_only), backlog.directory / STATE_FILE, backlog.retired
        )
        self._calls = Calls(config.site, self._network.links)
        self._intake = Intake(backlog, self._knowledge, self._network.links, self.fetch)
        self._recovery = Recovery(backlog, self._knowledge, self._intake, self._calls)
        self._traffic = Traffic(backlog, self._knowledge, self._intake, self._calls)
        self._follow_config()
        backlog.on_damage.append(self._recovery.mend)

    async def run(self, listens: bool = True) -> None:
        """Until cancelled. Raises UserError if the port cannot be had."""
        with self._network.listen() if listens else nullcontext() as listener:
            self.listening.set()
            try:
                async with asyncio.TaskGroup() as tasks:
                    self._calls.tasks = self._recovery.tasks = tasks
                    tasks.create_task(self._network.run(listener))
                    tasks.create_task(self._spread_changes())
                    tasks.create_task(self._save_changes())
                    try:
                        await self._keep_time()
                    finally:
                        self._recovery.tasks = None
                        self._calls.stop()
            finally:
                if state := self._knowledge.unsaved(at_once=True):
                    self._knowledge.save(state)

    @property
    def address(self) -> Address | None:
        """Where this agent listens, once it does."""
        return self._network.address

    def reload(self, config: Config) -> None:
        """Take new peers, caps, secrets and certificates. On UserError nothing has changed."""
        self._network.reload(config)
        self._config = config
        self._follow_config()
        self._traffic.repeat_heads()
        self._traffic.wake()

    def set_siblings(self, addresses: Iterable[Address]) -> None:
        self._network.set_siblings(addresses)

    def withhold(self, firsts: Position) -> None:
        """Give no agent these frames or later ones, until the next call."""
        self._knowledge.withheld = firsts
        self._traffic.wake()

    def publish(self, report: Report) -> None:
        self._knowledge.publish(report.shard, report)

    def withdraw(self, shard: str) -> None:
        """Remove everywhere the report of one of our shards that no longer exists."""
        self._knowledge.publish(shard, None)

    def reports(self) -> Mapping[tuple[str, str], Report]:
        """A live view, by site and shard."""
        return MappingProxyType(self._knowledge.reports)

    def announce(self, name: str, value: Any) -> None:
        self._knowledge.announce(name, value)

    def announcements(self, name: str) -> Mapping[str, Any]:
        """Each site's newest value, from a live agent if it has one. Tuples come back as lists."""
        return {node.site: value for node, _, value in self._knowledge.facts(name)}

    def conflicts(self, name: str) -> Mapping[str, Mapping[str, Any]]:
        """For each site whose live agents announce different values: the value of each agent."""
        by_site: dict[str, dict[str, Any]] = {}
        for node, live, value in self._knowledge.facts(name):
            if live:
                by_site.setdefault(node.site, {})[node.agent] = value
        agreed = self.announcements(name)
        return {site: said for site, said in by_site.items() if any(v != agreed[site] for v in said.values())}

    @property
    def topology(self) -> Topology:
        return self._knowledge.topology

    def sites(self) -> set[str]:
        return set(self.topology.sites)

    def reachable(self, site: str) -> bool:
        return site in self.topology.live_sites

    def fastest_clock(self) -> tuple[int, int]:
        return self._traffic.fastest_clock()

    def agents(self, site: str) -> list[str]:
        """The reachable agents of a site, the nearest first."""
        nodes = (self.topology.nodes[name] for name in self.topology.routes)
        return [node.agent for node in nodes if node.site == site]

    @property
    def read_only(self) -> bool:
        return self._config.read_only and not self._knowledge.promoted

    def is_read_only(self, site: str) -> bool:
        said = [node.read_only for node in self.topology.nodes.values() if node.site == site]
        return self.read_only if site == self._config.site else bool(said and said[-1])

    def promote(self) -> None:
        """Make this site a writer at all its agents, until their config says so itself."""
        self._knowledge.set_promoted(True)

    def may_send(self, site: str, targets: tuple[str, ...] | None, agent: str | None = None) -> bool:
        """Whether a call between this agent and that site may carry keys with these targets just now."""
        topology = self.topology
        via = [topology.nodes[name].site for name in self._route(site, agent)]
        return targets is None or topology.may_cross(topology.site, targets, via, site)

    def fetch(self, origin: Origin) -> None:
        """Ask every reachable agent for the frames after ours."""
        self._recovery.recover(origin)

    def lost(self) -> set[tuple[Origin, int]]:
        """Frames that are damaged here and that no agent can give again."""
        return self._recovery.lost.keys() & self._backlog.damaged

    def forget(self, site: str) -> None:
        """Retire a site everywhere. Its running agents are refused; one started later joins anew."""
        self._knowledge.forget(self.other_site(site))

    def pause(self, site: str) -> None:
        """Close our site's links to that one until `resume`. Frames still take any other path."""
        self._knowledge.set_paused(self.other_site(site), True)

    def resume(self, site: str) -> None:
        self._knowledge.set_paused(self.other_site(site), False)

    def serve(self, name: str, handler: Handler) -> None:
        self._calls.handlers[name] = handler

    async def call(
        self, site: str, name: str, request: Any, agent: str | None = None
    ) -> AsyncGenerator[Any, None]:
        """The replies of that agent, or of the site's nearest. Closing the generator cancels the call."""
        async with aclosing(self._calls.call(self._route(site, agent), name, request)) as replies:
            async for reply in replies:
                yield reply

    async def ask(self, site: str, name: str, request: Any, agent: str | None = None) -> Any:
        """The one reply of a short call."""
        try:
            async with (
                asyncio.timeout(ASK_TIMEOUT_S),
                aclosing(self.call(site, name, request, agent)) as replies,
            ):
                return await anext(replies, None)
        except TimeoutError:
            raise CallError(f"site {site} did not answer within {ASK_TIMEOUT_S:g} s") from None

    def _route(self, site: str, agent: str | None) -> tuple[NodeId, ...]:
        agents = self.agents(site)
        if not agents or agent not in (None, *agents):
            whom = f"site {site}" if agent is None else f"agent {agent} of site {site}"
            raise CallError(f"{whom} is not reachable")
        return self.topology.routes[node_id(site, agent or agents[0])]

    def stats(self) -> dict[str, Any]:
        return mesh_stats(self._config, self._network, self._knowledge, self._intake, len(self._calls))

    async def _keep_time(self) -> None:
        while True:
            await asyncio.sleep(TICK_S)
            self._traffic.tick()
            self._intake.tick()
            self._recovery.tick()

    async def _spread_changes(self) -> None:
        knowledge = self._knowledge
        topology = None
        while True:
            await knowledge.changed.wait()
            knowledge.changed.clear()
            if topology is not knowledge.topology:
                self._network.enforce_vetoes()
                self._describe_self()
                knowledge.drop_departed_agents()
                topology = knowledge.topology
                knowledge.gossip.review()
                self._intake.reshape()
            self._end_promotion()
            knowledge.gossip.flush()
            while knowledge.rewritten:
                self._intake.choose(knowledge.rewritten.pop())
            if knowledge.holds_back:
                self._traffic.wake()
            for callback in self.on_change:
                callback()

    async def _save_changes(self) -> None:
        while True:
            if state := self._knowledge.unsaved():
                await asyncio.to_thread(self._knowledge.save, state)
            await asyncio.sleep(TICK_S)

    def _follow_config(self) -> None:
        self._knowledge.holds_back = self._config.ship_after_replicas > 0
        self._traffic.max_skew_us = self._config.max_clock_skew * 1e6
        self.announce(_CONFIGURED_READ_ONLY, self._config.read_only)
        self._end_promotion()
        self._describe_self()

    def _end_promotion(self) -> None:
        """So that a later `read_only = true` counts again. An agent that still has it would stop shipping."""
        knowledge, site = self._knowledge, self._config.site
        if knowledge.promoted and not any(
            value for node, _, value in knowledge.facts(_CONFIGURED_READ_ONLY) if node.site == site
        ):
            knowledge.set_promoted(False)

    def _describe_self(self) -> None:
        self._knowledge.describe_self(self._node(self.read_only))

    def _node(self, read_only: bool) -> Node:
        config = self._config
        peers = {site: peer.direction for site, peer in config.peers.items()}
        links = tuple(sorted(self._network.links))
        return Node(config.site, self._agent, self._instance, peers, links, read_only)

    def other_site(self, site: str) -> str:
        """The name, or UserError if no other site has it."""
        others = (self.sites() | self._knowledge.forgotten.keys()) - {self._config.site}
        if site not in others:
            raise UserError(
                f"{site!r} is not another site; name one of: {', '.join(sorted(others)) or 'none'}"
            )
        return site

    def _veto(self, site: str, instance: str) -> Refusal | None:
        ours = self._config.site
        if instance in self._knowledge.forgotten.get(site, ()):
            return "forgotten", f"site {site} was forgotten; restart its agents to let it join anew"
        if (ours, site) in self._knowledge.paused:
            return "paused", f"site {ours} paused its link to {site}; run `rreplay resume {site}` there"
        return None

    def _link_up(self, link: Link) -> None:
        self._knowledge.welcome_back(link.site)
        self._describe_self()
        self._traffic.add_link(link)

    def _link_down(self, link: Link) -> None:
        self._describe_self()
        self._traffic.remove_link(link)
