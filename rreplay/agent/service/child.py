"""A further process of an agent. It opens no port, and reaches other sites through the main process."""

import asyncio
import logging
import signal
import sys
from collections.abc import AsyncGenerator
from contextlib import suppress
from importlib.metadata import version
from typing import Any

import uvloop

from rreplay.agent.console.logs import configure_logging
from rreplay.agent.console.progress import Progress
from rreplay.agent.console.share import share_of
from rreplay.agent.context import agent_of, number_of
from rreplay.agent.service.orders import COMMAND_CALL, SHARE_CALL, Orders, Share, directory_of, read_orders
from rreplay.agent.service.process import Process, prepare_loop
from rreplay.agent.service.roster import Roster
from rreplay.errors import UserError, find_user_error
from rreplay.link import CallError
from rreplay.store.topology import node_at

_TICK_S = 0.25
_UNLINKED_TICKS = 8  # a link that merely broke is back sooner

log = logging.getLogger(__name__)


class _Orphaned(Exception):
    pass


class Child(Process):
    def __init__(self, name: str, orders: Orders) -> None:
        super().__init__(orders.config, name, directory_of(orders.config, number_of(name)))
        self._orders, self._news, self._progress = orders, asyncio.Event(), Progress(self.context)
        self.fleet.leases.dial_main(orders.main)
        self.context.mesh.serve(SHARE_CALL, self._serve_share)
        self.context.mesh.serve(COMMAND_CALL, self._serve_command)

    async def run(self, reader: asyncio.StreamReader) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.work(self._rosters(), listens=False))
            tasks.create_task(self._watch_link())
            while True:
                self._orders = await read_orders(reader)
                self._news.set()

    def _is_linked(self) -> bool:
        return agent_of(self.context.agent_id) in self.context.mesh.agents(self.context.config.site)

    async def _watch_link(self) -> None:
        """A main process that hangs lets no frame out, so the leases must go to another agent."""
        while not self._is_linked():
            await asyncio.sleep(_TICK_S)
        missed = 0
        while missed < _UNLINKED_TICKS:
            await asyncio.sleep(_TICK_S)
            missed = 0 if self._is_linked() else missed + 1
        log.warning("process %s stops, since the main one does not answer", self.context.agent_id)
        raise _Orphaned

    async def _rosters(self) -> AsyncGenerator[Roster, None]:
        while True:
            await self._news.wait()
            self._news.clear()
            config, _, self.context.processes, roster = self._orders
            if config != self.context.config:
                self.reconfigure(config)
            if self._is_linked():
                seats = {n: s._replace(node=node_at(s.node.address, config)) for n, s in roster.seats.items()}
                yield roster._replace(seats=seats)

    def _check_caller(self, site: str) -> None:
        if site != self.context.config.site:
            raise CallError("a process answers only to its own site")

    async def _serve_share(self, site: str, _: Any) -> AsyncGenerator[Share, None]:
        self._check_caller(site)
        yield share_of(self, self._progress)

    async def _serve_command(self, site: str, request: tuple[str, Any]) -> AsyncGenerator[Any, None]:
        self._check_caller(site)
        async for reply in self.commands[request[0]](request[1]):
            yield reply


async def _run(name: str, main_version: str) -> None:
    prepare_loop()
    if main_version != version("rreplay"):
        raise UserError("another version of rreplay was installed while the agent ran; start it again")
    reader = asyncio.StreamReader()
    await asyncio.get_running_loop().connect_read_pipe(
        lambda: asyncio.StreamReaderProtocol(reader), sys.stdin
    )
    with suppress(asyncio.CancelledError):
        try:
            orders = await read_orders(reader)
            configure_logging(orders.config)
            await Child(name, orders).run(reader)
        except* (asyncio.IncompleteReadError, _Orphaned):
            pass


if __name__ == "__main__":
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        uvloop.run(_run(*sys.argv[1:]))
    except Exception as error:
        if not (user_error := find_user_error(error)):
            raise
        print(user_error)  # the main process stops the agent with it
        sys.exit(1)
