"""One Cluster shard's part in moving slots.

Outgoing: a migration's DEL stays at this site, and writes at a slot's new owner follow those at the old one.
Incoming: Redis refuses a whole batch once one of its slots moves. When the layout has come to rest the
term ends, and the next one begins with the holdings rearranged.
"""

import asyncio
import logging
from collections.abc import Callable, Iterable
from functools import partial

from msgspec.structs import replace

from rreplay.agent.context import Context, wall_us
from rreplay.agent.shard import out_of_turn
from rreplay.agent.shard.diagnosis import BROKE_AT, GROUPS, RECOVERY, RESUME
from rreplay.agent.shard.survey import Answer, Question, Survey
from rreplay.agent.shard.tail import Tail
from rreplay.agent.shard.term import Term
from rreplay.core.frames import ALL_SLOTS, Position, SlotRanges, covers, shard_of, site_of
from rreplay.core.seals import Placing, Seal, Verdict
from rreplay.core.sites import holdings
from rreplay.core.sites.holdings import FLUSHED, Holding, holdings_of
from rreplay.core.slots import shared_slots, slot_mask, slots_in, without
from rreplay.core.tailing.departures import departures
from rreplay.core.tailing.stretches import Stretch
from rreplay.store.connection import Connection
from rreplay.store.own_keys import find_own_keys
from rreplay.store.shard import ARRANGED_FACT, LeaseLost
from rreplay.store.topology import Layout, own_layout

UNREAD = "unread"  # the fact that asks for a full sync once the slots have caught up
_EPOCH = "epoch"  # the master's in the Cluster, as of the DELs that have been judged

_POLL_S = 0.2
_TURN_S = 0.01
_STUCK_TURNS = 10  # by then the other shards have looked again at whom they wait for

log = logging.getLogger(__name__)


class Rearranged(Exception):
    """Ends a term, but not the lease."""


