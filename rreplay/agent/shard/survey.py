"""Asks every shard of this site, whichever agent tails it, about slots that are changing hands."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from rreplay.agent.context import Context, wall_us
from rreplay.agent.shard.tail import Tail
from rreplay.core.frames import Origin, Position, SlotRanges, shard_of
from rreplay.core.seals import Seal
from rreplay.core.sites.holdings import Holding, holdings_of
from rreplay.core.slots import ranges_of, slot_mask, slot_of, slots_in, slots_of, united
from rreplay.core.tailing.imports import is_arrival
from rreplay.link.calls import CallError
from rreplay.store.connection import Connection, RedisError
from rreplay.store.own_keys import find_own_keys
from rreplay.store.topology import own_layout

_CALL = "survey"
_ROUND_S = 1.5  # well within the lease, which is renewed between rounds
_RETRY_S = 0.05
_EARLY_FACT = "early"  # when the shard last released arrivals before their sources' DELs, and of which slots
_EARLY_US = 600_000_000


class Question(msgspec.Struct, frozen=True):
    asker: str
    slots: set[int] = set()
    keys: list[tuple[int, bytes]] = []
    adopting: bool = False  # also look for own keys that came with a slot
    replaced: bool = False  # the asker's own master has been


class Answer(msgspec.Struct, frozen=True):
    """As of a moment after the question."""

    shard: str
    settled: SlotRanges
    importing: SlotRanges
    offset: int
    safe_offset: int
    released: Position
    timestamp: int
    holdings: list[Holding]
    strays: list[Holding]
    pending: set[int]  # of the slots asked about, those with writes that are in no released frame
    moved_here: set[tuple[int, bytes]]  # of the keys asked about
    waits_for: set[str]
    facts: dict[str, str]


class Survey:
    def __init__(self, context: Context) -> None:
        self.tails: dict[str, Tail] = {}
        self.shards: set[str] = set()  # those that must answer
        self.waits_for: dict[str, set[str]] = {}
        self.early_arrivals: dict[str, set[tuple[int, bytes]]] = {}  # released before their source's DEL
        self._context = context
        context.mesh.serve(_CALL, self._serve)

    def note_retired(self, origin: Origin) -> None:
        """Tells the site that this shard's stream was read to its end."""
        self._context.mesh.announce(f"retired:{shard_of(origin)}", origin)

    def note_early(self, shard: str, tail: Tail, slots: set[int]) -> None:
        """The slots go into the seal that releases them, since the keys are lost with this agent."""
        keys = self.early_arrivals.setdefault(shard, set())
        keys.update((db, command[1]) for db, command in tail.capture.unreleased(slots) if is_arrival(command))
        early = wall_us(), ranges_of(slots | early_slots(tail.facts, wall_us()))
        tail.facts[_EARLY_FACT] = msgspec.json.encode(early).decode()

    def forget_early(self, shard: str, slots: set[int]) -> None:
        """Their sources have released their DELs."""
        keys = self.early_arrivals.get(shard, set())
        keys -= {key for key in keys if slot_of(key[1]) in slots}

    def left_by(self, stray: Seal) -> list[Holding]:
        """The holdings in an own key that came with a slot."""
        site, shard, _ = stray.origin.split("/")
        retired = self._context.mesh.announcements(f"retired:{site}/{shard}").get(site) == stray.origin
        unread = not (retired or shard in self.shards)
        return [replace(holding, unread=holding.unread or unread) for holding in holdings_of(stray)]

    async def ask(self, question: Question, tail: Tail) -> list[Answer]:
        """Waits until every shard has answered, and keeps the asker's lease meanwhile."""
        question = replace(question, replaced=bool(tail.successor))
        while True:
            if not tail.orphaned and (error := tail.replica.error or tail.shard.connection.error):
                raise error  # it could answer no other shard, and two such would wait for each other
            replies: list[Answer | None] = []
            with suppress(TimeoutError):
                async with asyncio.timeout(_ROUND_S), asyncio.TaskGroup() as tasks:
                    tasks.create_task(self._answer_all(question, replies))
                    for agent in self._context.mesh.agents(self._context.config.site):
                        if agent != self._context.agent_id:
                            tasks.create_task(self._ask_agent(agent, question, replies))
            answers = [reply for reply in replies if reply]
            if None not in replies and self.shards <= {question.asker, *(answer.shard for answer in answers)}:
                return answers
            await tail.keep_lease()
            await asyncio.sleep(_RETRY_S)

    async def _ask_agent(self, agent: str, question: Question, replies: list[Answer | None]) -> None:
        context, request = self._context, msgspec.msgpack.encode(question)
        with suppress(CallError):
            async with aclosing(context.mesh.call(context.config.site, _CALL, request, agent)) as call:
                async for reply in call:
                    replies += msgspec.msgpack.decode(reply, type=list[Answer | None])

    async def _serve(self, site: str, request: Any) -> AsyncGenerator[bytes, None]:
        if site == self._context.config.site:
            replies: list[Answer | None] = []
            await self._answer_all(msgspec.msgpack.decode(request, type=Question), replies)
            yield msgspec.msgpack.encode(replies)

    async def _answer_all(self, question: Question, replies: list[Answer | None]) -> None:
        """None stands for a shard that is tailed here and cannot answer just now."""

        async def answer(shard: str, tail: Tail) -> None:
            replies.append(None)
            if tail.successor and not (question.replaced or shard in self.waits_for):
                return  # only the next tail reads the new master's stream, and nothing keeps that one waiting
            with suppress(OSError, RedisError):
                replies.append(await self._answer(shard, tail, question))
                replies.remove(None)

        async with asyncio.TaskGroup() as tasks:
            for shard, tail in self.tails.items():
                if shard != question.asker:
                    tasks.create_task(answer(shard, tail))

    async def _answer(self, shard: str, tail: Tail, question: Question) -> Answer:
        capture, connection = tail.capture, tail.successor or tail.shard.connection
        settled: SlotRanges = ()
        importing: SlotRanges = ()
        present: set[tuple[int, bytes]] = set()
        strays: list[Holding] = []
        if tail.successor or not tail.orphaned:
            layout = await own_layout(connection)
            settled, importing = layout.settled, layout.importing
            present = await _present(connection, question.keys, united(settled, importing))
            if question.adopting and (not tail.newest_seal or layout.owned != tail.newest_seal.slots):
                keys = await find_own_keys(connection, layout.owned, set())
                seals = (seal for key, seal in keys.seals.items() if key != tail.shard.own_key)
                strays = [holding for seal in seals for holding in self.left_by(seal)]
            await tail.catch_up()
        arrived, written = set(self.early_arrivals.get(shard, ())), set[tuple[int, bytes]]()
        for db, command in capture.unreleased(set(slots_of([key for _, key in question.keys]))):
            (arrived if is_arrival(command) else written).add((db, command[1]))
        facts = (tail.newest_seal.facts if tail.newest_seal else {}) | tail.facts
        if early := early_slots(facts, wall_us()):
            written = {(db, key) for db, key in written if slot_of(key) not in early}
        # Where the stream was missed, a key that is here is safer taken for one that moved.
        moved_here = arrived.intersection(question.keys) | (present if tail.blind else present - written)
        return Answer(
            shard,
            settled,
            importing,
            capture.offset,
            capture.safe_offset,
            {capture.checkpoint.origin: capture.checkpoint.seq},
            capture.checkpoint.timestamp,
            holdings_of(tail.newest_seal) if tail.newest_seal else [],
            strays,
            capture.unreleased_slots() & question.slots,
            moved_here,
            self.waits_for.get(shard, set()),
            tail.facts,
        )


def early_slots(facts: dict[str, str], now_us: int) -> set[int]:
    at_us, slots = msgspec.json.decode(facts.get(_EARLY_FACT, "[0, []]"), type=tuple[int, SlotRanges])
    return set(slots_in(slots)) if now_us - at_us < _EARLY_US else set()


async def _present(
    connection: Connection, keys: list[tuple[int, bytes]], slots: SlotRanges
) -> set[tuple[int, bytes]]:
    mask, names = slot_mask(slots), [key for db, key in keys if db == 0]
    names = [key for key, slot in zip(names, slots_of(names), strict=True) if mask[slot]]
    replies = await connection.pipeline(
        [command for key in names for command in (("ASKING",), ("EXISTS", key))]
    )
    return {(0, key) for key, reply in zip(names, replies[1::2], strict=True) if reply == 1}
