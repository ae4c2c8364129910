"""The lease holder's end of one shard's stream: seals go in, and frames come out."""

import asyncio
import secrets
from collections.abc import Callable

from rreplay.agent.context import Context, wall_us
from rreplay.agent.judge import Judge
from rreplay.agent.resume import Start
from rreplay.core import seals
from rreplay.core.batch import Batch, Reply
from rreplay.core.capture import Capture
from rreplay.core.frames import Frame, Position, SlotRanges
from rreplay.core.seals import Seal
from rreplay.store.connection import CALL_TIMEOUT_S
from rreplay.store.shard import Shard


class Tail:
    def __init__(
        self,
        context: Context,
        shard: Shard,
        start: Start,
        capture: Capture,
        judge: Judge,
        wake: Callable[[], None],
    ) -> None:
        self.shard, self.capture, self.judge = shard, capture, judge
        self.start, self.origin = start, start.origin
        self.facts: dict[str, str] = {}  # stored with each seal
        self.last_seal: Seal | None = None
        self._context, self.replica, self._wake = context, start.replica, wake
        self._sealed: list[Frame] = []
        self._progress: asyncio.Future[None] | None = None
        self.ack_due = asyncio.Event()
        self.replica.on_close = self._advanced
        self.replica.pour(self._on_stream)

    @property
    def needs_seal(self) -> bool:
        capture = self.capture
        return capture.has_unsealed_writes or bool(capture.stretches) or capture.own_key_lost

    def check(self) -> None:
        if self.replica.error:
            raise self.replica.error

    def take_frames(self) -> list[Frame]:
        """This shard's own frames since the last call."""
        frames, self._sealed = self._sealed, []
        return frames

    def _on_stream(self, data: bytes) -> None:
        try:
            self.capture.feed(data)
            self.ship()
        except Exception as error:
            self.replica.close(error)
        self._advanced()

    def _advanced(self) -> None:
        if self._progress and not self._progress.done():
            self._progress.set_result(None)
        if self.capture.ack_requested:
            self.ack_due.set()
        if self.needs_seal or self.replica.error:
            self._wake()

    def ship(self) -> None:
        if self.capture.stretches:
            self._sealed += self.capture.derive()
            self.capture.release(self._store)

    def _store(self, frame: Frame) -> None:
        context = self._context
        if frame.seq > context.backlog.last(frame.origin):
            context.backlog.append(frame)
            context.counts["commands_captured"] += frame.count

    async def read_until(self, reached: Callable[[], bool]) -> None:
        loop = asyncio.get_running_loop()
        while not reached():
            self.check()
            self._progress = loop.create_future()
            silence = loop.call_later(
                CALL_TIMEOUT_S, self.replica.close, TimeoutError("Redis's stream stopped")
            )
            try:
                await self._progress
            finally:
                silence.cancel()

    async def judge_stretches(self, heard_nonce: bytes | None = None) -> None:
        for stretch in [s for s in self.capture.stretches if s.verdicts is None]:
            verdicts = await self.judge.verdicts(stretch, stretch.seal.nonce == heard_nonce)
            stretch.verdicts = stretch.verdicts if stretch.recorded else verdicts
        self.ship()

    async def seal(self, batch: Batch, slots: SlotRanges, seen: Position, floor: Position) -> Reply:
        """Run a batch, and return once the stretch that it seals has become frames."""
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
        )
        reply = await self.shard.run(seal, batch)
        await self.read_until(lambda: capture.last_seal is not None and capture.last_seal.nonce == seal.nonce)
        self.last_seal = seal
        await self.judge_stretches(seal.nonce if reply.heard else None)
        self._advanced()
        return reply
