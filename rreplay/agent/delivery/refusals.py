"""A receiver's side of reconciliation: what it refused, and fetching or undoing that."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Mapping
from typing import Any

import msgspec

from rreplay.agent.console.text import escape
from rreplay.agent.context import Context, wall_us
from rreplay.agent.feature import Feature
from rreplay.agent.shard.term import Term
from rreplay.core.frames import Position, SlotRanges
from rreplay.core.keys.history import History
from rreplay.core.merging.batch import Batch
from rreplay.core.merging.refusals import Entry, Refusal, refusals, refused_keys, retry_now, undo
from rreplay.core.sites.quorum import audience_of
from rreplay.core.sites.reconcile import Failure, Standing
from rreplay.core.slots import is_every_slot
from rreplay.link import CallError

STANDING, FETCH, UNDO = "reconcile.standing", "reconcile.fetch", "reconcile.undo"

_OWN_SHARDS = ".own"
_TICK_S = 0.25
_MOST_FAILURES = 1000  # per shard and pass


class Refusals(Feature):
    """Any agent answers for its whole site, by asking the agents that hold the shards."""

    def __init__(self, context: Context, terms: Mapping[str, Term]) -> None:
        super().__init__(context, terms)
        self._open: dict[str, list[Refusal]] = {}  # by shard
        self._to_undo: dict[str, list[History]] = {}  # in each shard's next batch
        self._serve(STANDING, self._own_standings, self._site_standing)
        self._serve(FETCH, self._fetch, list)
        self._serve(UNDO, self._undo, list)

    @property
    def any_final(self) -> bool:
        return any(self._is_final(refusal) for shard in self.terms for refusal in self._open.get(shard, ()))

    async def attend(self, term: Term) -> None:
        counts, noted = self.context.conflicts.counts, None

        def note_new() -> None:
            nonlocal noted
            if noted != counts["refused"]:
                noted = counts["refused"]
                self._review(term)

        def add_undoing(batch: Batch) -> None:
            while to_undo:
                undo(batch, term.merger.contests, to_undo.pop())

        to_undo = self._to_undo[term.master.shard] = []
        term.before_batch.append(add_undoing)
        note_new()
        term.on_progress.insert(0, note_new)  # before a report can say that the frame is applied
        while True:
            await asyncio.sleep(_TICK_S)
            if self._open[term.master.shard]:
                self._review(term)
                term.publish()

    def problems(self) -> list[str]:
        return [
            f"Redis at {term.master.node} still refuses writes of other sites, such as to "
            f"{escape(final[0].history.key, 100)}; `rreplay conflicts` says why"
            for shard, term in self.terms.items()
            if (final := list(filter(self._is_final, self._open.get(shard, ()))))
        ]

    def _is_final(self, refusal: Refusal) -> bool:
        waited_us = self.context.clock.now(wall_us()) - refusal.since_us
        return waited_us >= self.context.config.refusal_timeout * 1e6

    def _review(self, term: Term) -> list[Refusal]:
        site, first = self.context.config.site, Position()
        found = [r for history in refused_keys(term.merger.contests) for r in refusals(history, site)]
        for origin, seq, _ in (refusal.entry for refusal in found):
            first[origin] = min(seq, first.get(origin, seq))
        self._open[term.master.shard], term.extras["refused"] = found, first
        return found

    def _serve(self, name: str, own: Callable[[Any], list[Any]], join: Callable[[list[Any]], Any]) -> None:
        mesh, site = self.context.mesh, self.context.config.site

        async def for_own_shards(_: str, request: Any) -> AsyncGenerator[Any, None]:
            yield own(request)

        async def for_site(_: str, request: Any) -> AsyncGenerator[Any, None]:
            answers = []
            for agent in mesh.agents(site):
                answers += await mesh.ask(site, name + _OWN_SHARDS, request, agent)
            yield join(answers)

        mesh.serve(name + _OWN_SHARDS, for_own_shards)
        mesh.serve(name, for_site)

    def _own_standings(self, stretch: Position) -> list[tuple[SlotRanges, Standing]]:
        live = [term for term in self.terms.values() if term.phase == "live"]
        return [(term.master.slots, self._standing(term, stretch)) for term in live]

    def _standing(self, term: Term, stretch: Position) -> Standing:
        rules, sites = self.context.rules, self.context.mesh.topology.sites
        highest = {origin: min(last, term.merger.applied.get(origin, 0)) for origin, last in stretch.items()}
        found = [r for r in self._review(term) if r.entry.seq <= highest.get(r.entry.origin, 0)]
        found.sort(key=lambda refusal: refusal.entry.seq)
        for origin, seq, _ in (refusal.entry for refusal in found[_MOST_FAILURES:]):
            highest[origin] = min(highest[origin], seq - 1)  # so that none of the rest passes for applied
        failures = [
            Failure(r.entry, self._is_final(r), audience_of(rules, sites, r.history.db, r.history.key))
            for r in found[:_MOST_FAILURES]
        ]
        return Standing(highest, failures)

    def _site_standing(self, answers: list[Any]) -> Standing:
        shards = msgspec.convert(answers, list[tuple[SlotRanges, Standing]])
        if not is_every_slot(slots for slots, _ in shards):
            raise CallError(f"a shard of site {self.context.config.site} has no live agent")
        return Standing.of_all([standing for _, standing in shards])

    def _fetch(self, request: Any) -> list[Entry]:
        stretch, entries, undone = msgspec.convert(request, tuple[Position, set[Entry], set[Entry]])
        for origin, last in stretch.items():
            if self.context.backlog.last(origin) < last:
                self.context.mesh.fetch(origin)
        retried = []
        for term in self.terms.values():
            for refusal in (refusal for refusal in self._review(term) if refusal.entry in entries):
                # What is to be fetched after a rollback is the old value, which is still on its way.
                retry_now(term.merger.contests, refusal.history, afresh=refusal.entry in undone)
                retried.append(refusal.entry)
            term.wake()
        return retried

    def _undo(self, request: Any) -> list[Entry]:
        entries = msgspec.convert(request, set[Entry])
        undone: list[Entry] = []
        for term in self.terms.values():
            for history in refused_keys(term.merger.contests):
                lacked = {refusal.entry for refusal in refusals(history, self.context.config.site)}
                if lacked and lacked <= entries:
                    self._to_undo[term.master.shard].append(history)
                    undone += lacked
            term.wake()
        return undone
