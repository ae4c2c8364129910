"""A worker for each of the site's shards, pointed at that shard's master of the moment."""

import asyncio
import logging
from contextlib import closing

from rreplay.agent.context import Context
from rreplay.agent.feature import Feature
from rreplay.agent.term import Term
from rreplay.agent.worker import Worker
from rreplay.core.frames import ALL_SLOTS, shard_of
from rreplay.core.slots import shared_slots, slots_in, spelled, united, without
from rreplay.errors import UserError
from rreplay.store.connection import Connection, RedisError
from rreplay.store.own_keys import find_own_keys
from rreplay.store.topology import Locator, Seat

_POLL_S = 0.2
_ONLY_SHARD = "0"

log = logging.getLogger(__name__)


class Fleet(Feature):
    def __init__(self, context: Context, terms: dict[str, Term], features: list[Feature]) -> None:
        super().__init__(context, terms)
        self.workers: dict[str, Worker] = {}
        self._terms, self._features = terms, features
        self._problem: str | None = None

    @property
    def ready(self) -> bool:
        workers = self.workers.values()
        tailing = bool(workers) and all(worker.state in ("active", "standby") for worker in workers)
        return tailing and all(term.synced for term in self.terms.values())

    def problems(self) -> list[str]:
        return [self._problem] if self._problem else []

    async def run(self) -> None:
        with closing(Locator()) as locator:
            async with asyncio.TaskGroup() as tasks:
                while True:
                    try:
                        problem = await self._assign(await locator.seats(self.context.config), tasks)
                    except (OSError, RedisError) as error:
                        if isinstance(error, RedisError) and error.code == "NOPERM":
                            raise UserError(
                                f"Redis denies a command ({error}); grant what `rreplay acl` prints"
                            ) from None
                        problem = f"waiting for Redis: {str(error) or 'timed out'}"
                    if problem and problem != self._problem:
                        log.warning("%s", problem)
                    self._problem = problem
                    await asyncio.sleep(_POLL_S)

    async def _assign(self, seats: list[Seat], tasks: asyncio.TaskGroup) -> str | None:
        uncovered = without(ALL_SLOTS, united(*(seat.layout.owned for seat in seats)))
        problem = None
        if uncovered:
            problem = f"no master of the Cluster serves slots {spelled(uncovered[:8])}; run `redis-cli --cluster fix`"
            if not self.workers:
                return problem  # starting now would pass over the remote writes to those slots
        for name, seat in (await self._names(seats)).items():
            if name in self.workers:
                self.workers[name].follow(seat)
            else:
                self.workers[name] = Worker(self.context, name, seat, self._terms, self._features)
                tasks.create_task(self.workers[name].run())
        return problem

    async def _names(self, seats: list[Seat]) -> dict[str, Seat]:
        if not seats[0].node_id:
            return {_ONLY_SHARD: seats[0]}
        known = {worker.seat.node_id: name for name, worker in self.workers.items()}
        owners = {seat.node_id for seat in seats if seat.layout.owned}
        named = {known[seat.node_id]: seat for seat in seats if seat.node_id in known}
        nameless = []
        for seat in seats:
            if seat.node_id not in known and not seat.failing:
                name = await self._stored_name(seat, owners - {seat.node_id})
                if name is None:
                    nameless.append(seat)
                elif name not in named or named[name].node_id not in owners:
                    named[name] = seat
        for seat in nameless:
            taken = {name for name, other in named.items() if other.node_id in owners}
            if (
                name := self._reported_name(seat, taken) or seat.node_id[:8]
            ) not in taken and seat.layout.owned:
                named[name] = seat
        return named

    async def _stored_name(self, seat: Seat, other_masters: set[str]) -> str | None:
        if not seat.layout.owned:
            return None
        with closing(await Connection.open(seat.node)) as connection:
            keys = await find_own_keys(connection, seat.layout.owned, other_masters)
        return shard_of(keys.seals[keys.own].origin).partition("/")[2] if keys.own else None

    def _reported_name(self, seat: Seat, taken: set[str]) -> str | None:
        """For a master that has lost its own key: the shard that last had most of its slots."""
        site, owned = self.context.config.site, seat.layout.owned
        for (of_site, name), report in self.context.mesh.reports().items():
            if of_site == site and name not in taken:
                if 2 * len(slots_in(shared_slots(report.slots, owned))) > len(slots_in(owned)):
                    return name
        return None
