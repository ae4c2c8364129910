"""Tells Redis how far the agent has got, which is what WAIT counts."""

import asyncio
from collections.abc import Callable

from rreplay.agent.shard.tail import Tail
from rreplay.store.shard import replica_offsets

_INTERVAL_S = 1.0
_FIRST_RETRY_S = 0.0005


async def acknowledge(tail: Tail, limit: Callable[[bool], int]) -> None:
    """Never past `limit` and what every online real replica holds. `limit` is told whether a client waits."""
    capture, delay_s, wanted, offset = tail.capture, _INTERVAL_S, 0, 0
    while True:
        if capture.chunker.ack_requested:
            capture.chunker.ack_requested, wanted, delay_s = False, capture.offset, _FIRST_RETRY_S
        tail.ack_due.clear()
        allowed = limit(offset < wanted)
        info = await tail.shard.connection.info("replication")
        offset = min([allowed, *replica_offsets(info)])
        tail.replica.acknowledge(offset)
        delay_s = min(delay_s * 2, _INTERVAL_S) if offset < wanted else _INTERVAL_S
        timer = asyncio.get_running_loop().call_later(delay_s, tail.ack_due.set)
        await tail.ack_due.wait()
        timer.cancel()
