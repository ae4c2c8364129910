"""A connection to Redis that never retries or reconnects, so it can never repeat a write."""

import asyncio
import ssl
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Self

import hiredis

from rreplay.config import Address
from rreplay.core import resp
from rreplay.errors import UserError

CONNECT_TIMEOUT_S = 3.0
CALL_TIMEOUT_S = 30.0
_SLICE_COMMANDS = 250
_LARGE_BYTES = 256 * 1024
CLIENT_NAME = "rreplay"
_INCOMPLETE = object()  # the default, False, equals a reply of 0

Argument = bytes | str | int


class RedisError(Exception):
    """An error reply."""

    @property
    def code(self) -> str:
        return str(self).partition(" ")[0]


@dataclass(frozen=True)
class Node:
    address: Address
    username: str | None = None
    password: str | None = field(default=None, repr=False)
    tls: ssl.SSLContext | None = field(default=None, compare=False)

    def __str__(self) -> str:
        host, port = self.address
        return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_large(command: list[Any]) -> bool:
    return len(command) < 8 and any(isinstance(a, bytes) and len(a) > _LARGE_BYTES for a in command)


def _pieces(command: list[Any]) -> Iterator[bytes]:
    """Packing would copy a large value twice."""
    if not is_large(command):
        yield resp.pack(tuple(command))
        return
    yield b"*%d\r\n" % len(command)
    for argument in command:
        yield from (b"$%d\r\n" % len(argument), argument, b"\r\n")


@dataclass
class _Unread:
    count: int


class Connection(asyncio.Protocol):
    def __init__(self, node: Node) -> None:
        self.node = node
        self.on_message: Callable[[Any], None] | None = None  # replies that no call waits for, then `error`
        self.on_close: Callable[[], None] | None = None
        self.error: Exception | None = None
        self._reader = hiredis.Reader(replyError=RedisError, notEnoughData=_INCOMPLETE)
        self._waiting: deque[asyncio.Future[Any] | _Unread] = deque()

    @classmethod
    async def open(cls, node: Node) -> Self:
        self = cls(node)
        async with asyncio.timeout(CONNECT_TIMEOUT_S):
            await asyncio.get_running_loop().create_connection(lambda: self, *node.address, ssl=node.tls)
        try:
            await self._log_in()
        except BaseException:
            self.close()
            raise
        return self

    async def _log_in(self) -> None:
        node = self.node
        try:
            if node.password is not None or node.username:
                await self.call("AUTH", *filter(None, [node.username]), node.password or "")
            await self.call("CLIENT", "SETNAME", CLIENT_NAME, timeout=CONNECT_TIMEOUT_S)
        except RedisError as error:
            if error.code in ("NOAUTH", "WRONGPASS", "DENIED") or "AUTH" in str(error):
                raise UserError(
                    f"Redis at {node} refused the login ({error.code}); check the user and password"
                ) from None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport: asyncio.Transport = transport  # type: ignore[assignment]

    def data_received(self, data: bytes) -> None:
        self._reader.feed(data)
        try:
            replies = iter(self._reader.gets, _INCOMPLETE)
            for reply in replies:
                if self._waiting and isinstance(unread := self._waiting[0], _Unread):
                    unread.count -= 1 + len(list(islice(replies, unread.count - 1)))
                    if not unread.count:
                        self._waiting.popleft()
                else:
                    self._deliver(reply)
        except hiredis.ProtocolError:
            self.close(
                UserError(f"{self.node} does not speak Redis's protocol; check `redis` and its scheme")
            )

    def _deliver(self, reply: Any) -> None:
        if not self._waiting:
            if self.on_message:
                self.on_message(reply)
        elif not isinstance(future := self._waiting.popleft(), _Unread) and not future.done():
            future.set_result(reply)

    def connection_lost(self, exc: Exception | None) -> None:
        self.close()

    def close(self, error: Exception | None = None) -> None:
        if self.error is None:
            self.error = error or ConnectionError(f"the connection to Redis at {self.node} closed")
            self.transport.abort()
            while self._waiting:
                self._deliver(self.error)
            self._deliver(self.error)
            if self.on_close:
                self.on_close()

    def send(self, *command: Argument) -> None:
        if self.error:
            raise self.error  # uvloop would raise RuntimeError
        self.transport.write(resp.pack(command))

    def send_packed(self, data: bytes | bytearray, count: int) -> None:
        """That many commands, already in RESP. Their replies are dropped."""
        if self.error:
            raise self.error
        self._waiting.append(_Unread(count))
        self.transport.write(data)

    def send_unread(self, commands: Sequence[list[Any]]) -> None:
        """Their replies are dropped. They go in slices, so that Redis parses while the rest is packed."""
        if self.error:
            raise self.error
        if commands:
            self._waiting.append(_Unread(len(commands)))
        for at in range(0, len(commands), _SLICE_COMMANDS):
            some = commands[at : at + _SLICE_COMMANDS]
            if len(commands) < _SLICE_COMMANDS and any(map(is_large, some)):
                self.transport.writelines(piece for command in some for piece in _pieces(command))
            else:
                self.transport.write(b"".join(map(resp.pack, map(tuple, some))))

    async def call(self, *command: Argument, timeout: float = CALL_TIMEOUT_S) -> Any:
        [reply] = await self.pipeline([command], timeout)
        if isinstance(reply, RedisError):
            raise reply
        return reply

    async def pipeline(
        self, commands: list[tuple[Argument, ...]], timeout: float = CALL_TIMEOUT_S
    ) -> list[Any]:
        """Error replies are returned among the others."""
        if self.error:
            raise self.error
        loop = asyncio.get_running_loop()
        futures = [loop.create_future() for _ in commands]
        self._waiting += futures
        self.transport.writelines(map(resp.pack, commands))
        silence = loop.call_later(timeout, self.close, TimeoutError(f"Redis at {self.node} does not answer"))
        try:
            replies = [await future for future in futures]
        finally:
            silence.cancel()
        if replies and self.error and replies[-1] is self.error:
            raise self.error
        return replies

    async def info(self, *sections: str) -> dict[str, str]:
        return parse_info(await self.call("INFO", *sections))


def parse_info(text: bytes) -> dict[str, str]:
    lines = (line.partition(":") for line in text.decode(errors="replace").splitlines())
    return {name: value for name, colon, value in lines if colon}


def info_fields(value: str) -> dict[str, str]:
    """An INFO value of the form `a=1,b=2`."""
    return {name: item for name, _, item in (pair.partition("=") for pair in value.split(","))}
