"""Shares a site's shards out among its agents. Each decides alone, from the gossip that all of them hear.

Shares are counted by agent. Within one, a shard has a worker in only one process, which acts for the agent.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Mapping

from rreplay.agent.context import Context, agent_of
from rreplay.agent.shard.term import Term
from rreplay.config import Address
from rreplay.core.frames import SlotRanges, site_of
from rreplay.core.seals import Seal
from rreplay.core.sites.topology import node_id
from rreplay.core.slots import united, without
from rreplay.errors import UserError
from rreplay.store.shard import LEASE_S, LeaseLost, Shard, Stored

ADDRESS_FACT = "address"

_POLL_S = 0.2
_COURTESY_S = 1.0  # how long a free lease is left to the agent whose turn it is
_ANY_HOST = ("0.0.0.0", "::", "")


class Leases:
    def __init__(self, context: Context, held: Mapping[str, Term]) -> None:
        self._context, self._held = context, held
        self._site, self._me = context.config.site, context.agent_id
        self._siblings: dict[str, Address] = {}  # each shard's holder
        self._announced: SlotRanges | None = None
        self._alone_at = time.monotonic()
        self.rest(False)

    def rest(self, resting: bool) -> None:
        """A resting agent takes a lease only when no other agent does."""
        self._context.mesh.announce(f"resting:{self._me}", resting)

    def address(self, shard: Shard) -> str:
        """Where the site's other agents reach this one."""
        config = self._context.config
        host, port = config.advertise or config.listen
        if host in _ANY_HOST:
            host = shard.connection.transport.get_extra_info("sockname")[0]
        return f"{host}:{port}"

    def dial_main(self, address: Address) -> None:
        self._dial("", address)

    def _dial(self, name: str, address: Address) -> None:
        if self._siblings.get(name) != address:
            self._siblings[name] = address
            self._context.mesh.set_siblings(self._siblings.values())

    def _agent(self, process: str) -> str:
        """This process stands for its own agent."""
        return self._me if agent_of(process) == agent_of(self._me) else agent_of(process)

    def _meet(self, name: str, seal: Seal) -> None:
        host, _, port = seal.facts.get(ADDRESS_FACT, "").rpartition(":")
        if port and self._agent(seal.holder) != self._me:
            self._dial(name, (host, int(port)))

    def candidates(self) -> list[str]:
        """The agents that should hold leases: if there are any, those that reach a peer and do not rest."""
        mesh, nodes = self._context.mesh, self._context.mesh.topology.nodes
        agents = [a for a in mesh.agents(self._site) if a == agent_of(a)] or [self._me]
        awake = [a for a in agents if not mesh.announcements(f"resting:{a}").get(self._site)] or agents
        neighbours = {a: mesh.topology.neighbours[node_id(self._site, a)] for a in awake}
        linked = [a for a in awake if any(nodes[n].site != self._site for n in neighbours[a])]
        return [self._agent(agent) for agent in linked or awake]

    def holders(self) -> dict[str, str]:
        reports = self._context.mesh.reports()
        reported = {shard: report.holder for (site, shard), report in reports.items() if site == self._site}
        others = {shard: self._agent(holder) for shard, holder in reported.items() if holder != self._me}
        return others | dict.fromkeys(self._held, self._me)

    def _loads(self) -> dict[str, int]:
        counts = Counter(self.holders().values())
        return {agent: counts[agent] for agent in self.candidates()}

    def surplus(self) -> list[str]:
        """The shards whose leases this process should give up."""
        loads = self._loads()
        if self._me not in loads:
            return list(self._held)
        if loads[self._me] - min(loads.values()) <= 1:
            return []
        first = min(shard for shard, holder in self.holders().items() if holder == self._me)
        return [first] if first in self._held else []

    def _has_turn(self) -> bool:
        loads = self._loads()
        return loads.get(self._me) == min(loads.values())

    def twin(self) -> str | None:
        """Two agents of one name that both go on holding the same slots cannot have the same Redis."""
        mesh, now = self._context.mesh, time.monotonic()
        mine = united(*(term.master.slots for term in self._held.values()))
        if mine != self._announced:
            self._announced = mine
            mesh.announce(f"holds:{self._me}", mine)
        for agent in set(mesh.agents(self._site)) - {self._me}:
            theirs = tuple(map(tuple, mesh.announcements(f"holds:{agent}").get(self._site, ())))
            if mine and theirs and not without(mine, theirs):
                if now - self._alone_at < 2 * LEASE_S:
                    return None
                return (
                    f"agent {agent} is also named site {self._site} but has another Redis; "
                    "give each site its own name"
                )
        self._alone_at = now
        return None

    async def await_free(
        self, name: str, shard: Shard, stand_by: Callable[[Stored | None], None]
    ) -> Stored | None:
        """Returns once this agent may try for the lease."""
        began = busy_at = time.monotonic()
        first = stored = await shard.read()
        while True:
            now = time.monotonic()
            holder = stored.seal.holder if stored else self.holders().get(name, self._me)
            expired = stored is None or stored.idle_s > LEASE_S
            if stored and site_of(stored.seal.origin) != self._site:
                if expired:
                    return stored  # a copy of that site's data
                if now - began > LEASE_S:
                    raise UserError(
                        f"Redis at {shard.connection.node} belongs to site {site_of(stored.seal.origin)}, "
                        "whose agent is running; give each site its own Redis"
                    )
            elif holder == self._me and not (stored and stored.released):
                return stored
            else:
                if stored:
                    self._meet(name, stored.seal)
                # After a failover the holder may have writes that the new master lacks, so it goes first.
                yields = now - began < LEASE_S and holder in self._context.mesh.agents(self._site)
                if not expired or (yields and not (stored and stored.released)):
                    busy_at = now
                    if not expired:
                        stand_by(stored)
                elif self._has_turn() or now - busy_at > _COURTESY_S:
                    return stored
            await asyncio.sleep(_POLL_S)
            if (stored := await shard.read()) is None and first:
                raise LeaseLost("its own key is gone")
