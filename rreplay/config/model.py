"""Settings after parsing, with their defaults. Sizes are bytes, durations seconds, rates bytes a second."""

from pathlib import Path
from typing import Literal

from msgspec import Struct

Address = tuple[str, int]

_HIDDEN = frozenset({"secrets", "password", "sentinel_password"})


class _Settings(Struct, frozen=True):
    def __rich_repr__(self) -> list[tuple[str, object]]:
        return [(name, getattr(self, name)) for name in self.__struct_fields__ if name not in _HIDDEN]

    def __repr__(self) -> str:
        shown = ", ".join(f"{name}={value!r}" for name, value in self.__rich_repr__())
        return f"{type(self).__name__}({shown})"


class Redis(_Settings, frozen=True, kw_only=True):
    kind: Literal["direct", "sentinel"] = "direct"
    addresses: tuple[Address, ...]
    master_name: str | None = None
    username: str | None = None
    password: str | None = None
    tls: bool = False
    sentinel_username: str | None = None
    sentinel_password: str | None = None


class RedisTls(_Settings, frozen=True, kw_only=True):
    ca_file: Path | None = None
    cert_file: Path | None = None
    key_file: Path | None = None


class Tls(_Settings, frozen=True, kw_only=True):
    ca_file: Path
    cert_file: Path
    key_file: Path


class Filter(_Settings, frozen=True, kw_only=True):
    include: tuple[str, ...] = ()  # empty: every key
    exclude: tuple[str, ...] = ()
    databases: tuple[int, ...] | None = None  # None: every database
    exclude_databases: tuple[int, ...] = ()


class Route(_Settings, frozen=True, kw_only=True):
    keys: str
    sites: tuple[str, ...] = ()
    sites_from_key: bool = False
    rollback: bool = False


class Peer(_Settings, frozen=True, kw_only=True):
    addresses: tuple[Address, ...] = ()  # empty: only the other side dials
    direction: Literal["both", "send", "receive"] = "both"
    bandwidth: int | None = None


class Location(_Settings, frozen=True):
    """As much of a config as it takes to reach its agent."""

    path: Path
    site: str
    data_dir: Path


class Config(_Settings, frozen=True, kw_only=True):
    path: Path
    site: str
    redis: Redis
    redis_tls: RedisTls = RedisTls()
    listen: Address = ("127.0.0.1", 7400)
    http: Address = ("127.0.0.1", 9400)
    advertise: Address | None = None
    data_dir: Path = Path("/var/lib/rreplay")
    processes: int = 0  # 0: by the cores and the shards
    secrets: tuple[str, ...] = ()  # the current one first
    tls: Tls | None = None
    backlog_size: int = 4 << 30
    disk_budget: int | None = None
    retention: float = 24 * 3600.0
    flush: Literal["db", "all", "none"] = "db"
    verify_interval: float = 3600.0
    write_quorum: int = 1
    max_clock_skew: float = 60.0
    read_only: bool = False
    ship_after_replicas: int = 0
    notifications: int = 0
    rollback: bool = False
    refusal_timeout: float = 300.0
    first_contact_winner: str | None = None
    sync_rate: int | None = None
    publish: tuple[str, ...] = ()
    filter: Filter = Filter()
    routes: tuple[Route, ...] = ()
    peers: dict[str, Peer] = {}
    log_format: Literal["text", "json"] = "text"
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    warnings: tuple[str, ...] = ()  # for the caller to log, once logging is set up
