"""The events of a master that runs no more batches come on another connection than its stream."""

import asyncio
from types import SimpleNamespace

import pytest

from rreplay.core.seals import Verdict
from rreplay.store.events import Listener

EXPIRY = [b"pmessage", b"", b"__keyevent@0__:expired", b"k"]


@pytest.mark.parametrize(
    ("late", "events"), [([EXPIRY, [b"pong", b""]], {(0, b"k", Verdict.EXPIRED): 1}), ([OSError()], None)]
)
def test_an_expiry_whose_event_is_late_or_lost_is_not_taken_for_a_delete(late, events):
    def send(_):
        for message in late:
            asyncio.get_running_loop().call_soon(deliver, message)

    def deliver(message):
        connection.error = message if isinstance(message, Exception) else None
        connection.on_message(message)

    async def last_events():
        listener = Listener(connection)
        listener.enabled = True
        for message in [*[[b"psubscribe"]] * 3, [b"smessage", b"", b"nonce"]]:
            deliver(message)
        await listener.until(b"nonce")
        await listener.catch_up()
        return listener.unclaimed()

    connection = SimpleNamespace(send=send)
    assert asyncio.run(last_events()) == events
