"""Routing decisions, as a pure function of what gossip says about every agent.

Live links decide which way frames and calls go now. Configured links decide which sites may carry
a routed part at all, so a link that is merely down never sends one through another site.
"""

import heapq
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from typing import Literal

import msgspec

Direction = Literal["both", "send", "receive"]

NodeId = str
"""`site/agent`."""

_MAX_CACHED_TARGET_SETS = 4096


class Node(msgspec.Struct, frozen=True):
    """What an agent says about itself."""

    site: str
    agent: str
    instance: str  # random for each run
    peers: dict[str, Direction]  # configured
    links: tuple[NodeId, ...]  # live
    read_only: bool = False


def node_id(site: str, agent: str) -> NodeId:
    return f"{site}/{agent}"


class Topology:
    def __init__(self, me: NodeId, nodes: Mapping[NodeId, Node], forgotten: Collection[str] = ()) -> None:
        """`nodes` is ordered from the oldest news to the newest."""
        self.me = me
        self.site = nodes[me].site
        self.nodes = {name: node for name, node in nodes.items() if node.site not in forgotten}
        self.neighbours = {
            name: sorted(n for n in node.links if n in self.nodes and name in self.nodes[n].links)
            for name, node in self.nodes.items()
        }
        self.routes = self._shortest_routes()
        """The agents that a call passes to each reachable agent, the nearest first."""
        self.live_sites = {self.nodes[name].site for name in self.routes}
        self._peers = self._configured_peers()
        self.sites = set(self._peers).union(*self._peers.values()).difference(forgotten)
        self.configured = {
            site: sorted(
                other for other in self.sites if self._linked(site, other) and self.allows(site, other)
            )
            for site in self.sites
        }
        """The sites that each site may send frames to."""
        self._parents: dict[NodeId, NodeId | None] = {}
        self._paths: dict[tuple[str, tuple[str, ...]], dict[str, tuple[str, ...]]] = {}

    def allows(self, sender: str, receiver: str) -> bool:
        """Whether a link between these sites carries frames this way."""
        return sender == receiver or (
            self._peers.get(sender, {}).get(receiver) != "receive"
            and self._peers.get(receiver, {}).get(sender) != "send"
        )

    def leads_to(self, sender: str, receiver: str) -> bool:
        """Whether configured links carry frames from one site to the other, in any number of hops."""
        return receiver in self._configured_paths(sender, ())

    def gets(self, site: str, writer: str) -> bool:
        """Whether a site will get the frames that this agent has of `writer`, which may be forgotten."""
        return self.leads_to(self.site, site) or self.leads_to(writer, site)

    def parent(self, writer: NodeId) -> NodeId | None:
        """The neighbour that should feed this agent with the frames that `writer` writes."""
        if writer not in self._parents:
            self._parents[writer] = self._tree(writer).get(self.me) if writer in self.routes else None
        return self._parents[writer]

    def carriers(self, origin_site: str, targets: tuple[str, ...]) -> set[str]:
        """The sites that hold a part: its targets, and the relays that they cannot do without."""
        paths = self._known_paths(origin_site, targets)
        return {origin_site, *targets}.union(*(paths.get(target, ()) for target in targets))

    def may_cross(
        self, origin_site: str, targets: tuple[str, ...], via: Sequence[str], receiver: str
    ) -> bool:
        """Whether a part may reach one of its carriers through these sites, which do not store it."""
        crossed = set(via).difference(targets, (origin_site, receiver))
        needed = set(self._known_paths(origin_site, targets).get(receiver, ()))
        needed.difference_update(targets, (origin_site, receiver))
        return crossed <= self.carriers(origin_site, targets) or len(crossed) <= len(needed)

    def is_held_up(self, targets: tuple[str, ...], target: str) -> bool:
        """Whether a site is reachable, but by no live path that this site's part for `targets` may take."""
        carriers = self.carriers(self.site, targets)
        reached, frontier = {self.me}, [self.me]
        for name in frontier:
            onward = [n for n in self.neighbours[name] if n not in reached and self.nodes[n].site in carriers]
            reached.update(onward)
            frontier += onward
        agents = [name for name in self.routes if self.nodes[name].site == target]
        return bool(agents) and not any(
            name in reached
            or self.may_cross(self.site, targets, [self.nodes[n].site for n in self.routes[name]], target)
            for name in agents
        )

    def unheard(self, origin_site: str, targets: tuple[str, ...]) -> set[str]:
        """The sites that have never said what links they have, and may yet offer a path of targets."""
        ends = {origin_site, *targets}
        named = {origin_site}.union(*(self._peers.get(site, ()) for site in ends))
        return (ends & named & self.sites).difference(self._peers)

    def _known_paths(self, origin_site: str, targets: tuple[str, ...]) -> dict[str, tuple[str, ...]]:
        """The configured paths that no news of a site can turn out to have been needless."""
        if self.unheard(origin_site, targets):
            return {}
        paths = self._configured_paths(origin_site, targets)
        return {site: path for site, path in paths.items() if site in self._peers}

    def _shortest_routes(self) -> dict[NodeId, tuple[NodeId, ...]]:
        routes: dict[NodeId, tuple[NodeId, ...]] = {}
        frontier: list[tuple[int, int, NodeId, tuple[NodeId, ...]]] = [(0, 0, self.me, ())]
        while frontier:
            wide_hops, hops, name, route = heapq.heappop(frontier)
            if name not in routes:
                routes[name] = route
                for other in self.neighbours[name]:
                    wide = self.nodes[other].site != self.nodes[name].site
                    heapq.heappush(frontier, (wide_hops + wide, hops + 1, other, (*route, other)))
        return routes

    def _tree(self, writer: NodeId) -> dict[NodeId, NodeId | None]:
        """Each agent's parent. A site is entered once, and its siblings feed one another."""
        parents: dict[NodeId, NodeId | None] = {}
        entries: deque[tuple[NodeId, NodeId | None]] = deque([(writer, None)])
        while entries:
            siblings = deque([entries.popleft()])
            while siblings:
                name, parent = siblings.popleft()
                if name in parents:
                    continue
                parents[name] = parent
                site = self.nodes[name].site
                for other in self.neighbours[name]:
                    if self.nodes[other].site == site:
                        siblings.append((other, name))
                    elif self.allows(site, self.nodes[other].site):
                        entries.append((other, name))
        return parents

    def _configured_peers(self) -> dict[str, dict[str, Direction]]:
        """What a site's live agents have configured, or else the one last heard from."""
        peers: dict[str, dict[str, Direction]] = {}
        for name, node in self.nodes.items():
            if name in self.routes:
                peers.setdefault(node.site, {}).update(node.peers)
            elif node.site not in self.live_sites:
                peers[node.site] = node.peers
        return peers

    def _linked(self, site: str, other: str) -> bool:
        return other in self._peers.get(site, ()) or site in self._peers.get(other, ())

    def _configured_paths(self, start: str, targets: tuple[str, ...]) -> dict[str, tuple[str, ...]]:
        """To each site, the path that crosses the fewest non-targets. Every agent picks the same."""
        paths = self._paths.get((start, targets))
        if paths is None:
            if len(self._paths) >= _MAX_CACHED_TARGET_SETS:
                self._paths.clear()
            paths = self._paths[start, targets] = {}
            frontier: list[tuple[int, int, tuple[str, ...]]] = [(0, 0, (start,))]
            while frontier:
                crossed, hops, path = heapq.heappop(frontier)
                if path[-1] not in paths:
                    paths[path[-1]] = path
                    for other in self.configured.get(path[-1], ()):
                        heapq.heappush(frontier, (crossed + (other not in targets), hops + 1, (*path, other)))
        return paths
