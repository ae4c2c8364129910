"""Takes images of this agent's shards, tells which frames each covers, and serves them to other sites."""

import asyncio
import secrets
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from contextlib import ExitStack, aclosing, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

import msgspec

from rreplay.agent.context import Context, wall_us
from rreplay.agent.shard.resume import measure
from rreplay.agent.shard.term import Term
from rreplay.backlog.index import KeyIndex
from rreplay.backlog.tables import KeyTable
from rreplay.core.effects import EFFECTS, NO_KEY, Kind
from rreplay.core.frames import Command, Position, SlotRanges, covers, runs_of
from rreplay.core.sites.reports import Report
from rreplay.core.slots import shared_slots, without
from rreplay.core.writes import Key
from rreplay.link import Mesh
from rreplay.link.calls import CallError
from rreplay.rdb import RdbError
from rreplay.repair.image import Image
from rreplay.repair.merkle import Tree
from rreplay.repair.own_lists import is_only_astray
from rreplay.repair.pace import Pace, RateLimit
from rreplay.repair.parcels import Parcel, Parcels
from rreplay.repair.scope import Listed, Scope
from rreplay.repair.standing import COPYING, JOINING, MEMBERS, MERGING
from rreplay.store.connection import Node, RedisError
from rreplay.store.shard import key_counts
from rreplay.store.topology import own_layout

POLL_S = 0.02
_CATCH_UP_S = 10.0
_MENDS_S = 2.0
_KEPT_S = 600.0  # for a reader whose link broke
_MARKS = 64  # batches that may run between the fork and the news of it
_MOST_DISPUTED = 200
_QUEUEING = (b"lpush", b"rpush", b"@pop")
_REPEATABLE = (Kind.OVERWRITE, Kind.ASSIGN, Kind.SIGNAL, Kind.SNAPSHOT, Kind.CENSUS)


class Memory(msgspec.Struct):
    used: int
    of_keys: int
    limit: int  # 0 for none

    @classmethod
    def of(cls, info: dict[str, str]) -> "Memory":
        used, buffers = int(info["used_memory"]), int(info["mem_total_replication_buffers"])
        return cls(used, max(0, used - buffers - int(info["used_memory_startup"])), int(info["maxmemory"]))


class Header(msgspec.Struct):
    id: str
    size: int
    keys: int
    memory: Memory
    timestamp_us: int
    position: Position  # the image has all of these frames
    reach: Position  # and nothing of any frame after these
    unsettled: list[Key]  # the merge rule had yet to mend them
    disputed: list[Key] = []  # lists that lack nothing, but may be out of order or hold what was popped
    early: list[tuple[int, list[list[bytes]]]] = []  # pushes that are in the image, but beyond its position


class _Mark(NamedTuple):
    offset: int
    applied: Position
    unsettled: list[Key]
    astray: set[Key]  # of those, the lists that lack nothing


@dataclass
class Held:
    image: Image
    reader: tuple[str, str]  # its site, and what it reads for
    used_at: float = field(default_factory=time.monotonic)
    tree: Tree | None = None  # for verification, without the keys in flight
    in_flight: KeyTable | None = None
    parcels: Parcels | None = None  # begun while the image arrived
    written: KeyTable | None = None  # since the reader's position, if all of those keys are known

    def close(self) -> None:
        self.image.close()
        for table in (self.in_flight, self.written):
            if table is not None:
                table.close()


async def ask(mesh: Mesh, report: Report, name: str, **request: Any) -> AsyncGenerator[Any, None]:
    """Call the agent that tails the report's shard."""
    request["shard"] = report.shard
    async with aclosing(mesh.call(report.site, name, request, report.holder)) as replies:
        async for reply in replies:
            yield reply


async def ask_one(mesh: Mesh, report: Report, name: str, **request: Any) -> Any:
    return [reply async for reply in ask(mesh, report, name, **request)][-1]


def scope_of(request: Any) -> Scope:
    return msgspec.convert(request["scope"], Scope)


async def _require_slots(term: Term, slots: SlotRanges, reported: SlotRanges) -> None:
    """The keys of a slot that has begun to move may be in no shard's image. Of a slot that has come since
    the reader's plan, it would count the writes here as applied, yet take the keys from an older image."""
    if term.tail.shard.is_cluster:
        layout = await own_layout(term.tail.shard.connection)
        gained = layout.importing or without(layout.owned, reported)
        if gained or without(slots, shared_slots(layout.settled, term.master.slots)):
            raise ConnectionError("its slots are moving")


def _lists(term: Term) -> Iterator[tuple[Key, bool]]:
    """The unsettled ones, and whether each has every element that it should."""
    lists = (entry for entry in term.merger.contests.unsettled.items() if entry[1].is_list)
    return ((key, is_only_astray(history)) for key, history in islice(lists, _MOST_DISPUTED))


async def _fetch(held: Held, node: Node, on_fork: Callable[[int], None]) -> None:
    try:
        async with asyncio.TaskGroup() as tasks:
            if held.parcels:
                tasks.create_task(held.parcels.make_ahead())
            await held.image.fetch(node, on_fork)
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


