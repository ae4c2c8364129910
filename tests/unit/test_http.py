import asyncio
from contextlib import closing

from prometheus_client import CollectorRegistry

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
