"""Keyspace events, which tell an expiry or an eviction from a client's DEL."""

import asyncio
import io
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import groupby, repeat
from operator import itemgetter
from typing import Any

import msgpack

from rreplay.core.seals import Verdict
from rreplay.store.connection import CALL_TIMEOUT_S, Connection, RedisError

Events = Counter[tuple[int, bytes, Verdict]]

_MOST_MARKS = 32
_PONG_S = 0.5
_SETTING = "notify-keyspace-events"
_MOST_DIGITS = 10
_VERDICTS = {b"expired": Verdict.EXPIRED, b"evicted": Verdict.EVICTED, b"hexpired": Verdict.EXPIRED}
_pack = msgpack.Packer().pack


async def enable_events(connection: Connection) -> bool:
    """Adds the flags that are missing. False if events may have been missed until now."""
    try:
        flags = (await connection.call("CONFIG", "GET", _SETTING))[1].decode()
        # Redis files a field's expiry among the hash events.
        wanted = "Exeh" if (await connection.call("COMMAND", "INFO", "hpexpireat"))[0] else "Exe"
        missing = "".join(flag for flag in wanted if flag not in flags.replace("A", "xeh"))
        if missing:
            await connection.call("CONFIG", "SET", _SETTING, flags + missing)
    except (RedisError, IndexError):
        return False
    return not missing


class Heard(dict[bytes, bytearray]):
    """Keys by channel, packed end to end: a storm brings a million."""

    def counted(self) -> Events:
        events: Events = Counter()
        for channel, packed in self.items():
            db, _, event = channel.removeprefix(b"__keyevent@").rpartition(b"__:")
            if db.isdigit() and len(db) <= _MOST_DIGITS:  # clients can publish on these channels too
                number = ~int(db) if event == b"hexpired" else int(db)
                events.update(zip(repeat(number), _unpacked(packed), repeat(_VERDICTS[event])))
        return events

    def are_expiries_of(self, deletes: Iterable[tuple[int, bytes]]) -> bool:
        """Whether the events are just these keys' expiries, which Redis tells of in the stream's order."""
        unmatched = {channel: _unpacked(packed) for channel, packed in self.items()}
        for db, some in groupby(deletes, itemgetter(0)):
            keys = unmatched.get(b"__keyevent@%d__:expired" % db, iter(()))
            if not all(key == next(keys, None) for _, key in some):
                return False
        return all(next(keys, None) is None for keys in unmatched.values())


def _unpacked(packed: bytearray) -> Iterator[bytes]:
    keys: Iterator[bytes] = msgpack.Unpacker(io.BytesIO(packed), max_buffer_size=0)
    return keys


class Listener:
    """Counts the events between two batches. Those inside one are left out: the echo shows its expiries."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._keys = Heard()
        self._opened = False  # by a batch that has yet to close
        self.enabled = False  # whether Redis is known to have been sending them
        self._complete = False
        self._patterns = self._pongs = 0
        self._marked: dict[bytes, Heard | None] = {}
        self._arrived = asyncio.Event()
        connection.on_message = self._on_message

    def subscribe(self, own_key: bytes) -> None:
        self.connection.send("PSUBSCRIBE", *(b"__keyevent@*__:" + event for event in _VERDICTS))
        self.connection.send("SSUBSCRIBE", own_key)

    def _on_message(self, message: Any) -> None:
        match message:
            case [b"pmessage", _, channel, key]:
                if not self._opened:
                    self._keys.setdefault(channel, bytearray()).extend(_pack(key))
            case [b"smessage", _, b""]:
                self._opened = True
            case [b"smessage", _, nonce]:
                self._marked[nonce] = self._keys if self._complete and self.enabled else None
                self._keys, self._opened = Heard(), False
                self._complete = self.enabled and self._patterns == len(_VERDICTS)
                self._arrived.set()
                while len(self._marked) > _MOST_MARKS:
                    del self._marked[next(iter(self._marked))]
            case [b"psubscribe", *_]:
                self._patterns += 1
            case [b"pong", _]:
                self._pongs += 1
                self._arrived.set()
            case Exception():
                self._arrived.set()

    async def catch_up(self) -> None:
        """Without a batch's mark, only an answer shows that no event is still on its way, or was lost."""
        pongs = self._pongs
        with suppress(OSError):
            async with asyncio.timeout(_PONG_S):
                if self._complete:
                    self.connection.send("PING")
                while self._complete and self._pongs == pongs and not self.connection.error:
                    self._arrived.clear()
                    await self._arrived.wait()
        self._complete = self._complete and self._pongs > pongs

    def unclaimed(self) -> Events | None:
        """The events that no batch has taken, for a master that runs no more batches."""
        marked = [keys for keys in self._marked.values() if keys is not None]
        heard_all = self._complete and self.enabled and len(marked) == len(self._marked)
        return sum(map(Heard.counted, marked), self._keys.counted()) if heard_all else None

    async def until(self, nonce: bytes) -> Heard | None:
        """The events between the batch before and this one, if none was missed."""
        async with asyncio.timeout(CALL_TIMEOUT_S):
            # Redis drops a subscriber that falls behind by `client-output-buffer-limit pubsub`.
            while nonce not in self._marked and not self.connection.error:
                self._arrived.clear()
                await self._arrived.wait()
        return self._marked.pop(nonce, None)
