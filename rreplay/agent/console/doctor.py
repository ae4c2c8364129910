"""Gathers what `checks` judges. Changes nothing in Redis."""

import asyncio
import logging
import os
import shutil
import time
from collections.abc import Mapping
from contextlib import closing
from typing import Any

from rreplay.agent.console import acl, checks
from rreplay.agent.console.checks import Finding, ServerFacts
from rreplay.agent.feature import Feature
from rreplay.agent.service.budget import directory_size
from rreplay.agent.service.placement import process_count
from rreplay.config import Address, Config
from rreplay.errors import UserError
from rreplay.store.connection import CONNECT_TIMEOUT_S, Connection, Node, RedisError
from rreplay.store.topology import find_masters

Peers = Mapping[str, Mapping[str, Any]]

_SAMPLE_S = 1.0
_SETTLE_S = 2.0  # for the links to come up and measure the clocks
_SETTINGS = ("client-output-buffer-limit", "min-replicas-to-write", "notify-keyspace-events")
_DENIED = b"""#!lua flags=no-writes
local denied = {}
for _, call in ipairs(ARGV) do
  local words = {}
  for word in string.gmatch(call, '[^| ]+') do words[#words + 1] = word end
  local known, allowed = pcall(redis.acl_check_cmd, unpack(words))
  if not (known and allowed) then denied[#denied + 1] = string.match(call, '%S+') end
end
return denied"""

log = logging.getLogger(__name__)


class Checkup(Feature):
    async def run(self) -> None:
        await asyncio.sleep(_SETTLE_S)
        for finding in await examine(self.context.config, self.context.mesh.stats()["peers"]):
            if finding.level != "ok":
                log.warning("%s (%s): %s; %s", finding.check, finding.subject, finding.detail, finding.fix)


async def examine(config: Config, peers: Peers | None) -> list[Finding]:
    """`peers` is the running agent's view of its links, if one runs."""
    findings, shards = [], 1
    try:
        masters = await find_masters(config)
    except (OSError, RedisError, UserError) as error:
        findings.append(_unreachable("redis", error))
    else:
        shards = len(masters)
        for of_server in await asyncio.gather(*(_examine_server(master.node) for master in masters)):
            findings += of_server
    findings.append(await asyncio.to_thread(_examine_disk, config, shards))
    if peers is not None:
        return [*findings, *checks.check_peers(config, peers)]
    dials = (_dial(site, address) for site, peer in config.peers.items() for address in peer.addresses)
    return [*findings, *await asyncio.gather(*dials)]


def _unreachable(subject: str, error: Exception) -> Finding:
    detail, _, fix = str(error).partition("; ")
    if isinstance(error, RedisError) and error.code == "NOPERM":
        fix = "grant what `rreplay acl` prints"
    return Finding(
        "connection", subject, "error", detail or "timed out", fix or "start Redis, or correct `redis`"
    )


async def _examine_server(node: Node) -> list[Finding]:
    try:
        with closing(await Connection.open(node)) as connection:
            info = await connection.info()
            version = checks.check_version(str(node), info)
            if version.level != "ok":
                return [version]
            return [version, *checks.check_server(await _gather(connection, info))]
    except (OSError, RedisError, UserError) as error:
        return [_unreachable(str(node), error)]
    except KeyError as error:
        return [Finding("version", str(node), "error", f"INFO lacks {error}", "use Redis or Valkey itself")]


async def _gather(connection: Connection, before: dict[str, str]) -> ServerFacts:
    await asyncio.sleep(_SAMPLE_S)
    info = await connection.info()
    # The replication offset stands still until the first replica has come.
    gauge = "master_repl_offset" if before["repl_backlog_active"] == "1" else "total_net_input_bytes"
    needed = acl.COMMANDS | acl.DATA_SAMPLES | {"config|set": "0 0"}
    needed |= acl.CLUSTER_COMMANDS if info.get("cluster_enabled") == "1" else {}
    settings, denied = await connection.pipeline(
        [("CONFIG", "GET", *_SETTINGS), ("EVAL", _DENIED, 0, *map(" ".join, needed.items()))]
    )
    denied = ["eval"] if isinstance(denied, RedisError) else [name.decode() for name in denied]
    words = [] if isinstance(settings, RedisError) else [word.decode() for word in settings]
    # With an offset that is no number, a server that allows PSYNC goes no further than to say so.
    [psync] = await connection.pipeline([("PSYNC", "?", "rreplay-doctor")])
    [field_expiry] = await connection.call("COMMAND", "INFO", "hpexpireat")
    info_at = time.time()
    server_time = int((await connection.info("server"))["server_time_usec"]) / 1e6
    return ServerFacts(
        name=str(connection.node),
        info=info,
        settings=dict(zip(words[::2], words[1::2], strict=True)) if len(words) == 2 * len(_SETTINGS) else {},
        bytes_per_second=(int(info[gauge]) - int(before[gauge])) / _SAMPLE_S,
        psync_refusal=None if "not an integer" in str(psync) else str(psync),
        denied=[name for name in denied if not name.startswith(("config|", "psync"))],
        may_configure="config|set" not in denied,
        clock_lead_s=server_time - (info_at + time.time()) / 2,
        expires_fields=bool(field_expiry),
    )


def _examine_disk(config: Config, shards: int) -> Finding:
    existing = next(path for path in (config.data_dir, *config.data_dir.parents) if os.path.exists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        fix = "choose a data_dir that the agent's user can write, and run this as that user"
        return Finding("disk", str(config.data_dir), "error", f"cannot write in {existing}", fix)
    free = shutil.disk_usage(existing).free
    rings = shards * (len(config.peers) + 1) * process_count(config, shards)
    return checks.check_disk(config, free, directory_size(config.data_dir), rings)


async def _dial(site: str, address: Address) -> Finding:
    where = str(Node(address))
    try:
        async with asyncio.timeout(CONNECT_TIMEOUT_S):
            _, writer = await asyncio.open_connection(*address)
    except OSError as error:
        fix = "start its agent, and check its `listen`, the address here and the firewall"
        return Finding(
            "peer", site, "warning", f"{where} cannot be reached: {str(error) or 'timed out'}", fix
        )
    writer.close()
    return Finding(
        "peer", site, "ok", f"{where} is open; a running agent also checks the secret and the clock"
    )
