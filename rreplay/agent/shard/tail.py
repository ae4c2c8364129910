"""The lease holder's end of one shard's stream: seals go in, and frames come out."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from msgspec.structs import replace

from rreplay.agent.context import Context, wall_us
from rreplay.agent.shard.deadlines import Deadlines
from rreplay.agent.shard.judge import Judge
from rreplay.agent.shard.resume import Start
from rreplay.backlog.spool import Spool
from rreplay.core import seals
from rreplay.core.frames import Frame, Position, SlotRanges
from rreplay.core.merging.batch import Batch, Reply
from rreplay.core.seals import Seal
from rreplay.core.tailing.capture import Capture
from rreplay.core.tailing.stretches import Stretch
from rreplay.store.connection import CALL_TIMEOUT_S, Connection, RedisError
from rreplay.store.shard import LEASE_S, LeaseLost, Shard

_BLIND_S = 10.0
_BUSY_S = 0.01
_FLOOD_COMMANDS, _FLOOD_S = 2000, 0.02  # 100,000 a second
_REST_S = 0.008
_RESEAL_S, _RESEAL_BYTES = 0.05, 256 * 1024
_MOST_UNREAD = 30  # fewer than the listener keeps marks of
_FULL_READ_BYTES = 200_000


class Reopen(Exception):
    """Ends a term whose positions are out of date, but not the lease."""


class Tail:
    def __init__(
        self,
        context: Context,
        shard: Shard,
        start: Start,
        capture: Capture,
        judge: Judge,
        wake: Callable[[], None],
        known: Seal | None,
    ) -> None:
        self.shard, self.capture, self.judge = shard, capture, judge
        self.start, self.origin = start, start.origin
        self.facts: dict[str, str] = {}  # stored with each seal
        self.last_seal: Seal | None = None
        self._context, self.replica, self._wake = context, start.replica, wake
        self._sealed: list[Frame] = []
        self._spool = Spool(context.config.data_dir)
        capture.chunker.hold = self._spool.hold
        self._deadlines = Deadlines(context.backlog, shard.dialect.vendor == "valkey", self.rest)
        self.review: Callable[[Tail, Stretch, bytes], Awaitable[bytes]] | None = None  # of the verdicts
        self._unreviewed: tuple[Stretch, bytes] | None = None  # for when a review is cut short
        self.await_events: Callable[[], Awaitable[None]] | None = None  # of the stream read so far
        self.may_ship: Callable[[], bool] = lambda: True  # false while its master may have been replaced
        self.orphaned = False  # its master takes no more seals
        self.successor: Connection | None = None  # to the master that has replaced it
        self._known = known
        self._began = self._rested_at = time.monotonic()
        self._seal_requested = False
        self.hides_flush = False  # no seal tells of it yet, and a restart would go on after the last frame
        self._counted_at, self._counted, self._flooded = 0.0, 0, False
        self._applying = False
        self._unread: list[Seal] = []  # sent, and yet to come back in the stream
        self._read_before: Seal | None = None
        self._heard: set[bytes] = set()  # nonces that mark the keyspace events too
        self.interruption: Exception | None = None
        self._readers: set[asyncio.Future[None]] = set()
        self.ack_due = asyncio.Event()
        self.replica.on_close = self._advanced
        self.replica.pour(self._on_stream)

    @property
    def needs_seal(self) -> bool:
        capture = self.capture
        return (
            capture.has_unsealed_writes
            or bool(capture.stretches)
            or capture.chunker.own_key_lost
            or self._seal_requested
        )

    @property
    def newest_seal(self) -> Seal | None:
        """Whoever wrote it."""
        return self.capture.last_seal or self._known

    @property
    def blind(self) -> bool:
        """Whether keys may just have come in a part of the stream that no agent read."""
        return bool(self.successor) or (self.start.has_data and time.monotonic() - self._began < _BLIND_S)

    def request_seal(self) -> None:
        self._seal_requested = True
        self._wake()

    def interrupt(self, error: Exception | None) -> None:
        """The next `check` raises it, which is between two batches."""
        self.interruption = error
        self._wake()

    def reopen(self) -> None:
        if not self.interruption:
            self.interrupt(Reopen())

    def check(self) -> None:
        error, self.interruption = self.replica.error or self.interruption, None
        if error:
            raise error

    def close(self) -> None:
        self.replica.close()
        self.judge.close()

    def take_frames(self) -> list[Frame]:
        """This shard's own frames since the last call."""
        frames, self._sealed = self._sealed, []
        self._spool.start_over()
        return frames

    def offer_unreleased(self) -> None:
        """For a new term, which finds only the released frames in the ring."""
        self._sealed = [frame for stretch in self.capture.stretches for frame in stretch.frames]

    def _on_stream(self, data: bytes) -> None:
        try:
            self.capture.feed(data)
            self.ship()
        except Exception as error:
            self.replica.close(error)
        is_flooded = self._is_flooded()
        if len(data) >= _FULL_READ_BYTES:
            self.replica.rest(0)  # or the loop would read on for as long as there is more
        elif is_flooded and not self.capture.chunker.ack_requested:
            self.replica.rest(_REST_S)
        self._advanced()

    def _is_flooded(self) -> bool:
        """Then fewer and larger frames leave more of the CPU to Redis, which is what shortens the lag."""
        now, count = time.monotonic(), self.capture.commands_read
        if (elapsed := now - self._counted_at) >= _FLOOD_S:
            self._flooded = (count - self._counted) / elapsed >= _FLOOD_COMMANDS / _FLOOD_S
            self._counted_at, self._counted = now, count
        return self._flooded and not self._applying

    def _advanced(self) -> None:
        for reader in self._readers:
            if not reader.done():
                reader.set_result(None)
        if self.capture.chunker.ack_requested:
            self.ack_due.set()
        if self.needs_seal or self.replica.error:
            self._wake()

    def ship(self) -> None:
        self.hides_flush = self.hides_flush or self.capture.chunker.emptied
        if self.capture.stretches:
            self._sealed += self.capture.derive()
            if self.may_ship() and (self.orphaned or not self.hides_flush):
                self.capture.release(self._store)

    def _store(self, frame: Frame) -> None:
        context = self._context
        if frame.seq > (last := context.backlog.last(frame.origin)):
            # The last holder's frames may not have come yet, and the window needs those above the floor.
            floor = self.newest_seal.floor.get(frame.origin, 0) if self.newest_seal else 0
            leaves_hole = frame.seq > max(last, floor) + 1
            if leaves_hole and floor > last:
                context.backlog.skip(frame.origin, floor)
            context.backlog.append(frame, leaves_hole)
            context.counts["commands_captured"] += frame.count
        self._spool.shed()

    async def read_until(self, reached: Callable[[], bool]) -> None:
        loop = asyncio.get_running_loop()
        while not reached():
            if self.replica.error:
                raise self.replica.error
            self._readers.add(progress := loop.create_future())
            silence = loop.call_later(
                CALL_TIMEOUT_S, self.replica.close, TimeoutError("Redis's stream stopped")
            )
            try:
                await progress
            finally:
                silence.cancel()
                self._readers.remove(progress)

    async def catch_up(self) -> None:
        """Read all that Redis has streamed so far."""
        if not (self.orphaned or self.successor):
            end = int((await self.shard.connection.info("replication"))["master_repl_offset"])
            await self.read_until(lambda: self.capture.offset >= end)

    async def keep_lease(self) -> None:
        """For a wait that holds up the term, which renews it otherwise."""
        self.replica.acknowledge(0)  # confirms nothing, but Redis drops a replica that stays silent
        if not self.orphaned and time.monotonic() - self.shard.renewed_at > LEASE_S / 4:
            with suppress(RedisError):
                await self.shard.renew()

    async def rest(self) -> None:
        """Long work must cost neither the lease nor the links."""
        if time.monotonic() - self._rested_at > _BUSY_S:
            await self.keep_lease()
            await asyncio.sleep(0)
            self._rested_at = time.monotonic()

    async def judge_stretches(self) -> None:
        for stretch in [s for s in self.capture.stretches if s.verdicts is None]:
            if self._unreviewed and self._unreviewed[0] is stretch:
                verdicts = self._unreviewed[1]  # its events are spent
            elif self.orphaned:
                if self.await_events:
                    await self.await_events()
                verdicts = self.judge.last_verdicts(stretch)
            else:
                heard = stretch.seal.nonce in self._heard
                self._heard.discard(stretch.seal.nonce)  # a second try would wait for a mark that is spent
                verdicts = await self.judge.verdicts(stretch, heard)
            self._unreviewed = stretch, verdicts
            if self.review and not stretch.recorded:
                verdicts = await self.review(self, stretch, verdicts)
            if not stretch.recorded:  # last, since the rings would be searched in vain for migrated keys
                so_far = [s for s in self.capture.stretches if s.end_offset <= stretch.end_offset]
                verdicts = await self._deadlines.review(so_far, verdicts)
            self._unreviewed = None
            stretch.verdicts = stretch.verdicts if stretch.recorded else verdicts
        self.ship()

    async def seal_alone(self, may_ship: Callable[[], bool] = lambda: True) -> None:
        """Makes frames of what was received from a master that has been replaced or has no slot left."""
        capture, self.orphaned, self.may_ship = self.capture, True, may_ship
        if self.replica.error:
            capture.chunker.drop_open_transaction()
        if (last := capture.last_seal) and capture.has_unsealed_writes and not capture.chunker.in_transaction:
            nonce, now = secrets.token_bytes(seals.NONCE_BYTES), self._context.clock.now(wall_us())
            seal = replace(last, nonce=nonce, timestamp=now, seen=last.applied, advanced={}, verdicts={})
            capture.seal_alone(seal, self.shard.now_ms())
        await self.judge_stretches()
        for stretch in capture.stretches:
            stretch.recorded = stretch.verdicts is not None  # no other agent can read this stream again
        self.ship()

    async def seal(self, batch: Batch, slots: SlotRanges, seen: Position, floor: Position) -> Reply:
        """Run a batch, and return once the stretch that it seals has become frames."""
        reply = await self._send(batch, slots, seen, floor)
        self._applying = batch.writes
        if self._applying:
            self.replica.end_rest()
        try:
            await self._read_seals()
        except RedisError as error:
            # The caller would take it for a refusal, and run the batch again.
            raise ConnectionError(f"a batch ran, but the writes before it are unjudged: {error}") from None
        finally:
            self._applying = False
        return reply

    async def seal_often(self, slots: SlotRanges, seen: Position, floor: Position) -> None:
        """A bare seal. While its echo lies far ahead in the stream more follow, so frames keep leaving."""
        await self._send(Batch(), slots, seen, floor)
        with suppress(RedisError):  # the next seal meets it again
            while len(self._unread) < _MOST_UNREAD and not await self._reads_seals_soon():
                await self.judge_stretches()
                if self.capture.chunker.emptied:
                    break  # the next seal must say so
                await self._send(Batch(), slots, seen, floor)
        await self._read_seals()

    async def _reads_seals_soon(self) -> bool:
        due, offset = time.monotonic() + _RESEAL_S, self.capture.offset + _RESEAL_BYTES

        def is_far() -> bool:
            return self.capture.offset > offset and time.monotonic() > due

        await self.read_until(lambda: self._has_read_seals() or is_far())
        return self._has_read_seals()

    async def _send(self, batch: Batch, slots: SlotRanges, seen: Position, floor: Position) -> Reply:
        context, capture = self._context, self.capture
        seal = Seal(
            seals.VERSION,
            secrets.token_bytes(seals.NONCE_BYTES),
            self.origin,
            context.clock.now(wall_us()),
            slots,
            dict(seen),
            batch.advanced,
            capture.unrecorded_verdicts(),
            capture.checkpoint,
            floor,
            context.agent_id,
            self.facts | {"totals": self.judge.totals_before},
            capture.unrecorded_placings(),
        )
        if not self._unread:
            self._read_before = capture.last_seal
        tells_of_flush = not capture.chunker.emptied  # the term has put it in the facts
        reply = await self.shard.run(seal, batch)
        self.hides_flush = capture.chunker.emptied or (self.hides_flush and not tells_of_flush)
        self._unread.append(seal)
        if reply.heard:
            self._heard.add(seal.nonce)
        self._seal_requested = False
        return reply

    def _has_read_seals(self) -> bool:
        read = self.capture.last_seal
        if read and read is not self._read_before and all(read.nonce != s.nonce for s in self._unread):
            raise LeaseLost("another agent took this shard while a batch was in flight")
        return read is not None and read.nonce == self._unread[-1].nonce

    async def _read_seals(self) -> None:
        await self.read_until(self._has_read_seals)
        self.last_seal, self._unread = self._unread[-1], []
        try:
            await self.judge_stretches()
        finally:
            self._heard.clear()  # later seals push these marks out
        self._advanced()
