"""Looks after one shard: waits for its master and its lease, and starts over after any fault."""

import asyncio
import errno
import logging
import sqlite3
import time
from contextlib import ExitStack, closing, suppress
from functools import partial

from rreplay.agent.context import Context
from rreplay.agent.feature import Feature
from rreplay.agent.shard.leases import Leases
from rreplay.agent.shard.resharding import Resharding
from rreplay.agent.shard.resume import await_rings, promoted_at
from rreplay.agent.shard.rivals import Rivals
from rreplay.agent.shard.saved_seal import SavedSeal
from rreplay.agent.shard.survey import Survey
from rreplay.agent.shard.tail import Tail
from rreplay.agent.shard.tenure import Tenure
from rreplay.agent.shard.term import Term
from rreplay.config import Address
from rreplay.core.frames import Position
from rreplay.core.seals import Seal
from rreplay.core.slots import shared_slots
from rreplay.errors import UserError
from rreplay.store.connection import Connection, RedisError
from rreplay.store.own_keys import MAIN_KEY, find_own_keys
from rreplay.store.shard import LeaseLost, Shard, Stored
from rreplay.store.topology import Master, Seat, own_layout

_RETRY_S = 0.1
_WATCH_S = 0.5
_DRAIN_S = 0.05
_FAREWELL_S = 0.5
_COURTESY_S = 2.0
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

log = logging.getLogger(__name__)


class _Called(Exception):
    """The worker was told to let go of its master or its lease."""


async def _master_info(connection: Connection) -> dict[str, str]:
    info = await connection.info()
    if info["role"] != "master":
        raise ConnectionError("it is a replica; point `redis` at the master")
    return info


async def _watch_stream(connection: Connection, replication_id: str) -> None:
    """An agent that waits at a stream that has ended would in turn keep the others waiting."""
    while True:
        await asyncio.sleep(_WATCH_S)
        if (await connection.info("replication"))["master_replid"] != replication_id:
            raise ConnectionError("it has begun a new replication stream")


