"""Looks after one shard: waits for its Redis and its lease, and starts over after any fault."""

import asyncio
import logging
from contextlib import AsyncExitStack, closing, suppress

from rreplay.agent.context import Context, wall_us
from rreplay.agent.feature import Feature
from rreplay.agent.judge import Judge
from rreplay.agent.resume import resume
from rreplay.agent.tail import Tail
from rreplay.agent.term import Term
from rreplay.backlog.rows import DiskRows
from rreplay.core.batch import Batch
from rreplay.core.capture import Capture
from rreplay.core.merger import Merger, Server
from rreplay.core.seals import Seal, decode_seal, encode_seal
from rreplay.core.selection import Selector
from rreplay.errors import UserError
from rreplay.store.connection import Connection, RedisError
from rreplay.store.events import Listener, enable_events
from rreplay.store.own_keys import MAIN_KEY, NODE_FACT, find_own_keys
from rreplay.store.shard import LEASE_S, LeaseLost, Shard, Stored, eviction_policy
from rreplay.store.topology import Master, Seat

_RETRY_S = 0.2
_SAVE_S = 1.0

log = logging.getLogger(__name__)


class Worker:
    def __init__(
        self, context: Context, name: str, seat: Seat, terms: dict[str, Term], features: list[Feature]
    ) -> None:
        self.seat = seat
        self.master = master = Master(name, seat.node, seat.layout.owned, MAIN_KEY)
        self.state = "connecting"  # or "standby", "starting", "active"
        self.problem: str | None = None
        self._context, self._terms, self._features = context, terms, features
        self._name = f"{context.config.site}/{master.shard}"
        self._directory = context.config.data_dir / "shards" / master.shard
        self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)

    def follow(self, seat: Seat) -> None:
        self.seat = seat

    async def run(self) -> None:
        while True:
            try:
                await self._serve()
            except* (OSError, RedisError, LeaseLost) as errors:
                self._note(errors.exceptions[0])
            self.state = "connecting"
            await asyncio.sleep(_RETRY_S)

    def _note(self, error: BaseException) -> None:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, RedisError) and (error.code == "NOPERM" or "permission" in str(error)):
            raise UserError(
                f"Redis at {self.master.node} denies a command ({error}); grant what `rreplay acl` prints"
            )
        if (problem := str(error) or "timed out") != self.problem:
            log.warning("waiting for Redis at %s: %s", self.master.node, problem)
            self.problem = problem

    async def _serve(self) -> None:
        async with AsyncExitStack() as stack:
            self.master = self.master._replace(node=self.seat.node, slots=self.seat.layout.owned)
            connection = stack.enter_context(closing(await Connection.open(self.master.node)))
            if self.seat.node_id:
                keys = await find_own_keys(connection, self.master.slots, set())
                self.master = self.master._replace(own_key=keys.own or keys.free(self.master.slots))
            info = await connection.info()
            if info["role"] != "master":
                raise ConnectionError("it is a replica; point `redis` at the master")
            shard = Shard(connection, self.master.own_key, info)
            stored = await self._await_lease(shard)
            self.state = "starting"
            term = await self._begin(stack, shard, stored, info)
            self.state, self.problem, self._terms[self.master.shard] = "active", None, term
            stack.callback(self._terms.pop, self.master.shard)
            log.info("tailing %s as %s", self.master.node, term.tail.origin)
            try:
                async with asyncio.TaskGroup() as tasks:
                    for feature in self._features:
                        tasks.create_task(feature.attend(term))
                    tasks.create_task(self._keep_seal(term.tail))
                    tasks.create_task(term.run())
            except asyncio.CancelledError:
                with suppress(OSError, RedisError):
                    async with asyncio.timeout(1):
                        await shard.release()
                raise

    async def _await_lease(self, shard: Shard) -> Stored | None:
        while True:
            stored = await shard.read()
            if stored is None or stored.seal.holder == self._context.agent_id or stored.idle_s > LEASE_S:
                shard.take(stored)
                return stored
            self.state, self.problem = "standby", None
            await asyncio.sleep(_RETRY_S)

    async def _begin(
        self, stack: AsyncExitStack, shard: Shard, stored: Stored | None, info: dict[str, str]
    ) -> Term:
        context, connection, slots = self._context, shard.connection, self.master.slots
        wake = asyncio.Event()
        await enable_events(connection)
        listener = Listener(stack.enter_context(closing(await Connection.open(connection.node))))
        listener.subscribe(shard.own_key)
        listener.enabled = await enable_events(connection)
        key_specs = await shard.key_specs()

        seal = stored.seal if stored else self._saved_seal()
        start = await resume(shard, self._name, seal, context.backlog)
        stack.callback(start.replica.close)
        listener.connection.on_close = connection.on_close = start.replica.close
        judge = Judge(connection, listener, seal.facts.get("totals", "") if seal else "")
        capture = Capture(start.checkpoint, context.rules, key_specs)
        tail = Tail(context, shard, start, capture, judge, wake.set)

        # The stream has the last seal even if a flush or an eviction took the own key.
        end = int((await connection.info("replication"))["master_repl_offset"])
        await tail.read_until(lambda: capture.offset >= end)
        seal = capture.last_seal or seal
        applied, floor = (seal.applied, seal.floor) if seal else ({}, {})
        if seal:
            tail.facts = dict(seal.facts)
            context.clock.pass_own(seal.timestamp)
        tail.facts[NODE_FACT] = self.seat.node_id
        await tail.judge_stretches()
        shard.take(stored)
        for _ in range(2):  # the second records the first one's verdicts
            await tail.seal(Batch(), slots, applied, floor)
            applied[capture.checkpoint.origin] = capture.checkpoint.seq

        rows = DiskRows(self._directory / "window.sqlite")
        stack.callback(rows.clear)
        server = Server(await shard.database_count(), eviction_policy(info))
        selector = Selector(context.opener, context.rules, slots)
        merger = Merger(start.origin, floor, context.backlog, selector, rows, context.clock, server)
        merger.rebuild(applied, wall_us())
        merger.enter_local(
            [frame for frame in tail.take_frames() if frame.seq > applied.get(frame.origin, 0)]
        )
        return Term(context, self.master, tail, merger, wake)

    def _saved_seal(self) -> Seal | None:
        path = self._directory / "seal"
        return decode_seal(path.read_bytes()) if path.exists() else None

    async def _keep_seal(self, tail: Tail) -> None:
        """A copy on disk, for when the own key is flushed while no agent runs."""
        saved, fresh = None, self._directory / "seal.new"
        while True:
            if tail.last_seal is not saved and (saved := tail.last_seal):
                fresh.write_bytes(encode_seal(saved))
                fresh.replace(self._directory / "seal")
            await asyncio.sleep(_SAVE_S)
