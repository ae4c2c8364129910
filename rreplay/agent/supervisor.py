"""One agent: its rings, its links and a worker for each shard."""

import asyncio
import fcntl
import gc
import logging
import os
import secrets
import signal
from collections import ChainMap
from pathlib import Path
from typing import Any

from msgspec.structs import replace
from prometheus_client import disable_created_metrics

from rreplay.agent.budget import Budget
from rreplay.agent.context import Context, rules_of, wall_us
from rreplay.agent.control import serve_control
from rreplay.agent.doctor import Checkup
from rreplay.agent.feature import Feature
from rreplay.agent.fleet import Fleet
from rreplay.agent.http import listen_http
from rreplay.agent.inquiries import Inquiries
from rreplay.agent.logs import configure_logging
from rreplay.agent.monitor import Monitor
from rreplay.agent.recovery import Recovery
from rreplay.agent.systemd import notify
from rreplay.agent.term import Term
from rreplay.agent.topology import topology_features
from rreplay.backlog import Backlog
from rreplay.backlog.conflicts import ConflictLog
from rreplay.config import Config, load_config
from rreplay.core.clock import HybridClock
from rreplay.core.frames import Frame
from rreplay.core.selection import Opener
from rreplay.errors import UserError
from rreplay.link import Mesh

_TICK_S = 1.0
_COLLECT_S = 10.0
_FIXED_AT_START = ("site", "redis", "redis_tls", "listen", "http", "advertise", "data_dir", "backlog_size")

log = logging.getLogger(__name__)


def _claim(data_dir: Path) -> str:
    """Lock the directory for the life of the process, and give the id of the agent that it belongs to."""
    try:
        data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor = os.open(data_dir / "agent", os.O_RDWR | os.O_CREAT, 0o600)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise UserError(f"another agent is using {data_dir}; stop it or choose another data_dir") from None
    except OSError as error:
        raise UserError(
            f"cannot use data_dir {data_dir}: {error.strerror}; choose one this user can write"
        ) from None
    if not (agent_id := os.read(descriptor, 64)):
        os.write(descriptor, agent_id := secrets.token_hex(4).encode())
    return agent_id.decode()


class Agent:
    def __init__(self, config: Config) -> None:
        os.umask(0o077)
        disable_created_metrics()  # type: ignore[no-untyped-call]
        agent_id = _claim(config.data_dir)
        backlog = Backlog(config.data_dir / "rings", config.backlog_size, config.disk_budget)
        self.context = Context(
            config,
            agent_id,
            backlog,
            Mesh(config, backlog, agent_id),
            ConflictLog(config.data_dir),
            rules_of(config),
            HybridClock(int(config.max_clock_skew * 1e6)),
            Opener(config.site),
        )
        self.terms: dict[str, Term] = {}
        self.features: list[Feature] = [
            *topology_features(self.context, self.terms),
            Recovery(self.context, self.terms),
        ]
        self.fleet = Fleet(self.context, self.terms, self.features)
        self.features += [
            self.fleet,
            Budget(self.context, self.terms),
            Checkup(self.context, self.terms),
            Inquiries(self.context, self.terms),
            Monitor(self.context, self.terms, self.fleet, self.features),
        ]
        backlog.on_append.append(self._on_frame)
        backlog.on_mend.append(self._on_frame)
        self.context.mesh.on_change.append(self._on_gossip)

    async def run(self) -> None:
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        assert task
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, task.cancel)
        loop.add_signal_handler(signal.SIGHUP, self._reload)
        loop.set_exception_handler(_report_stray)
        config = self.context.config
        commands = ChainMap(*(feature.commands for feature in self.features))
        http = await listen_http(config.http, self.context.registry, lambda: self.fleet.ready)
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(serve_control(config.data_dir, commands))
                tasks.create_task(self.context.mesh.run())
                tasks.create_task(self._keep_house())
                tasks.create_task(self._collect_garbage())
                for feature in self.features:
                    tasks.create_task(feature.run())
        except asyncio.CancelledError:
            log.info("stopped")
        finally:
            notify("STOPPING=1")
            http.close()
            self.context.backlog.close()

    def _reload(self) -> None:
        context, old = self.context, self.context.config
        try:
            asked = load_config(old.path)
            config = replace(asked, **{name: getattr(old, name) for name in _FIXED_AT_START})
            context.mesh.reload(config)
        except UserError as error:
            context.counts["reloads_failed"] += 1
            context.config_problem = f"keeping the old config: {error}"
            log.error("%s", context.config_problem)
            return
        context.config, context.config_problem = config, None
        context.clock.max_skew_us = int(config.max_clock_skew * 1e6)
        _apply_log_settings(config)
        for callback in context.mesh.on_change:  # new routes hold before the log says so
            callback()
        log.info("reloaded %s", config.path)
        if waiting := [name for name in _FIXED_AT_START if getattr(asked, name) != getattr(old, name)]:
            context.config_problem = f"a change of {', '.join(waiting)} takes a restart of the agent"
            log.warning("%s", context.config_problem)

    def _on_frame(self, _: Frame) -> None:
        for term in self.terms.values():
            term.wake()

    def _on_gossip(self) -> None:
        for term in self.terms.values():
            term.on_reports()

    async def _collect_garbage(self) -> None:
        """Terms and links that have ended are old cycles, which the collector's threshold hardly reaches."""
        collected = None
        while True:
            await asyncio.sleep(_COLLECT_S)
            if (present := ([*map(id, self.terms.values())], self.context.mesh.topology)) != collected:
                collected = present
                gc.collect()

    async def _keep_house(self) -> None:
        context = self.context
        await context.mesh.listening.wait()
        notify("READY=1")
        while True:
            notify("WATCHDOG=1")
            # An idle site sends no frames, so the links' heartbeats teach the clock its lead.
            whole = context.mesh.topology.sites <= context.mesh.topology.live_sites
            context.clock.follow(context.mesh.fastest_clock()[0], whole, wall_us())
            floors = [
                self.terms[shard].restart_floor if shard in self.terms else worker.floor
                for shard, worker in self.fleet.workers.items()
            ]
            stable = {
                o: min((floor.get(o, 0) for floor in floors), default=0) for o in context.backlog.origins()
            }
            context.conflicts.write([])  # those that a full disk did not take
            context.backlog.trim(stable, context.config.retention or None)
            await asyncio.sleep(_TICK_S)


def _report_stray(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """uvloop leaves the reset of a TLS handshake that has timed out in a future that nobody awaits."""
    if not (isinstance(context.get("exception"), ConnectionError) and "future" in context):
        loop.default_exception_handler(context)


def _apply_log_settings(config: Config) -> None:
    configure_logging(config)
    for warning in config.warnings:
        log.warning("%s", warning)


async def run_agent(config_path: Path) -> None:
    config = load_config(config_path)
    _apply_log_settings(config)
    # Each command is a list that dies with its batch; at the default the collector would walk them all.
    gc.freeze()
    gc.set_threshold(100_000)
    await Agent(config).run()
