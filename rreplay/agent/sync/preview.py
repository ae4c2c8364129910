"""What first contact would do. It reads both sites and writes to neither."""

import asyncio
import secrets
import tempfile
import time
from contextlib import AsyncExitStack, aclosing, closing
from pathlib import Path
from typing import Any

from rreplay.agent.context import rules_of, wall_us
from rreplay.agent.sync.comparison import shards_of
from rreplay.agent.sync.images import POLL_S, Memory
from rreplay.agent.sync.source import Source
from rreplay.backlog import Backlog
from rreplay.backlog.tables import KeyTable
from rreplay.config import Config
from rreplay.core.sites.reports import Report
from rreplay.core.sites.routing import KeyRules
from rreplay.core.slots import shared_slots
from rreplay.errors import UserError
from rreplay.link import Mesh
from rreplay.link.calls import CallError
from rreplay.repair.image import Image
from rreplay.repair.pace import Pace
from rreplay.repair.scope import Scope
from rreplay.repair.standing import MEMBERS
from rreplay.store.connection import Connection, RedisError
from rreplay.store.shard import key_counts
from rreplay.store.topology import Master, find_masters

_LINK_WAIT_S = 10.0
_NAMED_COLLISIONS = 1000


async def preview_without_agent(config: Config, site: str | None) -> dict[str, Any]:
    """Links to the other sites as an agent that tails nothing, since a real one would begin the sync."""
    config.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir=config.data_dir) as directory,
        closing(Backlog(Path(directory), config.backlog_size)) as backlog,
    ):
        mesh = Mesh(config, backlog, secrets.token_hex(4))
        async with asyncio.TaskGroup() as tasks:
            linking = tasks.create_task(mesh.run())
            found = await preview(config, mesh, rules_of(config), site)
            linking.cancel()
    return found


async def _their_shards(config: Config, mesh: Mesh, site: str | None) -> list[Report]:
    deadline, problem = time.monotonic() + _LINK_WAIT_S, "no other site is configured"
    while time.monotonic() < deadline:
        for other in [site] if site else sorted(mesh.sites() - {config.site}):
            try:
                return shards_of(mesh, other)
            except CallError as error:
                problem = str(error)
        await asyncio.sleep(POLL_S)
    raise UserError(f"{problem}; start the other site's agent first: it changes nothing until this one runs")


async def preview(config: Config, mesh: Mesh, rules: KeyRules, site: str | None) -> dict[str, Any]:
    shards = await _their_shards(config, mesh, site)
    tally = _Tally(config, mesh, rules)
    try:
        for master in await find_masters(config):
            await tally.add(master, shards)
    except (CallError, OSError, RedisError) as error:
        raise UserError(f"cannot read both sites: {error or 'timed out'}") from None
    there, chosen = shards[0].site, config.first_contact_winner
    if any(report.phase in MEMBERS for report in shards):
        chosen = there
    return {
        "site": there,
        "equal": tally.equal,
        "collisions": tally.collisions,
        "colliding_keys": tally.named,
        "winner": chosen if chosen in (there, config.site) else min(there, config.site),
        "destinations": [tally.destination(name) for name in (config.site, there)],
    }


class _Tally:
    def __init__(self, config: Config, mesh: Mesh, rules: KeyRules) -> None:
        self.equal = self.collisions = 0
        self.named: list[dict[str, Any]] = []
        self._config, self._mesh, self._rules = config, mesh, rules
        self._memory: dict[tuple[str, str], Memory] = {}  # by site and master
        self._arriving: dict[tuple[str, str], list[tuple[int, float]]] = {}  # keys and bytes

    async def add(self, master: Master, shards: list[Report]) -> None:
        config, now_ms, pace = self._config, wall_us() // 1000, Pace()
        with closing(await Connection.open(master.node)) as connection:
            info = await connection.info("keyspace", "memory")
        here, memory, count = (config.site, str(master.node)), Memory.of(info), sum(key_counts(info).values())
        with closing(await Image.take(master.node, config.data_dir)) as image:
            for report in [report for report in shards if shared_slots(report.slots, master.slots)]:
                scope = Scope(
                    shared_slots(report.slots, master.slots), self._rules, (config.site, report.site)
                )
                async with AsyncExitStack() as stack:
                    table = stack.enter_context(closing(KeyTable(config.data_dir)))
                    for db, rows in image.fingerprints(scope, now_ms):
                        table.add([(db, key, value, 0) for key, value in rows])
                        await pace.rest()
                    request = {"after": {}, "purpose": "preview", "copies": False, "unjoined": True}
                    source = await Source.open(self._mesh, report, scope, **request)
                    stack.push_async_callback(source.close)
                    only_there, header = await self._compare(source, table, now_ms), source.header
                    there = report.site, report.master
                    self._memory |= {here: memory, there: header.memory}
                    self._expect(report.site, here, only_there, header.memory.of_keys / max(1, header.keys))
                    self._expect(config.site, there, len(table), memory.of_keys / max(1, count))

    def _expect(self, sender: str, destination: tuple[str, str], keys: int, key_bytes: float) -> None:
        keys *= self._mesh.topology.leads_to(sender, destination[0]) and not self._mesh.is_read_only(sender)
        self._arriving.setdefault(destination, []).append((keys, keys * key_bytes))

    async def _compare(self, source: Source, table: KeyTable, now_ms: int) -> int:
        only_there = 0
        async with aclosing(source.fingerprints(now_ms)) as pages:
            async for db, rows in pages:
                here = table.find(db, [key for key, _ in rows])
                table.remove(db, here)
                colliding = [key for key, value in rows if key in here and here[key][0] != value]
                only_there += len(rows) - len(here)
                self.equal += len(here) - len(colliding)
                self.collisions += len(colliding)
                self.named += [{"db": db, "key": k} for k in colliding[: _NAMED_COLLISIONS - len(self.named)]]
        return only_there

    def destination(self, site: str) -> dict[str, Any]:
        masters = [
            (self._memory[name], arriving) for name, arriving in self._arriving.items() if name[0] == site
        ]
        growth = [(memory, sum(size for _, size in arriving)) for memory, arriving in masters]
        return {
            "site": site,
            "keys": sum(keys for _, arriving in masters for keys, _ in arriving),
            "estimated_bytes": round(sum(size for _, size in growth)),
            "used_bytes": sum(memory.used for memory, _ in growth),
            "maxmemory_bytes": sum(memory.limit for memory, _ in growth),
            "fits": all(not memory.limit or memory.used + size <= memory.limit for memory, size in growth),
        }
