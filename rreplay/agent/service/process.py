"""What each process of an agent runs: its rings, its links and the workers of its shards."""

import asyncio
import ctypes
import gc
import signal
from collections import ChainMap
from collections.abc import AsyncGenerator, Mapping
from pathlib import Path
from typing import Any

from prometheus_client import disable_created_metrics

from rreplay.agent.console.control import Command
from rreplay.agent.console.inquiries import Inquiries
from rreplay.agent.console.logs import configure_logging
from rreplay.agent.context import Context, rules_of, wall_us
from rreplay.agent.delivery.features import delivery_features
from rreplay.agent.feature import Feature
from rreplay.agent.service.budget import Budget
from rreplay.agent.service.fleet import Fleet
from rreplay.agent.service.roster import Roster
from rreplay.agent.shard.term import Term
from rreplay.agent.sync.recovery import Recovery
from rreplay.backlog import Backlog
from rreplay.backlog.conflicts import ConflictLog
from rreplay.config import Config
from rreplay.core.clock import HybridClock
from rreplay.core.frames import Frame, Position
from rreplay.core.merging.selection import Opener
from rreplay.link import Mesh

_TICK_S = 1.0
_COLLECT_S = 3.0
_trim_heap = getattr(ctypes.CDLL(None), "malloc_trim", int)  # glibc keeps what a burst has freed until told


class Process:
    def __init__(self, config: Config, name: str, directory: Path) -> None:
        """`name` is the process's in the mesh and in leases, and `directory` takes its rings."""
        disable_created_metrics()  # type: ignore[no-untyped-call]
        # Each command is a list that dies with its batch; at the default the collector would walk them all.
        gc.freeze()
        gc.set_threshold(100_000)
        backlog = Backlog(directory / "rings", config.backlog_size, config.disk_budget)
        self.context = Context(
            config,
            name,
            backlog,
            Mesh(config, backlog, name),
            ConflictLog(config.data_dir),
            rules_of(config),
            HybridClock(int(config.max_clock_skew * 1e6)),
            Opener(config.site),
        )
        self.terms: dict[str, Term] = {}
        self.features: list[Feature] = [
            *delivery_features(self.context, self.terms),
            Recovery(self.context, self.terms),
        ]
        self.fleet = Fleet(self.context, self.terms, self.features)
        self.features += [self.fleet, Budget(self.context, self.terms), Inquiries(self.context, self.terms)]
        backlog.on_append.append(self._on_frame)
        backlog.on_mend.append(self._on_frame)
        self.context.mesh.on_change.append(self._on_gossip)

    @property
    def commands(self) -> Mapping[str, Command]:
        """A later feature's command hides an earlier one's."""
        return ChainMap(*(feature.commands for feature in reversed(self.features)))

    def status(self) -> dict[str, Any]:
        return {name: value for feature in self.features for name, value in feature.status().items()}

    def problems(self) -> list[str]:
        lines = [line for feature in self.features for line in feature.problems()]
        return lines + self.context.conflicts.problems()

    def floors(self) -> list[Position]:
        return self.fleet.floors()

    async def work(self, rosters: AsyncGenerator[Roster, None], listens: bool) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self.context.mesh.run(listens))
                tasks.create_task(self._keep_house())
                tasks.create_task(self._collect_garbage())
                for feature in self.features:
                    tasks.create_task(feature.run())
                tasks.create_task(self.fleet.follow(rosters))
        finally:
            self.context.backlog.close()

    def reconfigure(self, config: Config) -> None:
        """On UserError nothing has changed."""
        context = self.context
        context.mesh.reload(config)
        context.config = config
        context.clock.max_skew_us = int(config.max_clock_skew * 1e6)
        configure_logging(config)
        for callback in context.mesh.on_change:  # new routes hold when this returns
            callback()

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
                _trim_heap(0)

    async def _keep_house(self) -> None:
        context = self.context
        while True:
            # An idle site sends no frames, so the links' heartbeats teach the clock its lead.
            whole = context.mesh.topology.sites <= context.mesh.topology.live_sites
            context.clock.follow(context.mesh.fastest_clock()[0], whole, wall_us())
            floors = self.floors()
            stable = {
                o: min((floor.get(o, 0) for floor in floors), default=0) for o in context.backlog.origins()
            }
            context.conflicts.write([])  # those that a full disk did not take
            context.backlog.trim(stable, context.config.retention or None)
            await asyncio.sleep(_TICK_S)


def prepare_loop() -> None:
    """SIGTERM and SIGINT cancel the calling task."""
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, task.cancel)
    loop.set_exception_handler(_report_stray)


def _report_stray(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """uvloop leaves the reset of a TLS handshake that has timed out in a future that nobody awaits."""
    if not (isinstance(context.get("exception"), ConnectionError) and "future" in context):
        loop.default_exception_handler(context)