class Worker:
    def __init__(
        self,
        context: Context,
        name: str,
        seat: Seat,
        terms: dict[str, Term],
        features: list[Feature],
        leases: Leases,
        survey: Survey,
        rivals: Rivals,
    ) -> None:
        self.seat = seat
        self.master = Master(name, seat.node, seat.layout.owned, b"" if seat.node_id else MAIN_KEY)
        self.state = "connecting"  # or "standby", "starting", "active", "retiring"
        self.problem: str | None = None
        self.floor: Position = {}  # of the holder's last seal, while this agent stands by
        self.masters: set[str] = set()  # the ids of all that own slots
        self.had_slots = bool(seat.layout.owned)
        self._context, self._terms, self._features = context, terms, features
        self._leases, self._survey, self._rivals = leases, survey, rivals
        self._confirmed_at: dict[Address, float] = {}  # when each was last looked up as the master
        self._resharding = Resharding(context, name, survey)
        self._saved = SavedSeal(context.config.data_dir / "shards" / name)
        self._watched: Seal | None = None  # the holder's, while this agent stood by
        self._called = asyncio.Event()
        self._retiring = False

    def follow(self, seat: Seat) -> None:
        if seat.epoch < self.seat.epoch and seat.node_id != self.seat.node_id:
            return  # from a node that has yet to hear of the last failover
        if seat.node.address != self.seat.node.address:
            log.info("shard %s has a new master at %s", self.master.shard, seat.node)
            self._called.set()
        self.seat, self.had_slots = seat, self.had_slots or bool(seat.layout.owned)

    def confirm(self, asked_at: float) -> None:
        """A look-up that began then has named no other master."""
        self._confirmed_at[self.seat.node.address] = asked_at

    def _may_ship(self, address: Address) -> bool:
        return self._confirmed_at.get(address, 0) >= self._rivals.awake_since()

    def release(self) -> None:
        self._called.set()

    def retire(self) -> None:
        """The shard is no more."""
        if not self._retiring:
            self._retiring = True
            self._called.set()

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as self._drains:
                while not self._retiring:
                    await self._attempt()
                await self._wind_up()
        finally:
            self._drop_tail()

    async def _attempt(self) -> None:
        self._called.clear()
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._serve())
                await self._called.wait()
                raise _Called
        except* _Called:
            self._stop_serving()
        except* (OSError, RedisError, LeaseLost, sqlite3.OperationalError) as errors:
            self._stop_serving()
            self._note(errors)
            await asyncio.sleep(_RETRY_S)

    def _stop_serving(self) -> None:
        self.state = "connecting"
        if self._own_former():
            self._rivals.withhold(self.master.shard, self._saved.load())

    def _note(self, error: BaseException) -> None:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, RedisError) and (error.code == "NOPERM" or "permission" in str(error)):
            raise UserError(
                f"Redis at {self.master.node} denies a command ({error}); grant what `rreplay acl` prints"
            )
        on_disk = isinstance(error, sqlite3.Error) or getattr(error, "errno", None) in _DISK_FULL
        cause = self._context.config.data_dir if on_disk else f"Redis at {self.master.node}"
        if (problem := f"waiting for {cause}: {str(error) or 'timed out'}") != self.problem:
            log.warning("%s", problem)
            self.problem = problem

    async def _serve(self) -> None:
        seat, name, began = self.seat, self.master.shard, time.monotonic()
        self.master = self.master._replace(node=seat.node, slots=seat.layout.owned)
        with closing(await Connection.open(seat.node)) as connection, ExitStack() as stack:
            info = await _master_info(connection)
            self._resharding.connection = connection
            shard = Shard(connection, MAIN_KEY, info)
            stored = await self._await_lease(shard)
            info = await _master_info(connection)  # a standby may have waited for long
            if not self._is_contestable(stored, info):
                self._rivals.release(name, stored and stored.seal)
            self.state = "starting"
            stack.enter_context(self._rivals.claiming(name, info["master_replid"]))
            former = self._survey.tails.get(name)
            seal = stored.seal if stored else self._remembered(former, info)
            if former and former.capture.replication_id != info["master_replid"]:
                former.successor = connection
                # The old master's writes are about to leave, and a standby must not ship them from this one.
                with suppress(RedisError):  # a master that refuses this refuses a standby too
                    stored = stored and await shard.fence(stored)
            all_framed = await self._part_with_former(stored, info, began)
            if seal:
                await self._await_frames(seal, info, connection)
            may_ship = partial(self._may_ship, seat.node.address)
            tenure = Tenure(self._context, seat, shard, self._saved, self._resharding, self._leases, may_ship)
            try:
                if stored is None and self._is_added(seal):
                    self._survey.tails[name] = await tenure.attach_added(name, seal)
                else:
                    self._survey.tails[name] = await tenure.attach(name, stored, seal, info, all_framed)
                if former and former.orphaned and former.hides_flush:
                    # Its frames now reach past the flush, so this tail will not read it.
                    self._survey.tails[name].capture.chunker.emptied = True
                if not shard.own_key:
                    await self._await_home(shard)
                sealed = partial(self._rivals.release, name, None)
                await tenure.run(stored, self._terms, self._features, lambda: self.seat, sealed, self._begun)
            except asyncio.CancelledError:
                if self.state == "active" and self.seat.node == seat.node:
                    with suppress(OSError, RedisError):
                        async with asyncio.timeout(1):
                            await shard.release()
                raise

    def _is_contestable(self, stored: Stored | None, info: dict[str, str]) -> bool:
        """Until this agent has sealed at a new master, another may go on from its seal from the old one."""
        if stored is None or stored.seal.holder != self._context.agent_id:
            return False
        return stored.seal.checkpoint.replication_id != info["master_replid"]

    def _remembered(self, former: Tail | None, info: dict[str, str]) -> Seal | None:
        """The newest seal known, for a master that has none."""
        known = [(former and former.newest_seal) or self._saved.load()]
        # One that was only watched may be a little old, so the same stream cannot go on from it.
        if self._watched and self._watched.checkpoint.replication_id != info["master_replid"]:
            known.append(self._watched)
        return max(filter(None, known), key=lambda seal: seal.timestamp, default=None)

    async def _await_frames(self, seal: Seal, info: dict[str, str], connection: Connection) -> None:
        heads: Position = {}
        if seal.checkpoint.replication_id != info["master_replid"]:
            async with asyncio.TaskGroup() as tasks:
                watch = tasks.create_task(_watch_stream(connection, info["master_replid"]))
                heads = await self._rivals.await_departure(self.master.shard)
                watch.cancel()
        if heads or seal.holder != self._context.agent_id:
            await await_rings(self._context, seal, heads)

    def _begun(self, term: Term) -> None:
        if self.state != "active":
            log.info("tailing %s as %s", term.master.node, term.tail.origin)
        self.state, self.problem, self.master = "active", None, term.master

    async def _await_lease(self, shard: Shard) -> Stored | None:
        found = await self._locate(shard)
        stored = None
        if shard.own_key:
            stored = await self._leases.await_free(self.master.shard, shard, self._stand_by)
        if stored is None and shard.is_cluster and await self._locate(shard) != found:
            raise LeaseLost("another agent has taken this shard")
        shard.take(stored)
        return stored

    async def _locate(self, shard: Shard) -> bytes | None:
        """Points the shard at its own key, or at a place for one, and returns the key if it exists."""
        if not shard.is_cluster:
            return None
        layout = await own_layout(shard.connection)
        keys = await find_own_keys(shard.connection, layout.owned, self.masters)
        shard.own_key = keys.own or keys.free(layout.settled) or b""
        return keys.own

    def _stand_by(self, stored: Stored | None) -> None:
        self.state, self.problem, self.floor = "standby", None, stored.seal.floor if stored else {}
        self.master = self.master._replace(slots=self.seat.layout.owned)
        if stored:
            self._watched = stored.seal
            self._rivals.release(self.master.shard, stored.seal)
        self._drop_tail()

    def _is_added(self, seal: Seal | None) -> bool:
        if not self.seat.node_id or not self.seat.layout.owned or seal:
            return bool(self.seat.node_id) and not (seal and seal.slots and self.seat.layout.owned)
        site = self._context.config.site
        return any(
            of_site == site
            and name != self.master.shard
            and shared_slots(report.slots, self.seat.layout.owned)
            for (of_site, name), report in self._context.mesh.reports().items()
        )

    async def _await_home(self, shard: Shard) -> None:
        """A master can hold an own key only once a slot is wholly its own. The stream is read meanwhile."""
        self.state, self.problem = "standby", None
        tail = self._survey.tails[self.master.shard]
        while not (await own_layout(shard.connection)).settled:
            tail.check()
            tail.replica.acknowledge(tail.capture.safe_offset)
            await asyncio.sleep(_RETRY_S)
        self.state = "starting"
        if min(self._leases.candidates()) != self._context.agent_id:
            await asyncio.sleep(_COURTESY_S)  # or two agents could each make one, in different slots
        if await self._locate(shard) or not shard.own_key:
            raise LeaseLost("another agent has taken this shard")

    def _drop_tail(self) -> None:
        if tail := self._survey.tails.pop(self.master.shard, None):
            tail.close()

    def _own_former(self) -> Tail | None:
        tail = self._survey.tails.get(self.master.shard)
        seal = tail and tail.capture.last_seal
        return tail if seal and seal.holder == self._context.agent_id else None

    async def _part_with_former(self, stored: Stored | None, info: dict[str, str], since: float) -> bool:
        """Makes frames of what the last master sent and this one lacks. True if it sent all that this has."""
        former = self._own_former()
        capture = former and former.capture
        if former and capture and capture.replication_id != info["master_replid"]:
            ours = stored is None or stored.seal.holder == self._context.agent_id
            end = promoted_at(capture.replication_id, info)
            if end is not None and ours:
                with suppress(OSError):
                    async with asyncio.timeout(_FAREWELL_S):
                        await former.read_until(
                            lambda: capture.offset >= end and not capture.chunker.in_transaction
                        )
                if capture.chunker.in_transaction:
                    former.close()
                if capture.offset >= end:
                    await former.seal_alone(lambda: self._rivals.awake_since() <= since)
                    if not former.may_ship():
                        raise LeaseLost("another agent may have taken this shard while this one was frozen")
                    self._drains.create_task(self._drain(self._survey.tails.pop(self.master.shard)))
                    return True
            if stored is None:
                former.close()
                await former.seal_alone()
        self._drop_tail()
        return False

    async def _drain(self, former: Tail) -> None:
        """Sentinel lets the old master take writes for some seconds more, and Redis then discards them."""
        with closing(former), suppress(OSError, RedisError):
            while True:
                ended = former.replica.error is not None
                await former.seal_alone()
                former.take_frames()
                if ended:
                    return
                await asyncio.sleep(_DRAIN_S)

    async def _wind_up(self) -> None:
        self.state, self._resharding.connection = "retiring", None
        if former := self._own_former():
            former.successor = None
            with (
                suppress(OSError, RedisError),
                closing(await Connection.open(self.master.node)) as connection,
            ):
                offset = int((await connection.info("replication"))["master_repl_offset"])
                await former.read_until(lambda: former.capture.offset >= offset)
            former.close()
            await former.seal_alone()
            self._survey.note_retired(former.origin)
            log.info("shard %s has given up its last slot", self.master.shard)
            await asyncio.sleep(
                _COURTESY_S
            )  # it answers surveys until its last frames have reached every agent
        self._saved.remove()
