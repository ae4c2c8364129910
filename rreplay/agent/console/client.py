"""Asks the running agent, through its control socket."""

import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from rreplay.agent.console.control_socket import NAME, VERSION, short_path, unpacker
from rreplay.config import Config
from rreplay.config.load import load_config, load_location
from rreplay.config.model import Location
from rreplay.errors import UserError

_CONNECT_TIMEOUT_S = 5.0
_READ_BYTES = 256 * 1024


class AgentDown(UserError):
    pass


def locate(path: Path) -> Config | Location:
    """A running agent outlives a wrong edit of its config, and may have its secret from elsewhere."""
    try:
        return load_config(path)
    except UserError:
        if (location := load_location(path)) and (location.data_dir / NAME).exists():
            return location
        raise


def ask(
    config: Config | Location, name: str, request: Any = None, timeout: float | None = None
) -> Iterator[Any]:
    """The replies of the agent's command `name`. `timeout` bounds the silence before each."""
    with _connect(config) as connection:
        replies = unpacker()
        try:
            connection.sendall(msgspec.msgpack.encode([VERSION, name, request]))
            connection.settimeout(timeout)
            while data := connection.recv(_READ_BYTES):
                replies.feed(data)
                for kind, value in replies:
                    if kind == "end":
                        return
                    if kind == "error":
                        raise UserError(value)
                    yield value
        except UnicodeEncodeError:
            raise UserError("an argument is not UTF-8 text; check the terminal's encoding") from None
        except TimeoutError:
            raise _frozen(config) from None
        except ConnectionError:
            pass
    raise AgentDown(f"the agent of site {config.site} stopped before it had answered; see its log")


def ask_one(config: Config | Location, name: str, request: Any = None, timeout: float | None = 30.0) -> Any:
    [reply] = ask(config, name, request, timeout)
    return reply


def _connect(config: Config | Location) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(_CONNECT_TIMEOUT_S)
    try:
        with short_path(config.data_dir / NAME) as name:
            connection.connect(name)
    except OSError as error:
        connection.close()
        if isinstance(error, PermissionError):
            raise UserError(f"cannot open {config.data_dir / NAME}; run this as the agent's user") from None
        if isinstance(error, TimeoutError | BlockingIOError):
            raise _frozen(config) from None
        raise AgentDown(
            f"the agent of site {config.site} is not running (nothing listens in {config.data_dir}); "
            f"start it with `rreplay run --config {config.path}`"
        ) from None
    return connection


def _frozen(config: Config | Location) -> UserError:
    return UserError(f"the agent of site {config.site} does not answer; see whether its process is stopped")
