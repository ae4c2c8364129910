"""Long work shares the event loop with replication."""

import asyncio
import time

_SLICE_S = 0.003


class Pace:
    def __init__(self, share: float = 1.0) -> None:
        """`share` is the part of one core that the work may take."""
        self._share = share
        self._since = time.thread_time()

    async def rest(self) -> None:
        worked_s = time.thread_time() - self._since
        if worked_s > _SLICE_S:
            await asyncio.sleep(min(worked_s, 10 * _SLICE_S) * (1 / self._share - 1))
            self._since = time.thread_time()


class RateLimit:
    def __init__(self) -> None:
        self._free_at = 0.0

    async def spend(self, size: int, bytes_per_s: int | None) -> None:
        if bytes_per_s:
            now = time.monotonic()
            self._free_at = max(self._free_at, now) + size / bytes_per_s
            await asyncio.sleep(self._free_at - now)
