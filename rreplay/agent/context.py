"""What the workers of one agent share."""

import time
from collections import Counter
from dataclasses import dataclass, field

from prometheus_client import CollectorRegistry

from rreplay.backlog import Backlog
from rreplay.backlog.conflicts import ConflictLog
from rreplay.config import Config
from rreplay.core.clock import HybridClock
from rreplay.core.routing import KeyRules, Route
from rreplay.core.selection import Opener
from rreplay.link import Mesh


def wall_us() -> int:
    return time.time_ns() // 1000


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
    agent_id: str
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
