"""What the workers of one process share."""

import time
from collections import Counter
from dataclasses import dataclass, field

from prometheus_client import CollectorRegistry

from rreplay.backlog import Backlog
from rreplay.backlog.conflicts import ConflictLog
from rreplay.config import Config
from rreplay.core.clock import HybridClock
from rreplay.core.merging.selection import Opener
from rreplay.core.sites.routing import KeyRules, Route
from rreplay.link import Mesh


def wall_us() -> int:
    return time.time_ns() // 1000


def agent_of(process: str) -> str:
    """An agent's main process has the agent's id, and its children are `ID.1`, `ID.2` and so on."""
    return process.partition(".")[0]


def number_of(process: str) -> int:
    return int(process.partition(".")[2] or 0)


def rules_of(config: Config) -> KeyRules:
    routes = [Route(route.keys, route.sites, route.sites_from_key) for route in config.routes]
    chosen = config.filter
    return KeyRules(
        chosen.include,
        chosen.exclude,
        chosen.databases,
        chosen.exclude_databases,
        routes,
        config.flush,
        config.publish,
    )


@dataclass
class Context:
    config: Config
    agent_id: str  # of this process
    backlog: Backlog
    mesh: Mesh
    conflicts: ConflictLog
    rules: KeyRules
    clock: HybridClock
    opener: Opener
    registry: CollectorRegistry = field(default_factory=CollectorRegistry)
    counts: Counter[str] = field(default_factory=Counter)
    processes: int = 1  # of this agent, each with its own rings
    config_problem: str | None = None  # why the file is not what is in force
