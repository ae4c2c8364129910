"""The read-only HTTP pages. They are made on the event loop, so an answer shows that it is alive."""

import asyncio
import os
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus

from prometheus_client import generate_latest
from prometheus_client.registry import Collector

from rreplay.config import Address
from rreplay.errors import UserError

MAX_CONNECTIONS = 64
_TIMEOUT_S = 10.0
_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


async def listen_http(address: Address, metrics: Collector, ready: Callable[[], bool]) -> asyncio.Server:
    def page(method: bytes, path: bytes) -> tuple[HTTPStatus, bytes]:
        if method not in (b"GET", b"HEAD"):
            return HTTPStatus.METHOD_NOT_ALLOWED, b"these pages are read-only\n"
        if path == b"/metrics":
            return HTTPStatus.OK, generate_latest(metrics)
        if path == b"/readyz" and not ready():
            return HTTPStatus.SERVICE_UNAVAILABLE, b"not ready; `rreplay status` says why\n"
        if path in (b"/healthz", b"/readyz"):
            return HTTPStatus.OK, b"ok\n"
        return HTTPStatus.NOT_FOUND, b"the pages are /metrics, /healthz and /readyz\n"

    clients: list[asyncio.StreamWriter] = []  # oldest first

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        clients.append(writer)
        writer.transport.set_write_buffer_limits(0)  # so a drain leaves nothing for the abort to drop
        if len(clients) > MAX_CONNECTIONS:
            # Idle connections must neither use up the agent's files nor lock a health check out.
            clients.pop(0).transport.abort()
        try:
            with suppress(OSError, asyncio.IncompleteReadError, asyncio.LimitOverrunError):
                async with asyncio.timeout(_TIMEOUT_S):
                    method, _, rest = (await reader.readuntil(b"\r\n\r\n")).partition(b" ")
                    status, body = page(method, rest.partition(b" ")[0].partition(b"?")[0])
                    head = (
                        f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Type: {_CONTENT_TYPE}\r\n"
                        f"Content-Length: {len(body)}\r\nConnection: close\r\n\r\n"
                    )
                    writer.write(head.encode() + (b"" if method == b"HEAD" else body))
                    await writer.drain()
        finally:
            writer.transport.abort()  # a close waits for ever for a client that does not read
            with suppress(ValueError):
                clients.remove(writer)

    try:
        return await asyncio.start_server(answer, *address)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror or error
        raise UserError(
            f"cannot listen on {address[0]}:{address[1]}: {cause}; set `http` to a free address of this host"
        ) from None
