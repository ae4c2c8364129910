"""Looks up the site's masters, and names the shard that each one serves."""

import asyncio
import time
from collections.abc import AsyncGenerator, Mapping, Set
from contextlib import closing
from typing import NamedTuple

from rreplay.agent.context import Context
from rreplay.core.frames import ALL_SLOTS, shard_of
from rreplay.core.slots import shared_slots, slots_in, spelled, united, without
from rreplay.errors import UserError
from rreplay.store.connection import Connection, RedisError
from rreplay.store.own_keys import find_own_keys
from rreplay.store.topology import Locator, Seat

_POLL_S = 0.2
_ONLY_SHARD = "0"
_UNNAMED = ""  # a shard whose master was down when this agent started, and whose keys may have moved


class Roster(NamedTuple):
    """One look-up. If it failed, it has only its time and its problem."""

    asked_at: float  # on the monotonic clock, which a host's processes share
    problem: str | None = None
    seats: Mapping[str, Seat] = {}  # by shard; a process gets those that it serves
    shards: Set[str] = frozenset()  # the whole site's, as are the fields below
    answering: Set[str] = frozenset()  # all but failing masters without slots
    masters: Set[str] = frozenset()  # the ids of those that own slots
    complete: bool = False  # whether each of those has a shard


class Lookout:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._known: dict[str, str] = {}  # each shard's master, by its id

    async def rosters(self) -> AsyncGenerator[Roster, None]:
        with closing(Locator()) as locator:
            while True:
                asked_at = time.monotonic()
                try:
                    roster = await self._roster(asked_at, await locator.seats(self._context.config))
                except (OSError, RedisError) as error:
                    if isinstance(error, RedisError) and error.code == "NOPERM":
                        raise UserError(
                            f"Redis denies a command ({error}); grant what `rreplay acl` prints"
                        ) from None
                    roster = Roster(asked_at, f"waiting for Redis: {str(error) or 'timed out'}")
                yield roster
                await asyncio.sleep(_POLL_S)

    async def _roster(self, asked_at: float, seats: list[Seat]) -> Roster:
        problem = None
        if uncovered := without(ALL_SLOTS, united(*(seat.layout.owned for seat in seats))):
            problem = f"no master serves slots {spelled(uncovered[:8])}; run `redis-cli --cluster fix`"
            if not self._known:
                return Roster(asked_at, problem)  # starting now would pass over the remote writes to them
        owners = {seat.node_id for seat in seats if seat.layout.owned}
        named = await self._names(seats, owners)
        masters = {name: seat.node_id for name, seat in named.items()}
        if not (complete := owners <= set(masters.values())):
            problem = "a master of the Cluster is down; its shard waits for a failover"
        self._known = self._known | masters if problem else masters
        answering = {name for name, seat in named.items() if seat.layout.owned or not seat.failing}
        if not complete:
            answering.add(_UNNAMED)
        return Roster(asked_at, problem, named, set(named), answering, owners, complete)

    async def _names(self, seats: list[Seat], owners: set[str]) -> dict[str, Seat]:
        if not seats[0].node_id:
            return {_ONLY_SHARD: seats[0]}
        known = {master: name for name, master in self._known.items()}
        named = {known[seat.node_id]: seat for seat in seats if seat.node_id in known}
        nameless = []
        for seat in seats:
            if seat.node_id not in known and not seat.failing:
                name = await _stored_name(seat, owners)
                if name is None:
                    nameless.append(seat)
                elif name not in named or named[name].node_id not in owners:
                    named[name] = seat
        for seat in sorted(nameless, key=lambda seat: not seat.layout.owned):
            taken = {name for name, other in named.items() if other.node_id in owners}
            candidates = self._reported_name(seat, taken), seat.node_id[:8], seat.node_id[:12]
            named[next(name for name in candidates if name and name not in taken)] = seat
        return named

    def _reported_name(self, seat: Seat, taken: set[str]) -> str | None:
        """For a master that has lost its own key: the shard that last had most of its slots."""
        owned = seat.layout.owned
        for (site, name), report in self._context.mesh.reports().items():
            free = site == self._context.config.site and name not in taken
            if free and 2 * len(slots_in(shared_slots(report.slots, owned))) > len(slots_in(owned)):
                return name
        return None


async def _stored_name(seat: Seat, masters: set[str]) -> str | None:
    if not seat.layout.owned:
        return None
    with closing(await Connection.open(seat.node)) as connection:
        keys = await find_own_keys(connection, seat.layout.owned, masters)
    return shard_of(keys.seals[keys.own].origin).partition("/")[2] if keys.own else None
