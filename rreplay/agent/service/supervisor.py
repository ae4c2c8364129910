"""An agent's main process. It has the config, the ports and the control socket, and starts the others."""

import asyncio
import fcntl
import logging
import os
import secrets
import signal
from collections.abc import AsyncGenerator
from contextlib import aclosing, closing
from pathlib import Path

from msgspec.structs import replace

from rreplay.agent.console.control import serve_control
from rreplay.agent.console.doctor import Checkup
from rreplay.agent.console.http import listen_http
from rreplay.agent.console.logs import configure_logging
from rreplay.agent.console.metrics import Metrics
from rreplay.agent.console.monitor import Monitor
from rreplay.agent.service.children import Children
from rreplay.agent.service.process import Process, prepare_loop
from rreplay.agent.service.roster import Lookout, Roster
from rreplay.agent.service.systemd import notify
from rreplay.config import Config, load_config
from rreplay.core.frames import Position
from rreplay.errors import UserError

_WATCHDOG_S = 1.0
_FIXED_AT_START = (
    *("site", "redis", "redis_tls", "listen", "http", "advertise"),
    *("data_dir", "backlog_size", "processes"),
)

log = logging.getLogger(__name__)


def _claim(data_dir: Path) -> tuple[str, int]:
    """The id of the directory's agent, and a descriptor that locks it for as long as any process has it."""
    try:
        data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor = os.open(data_dir / "agent", os.O_RDWR | os.O_CREAT, 0o600)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not (agent_id := os.read(descriptor, 64)):
            os.write(descriptor, agent_id := secrets.token_hex(4).encode())
    except BlockingIOError:
        raise UserError(f"another agent is using {data_dir}; stop it or choose another data_dir") from None
    except OSError as error:
        raise UserError(
            f"cannot use data_dir {data_dir}: {error.strerror}; choose one this user can write"
        ) from None
    return agent_id.decode(), descriptor


class Supervisor(Process):
    def __init__(self, config: Config) -> None:
        os.umask(0o077)
        agent_id, lock = _claim(config.data_dir)
        super().__init__(config, agent_id, config.data_dir)
        self._children = Children(self.context, self.terms, self.commands, lock)
        self._monitor = Monitor(self, self._children)
        self.features += [Checkup(self.context, self.terms), self._children, self._monitor]

    def floors(self) -> list[Position]:
        return [*super().floors(), *(floor for share in self._children.shares() for floor in share.floors)]

    async def run(self) -> None:
        prepare_loop()
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, self._reload)
        config, monitor = self.context.config, self._monitor
        metrics = Metrics(monitor.figures, self.context.registry, self._children.samples)
        try:
            with closing(await listen_http(config.http, metrics, lambda: monitor.ready)):
                async with asyncio.TaskGroup() as tasks:
                    tasks.create_task(serve_control(config.data_dir, self.commands))
                    tasks.create_task(self.work(self._rosters(), listens=True))
                    tasks.create_task(self._reassure())
        except asyncio.CancelledError:
            log.info("stopped")
        finally:
            notify("STOPPING=1")

    async def _rosters(self) -> AsyncGenerator[Roster, None]:
        async with aclosing(Lookout(self.context).rosters()) as rosters:
            async for roster in rosters:
                yield self._children.deal(roster)

    async def _reassure(self) -> None:
        await self.context.mesh.listening.wait()
        notify("READY=1")
        while True:
            notify("WATCHDOG=1")
            await asyncio.sleep(_WATCHDOG_S)

    def _reload(self) -> None:
        context, old = self.context, self.context.config
        try:
            asked = load_config(old.path)
            self.reconfigure(replace(asked, **{name: getattr(old, name) for name in _FIXED_AT_START}))
        except UserError as error:
            context.counts["reloads_failed"] += 1
            context.config_problem = f"keeping the old config: {error}"
            log.error("%s", context.config_problem)
            return
        context.config_problem = None
        self._children.send_orders()
        _log_warnings(asked)
        log.info("reloaded %s", asked.path)
        if waiting := [name for name in _FIXED_AT_START if getattr(asked, name) != getattr(old, name)]:
            context.config_problem = f"a change of {', '.join(waiting)} takes a restart of the agent"
            log.warning("%s", context.config_problem)


def _log_warnings(config: Config) -> None:
    for warning in config.warnings:
        log.warning("%s", warning)


async def run_agent(config_path: Path) -> None:
    config = load_config(config_path)
    configure_logging(config)
    _log_warnings(config)
    await Supervisor(config).run()
