"""One Redis or Valkey server, and what it has in common with a Cluster and a Sentinel group."""

import os
import shutil
from collections.abc import Sequence
from typing import Any, Protocol
from urllib.parse import quote

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from rreplay.errors import UserError
from rreplay.lab.host import LOOPBACK, Host, Process

_DEFAULTS = (
    *("--bind", LOOPBACK, "--save", "", "--repl-diskless-sync-delay", "0"),
    *("--repl-backlog-size", "64mb", "--enable-debug-command", "local"),
)


class Deployment(Protocol):
    """The Redis of one site."""

    @property
    def url(self) -> str: ...

    def client(self, db: int = 0, **options: Any) -> Any: ...

    def masters(self) -> list["Server"]: ...


def server_binary(binary: str | None = None) -> str:
    wanted = binary or os.environ.get("RREPLAY_TEST_SERVER")
    names = [wanted] if wanted else ["redis-server", "valkey-server"]
    if found := next(filter(None, map(shutil.which, names)), None):
        return found
    raise UserError(
        f"found no {' or '.join(names)}; install one with `apt install redis-server` or `brew install redis`"
    )


def client_options(password: str | None) -> dict[str, Any]:
    # A retry could run a command twice, which would spoil every exact count.
    return {"password": password, "protocol": 2, "retry": Retry(NoBackoff(), 0), "socket_timeout": 60}


def url_credentials(password: str | None) -> str:
    return f":{quote(password, safe='')}@" if password else ""


class Server(Process):
    def __init__(
        self, host: Host, args: Sequence[object] = (), binary: str | None = None, password: str | None = None
    ) -> None:
        super().__init__(host, "redis")
        self.binary = server_binary(binary)
        self.port = host.port()
        self.password = password
        self.args = [str(arg) for arg in args]
        if password:
            self.args += ["--requirepass", password, "--masterauth", password]
        self.admin = self.client()

    def __str__(self) -> str:
        return f"the server on port {self.port}"

    @property
    def url(self) -> str:
        return f"redis://{url_credentials(self.password)}{LOOPBACK}:{self.port}"

    def client(self, db: int = 0, **options: Any) -> Any:
        client = redis.Redis(LOOPBACK, self.port, db, **client_options(self.password) | options)
        self._host.cleanup.callback(client.close)
        return client

    def masters(self) -> list["Server"]:
        return [self]

    def command(self) -> list[str]:
        return [self.binary, "--port", str(self.port), "--dir", str(self.directory), *_DEFAULTS, *self.args]

    def start(self, *args: object, wait: bool = True) -> None:
        """Start on the same port and directory, with `args` added for this run."""
        self.admin.connection_pool.disconnect()
        self.spawn([*self.command(), *map(str, args)])
        if wait:
            self.wait_ready()

    def wait_ready(self, timeout: float = 60) -> None:
        self.wait_for(self._answers, timeout, "to answer")

    def _answers(self) -> bool:
        try:
            return bool(self.admin.ping())
        except (redis.AuthenticationError, redis.ResponseError):
            return True
        except redis.ConnectionError:
            return False

    def is_master(self) -> bool:
        return bool(self.admin.info("replication")["role"] == "master")

    def follows(self, master: "Server") -> bool:
        info = self.admin.info("replication")
        return (info.get("master_port"), info.get("master_link_status")) == (master.port, "up")

    def wait_following(self, master: "Server", timeout: float = 60) -> None:
        self.wait_for(lambda: self.follows(master), timeout, f"to follow {master}")

    def wait_streaming(self, master: "Server", timeout: float = 60) -> None:
        """For up to a second after a sync, the link is up and yet the master holds its writes back."""
        self.wait_following(master, timeout)
        master.admin.publish("lab", "")
        offset = master.admin.info("replication")["master_repl_offset"]
        self.wait_for(
            lambda: self.admin.info("replication")["master_repl_offset"] >= offset, timeout, "to get writes"
        )