class Resharding:
    def __init__(self, context: Context, shard: str, survey: Survey) -> None:
        self.connection: Connection | None = None  # to the master of the moment, if the shard still has one
        self.limit: Position | None = None
        self._context, self._shard, self._survey = context, shard, survey
        self._site = context.config.site
        self._others: list[Holding] = []
        self._theirs: list[Holding] = []
        self._strays: dict[bytes, Seal] = {}
        self._owned: SlotRanges | None = None  # as of the last arrangement
        self._owned_epoch: int | None = None  # from a look around, until the next arrangement
        self._flushed_us = 0
        self._epoch_at = "", 0, 0  # under which origin the master's epoch was first read, and at which offset

    def _renamed(self, some: Iterable[Holding]) -> list[Holding]:
        backlog = self._context.backlog
        learned = [holding.renamed(backlog.renamed) for holding in some]
        return [holding.renamed(backlog.renamed) for holding in learned]  # a later one may have had news

    def rename(self) -> None:
        self._others = self._renamed(self._others)
        self.limit = self.limit and self._context.backlog.renamed(self.limit)

    async def _layout(self) -> Layout:
        return await own_layout(self.connection) if self.connection else Layout(())

    async def review(self, tail: Tail, stretch: Stretch, verdicts: bytes) -> bytes:
        """Corrects the verdicts for migrations, and places the stretch."""
        if stretch.unjudged:
            verdicts = await self._without_migrations(tail, stretch, verdicts)
        if stretch.foreign:
            answers = await self._await_turn(tail, stretch.foreign)
            if not stretch.recorded:
                stretch.placing = self._placing(stretch, answers)
        return verdicts

    async def _without_migrations(self, tail: Tail, stretch: Stretch, verdicts: bytes) -> bytes:
        layout, capture = await self._layout(), tail.capture
        # A slot may have gone and come back without its keys, which leaves no other sign here.
        returned = tail.facts.get(_EPOCH, str(layout.epoch)) != str(layout.epoch) and bool(layout.owned)
        quiet = capture.chunker.imports is not None and not capture.chunker.imports.has_arrivals
        if quiet and not (returned or stretch.foreign or without(stretch.seal.slots, layout.settled)):
            return verdicts
        await tail.catch_up()
        if stretch.recorded:
            return verdicts  # another agent has judged it meanwhile, so it may have been released
        suspect = shared_slots(stretch.seal.slots, ALL_SLOTS if returned else layout.importing)
        local, doubtful = departures(capture, stretch, layout.settled, suspect)
        if doubtful:
            answers = await self._survey.ask(Question(self._shard, keys=list(doubtful)), tail)
            if suspect:  # a key that has left since then answers for a later DEL
                await tail.catch_up()
                if stretch.recorded:
                    return verdicts
                _, doubtful = departures(capture, stretch, layout.settled, suspect)
            local += (doubtful[key] for answer in answers for key in answer.moved_here if key in doubtful)
        if returned:
            self._note_epoch(tail, stretch, layout.epoch)
        result = bytearray(verdicts)
        for index in local:
            result[index] = Verdict.LOCAL
        return bytes(result)

    def _note_epoch(self, tail: Tail, judged: Stretch, epoch: int) -> None:
        """Once every DEL from before that epoch has been judged."""
        if self._epoch_at[:2] != (tail.origin, epoch):
            self._epoch_at = tail.origin, epoch, tail.capture.offset
        if judged.end_offset >= self._epoch_at[2]:
            tail.facts[_EPOCH] = str(epoch)

    async def _await_turn(self, tail: Tail, slots: set[int], adopting: bool = False) -> list[Answer]:
        """Until the shards that had these slots before have released what was written to them there."""
        survey, due, stuck = self._survey, dict[str, int](), 0
        try:
            while True:
                settled = (await self._layout()).settled
                answers = await survey.ask(Question(self._shard, slots, adopting=adopting), tail)
                blockers = {answer.shard for answer in answers if _blocks(answer, settled, due)}
                if not blockers:
                    survey.forget_early(self._shard, slots)
                    return answers
                if not adopting:
                    survey.waits_for[self._shard] = blockers
                    stuck += self._must_go_first(blockers, answers)
                    if stuck > _STUCK_TURNS:
                        survey.note_early(self._shard, tail, slots)
                        out_of_turn.note(self._context, tail.facts, slots)
                        return answers
                await tail.keep_lease()
                await asyncio.sleep(_TURN_S)
        finally:
            if not adopting:
                survey.waits_for.pop(self._shard, None)

    def _must_go_first(self, blockers: set[str], answers: list[Answer]) -> bool:
        """Slots that moved both ways within one stretch leave shards waiting for each other."""
        reached = set(blockers)
        # A shard answers twice while two agents contend for its lease.
        while more := set[str]().union(*(a.waits_for for a in answers if a.shard in reached)) - reached:
            reached |= more
        return self._shard == min(reached)

    def _placing(self, stretch: Stretch, answers: list[Answer]) -> Placing:
        seal, clock = stretch.seal, self._context.clock
        records = [*holdings_of(seal), *(holding for answer in answers for holding in answer.holdings)]
        groups = holdings.resolve(stretch.foreign, self._renamed(records), self._site)
        reached, before = [group.applied for group in groups], self._context.backlog.renamed(seal.seen)
        if seal.slots or not reached:
            reached.append(holdings.remote(before, self._site))
        local = {origin: seq for origin, seq in before.items() if site_of(origin) == self._site}
        released = (answer.released for answer in answers)
        seen = holdings.furthest([holdings.nearest(reached), local, self._other_shards(), *released])
        for answer in answers:
            clock.pass_own(answer.timestamp)
        return Placing(seen, clock.now(wall_us()))

    def _other_shards(self) -> Position:
        """As far as the rings go. They outlive a shard that is gone."""
        backlog, own = self._context.backlog, f"{self._site}/{self._shard}"
        return {
            o: backlog.last(o) for o in backlog.origins() if site_of(o) == self._site and shard_of(o) != own
        }

    async def after_break(self, tail: Tail, seal: Seal, holding: Holding) -> Holding:
        """Slots may have come and gone in the missed stream. Recovery must take neither for writes."""
        layout = await self._layout()
        kept = shared_slots(seal.slots, layout.settled)
        left = [replace(holding, slots=without(seal.slots, kept)), *holdings.in_facts(seal.facts)]
        tail.facts[holdings.FACT] = holdings.as_fact([replace(h, unread=True) for h in left if h.slots])
        if layout.importing or layout.owned != kept:
            tail.facts[UNREAD] = "1"
        return replace(holding, slots=kept)

    def resume(self, facts: dict[str, str], slots: SlotRanges) -> None:
        """With a new lease. Stored holdings wait for a survey, since they may have changed hands."""
        self._others, self._owned_epoch = holdings.in_facts(facts), None
        self._owned, self.limit = (None, {}) if self._others or not slots else (slots, None)

    async def watch(self, term: Term, announced: Callable[[], SlotRanges]) -> None:
        """For the life of a term, which it ends. `announced` is what the Cluster says that the shard owns."""
        tail, shard, previous = term.tail, term.tail.shard, None
        term.after_batch.append(partial(self._note_flush, term))
        self._note_flush(term)
        await out_of_turn.make_good(self._context, term)
        if not tail.facts.keys() >= {_EPOCH, ARRANGED_FACT}:
            epoch = str((await self._layout()).epoch)
            tail.facts |= {name: epoch for name in (_EPOCH, ARRANGED_FACT) if name not in tail.facts}
            tail.request_seal()
        if self._strays:
            await shard.connection.pipeline([("DEL", key) for key in self._strays])
            self._strays = {}
        while True:
            await asyncio.sleep(_POLL_S)
            if self._owned is not None and self.limit is not None and covers(term.merger.applied, self.limit):
                break
            moving = self._others or shard.disturbed or announced() != term.master.slots
            if not (moving or FLUSHED in tail.facts):
                continue
            layout, before = await self._layout(), previous
            if shard.homeless and layout.settled:
                raise LeaseLost("its own key has moved with a slot")
            if (previous := layout) != before or shard.homeless:
                continue
            if layout.settled != self._owned or str(layout.epoch) != tail.facts[ARRANGED_FACT]:
                await self._look_around(term, layout)
                break
            if self._others and self.limit is None:
                await self._drop_adopted(tail)
            if not (layout.importing or self.limit is not None):
                tail.facts.pop(FLUSHED, None)
            shard.disturbed = False
        tail.interrupt(Rearranged())

    def _note_flush(self, term: Term) -> None:
        """A moving slot has keys at two masters, so only a full sync can tell which of them a flush took."""
        tail, own = term.tail, shard_of(term.tail.origin)
        stamps = (sweep.stamp for sweep in term.merger.window.sweeps if shard_of(sweep.stamp.origin) == own)
        if (latest := max((stamp.timestamp for stamp in stamps), default=0)) > self._flushed_us:
            self._flushed_us, tail.facts[FLUSHED] = latest, "1"
            self._others = [replace(holding, unread=True) for holding in self._others]
            tail.facts[holdings.FACT] = holdings.as_fact(self._others)
            tail.request_seal()

    async def _look_around(self, term: Term, layout: Layout) -> None:
        tail, backlog = term.tail, self._context.backlog
        gained = set(slots_in(without(layout.settled, term.master.slots)))
        answers = await self._await_turn(tail, gained, adopting=True)
        released = holdings.furthest(answer.released for answer in answers)
        while any(backlog.last(origin) < seq for origin, seq in released.items()):
            await asyncio.sleep(_TURN_S)
        found = await find_own_keys(tail.shard.connection, layout.settled, set())
        self._strays = {key: seal for key, seal in found.seals.items() if key != tail.shard.own_key}
        self._theirs = [holding for answer in answers for holding in (*answer.holdings, *answer.strays)]
        self._owned, self._owned_epoch = layout.settled, layout.epoch
        for answer in answers:
            if GROUPS in answer.facts:  # an added shard belongs to the same sites as the others
                tail.facts.setdefault(GROUPS, answer.facts[GROUPS])

    async def _drop_adopted(self, tail: Tail) -> None:
        adopted = [
            Holding(shared_slots(holding.slots, answer.settled), holding.applied, holding.floor)
            for answer in await self._survey.ask(Question(self._shard), tail)
            for holding in answer.holdings
        ]
        adopted = self._renamed(adopted)
        self._others = holdings.still_needed(self._renamed(self._others), adopted, self._site)
        tail.facts[holdings.FACT] = holdings.as_fact(self._others)
        if not self._others:
            tail.request_seal()

    def rearrange(self, term: Term) -> Holding:
        """Once the term has ended: the holding that the next one applies frames to."""
        assert self._owned is not None
        merger, facts = term.merger, term.tail.facts
        unread = bool(facts.pop(FLUSHED, None)) or facts.get(RECOVERY) == RESUME
        mine = [Holding(term.master.slots, merger.applied, merger.restart_floor, unread), *self._others]
        mine += [holding for seal in self._strays.values() for holding in self._survey.left_by(seal)]
        theirs = self._renamed([*mine, *self._theirs])[len(mine) :]
        mine = self._renamed(mine)
        active, self._others, self.limit = holdings.arrange(mine, theirs, self._owned, self._site)
        if self._owned_epoch is not None:
            facts[ARRANGED_FACT] = str(self._owned_epoch)
        self._theirs, self._owned_epoch = [], None
        facts[holdings.FACT] = holdings.as_fact(self._others)
        if active.unread:
            facts[UNREAD] = "1"
        if active.slots and self.limit is None and facts.pop(UNREAD, "") and RECOVERY not in facts:
            facts |= {RECOVERY: RESUME, BROKE_AT: str(self._context.clock.now(wall_us()))}
        local = {origin: seq for origin, seq in mine[0].applied.items() if site_of(origin) == self._site}
        local |= self._other_shards()  # their writes came here with the keys
        log.info("shard %s now has %d slots", self._shard, len(slots_in(self._owned)))
        return Holding(active.slots, active.applied | local, active.floor)


def _blocks(answer: Answer, settled_here: SlotRanges, due: dict[str, int]) -> bool:
    if shared_slots(answer.settled, settled_here):
        return True  # it has yet to hear that it lost them, and will then delete its copies
    settled, importing = slot_mask(answer.settled), slot_mask(answer.importing)
    named = slot_mask(answer.holdings[0].slots if answer.holdings else ())  # so it has been there and back
    left = any(named[slot] or not (settled[slot] or importing[slot]) for slot in answer.pending)
    return left and answer.safe_offset < due.setdefault(answer.shard, answer.offset)
