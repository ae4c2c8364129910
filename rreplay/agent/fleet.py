"""A worker for each of the site's shards, pointed at that shard's master of the moment."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import closing
from typing import Any

from rreplay.agent.context import Context
from rreplay.agent.feature import Feature
from rreplay.agent.leases import Leases
from rreplay.agent.rivals import Rivals
from rreplay.agent.survey import Survey
from rreplay.agent.term import Term
from rreplay.agent.worker import Worker
from rreplay.core.frames import ALL_SLOTS, shard_of
from rreplay.core.slots import shared_slots, slots_in, spelled, united, without
from rreplay.errors import UserError
from rreplay.store.connection import Connection, RedisError
from rreplay.store.own_keys import find_own_keys
from rreplay.store.topology import Locator, Seat

_POLL_S = 0.2
_SURPLUS_S = 1.5  # outlasts the gossip of a lease that has just changed hands
_HANDOVER_S = 20.0
_ONLY_SHARD = "0"

log = logging.getLogger(__name__)


class Fleet(Feature):
    def __init__(self, context: Context, terms: dict[str, Term], features: list[Feature]) -> None:
        super().__init__(context, terms)
        self.workers: dict[str, Worker] = {}
        self.commands["handover"] = self._hand_over
        self._terms, self._features = terms, features
        self._leases, self._survey = Leases(context, terms), Survey(context)
        self._rivals = Rivals(context, self._survey)
        self._problem: str | None = None
        self._complete = False  # whether every master that has slots has a worker
        self._homeless: Counter[tuple[str, int]] = Counter()
        self._tailed: dict[tuple[str, str], tuple[str, str]] = {}
        self._even_at = time.monotonic()

    @property
    def ready(self) -> bool:
        workers = self.workers.values()
        tailing = self._complete and all(worker.state in ("active", "standby") for worker in workers)
        return tailing and all(term.synced for term in self.terms.values())

    def problems(self) -> list[str]:
        return [*filter(None, [self._problem]), *map(self._homeless_problem, self._homeless)]

    def _homeless_problem(self, source: tuple[str, int]) -> str:
        return (
            f"{self._homeless[source]} writes to database {source[1]} at site {source[0]} were refused: "
            "a Cluster has only database 0; use that one, or set filter.databases = [0] at that site"
        )

    async def run(self) -> None:
        with closing(Locator()) as locator:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._rivals.run())
                while True:
                    asked_at = time.monotonic()
                    try:
                        problem = await self._assign(await locator.seats(self.context.config), tasks)
                    except (OSError, RedisError) as error:
                        if isinstance(error, RedisError) and error.code == "NOPERM":
                            raise UserError(
                                f"Redis denies a command ({error}); grant what `rreplay acl` prints"
                            ) from None
                        problem = f"waiting for Redis: {str(error) or 'timed out'}"
                    for worker in self.workers.values():
                        worker.confirm(asked_at)
                    if problem and problem != self._problem:
                        log.warning("%s", problem)
                    self._problem = problem
                    self._share_out()
                    self._log_news()
                    await asyncio.sleep(_POLL_S)

    async def _assign(self, seats: list[Seat], tasks: asyncio.TaskGroup) -> str | None:
        problem = None
        if uncovered := without(ALL_SLOTS, united(*(seat.layout.owned for seat in seats))):
            problem = f"no master serves slots {spelled(uncovered[:8])}; run `redis-cli --cluster fix`"
            if not self.workers:
                return problem  # starting now would pass over the remote writes to those slots
        named = await self._names(seats)
        owners = {seat.node_id for seat in seats if seat.layout.owned}
        for name, seat in named.items():
            if name not in self.workers:
                self.workers[name] = Worker(
                    self.context,
                    name,
                    seat,
                    self._terms,
                    self._features,
                    self._leases,
                    self._survey,
                    self._rivals,
                )
                tasks.create_task(self._employ(name))
            self.workers[name].follow(seat)
            self.workers[name].masters = owners
        self._survey.shards = {name for name, seat in named.items() if seat.layout.owned or not seat.failing}
        self._complete = owners <= {seat.node_id for seat in named.values()}
        if not self._complete:
            return "a master of the Cluster is down; its shard waits for a failover"
        if not uncovered:
            self._retire(named)
        return problem or self._leases.twin()

    async def _employ(self, name: str) -> None:
        await self.workers[name].run()
        del self.workers[name]

    def _retire(self, named: dict[str, Seat]) -> None:
        """Every slot is accounted for, so a shard that has none is gone."""
        for name, worker in self.workers.items():
            if name not in named or (worker.had_slots and not named[name].layout.owned):
                worker.retire()
        for site, name in list(self.context.mesh.reports()):
            if site == self.context.config.site and name not in self.workers:
                self.context.mesh.withdraw(name)

    async def _names(self, seats: list[Seat]) -> dict[str, Seat]:
        if not seats[0].node_id:
            return {_ONLY_SHARD: seats[0]}
        known = {worker.seat.node_id: name for name, worker in self.workers.items()}
        owners = {seat.node_id for seat in seats if seat.layout.owned}
        named = {known[seat.node_id]: seat for seat in seats if seat.node_id in known}
        nameless = []
        for seat in seats:
            if seat.node_id not in known and not seat.failing:
                name = await self._stored_name(seat, owners)
                if name is None:
                    nameless.append(seat)
                elif name not in named or named[name].node_id not in owners:
                    named[name] = seat
        for seat in sorted(nameless, key=lambda seat: not seat.layout.owned):
            taken = {name for name, other in named.items() if other.node_id in owners}
            candidates = self._reported_name(seat, taken), seat.node_id[:8], seat.node_id[:12]
            named[next(name for name in candidates if name and name not in taken)] = seat
        return named

    async def _stored_name(self, seat: Seat, masters: set[str]) -> str | None:
        if not seat.layout.owned:
            return None
        with closing(await Connection.open(seat.node)) as connection:
            keys = await find_own_keys(connection, seat.layout.owned, masters)
        return shard_of(keys.seals[keys.own].origin).partition("/")[2] if keys.own else None

    def _reported_name(self, seat: Seat, taken: set[str]) -> str | None:
        """For a master that has lost its own key: the shard that last had most of its slots."""
        owned = seat.layout.owned
        for (site, name), report in self.context.mesh.reports().items():
            free = site == self.context.config.site and name not in taken
            if free and 2 * len(slots_in(shared_slots(report.slots, owned))) > len(slots_in(owned)):
                return name
        return None

    def _share_out(self) -> None:
        now = time.monotonic()
        if not (surplus := self._leases.surplus()):
            self._even_at = now
        elif now - self._even_at > _SURPLUS_S:
            self._even_at = now
            for name in list(self.terms)[:surplus]:
                log.info("leaving shard %s to another agent", name)
                self.workers[name].release()

    def _log_news(self) -> None:
        for (site, shard), report in self.context.mesh.reports().items():
            now = report.master, report.holder
            if self._tailed.setdefault((site, shard), now) != now:
                self._tailed[site, shard] = now
                log.info("shard %s of site %s now has master %s and lease holder %s", shard, site, *now)
        for term in self.terms.values():
            fresh, term.merger.ledger.homeless = term.merger.ledger.homeless, Counter()
            first = (+fresh).keys() - self._homeless.keys()
            self._homeless += fresh
            for source in first:
                log.error("%s", self._homeless_problem(source))

    async def _hand_over(self, _: Any) -> AsyncIterator[Any]:
        me, leases = self.context.agent_id, self._leases
        leases.rest(True)
        if me in leases.candidates():
            leases.rest(False)
            raise UserError("no other agent of this site is reachable; start one with the same config")
        names = list(self.terms)
        for name in names:
            self.workers[name].release()
        deadline = time.monotonic() + _HANDOVER_S
        while kept := [name for name in names if leases.holders().get(name, me) == me]:
            if time.monotonic() > deadline:
                raise UserError(f"no other agent took shard {kept[0]}; see their logs")
            await asyncio.sleep(_POLL_S)
        yield {"shards": [{"shard": name, "holder": leases.holders()[name]} for name in names]}
