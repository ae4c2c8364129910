"""One TLS connection to another agent: lanes, back-pressure, the bandwidth cap and heartbeats."""

import asyncio
import socket
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol, cast

import msgspec

from rreplay.core.frames import FrameError, Origin
from rreplay.core.sites.topology import node_id
from rreplay.link.messages import (
    End,
    Heartbeat,
    Hello,
    Message,
    Open,
    ProtocolError,
    Refuse,
    Reply,
    decode_message,
    encode,
)
from rreplay.link.wire import CALLS, CONTROL, FRAMES, MAX_CHUNK_BYTES, MAX_CONTROL_BYTES, Lane, Reader

TICK_S = 0.5
SILENT_TICKS = 6  # ticks rather than time, so that our own stall is not taken for the peer's
_BUFFER_BYTES = 256 * 1024
_BURST_S = 0.1
_MIN_CHUNK_BYTES = 512
_MAX_DETAIL_LENGTH = 300


@dataclass
class Peer:
    """What all links to one site share, and what outlasts them."""

    bandwidth: int | None = None  # bytes a second
    busy_until: float = 0.0
    bytes_sent: int = 0
    bytes_received: int = 0
    frames_sent: int = 0
    frames_received: int = 0
    connects: int = 0
    last_error: str | None = None


class LinkOwner(Protocol):
    def greeted(self, link: "Link", hello: Hello) -> None:
        """Call `link.admit` or `link.refuse`."""

    def closed(self, link: "Link") -> None: ...


