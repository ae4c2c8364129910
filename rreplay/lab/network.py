"""The network between sites: a TCP proxy for each dialled address, which can cut, delay and count."""

import asyncio
import contextlib
import threading
from collections import defaultdict
from collections.abc import Coroutine
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import uvloop

from rreplay.lab.host import LOOPBACK, Host

_CHUNK_BYTES = 256 << 10
_CHUNKS_IN_FLIGHT = 4096


@dataclass
class _Direction:
    """From one site to another, whichever of them dialled."""

    refused: bool = False
    silenced: bool = False
    delay: float = 0
    carried: int = 0
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    connections: set[asyncio.Task[Any]] = field(default_factory=set)

    async def wait_open(self) -> None:
        while self.silenced:
            self.changed.clear()
            await self.changed.wait()


class Network:
    """Runs in a thread of its own. Its methods are for other threads, and have taken effect on return."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._directions: defaultdict[tuple[str, str], _Direction] = defaultdict(_Direction)
        self._ports: dict[tuple[str, int], int] = {}
        self._listeners: list[asyncio.Server] = []
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="lab network", daemon=True)
        self._thread.start()
        host.cleanup.callback(self._close)

    def route(self, dialler: str, site: str, port: int) -> int:
        """The port at which `dialler` reaches the agent of `site` that listens on `port`."""

        async def listen(proxy_port: int) -> None:
            outward, back = self._directions[dialler, site], self._directions[site, dialler]
            listener = await asyncio.start_server(
                partial(_serve, port=port, outward=outward, back=back),
                LOOPBACK,
                proxy_port,
                limit=_CHUNK_BYTES,
            )
            self._listeners.append(listener)

        if (dialler, port) not in self._ports:
            self._ports[dialler, port] = self._host.port()
            self._call(listen(self._ports[dialler, port]))
        return self._ports[dialler, port]

    def change(self, source: str, target: str, **state: float) -> None:
        """Set `refused`, `silenced` or `delay` for one direction."""

        async def change() -> None:
            direction = self._directions[source, target]
            vars(direction).update(state)
            direction.changed.set()
            if direction.refused:
                await _drop(direction)

        self._call(change())

    def carried(self, source: str, target: str) -> int:
        direction = self._directions.get((source, target))
        return direction.carried if direction else 0

    def _call(self, coroutine: Coroutine[Any, Any, None]) -> None:
        asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(30)

    def _close(self) -> None:
        async def close() -> None:
            for listener in self._listeners:
                listener.close()
            for direction in self._directions.values():
                direction.refused = True
                await _drop(direction)

        self._call(close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


async def _drop(direction: _Direction) -> None:
    for connection in direction.connections:
        connection.cancel()
    await asyncio.gather(*direction.connections, return_exceptions=True)


async def _serve(
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
    port: int,
    outward: _Direction,
    back: _Direction,
) -> None:
    task = asyncio.current_task()
    assert task
    # A reset at either end arrives as OSError, alone or in a group, and only ends this connection.
    with (
        contextlib.ExitStack() as stack,
        contextlib.suppress(OSError, ExceptionGroup, asyncio.CancelledError),
    ):
        stack.callback(writer.transport.abort)
        if outward.refused or back.refused:
            return
        for direction in (outward, back):
            direction.connections.add(task)
            stack.callback(direction.connections.discard, task)
        await outward.wait_open()
        far_reader, far_writer = await asyncio.open_connection(LOOPBACK, port, limit=_CHUNK_BYTES)
        stack.callback(far_writer.transport.abort)
        async with asyncio.TaskGroup() as group:
            group.create_task(_carry(reader, far_writer, outward))
            group.create_task(_carry(far_reader, writer, back))


async def _carry(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, direction: _Direction) -> None:
    """A silenced direction holds its bytes, and its close, as TCP does while packets are lost."""
    loop = asyncio.get_running_loop()
    writer.transport.set_write_buffer_limits(0)
    in_flight: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue(_CHUNKS_IN_FLIGHT)

    async def take() -> None:
        with contextlib.suppress(OSError):
            while chunk := await reader.read(_CHUNK_BYTES):
                await direction.wait_open()
                await in_flight.put((loop.time() + direction.delay, chunk))
                if not direction.delay:
                    await in_flight.join()  # so that a slow reader pushes back on the sender
        await in_flight.put((loop.time() + direction.delay, b""))

    async with asyncio.TaskGroup() as group:
        group.create_task(take())
        while True:
            due, chunk = await in_flight.get()
            if due > loop.time():
                await asyncio.sleep(due - loop.time())
            await direction.wait_open()
            if writer.is_closing():
                raise ConnectionResetError
            if not chunk:
                writer.write_eof()
                return
            direction.carried += len(chunk)
            writer.write(chunk)
            await writer.drain()
            in_flight.task_done()
