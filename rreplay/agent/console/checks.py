"""What `doctor` concludes from the facts that it has gathered."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from rreplay.agent.console.text import human_duration, human_size
from rreplay.config import Config
from rreplay.store.shard import eviction_policy, replica_offsets

_MB = 1024 * 1024
_RESTART_S = 60  # an agent that is away this long should still resume from Redis's backlog
_LEAST_BACKLOG_BYTES = 16 * _MB
_SKEW_S = 1.0


class Finding(msgspec.Struct):
    check: str
    subject: str
    level: Literal["ok", "warning", "error"]
    detail: str
    fix: str = ""


@dataclass
class ServerFacts:
    name: str
    info: Mapping[str, str]
    settings: Mapping[str, str]  # empty where CONFIG GET is denied
    bytes_per_second: float
    psync_refusal: str | None
    denied: list[str]
    may_configure: bool
    clock_lead_s: float
    expires_fields: bool = False


def _judge(check: str, subject: str, detail: str, fix: str | None, fatal: bool = False) -> Finding:
    return Finding(check, subject, "ok" if not fix else "error" if fatal else "warning", detail, fix or "")


def _lead(seconds: float) -> str:
    return f"{human_duration(abs(seconds))} {'behind' if seconds < 0 else 'ahead of'} this host"


def check_version(name: str, info: Mapping[str, str]) -> Finding:
    vendor = "valkey" if "valkey_version" in info else "redis"
    version = info.get(f"{vendor}_version", "0")
    fix = "upgrade to Redis 7.0 or Valkey 7.2, or newer" if int(version.partition(".")[0]) < 7 else None
    return _judge("version", name, f"{vendor.title()} {version}", fix, fatal=True)


def check_server(facts: ServerFacts) -> Iterator[Finding]:
    name = facts.name
    if facts.info["role"] != "master":
        yield Finding("role", name, "error", "it is a replica", "point `redis` at the master")
    yield _psync(facts)
    detail = f"denied: {', '.join(facts.denied)}" if facts.denied else "the commands that the agent needs"
    yield _judge(
        "permissions", name, detail, "grant what `rreplay acl` prints" if facts.denied else None, True
    )
    yield _backlog(facts)
    yield _eviction(facts)
    fix = "run NTP on both hosts" if abs(facts.clock_lead_s) > _SKEW_S else None
    yield _judge("clock", name, _lead(facts.clock_lead_s), fix)
    if facts.settings:
        yield from (_output_buffer(facts), _min_replicas(facts), _events(facts))
    else:
        fix = "allow CONFIG GET, or check output buffers, min-replicas-to-write and keyspace events by hand"
        yield Finding("settings", name, "warning", "CONFIG GET is denied", fix)


def _psync(facts: ServerFacts) -> Finding:
    if facts.psync_refusal is None:
        return Finding("psync", facts.name, "ok", "allowed")
    fix = (
        "grant what `rreplay acl` prints; on a managed service, ask the provider to enable PSYNC"
        if facts.psync_refusal.startswith("NOPERM")
        else "managed services often forbid PSYNC; ask the provider to enable it, or run your own Redis"
    )
    return Finding("psync", facts.name, "error", f"refused: {facts.psync_refusal}", fix)


def _backlog(facts: ServerFacts) -> Finding:
    size, rate = int(facts.info["repl_backlog_size"]), facts.bytes_per_second
    wanted = max(_LEAST_BACKLOG_BYTES, rate * _RESTART_S)
    detail = f"{human_size(size)}, which is {human_duration(size / rate)} of writes" if rate >= 1024 else None
    fix = (
        f"CONFIG SET repl-backlog-size {max(64, round(2 * wanted / _MB))}mb, "
        "or restarting the agent may cost a full read of the data"
    )
    return _judge("backlog", facts.name, detail or human_size(size), fix if size < wanted else None)


def _output_buffer(facts: ServerFacts) -> Finding:
    words = facts.settings["client-output-buffer-limit"].replace("replica", "slave").split()
    limits = [int(word) for word in words[words.index("slave") + 1 :][:2] if int(word)]
    wanted = max(64 * _MB, facts.bytes_per_second * _RESTART_S)
    megabytes = max(64, round(2 * wanted / _MB))
    fix = f'CONFIG SET client-output-buffer-limit "replica {4 * megabytes}mb {megabytes}mb 60"'
    detail = f"a replica is dropped from {human_size(min(limits))} behind" if limits else "no limit"
    return _judge("output buffer", facts.name, detail, fix if limits and min(limits) < wanted else None)


def _eviction(facts: ServerFacts) -> Finding:
    policy, limit = eviction_policy(dict(facts.info)), int(facts.info["maxmemory"])
    fix = None
    if policy.startswith("allkeys"):
        fix = "the agent's own keys can be evicted too; prefer a volatile-* policy or noeviction"
    elif policy == "noeviction" and limit and int(facts.info["used_memory"]) > 0.9 * limit:
        fix = "memory is over 90% full, and remote writes wait at the limit; raise maxmemory"
    return _judge("eviction", facts.name, policy, fix)


def _min_replicas(facts: ServerFacts) -> Finding:
    wanted, real = int(facts.settings["min-replicas-to-write"]), len(replica_offsets(dict(facts.info)))
    fix = None
    if wanted > real:
        fix = f"clients' writes depend on the agent; add replicas, or CONFIG SET min-replicas-to-write {real}"
    elif wanted:
        fix = f"the agent counts as a replica, so this guarantees {wanted - 1} real ones; allow for that"
    return _judge("min-replicas-to-write", facts.name, f"{wanted}, with {real} real replicas online", fix)


def _events(facts: ServerFacts) -> Finding:
    flags = facts.settings["notify-keyspace-events"]
    wanted = "Exeh" if facts.expires_fields else "Exe"
    missing = "".join(flag for flag in wanted if flag not in flags.replace("A", "xeh"))
    if not missing or facts.may_configure:
        return Finding("keyspace events", facts.name, "ok", "the agent turns them on" if missing else "on")
    detail = "off, so an expiry cannot be told from a client's DEL"
    return Finding(
        "keyspace events", facts.name, "warning", detail, f"set notify-keyspace-events {flags}{missing}"
    )


def check_disk(config: Config, free: int, used: int, rings: int) -> Finding:
    wanted = config.disk_budget or config.backlog_size * rings
    fix = "free space, or set disk_budget; when the disk is short, the rings cover a shorter outage"
    detail = f"{human_size(free)} free; the rings may grow to {human_size(wanted)}"
    return _judge("disk", str(config.data_dir), detail, fix if free + used < wanted else None)


def check_peers(config: Config, peers: Mapping[str, Mapping[str, Any]]) -> Iterator[Finding]:
    fix: str | None
    for site in sorted(config.peers.keys() - peers.keys()):
        yield Finding(
            "peer", site, "warning", "never linked", "start its agent, or remove it from the config"
        )
    for site, peer in peers.items():
        if peer["state"] == "paused":
            yield Finding(
                "peer", site, "warning", "paused", "run `rreplay resume` at the site that paused it"
            )
        elif peer["state"] != "up" and (peer["configured"] or not peer["reachable"]):
            fix = "start its agent, and check its `listen`, the addresses here, the firewall and the secret"
            yield Finding("peer", site, "error", peer["last_error"] or "not linked", fix)
        elif peer["clock_skew_s"] is None:
            yield Finding("peer", site, "ok", "linked")
        else:
            skew = peer["clock_skew_s"]
            yield Finding("peer", site, "ok", f"linked, round trip {human_duration(peer['round_trip_s'])}")
            fix = (
                "run NTP at both sites: deadlines are absolute"
                if abs(skew) > _SKEW_S + peer["round_trip_s"] / 2
                else None
            )
            yield _judge("clock", site, _lead(skew), fix, fatal=abs(skew) > config.max_clock_skew)
