"""An operator's commands that involve other agents: pause, resume, wait and explain."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import closing, suppress
from typing import Any

from rreplay import rdb
from rreplay.agent.context import Context
from rreplay.agent.feature import Feature
from rreplay.agent.shard.term import Term
from rreplay.core.effects import OWN_PREFIX
from rreplay.core.frames import Position, covers, site_of
from rreplay.core.sites.globs import matcher
from rreplay.core.sites.routing import KeyRules
from rreplay.core.slots import is_every_slot, slot_mask, slot_of
from rreplay.errors import UserError
from rreplay.link.calls import CallError
from rreplay.store.connection import Connection, RedisError
from rreplay.store.topology import find_masters

_POLL_S = 0.01
_RETRY_S = 0.2
_DESCRIBE_TIMEOUT_S = 10.0
_MAX_DIGEST_BYTES = 64 * 1024 * 1024  # DUMP blocks Redis for as long as it takes


def _filter_verdict(rules: KeyRules, db: int, key: bytes) -> str:
    if key.startswith(OWN_PREFIX):
        return "stays here: it is one of the agent's own keys"
    if not rules.has_database(db):
        return f"stays here: database {db} does not replicate"
    if excluded := next((glob for glob in rules.exclude if matcher([glob])(key)), None):
        return f"stays here: exclude has {excluded}"
    if rules.include and not matcher(rules.include)(key):
        return "stays here: nothing in include matches"
    return "replicates"


class Inquiries(Feature):
    def __init__(self, context: Context, terms: Mapping[str, Term]) -> None:
        super().__init__(context, terms)
        self.commands |= {"pause": self._pause, "resume": self._resume}
        self.commands |= {"wait": self._wait, "explain": self._explain}
        context.mesh.serve("written", self._written_here)
        context.mesh.serve("describe", self._describe_here)

    async def _pause(self, site: str) -> AsyncIterator[Any]:
        self.context.mesh.pause(site)
        yield None

    async def _resume(self, site: str) -> AsyncIterator[Any]:
        self.context.mesh.resume(site)
        yield None

    async def _wait(self, request: dict[str, Any]) -> AsyncIterator[Any]:
        here, mesh, site = self.context.config.site, self.context.mesh, request["site"]
        if site == here or site not in mesh.sites():
            others = ", ".join(sorted(mesh.sites() - {here})) or "none"
            raise UserError(f"{site!r} is not another site; name one of: {others}")
        if not mesh.topology.leads_to(here, site):
            raise UserError(f"no links carry writes from {here} to {site}; check each peer's direction")
        position = None
        try:
            async with asyncio.timeout(request["timeout_s"]):
                while (position := await self._written()) is None:
                    await asyncio.sleep(_RETRY_S)
                position = {o: seq for o, seq in position.items() if mesh.topology.leads_to(site_of(o), site)}
                while not self._has_applied(site, position):
                    await asyncio.sleep(_POLL_S)
        except TimeoutError:
            yield {"site": site, "arrived": False, "position": position}
        else:
            yield {"site": site, "arrived": True, "position": position}

    def _has_applied(self, site: str, position: Position) -> bool:
        position = self.context.backlog.retired.fold(position)
        reports = [report for report in self.context.mesh.reports().values() if report.site == site]
        return is_every_slot(report.slots for report in reports) and all(
            report.phase == "live"
            and covers(report.applied, position)
            and all(first > position.get(o, 0) for o, first in report.refused.items())
            for report in reports
        )

    async def _written(self) -> Position | None:
        """Everything that this site's Redis has run by now. None unless every shard has an answer."""
        mesh, site = self.context.mesh, self.context.config.site
        position: Position = {}
        shards = []
        for agent in mesh.agents(site):
            with suppress(CallError):
                async for slots, reached in mesh.call(site, "written", None, agent):
                    shards.append(slots)
                    position |= {o: max(seq, position.get(o, 0)) for o, seq in reached.items()}
        return position if is_every_slot(shards) else None

    async def _written_here(self, _site: str, _request: Any) -> AsyncGenerator[Any, None]:
        for shard, term in list(self.terms.items()):
            with suppress(OSError, RedisError):
                offset = int((await term.tail.shard.connection.info("replication"))["master_repl_offset"])
                while self.terms.get(shard) is term and term.tail.capture.safe_offset < offset:
                    await asyncio.sleep(_POLL_S)
                if self.terms.get(shard) is term and term.synced and term.phase == "live":
                    own = term.tail.origin
                    yield term.master.slots, term.merger.applied | {own: self.context.backlog.last(own)}

    def _may_hear_of(self, site: str, db: int, key: bytes) -> bool:
        """A site learns nothing about a key that a filter or a route keeps from it."""
        targets = self.context.rules.targets(db, key)
        if targets is None or site == self.context.config.site:
            return True
        return site in targets and self.context.mesh.may_send(site, targets)

    async def _explain(self, request: dict[str, Any]) -> AsyncIterator[Any]:
        async def describe(site: str) -> dict[str, Any]:
            try:
                if not self._may_hear_of(site, request["db"], request["key"]):
                    return {"site": site, "error": "not asked: the key does not go there"}
                async with asyncio.timeout(_DESCRIBE_TIMEOUT_S):
                    [reply] = [reply async for reply in self.context.mesh.call(site, "describe", request)]
                return {"site": site, **reply}
            except (CallError, TimeoutError) as error:
                return {"site": site, "error": str(error) or "no answer"}

        async with asyncio.TaskGroup() as tasks:
            answers = [tasks.create_task(describe(site)) for site in sorted(self.context.mesh.sites())]
        rules, db, key = self.context.rules, request["db"], request["key"]
        route = next((route for route in rules.routes if matcher([route.keys])(key)), None)
        yield {
            "filter": _filter_verdict(rules, db, key),
            "route": f"matches {route.keys}" if route else "none matches",
            "sites": [answer.result() for answer in answers],
        }

    async def _describe_here(self, site: str, request: dict[str, Any]) -> AsyncGenerator[Any, None]:
        db, key = request["db"], request["key"]
        targets = self.context.rules.targets(db, key)
        if not self._may_hear_of(site, db, key):
            yield {"targets": targets, "error": f"not told: the key does not go to {site}"}
            return
        try:
            yield {"targets": targets} | await self._read(db, key)
        except (OSError, RedisError, rdb.RdbError, UserError) as error:
            yield {"targets": targets, "error": str(error) or "Redis does not answer"}

    async def _read(self, db: int, key: bytes) -> dict[str, Any]:
        masters = await find_masters(self.context.config)
        master = next((master for master in masters if slot_mask(master.slots)[slot_of(key)]), None)
        if master is None:
            raise ConnectionError("no master has this key's slot")
        with closing(await Connection.open(master.node)) as connection:
            if db:
                await connection.call("SELECT", db)
            kind, deadline = await connection.call("TYPE", key), await connection.call("PEXPIRETIME", key)
            size = await connection.call("MEMORY", "USAGE", key)
            payload = await connection.call("DUMP", key) if size and size <= _MAX_DIGEST_BYTES else None
        return {
            "master": str(master.node),
            "type": kind.decode(),
            "memory_bytes": size,
            "deadline_ms": deadline if deadline >= 0 else None,
            "digest": (await asyncio.to_thread(rdb.payload_digest, payload)).hex() if payload else None,
        }