class Link(asyncio.Protocol):
    def __init__(self, owner: LinkOwner, greeting: Hello, expected_site: str | None) -> None:
        self.greeting = greeting
        self.expected_site = expected_site  # None if the other side dialled
        self.site = self.agent = self.node = self.instance = ""
        self.dialled_at = greeting.dialled_at
        self.version = 0  # agreed on once admitted
        self.peer = Peer()
        self.round_trip_s: float | None = None
        self.clock_skew_s: float | None = None  # how far the other clock is ahead
        self.fastest = 0, 0  # of the wall clocks known there: at least how far ahead of ours, and hops away
        self.error: str | None = None
        self.rejection: str | None = None  # the reason that is counted, if this side turned it away
        self.settled = asyncio.Event()  # admitted or closed
        self.closed = asyncio.Event()
        self.on_message: Callable[[Link, Message], None] = _ignore
        self.on_frame: Callable[[Link, bytearray], None] = _ignore
        self.next_frame: Callable[[], bytes | None] = lambda: None
        self._owner = owner
        self._loop = asyncio.get_running_loop()
        self._reader = Reader()
        self._control, self._frames, self._calls = Lane(CONTROL), Lane(FRAMES), Lane(CALLS)
        self._frames_due = 0  # bytes that frames may send before it is the calls' turn
        self._connected = False
        self._blocked = False
        self._pumping = False
        self._wake_up: asyncio.Handle | None = None
        self._silent_ticks = 0
        self._echo_lead_us: int | None = None

    @property
    def control_backlog(self) -> int:
        return self._control.waiting_bytes

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._connected = True
        self.transport.set_write_buffer_limits(_BUFFER_BYTES)
        sock = transport.get_extra_info("socket")
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # Bulk data waits in our lanes, where a frame can pass it, and not in the kernel.
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _BUFFER_BYTES)
        self.send(self.greeting)

    def connection_lost(self, exc: Exception | None) -> None:
        self._finish(str(exc or "") or "the other side closed the connection", None)

    def pause_writing(self) -> None:
        self._blocked = True

    def resume_writing(self) -> None:
        self._blocked = False
        self._loop.call_soon(self.pump)

    def data_received(self, data: bytes) -> None:
        self._silent_ticks = 0
        self.peer.bytes_received += len(data)
        try:
            for lane, payload in self._reader.feed(data):
                if self.closed.is_set():
                    return
                if lane != FRAMES:
                    self._dispatch(decode_message(payload))
                elif self.version:
                    self.peer.frames_received += 1
                    self.on_frame(self, payload)
                else:
                    raise ProtocolError("a frame came before the greeting")
        except FrameError as error:
            self.close(f"corrupt frame: {error}", "corrupt_frame")
        except (ProtocolError, msgspec.ValidationError, RecursionError) as error:
            self.close(f"bad message: {error}", "bad_message")

    def admit(self, version: int, peer: Peer) -> None:
        self.version, self.peer = version, peer
        self.settled.set()

    def refuse(self, reason: str, detail: str) -> None:
        """Close, and tell the other side why."""
        self.send(Refuse(reason, detail))
        self.transport.close()
        self._loop.call_later(TICK_S, self.transport.abort)
        self._finish(detail, reason)

    def close(self, error: str, rejection: str | None = None) -> None:
        if not self.closed.is_set():
            self.transport.abort()
            self._finish(error, rejection)

    def close_unless_admitted(self) -> None:
        if not self.version and self._connected:
            self.close("the handshake was given up")

    def send(self, message: Message) -> None:
        if self.closed.is_set():
            return
        lane = self._calls if isinstance(message, Open | Reply | End) else self._control
        lane.put(encode(message))
        if self._control.waiting_bytes > MAX_CONTROL_BYTES:
            self._loop.call_soon(self.close, "the other side does not read")
        self.pump()

    def beat(self, have: Mapping[Origin, int], fastest: tuple[int, int]) -> None:
        now_us = time.monotonic_ns() // 1000
        echo_us = None if self._echo_lead_us is None else now_us + self._echo_lead_us
        self.send(Heartbeat(time.time_ns() // 1000, now_us, echo_us, dict(have), fastest))

    def check_silence(self) -> None:
        """Call once a tick. Any byte is a sign of life, so a long frame does not look like a drop."""
        self._silent_ticks += 1
        if self._silent_ticks > SILENT_TICKS:
            self.close(f"nothing heard for {SILENT_TICKS * TICK_S:g} s")

    def pump(self) -> None:
        """Send what waits, as far as the socket and the cap allow."""
        if self._pumping or self._blocked or self.closed.is_set():
            return
        self._pumping = True
        try:
            chunks = []
            size = 0
            while size < _BUFFER_BYTES and (chunk := self._next_chunk()):
                chunks.append(chunk)
                size += len(chunk)
        finally:
            self._pumping = False
        if size >= _BUFFER_BYTES:
            self._pump_later(0)  # the loop's other work comes in between
        if chunks and not self.transport.is_closing():
            self.peer.bytes_sent += size
            self.transport.write(b"".join(chunks))

    def _next_chunk(self) -> bytes | None:
        if not self._frames.messages and (frame := self.next_frame()):
            self.peer.frames_sent += 1
            self._frames.put(frame)
        if self._control.messages:
            return self._control.take_chunk()
        if self._calls.messages and (self._frames_due < 0 or not self._frames.messages):
            lane = self._calls
        elif self._frames.messages:
            lane = self._frames
        else:
            return None
        chunk = self._take_within_cap(lane)
        if chunk:
            self._take_turns(lane, len(chunk))
        return chunk

    def _take_turns(self, lane: Lane, size: int) -> None:
        # Turns are in bytes: by count, small frames would crawl between a bulk call's large chunks.
        if lane is self._calls:
            self._frames_due = min(self._frames_due + size, MAX_CHUNK_BYTES)
        else:
            self._frames_due = max(self._frames_due - size, -MAX_CHUNK_BYTES)

    def _take_within_cap(self, lane: Lane) -> bytes | None:
        peer = self.peer
        if not peer.bandwidth:
            return lane.take_chunk()
        now = time.monotonic()
        if peer.busy_until > now:
            self._pump_later(peer.busy_until - now + 0.001)
            return None
        chunk = lane.take_chunk(min(max(int(peer.bandwidth * _BURST_S), _MIN_CHUNK_BYTES), MAX_CHUNK_BYTES))
        peer.busy_until = max(peer.busy_until, now - _BURST_S) + len(chunk) / peer.bandwidth
        return chunk

    def _pump_later(self, delay_s: float) -> None:
        if self._wake_up is None:
            self._wake_up = self._loop.call_later(delay_s, self._woken)

    def _woken(self) -> None:
        self._wake_up = None
        self.pump()

    def _dispatch(self, message: Message) -> None:
        if isinstance(message, Refuse):
            self.close(f"refused by the other side: {message.detail}")
        elif isinstance(message, Hello) == bool(self.version):
            raise ProtocolError("a greeting must come first, and once")
        elif isinstance(message, Hello):
            self.site, self.agent, self.instance = message.site, message.agent, message.instance
            self.node = node_id(message.site, message.agent)
            self.dialled_at = max(self.dialled_at, message.dialled_at)
            self._owner.greeted(self, message)
        else:
            if isinstance(message, Heartbeat):
                self._measure(message)
            self.on_message(self, message)

    def _measure(self, beat: Heartbeat) -> None:
        now_us = time.monotonic_ns() // 1000
        self._echo_lead_us = beat.stamp_us - now_us
        self.fastest = beat.clock_us + beat.fastest[0] - time.time_ns() // 1000, beat.fastest[1] + 1
        if beat.echo_us is not None:
            self.round_trip_s = max(now_us - beat.echo_us, 0) / 1e6
            self.clock_skew_s = beat.clock_us / 1e6 + self.round_trip_s / 2 - time.time()

    def _finish(self, error: str, rejection: str | None) -> None:
        if not self.closed.is_set():
            self.error, self.rejection = printable(error), rejection
            self.closed.set()
            self.settled.set()
            if self._wake_up:
                self._wake_up.cancel()
            self._owner.closed(self)


def printable(text: str) -> str:
    """Text that may come from another host, made safe for a log line."""
    return "".join(c if c.isprintable() else "?" for c in text[:_MAX_DETAIL_LENGTH])


def _ignore(link: Link, message: object) -> None:
    pass