class Images:
    def __init__(self, context: Context, terms: Mapping[str, Term], index: KeyIndex) -> None:
        self._context, self._terms, self._index = context, terms, index
        self._held: dict[str, Held] = {}
        self._forking = asyncio.Lock()  # shards may share a host, and each fork may double its memory
        self._limit = RateLimit()
        mesh = context.mesh
        mesh.serve("image.open", self._open)
        mesh.serve("image.contents", self._contents)
        mesh.serve("image.fingerprints", self._fingerprints)
        mesh.serve("image.resumable", self._resumable)
        mesh.serve("image.close", self._close)
        mesh.serve("index.between", self._between)

    def term(self, shard: str) -> Term:
        term = self._terms.get(shard)
        if term is None or term.phase not in MEMBERS:
            state = term.phase if term else "not being tailed"
            raise CallError(f"shard {shard} of site {self._context.config.site} is {state}")
        return term

    @contextmanager
    def reading(self, request: Any) -> Iterator[Held]:
        held = self._held.get(request["id"])
        if held is None:
            raise CallError(f"site {self._context.config.site} no longer has the image")
        held.used_at = float("inf")
        try:
            yield held
        except RdbError:
            self._held.pop(request["id"], held).close()
            raise
        finally:
            held.used_at = time.monotonic()

    def expire(self) -> None:
        """A shard that syncs reads its donors in turn, so the last image may wait for long."""
        mesh = self._context.mesh
        syncing = {r.site for r in mesh.reports().values() if r.phase in (COPYING, JOINING, MERGING)}
        for held in self._held.values():
            if held.reader[0] in syncing and mesh.reachable(held.reader[0]):
                held.used_at = max(held.used_at, time.monotonic())
        for name in [name for name, held in self._held.items() if time.monotonic() - held.used_at > _KEPT_S]:
            self._held.pop(name).close()

    async def take(self, term: Term) -> Image:
        async with self._forking:
            return await Image.take(term.master.node, self._context.config.data_dir)

    async def _open(self, site: str, request: Any) -> AsyncGenerator[Header, None]:
        shard, purpose = request["shard"], request["purpose"]
        reader, slots = (site, f"{purpose} {shard}"), msgspec.convert(request["slots"], SlotRanges)
        for name in [name for name, held in self._held.items() if held.reader == reader]:
            self._held.pop(name).close()
        # A site that waits for first contact may be looked at, but not copied.
        term = self._terms[shard] if request.get("unjoined") and shard in self._terms else self.term(shard)
        with suppress(TimeoutError):  # the reader sees from the position what is missing
            async with asyncio.timeout(_CATCH_UP_S):
                while not covers(term.merger.applied, self._context.backlog.retired.fold(request["after"])):
                    await asyncio.sleep(POLL_S)
        held = Held(Image(self._context.config.data_dir), reader)
        if "now_ms" in request:  # it will read all of its scope
            held.parcels = self._parcels(site, held, request | {"done": 0, "only_written": False})
        try:
            with ExitStack() as on_failure:
                on_failure.callback(held.close)
                async with self._forking:
                    header = await self._take_placed(term, held, request, slots)
                on_failure.pop_all()
        except (OSError, RedisError) as error:
            raise CallError(f"site {self._context.config.site} cannot take an image: {error!r}") from None
        held.used_at, self._held[header.id] = time.monotonic(), held
        yield header

    async def _take_placed(self, term: Term, held: Held, request: Any, slots: SlotRanges) -> Header:
        image = held.image
        capture, context, flushes, phase = term.tail.capture, self._context, term.flushes, term.phase
        marks: deque[_Mark] = deque(maxlen=_MARKS)
        forks: list[int] = []
        merges = request.get("merges_lists", False)

        def mark() -> None:
            end = capture.stretches[-1].end_offset if capture.stretches else capture.checkpoint.offset
            if not forks or end <= forks[0]:
                unsettled = term.merger.contests.unsettled
                astray = {key for key, lacks_nothing in _lists(term) if lacks_nothing} if merges else set()
                marks.append(_Mark(end, dict(term.merger.applied), list(unsettled), astray))

        with suppress(TimeoutError):  # a reader takes such a list whole, with the jobs that it has given out
            async with asyncio.timeout(_MENDS_S):
                while merges and not all(lacks_nothing for _, lacks_nothing in _lists(term)):
                    await asyncio.sleep(POLL_S)
        with ExitStack() as undo:
            term.after_batch.append(mark)
            undo.callback(term.after_batch.remove, mark)
            await term.submit()
            await _fetch(held, term.master.node, forks.append)
            await term.submit()
            await _require_slots(term, slots, msgspec.convert(request["reported"], SlotRanges))
            before = [mark for mark in marks if mark.offset <= image.offset]
            if not before or flushes != term.flushes or (phase in MEMBERS) != (term.phase in MEMBERS):
                raise ConnectionError("the shard changed while its image was taken")
            position, reach, partly = self._place(term, before[-1].applied, image.offset)
            _, _, unsettled, astray = before[-1]
            wrong = {key for key in unsettled if key not in astray}
            wrong.update(key for key, is_list in partly.items() if not (is_list and merges))
            straddles = merges and any(partly.values())
            early = await self._pushed_early(term, reach[term.tail.origin], image.offset) if straddles else []
            if request["copies"]:
                await term.snapshot(wrong)
            info = await term.tail.shard.connection.info("keyspace", "memory")
        keys = sum(key_counts(info).values())
        now_us, name = context.clock.now(wall_us()), secrets.token_hex(8)
        unsettled = list(wrong) if merges else unsettled
        disputed = list((astray | partly.keys()) - wrong)
        memory = Memory.of(info)
        return Header(name, image.size, keys, memory, now_us, position, reach, unsettled, disputed, early)

    async def _pushed_early(self, term: Term, seq: int, offset: int) -> list[tuple[int, list[Command]]]:
        """The pushes in that frame from before the fork, if Redis's backlog still tells."""
        frame = term.merger.window.frame(term.tail.origin, seq)
        half = frame and await measure(self._context, term.tail.shard, frame, offset)
        ran = half.commands(frame) if frame and half else ()
        return [(db, [command]) for db, command in ran if command[0].lower() in (b"lpush", b"rpush")]

    def _place(
        self, term: Term, applied: Position, offset: int
    ) -> tuple[Position, Position, dict[Key, bool]]:
        """The fork may fall inside a frame. A reader runs that one whole, which spoils the keys returned.

        Each comes with whether the frame only pushed to it and popped from it.
        """
        origin, position, reach, partly = term.tail.origin, dict(applied), dict(applied), dict[Key, bool]()
        for seq in range(applied.get(origin, 0) + 1, term.merger.applied.get(origin, 0) + 1):
            frame = term.merger.window.frame(origin, seq)
            if frame is None:
                raise ConnectionError("the ring overflowed while the image was taken")
            if frame.start_offset >= offset:
                break
            reach[origin] = seq
            if frame.end_offset <= offset:
                position[origin] = seq
                continue
            for db, commands in runs_of(frame):
                for name, key, *_ in commands:
                    if key != NO_KEY and EFFECTS[name].kind not in _REPEATABLE:
                        partly[db, key] = partly.get((db, key), True) and name.lower() in _QUEUEING
        return position, reach, partly

    def _refusal(self, site: str) -> str | None:
        context = self._context
        routed = {route.sites for table in context.rules.tables for route in table if site in route.sites}
        if not context.mesh.topology.leads_to(context.config.site, site):
            return f"no link carries data from site {context.config.site} to site {site}"
        if not all(context.mesh.may_send(site, targets) for targets in routed):
            return f"the path to site {site} crosses a site that must not carry its routed keys"
        return None

    def _parcels(self, site: str, held: Held, request: Any) -> Parcels:
        context, scope = self._context, scope_of(request)
        sieves: list[Scope | Listed] = [scope, Scope(scope.slots, context.rules, (site,))]
        if request["only_written"] and held.written is not None:
            sieves.append(Listed(held.written))
        return Parcels(held.image, sieves, request["now_ms"], request["done"], context.config.sync_rate)

    async def _contents(self, site: str, request: Any) -> AsyncGenerator[Parcel, None]:
        pace = Pace()
        with self.reading(request) as held:
            if refusal := self._refusal(site):
                self._held.pop(request["id"]).close()
                raise CallError(refusal)
            begun, held.parcels = held.parcels, None
            for parcel in begun or self._parcels(site, held, request):
                if parcel:
                    await self._limit.spend(len(parcel.body), self._context.config.sync_rate)
                    yield parcel
                await pace.rest()

    async def _fingerprints(self, site: str, request: Any) -> AsyncGenerator[Any, None]:
        pace = Pace()
        with self.reading(request) as held:
            for db, rows in held.image.fingerprints(scope_of(request), request["now_ms"]):
                if rows:
                    await self._limit.spend(
                        sum(len(key) + 10 for key, _ in rows), self._context.config.sync_rate
                    )
                    yield db, rows
                await pace.rest()

    async def _resumable(self, _: str, request: Any) -> AsyncGenerator[bool, None]:
        yield request["id"] in self._held

    async def _close(self, _: str, request: Any) -> AsyncGenerator[None, None]:
        if held := self._held.pop(request["id"], None):
            held.close()
        yield None

    async def _between(self, site: str, request: Any) -> AsyncGenerator[Any, None]:
        """Pages of rows, and last whether they were all."""
        after, until = map(self._context.backlog.retired.fold, (request["after"], request["until"]))
        scope, pace = scope_of(request), Pace()
        known, swept = self._index.knows(after, until), False
        with self.reading(request) as held:
            if held.written is not None:
                held.written.close()
            held.written = table = KeyTable(self._context.config.data_dir)
            for rows in self._index.between(after, until):
                if rows := scope.rows(rows):
                    swept = swept or rows[0][1] == NO_KEY
                    table.add(rows)
                    yield rows
                await pace.rest()
            known = known and self._index.knows(after, until)
            if swept or not known:
                table.close()
                held.written = None
        yield known
