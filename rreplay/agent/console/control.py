"""The control socket, through which the command line reaches a running agent.

A connection carries one msgpack request, `[VERSION, name, request]`. Any number of `["reply", value]`
follow, and then `["end", None]` or `["error", message]`. A client that hangs up cancels its command.
"""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgpack
import msgspec

from rreplay.agent.console.control_socket import MAX_MESSAGE_BYTES, NAME, VERSION, short_path, unpacker
from rreplay.errors import UserError, find_user_error

Command = Callable[[Any], AsyncIterator[Any]]
"""Takes a request from the control socket and yields the replies. All are plain data."""

_REQUEST_TIMEOUT_S = 10.0
_RETRY_S = 1.0
_READ_BYTES = 64 * 1024

log = logging.getLogger(__name__)


async def serve_control(data_dir: Path, commands: Mapping[str, Command]) -> None:
    """The caller holds the lock on `data_dir`, so a socket that is already there is a dead agent's."""
    loop, path = asyncio.get_running_loop(), data_dir / NAME
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            path.unlink(missing_ok=True)
            with short_path(path) as name:
                listener.bind(name)
            path.chmod(0o600)
        except OSError as error:
            raise UserError(f"cannot create {path}: {error.strerror}; put data_dir on a local disk") from None
        listener.listen()
        listener.setblocking(False)
        try:
            async with asyncio.TaskGroup() as tasks:
                while True:
                    try:
                        client, _ = await loop.sock_accept(listener)
                    except OSError as error:
                        log.warning("cannot accept a command: %s", error.strerror)
                        await asyncio.sleep(_RETRY_S)
                    else:
                        tasks.create_task(_converse(client, commands))
        finally:
            path.unlink(missing_ok=True)


async def _converse(client: socket.socket, commands: Mapping[str, Command]) -> None:
    reader, writer = await asyncio.open_unix_connection(sock=client)
    try:
        with suppress(OSError, ValueError, TypeError, msgpack.UnpackException):
            async with asyncio.timeout(_REQUEST_TIMEOUT_S):
                request = await _read_request(reader)
            async with asyncio.TaskGroup() as tasks:
                answering = tasks.create_task(_answer(request, commands, writer))
                with suppress(OSError):
                    await reader.read(1)
                answering.cancel()
    finally:
        writer.close()


async def _read_request(reader: asyncio.StreamReader) -> Any:
    """Decoding makes room for a list as soon as its length is read, so it waits for the whole request."""
    scanner, received = unpacker(), bytearray()
    while len(received) < MAX_MESSAGE_BYTES and (data := await reader.read(_READ_BYTES)):
        received += data
        scanner.feed(data)
        with suppress(msgpack.OutOfData):
            scanner.skip()
            (decoder := unpacker()).feed(received)
            return decoder.unpack()
    raise ConnectionError


async def _answer(message: Any, commands: Mapping[str, Command], writer: asyncio.StreamWriter) -> None:
    def send(kind: str, value: Any) -> None:
        if not writer.is_closing():
            writer.write(msgspec.msgpack.encode([kind, value]))

    try:
        version, name, request = message
        if version != VERSION or name not in commands:
            raise UserError("the running agent is another version of rreplay than this command; restart it")
        async for reply in commands[name](request):
            send("reply", reply)
            await writer.drain()
        send("end", None)
    except Exception as error:
        if user_error := find_user_error(error):
            send("error", str(user_error))
        elif not writer.is_closing():
            log.exception("a command failed")
            send("error", f"the agent failed with {error!r}; see its log")
