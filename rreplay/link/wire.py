"""Messages in chunks on three lanes, so that a large one holds up only its own lane. No I/O."""

import struct
from collections import deque
from collections.abc import Iterator

from rreplay.core.frames import MAX_FRAME_BYTES
from rreplay.link.messages import ProtocolError

CONTROL, FRAMES, CALLS = range(3)
MAX_CHUNK_BYTES = 128 * 1024
MAX_CONTROL_BYTES = 64 * 1024 * 1024
MAX_MESSAGE_BYTES = (MAX_CONTROL_BYTES, MAX_FRAME_BYTES, MAX_FRAME_BYTES)

_HEAD = struct.Struct(">BI")  # lane, chunk bytes
_MORE = 0x80


class Lane:
    """The messages that wait to be sent on one lane."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.waiting_bytes = 0
        self.messages: deque[bytes | memoryview] = deque()

    def put(self, message: bytes) -> None:
        self.messages.append(message)
        self.waiting_bytes += len(message)

    def take_chunk(self, limit: int = MAX_CHUNK_BYTES) -> bytes:
        chunk, flags = self.messages.popleft(), self.number
        if len(chunk) > limit:
            view = memoryview(chunk)
            self.messages.appendleft(view[limit:])
            chunk, flags = view[:limit], flags | _MORE
        self.waiting_bytes -= len(chunk)
        return _HEAD.pack(flags, len(chunk)) + chunk


class Reader:
    def __init__(self) -> None:
        self._buffer = bytearray()
        self._partial = [bytearray() for _ in MAX_MESSAGE_BYTES]

    def feed(self, data: bytes) -> Iterator[tuple[int, bytearray]]:
        """The lane and bytes of each message that this data completes."""
        buffer = self._buffer
        buffer += data
        while len(buffer) >= _HEAD.size:
            flags, length = _HEAD.unpack_from(buffer)
            lane = flags & ~_MORE
            if lane > CALLS or length > MAX_CHUNK_BYTES:
                raise ProtocolError("not a chunk of a message")
            message = self._partial[lane]
            if len(message) + length > MAX_MESSAGE_BYTES[lane]:
                raise ProtocolError(f"a message is longer than {MAX_MESSAGE_BYTES[lane]} bytes")
            end = _HEAD.size + length
            if len(buffer) < end:
                return
            message += buffer[_HEAD.size : end]
            del buffer[:end]
            if not flags & _MORE:
                self._partial[lane] = bytearray()
                yield lane, message
