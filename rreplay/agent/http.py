"""The read-only HTTP pages."""

import asyncio
from collections.abc import Callable

from rreplay.config import Address


async def serve_http(address: Address, ready: Callable[[], bool]) -> None:
    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        request = await reader.readuntil(b"\r\n\r\n")
        status = b"503 Service Unavailable" if b"/readyz" in request and not ready() else b"200 OK"
        writer.write(b"HTTP/1.1 %s\r\nContent-Length: 0\r\n\r\n" % status)
        writer.close()

    async with await asyncio.start_server(answer, *address) as server:
        await server.serve_forever()
