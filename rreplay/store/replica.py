"""The connection on which Redis takes the agent for a replica."""

import asyncio
from collections.abc import Callable

from rreplay.errors import UserError
from rreplay.store.connection import CALL_TIMEOUT_S, Connection, Node, RedisError


class Replica(Connection):
    """It announces no port, so Sentinel can never promote it."""

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self._sink: Callable[[bytes], None] | None = None
        self._early = b""
        self._answer: asyncio.Future[bytes] | None = None
        self._resting: asyncio.TimerHandle | None = None

    async def psync(self, replication_id: str, offset: int) -> list[str]:
        """Asks for the stream after `offset`. The answer starts with CONTINUE or FULLRESYNC."""
        try:
            await self.call("REPLCONF", "capa", "eof", "capa", "psync2")
            self._answer = asyncio.get_running_loop().create_future()
            self.on_close = self._stop_waiting
            self.send("PSYNC", replication_id, offset + 1)
            async with asyncio.timeout(CALL_TIMEOUT_S):
                line = (await self._answer).decode(errors="replace")
            if line.startswith("-"):
                raise RedisError(line[1:])
        except RedisError as error:
            if error.code in ("NOPERM", "ERR"):
                raise UserError(
                    f"Redis at {self.node} refuses PSYNC or REPLCONF ({error}); allow both for this user, "
                    "or ask the provider of a managed service to enable them"
                ) from None
            raise
        if self.error:
            raise self.error
        return line[1:].split()

    async def start_backlog(self, observer: Connection) -> None:
        """Redis keeps a backlog from the first PSYNC on. The answer can take seconds, and is not needed."""
        async with asyncio.TaskGroup() as tasks:
            asking = tasks.create_task(self.psync("?", -2))
            while (await observer.info("replication"))["repl_backlog_active"] != "1":
                await asyncio.sleep(0.005)
            asking.cancel()

    def _stop_waiting(self) -> None:
        if self._answer and not self._answer.done():
            self._answer.set_result(b"")

    def pour(self, sink: Callable[[bytes], None]) -> None:
        """Hand over everything that follows the answer to PSYNC."""
        self._sink, early, self._early = sink, self._early, b""
        self.transport.resume_reading()
        if early:
            sink(early)

    def rest(self, seconds: float) -> None:
        """Let the stream gather in the socket."""
        if not (self._resting or self.error):
            self.transport.pause_reading()
            self._resting = asyncio.get_running_loop().call_later(seconds, self.end_rest)

    def end_rest(self) -> None:
        if self._resting:
            self._resting.cancel()
            self._resting = None
            if not self.error:
                self.transport.resume_reading()

    def data_received(self, data: bytes) -> None:
        if self._sink:
            self._sink(data)
        elif self._answer is None:
            super().data_received(data)
        elif self._answer.done():
            self._early += data
        else:
            # Redis sends bare newlines while it prepares.
            self._early = (self._early + data).lstrip(b"\n")
            if b"\r\n" in self._early:
                line, _, self._early = self._early.partition(b"\r\n")
                self.transport.pause_reading()
                self._answer.set_result(line)

    def acknowledge(self, offset: int) -> None:
        if not self.error:
            self.send("REPLCONF", "ACK", offset)
