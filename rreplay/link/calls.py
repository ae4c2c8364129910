"""Streamed calls between any two agents.

A call is a circuit: each agent on its route joins two ends, which are links, the caller or the
handler. A link that closes ends its circuits in both directions. The handler runs only while the
caller has given it credit, which bounds what waits at every hop.
"""

import asyncio
import logging
import secrets
import sqlite3
from collections import deque
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import aclosing
from typing import Any, Protocol

from rreplay.core.sites.topology import NodeId
from rreplay.errors import UserError
from rreplay.link.connection import Link, printable
from rreplay.link.messages import CallMessage, Credit, End, Open, Reply, decode, encode

Handler = Callable[[str, Any], AsyncGenerator[Any, None]]

WINDOW_BYTES = 4 * 1024 * 1024
MAX_CALLS = 1024
_REPLY_OVERHEAD_BYTES = 256

log = logging.getLogger(__name__)


class CallError(Exception):
    """There is no path, the path broke, or the handler raised. A handler may raise it to refuse."""


class _Terminal(Protocol):
    def send(self, message: CallMessage) -> None: ...


class _Caller:
    def __init__(self) -> None:
        self.inbox: deque[CallMessage] = deque()
        self.arrived = asyncio.Event()

    def send(self, message: CallMessage) -> None:
        self.inbox.append(message)
        self.arrived.set()


class _Callee:
    task: asyncio.Task[None]

    def __init__(self) -> None:
        self.credit = WINDOW_BYTES
        self.credited = asyncio.Event()

    def send(self, message: CallMessage) -> None:
        if isinstance(message, Credit):
            self.credit += message.amount
            self.credited.set()
        elif isinstance(message, End):
            self.task.cancel()


class Calls:
    def __init__(self, site: str, links: Mapping[NodeId, Link]) -> None:
        self.handlers: dict[str, Handler] = {}
        self.tasks: asyncio.TaskGroup | None = None  # owns the handlers, while the mesh runs
        self._site = site
        self._links = links
        self._circuits: dict[bytes, tuple[_Terminal, _Terminal]] = {}

    def __len__(self) -> int:
        return len(self._circuits)

    async def call(self, route: Sequence[NodeId], name: str, request: Any) -> AsyncGenerator[Any, None]:
        call, caller = secrets.token_bytes(12), _Caller()
        self.receive(caller, Open(call, list(route), self._site, name, encode(request)))
        consumed = 0
        try:
            while True:
                while not caller.inbox:
                    caller.arrived.clear()
                    await caller.arrived.wait()
                message = caller.inbox.popleft()
                if isinstance(message, End):
                    if message.error is not None:
                        raise CallError(printable(message.error))
                    return
                if isinstance(message, Reply):
                    consumed += _cost(message)
                    yield decode(message.body)
                    if consumed >= WINDOW_BYTES // 8:
                        self.receive(caller, Credit(call, consumed))
                        consumed = 0
        finally:
            self.receive(caller, End(call))

    def receive(self, sender: _Terminal, message: CallMessage) -> None:
        if isinstance(message, Open):
            self._open(sender, message)
            return
        ends = self._circuits.get(message.call)
        if ends and sender in ends:
            if isinstance(message, End):
                del self._circuits[message.call]
            ends[sender is ends[0]].send(message)

    def remove_link(self, link: Link) -> None:
        for call in [call for call, ends in self._circuits.items() if link in ends]:
            self.receive(link, End(call, f"the link between sites {self._site} and {link.site} broke"))

    def stop(self) -> None:
        self.tasks = None
        while self._circuits:
            call, ends = self._circuits.popitem()
            for end in ends:
                end.send(End(call, f"an agent of site {self._site} stopped"))

    def _open(self, sender: _Terminal, message: Open) -> None:
        call = message.call
        if self.tasks is None:
            sender.send(End(call, f"an agent of site {self._site} is not running"))
        elif len(self._circuits) >= MAX_CALLS or call in self._circuits:
            sender.send(End(call, f"an agent of site {self._site} carries {MAX_CALLS} calls already"))
        elif not message.route:
            callee = _Callee()
            self._circuits[call] = sender, callee
            callee.task = self.tasks.create_task(self._answer(callee, message))
        elif link := self._links.get(message.route.pop(0)):
            self._circuits[call] = sender, link
            link.send(message)
        else:
            sender.send(End(call, f"a link at site {self._site} is down"))

    async def _answer(self, callee: _Callee, message: Open) -> None:
        error = None
        try:
            handler = self.handlers.get(message.name)
            if handler is None:
                raise CallError(f"site {self._site} does not serve {message.name}")
            async with aclosing(handler(message.caller_site, decode(message.request))) as replies:
                async for value in replies:
                    reply = Reply(message.call, encode(value))
                    callee.credit -= _cost(reply)
                    self.receive(callee, reply)
                    await asyncio.sleep(0)  # a handler that never waits must not hold up frames
                    while callee.credit <= 0:
                        callee.credited.clear()
                        await callee.credited.wait()
        except (CallError, UserError) as refusal:
            error = str(refusal)
        except (OSError, sqlite3.OperationalError) as failure:
            error = f"{message.name} failed at site {self._site}: {failure}"
        except Exception as failure:
            log.exception("the handler of %r failed", message.name)
            error = f"{message.name} failed at site {self._site}: {type(failure).__name__}: {failure}"
        except asyncio.CancelledError:
            error = f"{message.name} was cancelled at site {self._site}"
            raise
        finally:
            self.receive(callee, End(message.call, error))


def _cost(reply: Reply) -> int:
    return len(reply.body) + _REPLY_OVERHEAD_BYTES
