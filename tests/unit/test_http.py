import asyncio
from contextlib import closing

import uvloop
from prometheus_client import CollectorRegistry

from rreplay.agent.console import http
from rreplay.agent.console.http import MAX_CONNECTIONS, listen_http


def test_idle_connections_give_way_to_a_health_check():
    async def crowd():
        with closing(await listen_http(("127.0.0.1", 0), CollectorRegistry(), lambda: True)) as server:
            address = server.sockets[0].getsockname()
            clients = [await asyncio.open_connection(*address) for _ in range(MAX_CONNECTIONS + 1)]
            assert await clients[0][0].read() == b""
            for reader, writer in clients[1:]:
                writer.write(b"GET /healthz HTTP/1.1\r\n\r\n")
                assert (await reader.read()).startswith(b"HTTP/1.1 200")
            for _, writer in clients:
                writer.close()

    asyncio.run(crowd())


def test_a_client_that_does_not_read_is_cut_off_and_one_that_does_gets_all(monkeypatch):
    page = bytes(32 * 1024 * 1024)  # more than the sockets hold
    monkeypatch.setattr(http, "generate_latest", lambda _: page)
    monkeypatch.setattr(http, "_TIMEOUT_S", 0.05)

    async def stall():
        with closing(await listen_http(("127.0.0.1", 0), CollectorRegistry(), lambda: True)) as server:
            reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
            with closing(writer):
                writer.write(b"GET /metrics HTTP/1.1\r\n\r\n")
                await reader.readexactly(1)
                await asyncio.wait(asyncio.all_tasks() - {asyncio.current_task()})
                assert len(await reader.read()) < len(page)
            monkeypatch.setattr(http, "_TIMEOUT_S", 20)
            reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
            with closing(writer):
                writer.write(b"GET /metrics HTTP/1.1\r\n\r\n")
                assert len((await reader.read()).partition(b"\r\n\r\n")[2]) == len(page)

    uvloop.run(stall())
