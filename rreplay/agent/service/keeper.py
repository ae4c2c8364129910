"""Keeps one further process running, and adds what it counts to the agent's own figures."""

import asyncio
import logging
import os
import sys
import time
from collections import Counter
from contextlib import suppress
from importlib.metadata import version

import msgspec

from rreplay.agent.context import Context
from rreplay.agent.service.orders import (
    SHARE_CALL,
    Orders,
    Sample,
    Share,
    write_orders,
)
from rreplay.errors import UserError
from rreplay.link import CallError

_ASK_S = 1.0
_ASK_UNREADY_S = 0.1
_FIRST_RESTART_S = 0.1
_LONGEST_RESTART_S = 10.0
_HUNG_S = 60.0
_STOP_S = 10.0

log = logging.getLogger(__name__)


class Keeper:
    """One numbered process, through all its restarts."""

    def __init__(self, context: Context, number: int, lock: int) -> None:
        self.name = f"{context.agent_id}.{number}"
        self.share: Share | None = None  # while it answers
        self.totals: Counter[Sample] = Counter()  # of its counter metrics, over all its runs
        self._context, self._lock, self._version = context, lock, version("rreplay")
        self._counted: Share | None = None
        self._orders: asyncio.Queue[Orders] = asyncio.Queue(1)
        self._asking = asyncio.Lock()

    def order(self, orders: Orders) -> None:
        if self._orders.full():
            self._orders.get_nowait()
        self._orders.put_nowait(orders)

    async def keep_running(self) -> None:
        delay_s = _FIRST_RESTART_S
        while True:
            began = time.monotonic()
            try:
                ending = f"ended with code {await self._run_once()}"
            except OSError as error:
                ending = f"cannot be started: {error.strerror}"
            if time.monotonic() - began > _LONGEST_RESTART_S:
                delay_s = _FIRST_RESTART_S
            log.warning("process %s %s; starting it again", self.name, ending)
            self._context.counts["process_restarts"] += 1
            await asyncio.sleep(delay_s)
            delay_s = min(2 * delay_s, _LONGEST_RESTART_S)

    async def _run_once(self) -> int:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "rreplay.agent.service.child", self.name, self._version),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            pass_fds=[self._lock],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        )
        assert process.stdin and process.stdout
        log.info("started process %s with pid %d", self.name, process.pid)
        try:
            async with asyncio.TaskGroup() as tasks:
                duties = [tasks.create_task(job) for job in (self._send(process.stdin), self._watch(process))]
                complaint = await process.stdout.read()
                for duty in duties:
                    duty.cancel()
        finally:
            self.share = self._counted = None
            process.stdin.close()
            try:
                await asyncio.wait_for(process.wait(), _STOP_S)
            except TimeoutError:
                with suppress(ProcessLookupError):
                    process.kill()
            code = await process.wait()
        if complaint:
            raise UserError(complaint.decode(errors="replace").strip())
        return code

    async def _send(self, writer: asyncio.StreamWriter) -> None:
        with suppress(ConnectionError):
            while (orders := await self._orders.get()) and not writer.is_closing():
                await write_orders(writer, orders)

    async def _watch(self, process: asyncio.subprocess.Process) -> None:
        answered_at = time.monotonic()
        while time.monotonic() - answered_at < _HUNG_S:
            await self.refresh()
            if self.share:
                answered_at = time.monotonic()
            await asyncio.sleep(_ASK_S if self.share and self.share.ready else _ASK_UNREADY_S)
        log.error("process %s has not answered for %g s, so it is killed", self.name, _HUNG_S)
        with suppress(ProcessLookupError):
            process.kill()

    async def refresh(self) -> None:
        context = self._context
        async with self._asking:
            try:
                answer = await context.mesh.ask(context.config.site, SHARE_CALL, None, self.name)
            except CallError:
                self.share = None
                return
        share, before = msgspec.convert(answer, Share), self._counted
        # Only the growth is added, so the agent's counters do not fall when a process starts again.
        context.counts.update(Counter(share.counts) - Counter(before.counts if before else {}))
        context.conflicts.counts.update(
            Counter(share.conflicts) - Counter(before.conflicts if before else {})
        )
        self.totals.update(_counters(share) - _counters(before))
        self.share = self._counted = share


def is_counter(sample: Sample) -> bool:
    return sample[0].endswith("_total")


def _counters(share: Share | None) -> Counter[Sample]:
    return Counter({sample: int(n) for sample, n in (share.samples if share else ()) if is_counter(sample)})
