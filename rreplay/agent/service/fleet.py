"""A worker for each shard that this process serves, pointed at that shard's master of the moment."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Any

from rreplay.agent.context import Context
from rreplay.agent.feature import Feature
from rreplay.agent.service.roster import Roster
from rreplay.agent.shard.leases import Leases
from rreplay.agent.shard.rivals import Rivals
from rreplay.agent.shard.survey import Survey
from rreplay.agent.shard.term import Term
from rreplay.agent.shard.worker import Worker
from rreplay.core.frames import Position
from rreplay.errors import UserError

_POLL_S = 0.2
_SURPLUS_S = 1.5  # outlasts the gossip of a lease that has just changed hands
_HANDOVER_S = 20.0

log = logging.getLogger(__name__)


class Fleet(Feature):
    def __init__(self, context: Context, terms: dict[str, Term], features: list[Feature]) -> None:
        super().__init__(context, terms)
        self.workers: dict[str, Worker] = {}
        self.homeless: Counter[tuple[str, int]] = Counter()  # refused writes, by site and database
        self.leases = Leases(context, terms)
        self.commands["handover"] = self._hand_over
        self._terms, self._features = terms, features
        self._survey = Survey(context)
        self._rivals = Rivals(context, self._survey)
        self._problem: str | None = None
        self._complete = False  # whether every master that has slots has a shard
        self._even_at = time.monotonic()

    @property
    def ready(self) -> bool:
        workers = self.workers.values()
        tailing = self._complete and all(worker.state in ("active", "standby") for worker in workers)
        return tailing and all(term.synced for term in self.terms.values())

    def floors(self) -> list[Position]:
        """After which frames each shard would start again."""
        return [
            self.terms[shard].restart_floor if shard in self.terms else worker.floor
            for shard, worker in self.workers.items()
        ]

    def problems(self) -> list[str]:
        return [self._problem] if self._problem else []

    async def run(self) -> None:
        await self._rivals.run()

    async def follow(self, rosters: AsyncGenerator[Roster, None]) -> None:
        async with aclosing(rosters), asyncio.TaskGroup() as tasks:
            async for roster in rosters:
                if roster.shards:
                    self._assign(roster, tasks)
                for worker in self.workers.values():
                    worker.confirm(roster.asked_at)
                self._problem = roster.problem or self.leases.twin()
                self._share_out()
                self._count_homeless()

    def _assign(self, roster: Roster, tasks: asyncio.TaskGroup) -> None:
        for name, seat in roster.seats.items():
            if name not in self.workers:
                self.workers[name] = Worker(
                    self.context,
                    name,
                    seat,
                    self._terms,
                    self._features,
                    self.leases,
                    self._survey,
                    self._rivals,
                )
                tasks.create_task(self._employ(name))
            self.workers[name].follow(seat)
            self.workers[name].masters = set(roster.masters)
        self._survey.shards, self._complete = set(roster.answering), roster.complete
        if not roster.problem:
            self._retire(roster)

    async def _employ(self, name: str) -> None:
        await self.workers[name].run()
        del self.workers[name]
        self.context.mesh.withdraw(name)

    def _retire(self, roster: Roster) -> None:
        """Every slot is accounted for, so a shard that has none is gone."""
        for name, worker in self.workers.items():
            if name not in roster.seats or (worker.had_slots and not roster.seats[name].layout.owned):
                worker.retire()
        for site, name in list(self.context.mesh.reports()):
            if site == self.context.config.site and name not in self.workers and name not in roster.shards:
                self.context.mesh.withdraw(name)

    def _share_out(self) -> None:
        now = time.monotonic()
        if not (surplus := self.leases.surplus()):
            self._even_at = now
        elif now - self._even_at > _SURPLUS_S:
            self._even_at = now
            for name in surplus:
                log.info("leaving shard %s to another agent", name)
                self.workers[name].release()

    def _count_homeless(self) -> None:
        for term in self.terms.values():
            self.homeless += term.merger.ledger.homeless
            term.merger.ledger.homeless = Counter()

    async def _hand_over(self, _: Any) -> AsyncIterator[Any]:
        me, leases = self.context.agent_id, self.leases
        leases.rest(True)
        if me in leases.candidates():
            leases.rest(False)
            raise UserError("no other agent of this site is reachable; start one with the same config")
        names = [name for name, holder in leases.holders().items() if holder == me]
        for name in self.terms:  # the other processes let go when they hear that the agent rests
            self.workers[name].release()
        deadline = time.monotonic() + _HANDOVER_S
        while kept := [name for name in names if leases.holders().get(name, me) == me]:
            if time.monotonic() > deadline:
                raise UserError(f"no other agent took shard {kept[0]}; see their logs")
            await asyncio.sleep(_POLL_S)
        yield {"shards": [{"shard": name, "holder": leases.holders()[name]} for name in names]}
