"""Runs log reconciliation: on request, and from time to time at a site with a final refusal."""

import asyncio
import logging
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, aclosing
from typing import Any, Literal

import msgspec

from rreplay.agent.context import Context
from rreplay.agent.delivery.failed import KEEP, LOCK, LOCK_S, REPORT
from rreplay.agent.delivery.refusals import FETCH, STANDING, UNDO, Refusals
from rreplay.agent.feature import Feature
from rreplay.agent.shard.term import Term
from rreplay.core.frames import Position, shard_of, site_of
from rreplay.core.merging.refusals import Entry
from rreplay.core.sites.reconcile import Standing, Verdict, undoable, verdicts
from rreplay.core.sites.reports import Report
from rreplay.link import CallError, Mesh
from rreplay.link.mesh import ASK_TIMEOUT_S

DryRun = bool | Literal["if any failed"]
"""Only a failed entry can be undone, so that is when the command line asks first."""

_CHECK_S = 1.0

log = logging.getLogger(__name__)


class Reconciliation(Feature):
    def __init__(self, context: Context, terms: Mapping[str, Term], refusals: Refusals) -> None:
        super().__init__(context, terms)
        self._refusals = refusals
        self._turn = asyncio.Lock()
        self.commands["reconcile"] = self._command

    async def run(self) -> None:
        while True:
            await asyncio.sleep(min(max(self.context.config.refusal_timeout, _CHECK_S), LOCK_S / 4))
            if self._refusals.any_final:
                result = await self._reconcile(dry_run=False)
                if undone := sum(entry["action"] == "rolled back" for entry in result["entries"]):
                    log.warning("rolled back %d writes that could not reach their quorum", undone)

    async def _command(self, dry_run: DryRun) -> AsyncIterator[dict[str, Any]]:
        yield await self._reconcile(dry_run)

    async def _reconcile(self, dry_run: DryRun) -> dict[str, Any]:
        async with self._turn, AsyncExitStack() as locks:
            return await _Pass(self.context.mesh).run(locks, dry_run)


class _Pass:
    def __init__(self, mesh: Mesh) -> None:
        self._mesh, self._topology = mesh, mesh.topology
        self._writers: list[Report] = []  # whose logs are locked
        self._stretch: Position = {}
        self._quorums: dict[str, int] = {}
        self._standings: dict[str, Standing] = {}
        self._skipped: dict[str, str] = {}
        self._bytes = 0

    async def run(self, locks: AsyncExitStack, dry_run: DryRun) -> dict[str, Any]:
        sites = sorted(self._topology.sites)
        for _, report in sorted(self._mesh.reports().items()):
            await self._lock(locks, report)
        for site in sites:
            if (answer := await self._ask(site, STANDING, self._stretch)) is not None:
                self._standings[site] = msgspec.convert(answer, Standing)
        compared_bytes = self._bytes
        readers = {w: [s for s in sites if s != w and self._topology.leads_to(w, s)] for w in self._quorums}
        found = list(verdicts(self._standings, readers, self._quorums))
        if dry_run == "if any failed":
            dry_run = any(verdict.outcome == "failed" for verdict in found)
        actions = {} if dry_run else await self._act(found)
        return {
            "dry_run": dry_run,
            "bytes_compared": compared_bytes,
            "skipped": self._skipped,
            "unknown_sites": [site for site in sites if site not in self._standings],
            "origins": {
                origin: {
                    "last": last,
                    "write_quorum": self._quorums[site_of(origin)],
                    "highest": {site: self._highest(site, origin) for site in readers[site_of(origin)]},
                }
                for origin, last in sorted(self._stretch.items())
            },
            "entries": [
                {
                    "origin": verdict.entry.origin,
                    "seq": verdict.entry.seq,
                    "key_id": verdict.entry.key_id.hex(),
                    "states": verdict.states,
                    "outcome": verdict.outcome,
                    "action": actions.get(verdict.entry),
                }
                for verdict in found
            ],
        }

    def _highest(self, site: str, origin: str) -> int | None:
        return self._standings[site].highest.get(origin, 0) if site in self._standings else None

    def _count(self, *messages: Any) -> None:
        self._bytes += len(msgspec.msgpack.encode(messages))

    async def _lock(self, locks: AsyncExitStack, writer: Report) -> None:
        call = self._mesh.call(writer.site, LOCK, writer.shard, writer.holder)
        try:
            async with asyncio.timeout(ASK_TIMEOUT_S):
                stretch, quorum = await anext(await locks.enter_async_context(aclosing(call)))
        except (CallError, TimeoutError) as error:
            self._skipped[f"{writer.site}/{writer.shard}"] = str(error) or "its agent did not answer"
            return
        self._count(LOCK, writer.shard, stretch, quorum)
        self._writers.append(writer)
        self._stretch |= stretch
        self._quorums[writer.site] = quorum

    async def _ask(self, site: str, name: str, request: Any, agent: str | None = None) -> Any:
        """None if there is no answer, which is never taken for a refusal."""
        try:
            answer = await self._mesh.ask(site, name, request, agent)
        except CallError as error:
            log.debug("no answer to %s from site %s: %s", name, site, error)
            return None
        self._count(name, request, answer)
        return answer

    async def _entries(self, site: str, name: str, request: Any, agent: str | None = None) -> set[Entry]:
        return msgspec.convert(await self._ask(site, name, request, agent) or [], set[Entry])

    async def _ask_writers(self, name: str, entries: list[Entry]) -> set[Entry]:
        answered: set[Entry] = set()
        for writer in self._writers:
            own = [entry for entry in entries if shard_of(entry.origin) == shard_of(writer.origin)]
            if own or name == REPORT:  # an empty report clears the last one
                answered |= await self._entries(writer.site, name, [writer.shard, own], writer.holder)
        return answered

    async def _act(self, found: list[Verdict]) -> dict[Entry, str]:
        failed = [verdict.entry for verdict in found if verdict.outcome == "failed"]
        undone: set[Entry] = set()
        allowed = await self._ask_writers(REPORT, failed)
        for site, entries in undoable(found, self._donors({site_of(e.origin) for e in allowed})).items():
            barred = {entry.key_id for entry in entries if entry not in allowed}
            if kept := await self._ask_writers(KEEP, [e for e in entries if e.key_id not in barred]):
                undone |= await self._entries(site, UNDO, kept)
        actions = dict.fromkeys(failed, "kept") | dict.fromkeys(undone, "rolled back")
        for site, standing in self._standings.items():
            due = {o: last for o, last in self._stretch.items() if self._topology.leads_to(site_of(o), site)}
            behind = {origin: last for origin, last in due.items() if standing.highest.get(origin, 0) < last}
            if behind or standing.failures:
                request = behind, [failure.entry for failure in standing.failures], undone
                actions = dict.fromkeys(await self._entries(site, FETCH, request), "fetching") | actions
        return actions

    def _donors(self, writers: set[str]) -> list[str]:
        """The sites whose snapshots reach those writers."""
        able = (site for site in self._standings if not self._mesh.is_read_only(site))
        return [site for site in able if all(self._topology.leads_to(site, writer) for writer in writers)]
