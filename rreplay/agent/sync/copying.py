"""Makes one shard's keys agree with one donor's image, key by key."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Container, Iterable
from contextlib import aclosing, asynccontextmanager
from functools import partial
from operator import itemgetter
from typing import NamedTuple

from rreplay import rdb
from rreplay.agent.context import Context, wall_us
from rreplay.agent.shard.term import Term
from rreplay.agent.sync.list_merge import Entry, ListMerge
from rreplay.agent.sync.source import Progress, Source
from rreplay.backlog.conflicts import VERSION, Record, Side
from rreplay.backlog.index import EVERY_DATABASE, RENEWED, touches
from rreplay.backlog.tables import KeyTable, Row
from rreplay.core.effects import NO_KEY
from rreplay.core.frames import Command, Frame, Run, runs_of
from rreplay.core.merging.batch import Batch
from rreplay.core.merging.merger import BATCH_COMMANDS
from rreplay.repair import install
from rreplay.repair.image import fingerprint, fingerprints
from rreplay.repair.large import LargeKeys
from rreplay.repair.losers import Losers, read_values
from rreplay.repair.verdicts import WHOLE, Action, Terms, Touch, decide

_PIECES_PER_BATCH = 4
_TAKEN = (Action.TAKE, Action.YIELD)

_key = itemgetter(0)

log = logging.getLogger(__name__)


class _InFlight(NamedTuple):
    done: asyncio.Future[None]
    landed: Callable[[], Awaitable[None]]


def touched(table: KeyTable, db: int, keys: list[bytes]) -> Callable[[bytes], Touch]:
    """A flush counts as a write to every key."""
    found = table.find(db, keys)
    sweeps = [*table.find(db, [NO_KEY]).values(), *table.find(EVERY_DATABASE, [NO_KEY]).values()]
    return (lambda key: max([*sweeps, found.get(key, (0, 0))])) if sweeps else found.get


def record_loss(context: Context, reason: str, db: int, keys: list[bytes], loser: str, winner: str) -> None:
    now_us = wall_us()
    sides = Side(loser, now_us, "value"), Side(winner, now_us, "value")
    context.conflicts.write([Record(VERSION, reason, db, key, *sides) for key in keys])


class Copy:
    """The caller fills `here`, `mine` and `theirs`, and afterwards acts on the other tables."""

    def __init__(
        self,
        context: Context,
        term: Term,
        source: Source,
        table: Callable[[], KeyTable],
        progress: Progress,
        large: LargeKeys,
    ) -> None:
        self.source, self.terms, self.reason = source, Terms(False, False), ""
        self.here = table()  # with fingerprints; a key leaves once the image has named it
        self.mine, self.theirs = table(), table()
        self.rivals, self.knows_rivals = table(), False  # what the donor got since Redis here was lost
        self.to_ship, self.raced, self.missing = table(), table(), table()
        self.renewed = table()  # to ship unless they have expired here, since the donor moved their deadline
        self.libraries: set[bytes] = set()
        self.large = large
        self.lists: ListMerge | None = None
        self.own_seq = 0  # how far this shard's own frames are in `mine`
        self._context, self._term, self._progress = context, term, progress
        self._losers = Losers(context.config.data_dir)
        self._digest: rdb.Digest | None = None  # of the big key that is being put together
        self._pieces: list[list[Command]] = []
        self._in_flight: _InFlight | None = None

    async def run(self, now_ms: int) -> None:
        batch, contents = Batch(), self.source.contents(now_ms, self._progress, self.terms.crosses_gap)
        async with aclosing(contents), self._writing():
            async for content in contents:
                if isinstance(content, rdb.Keys):
                    await self._copy_keys(content)
                elif isinstance(content, rdb.Piece):
                    await self._copy_piece(content)
                else:
                    batch.frames.add(0, command := install.function_command(content.code))
                    self.libraries.add(command[1])
        await self._submit(batch)

    def has_strays(self) -> bool:
        """Whether some key here is neither in the image nor explained by this shard's own frames."""
        self.hear_own_writes()
        return any(len(self.mine.find(db, keys)) < len(keys) for db, keys in self.here.pages())

    async def settle_rest(self) -> None:
        """The keys that the image lacks."""
        async with self._writing():
            for db, keys in self.here.pages():
                merged = await self._merge_lists(db, [(key, b"", None) for key in keys], 0)
                since, rest = self.hear_own_writes(), [key for key in keys if key not in merged]
                self._replacing(db, rest)
                taken = await self._settle(db, dict.fromkeys(rest), lambda _: None)
                await self._write(db, taken, since, partial(_deletes, db, taken))

    def hear_own_writes(self) -> int:
        """Returns how far `mine` now reaches."""
        self.mine.add(self._own_writes(self.own_seq))
        self.own_seq = max(self.own_seq, self._term.merger.applied.get(self._term.tail.origin, 0))
        return self.own_seq

    async def prolong(self, runs: Iterable[Run | None], only: Container[bytes] | None = None) -> None:
        """For writes that count as applied, though the copy here lacks them until it is fetched again.

        If it expired meanwhile, the notice would claim to have seen them, and so end the key at every site.
        """
        await self._run_some(
            runs, lambda _, run: install.prolonging(c for c in run if not only or c[1] in only)
        )

    async def run_sets(self, runs: Iterable[Run | None]) -> None:
        """Likewise, or a client could replace a value that it was never shown, and no log would tell."""

        def sets(db: int, commands: list[Command]) -> list[Command]:
            own = self.mine.find(db, [command[1] for command in commands])
            return [command for command in commands if command[0].lower() == b"set" and command[1] not in own]

        await self._run_some(runs, sets)

    async def _run_some(
        self, runs: Iterable[Run | None], choose: Callable[[int, list[Command]], list[Command]]
    ) -> None:
        batch, size = Batch(), 0
        for db, commands in filter(None, runs):
            in_scope = self.source.scope.select(db, [(command[1], command) for command in commands])
            if chosen := choose(db, [command for _, command in in_scope]):
                batch.frames.extend_run(db, chosen)
            if (size := size + len(commands)) > BATCH_COMMANDS:
                await self._submit(batch)
                batch, size = Batch(), 0
        if batch:
            await self._submit(batch)

    async def _submit(self, batch: Batch) -> None:
        await self._term.submit(lambda: batch)

    def _own_frames(self, after_seq: int, last: int | None = None) -> list[Frame]:
        merger, origin = self._term.merger, self._term.tail.origin
        seqs = range(after_seq + 1, (merger.applied.get(origin, 0) if last is None else last) + 1)
        return list(filter(None, (merger.window.frame(origin, seq) for seq in seqs)))

    def _own_writes(self, after_seq: int, last: int | None = None) -> list[Row]:
        frames = self._own_frames(after_seq, last)
        return [row for frame in frames for row in self.source.scope.rows(touches(frame))]

    async def _settle(
        self, db: int, there: dict[bytes, int | None], payload: Callable[[bytes], tuple[bytes, int] | None]
    ) -> set[bytes]:
        """Of these keys, given with the donor's fingerprints, those to take. Losers are stored first."""
        keys = list(there)
        here = self.here.find(db, keys)
        self.here.remove(db, here)
        mine, theirs = touched(self.mine, db, keys), touched(self.theirs, db, keys)
        by_action: dict[Action, list[bytes]] = {action: [] for action in Action}
        for key, value in there.items():
            if key not in here or here[key][0] != value:
                by_action[decide(self.terms, key in here, value is not None, mine(key), theirs(key))].append(
                    key
                )
        site, donor = self._context.config.site, self.source.report.site
        if yielded := by_action[Action.YIELD]:
            await self.keep_losers(db, yielded)
        if overruled := by_action[Action.OVERRULE]:
            self._losers.keep(self.reason, [(db, key, *lost) for key in overruled if (lost := payload(key))])
            record_loss(self._context, self.reason, db, overruled, donor, site)
        self.to_ship.add([(db, key, 0, 0) for key in by_action[Action.SHIP]])
        self.missing.add([(db, key, 0, 0) for key in by_action[Action.FORGET]])
        return {key for action in _TAKEN for key in by_action[action]}

    async def keep_losers(self, db: int, keys: list[bytes]) -> None:
        """A huge one is read from this shard's image. Later writes to it are in frames."""
        large, keep_huge = self.large, self._losers.keep_huge
        for some in large.batches(db, [key for key in keys if not large.is_huge(db, key)]):
            self._losers.keep(self.reason, await read_values(self._term.master.node, db, some))
        for key in keys:
            if large.image and (huge := large.huge.get((db, key))):
                payload = large.image.payload(huge[0])
                await asyncio.to_thread(keep_huge, self.reason, db, key, huge[1] or -1, *payload)
        if keys:
            record_loss(
                self._context, self.reason, db, keys, self._context.config.site, self.source.report.site
            )

    async def _merge_lists(self, db: int, entries: list[Entry], version: int) -> set[bytes]:
        if not self.lists:
            return set()
        self.hear_own_writes()
        merged: set[bytes] = set()
        # A client may begin to use another of them meanwhile.
        while more := await self.lists.merge(db, entries, version, self.mine, self.large.is_huge):
            merged |= more
            entries = [entry for entry in entries if entry[0] not in more]
            self.hear_own_writes()
        self.here.remove(db, merged)
        self._progress.keys_copied += len(merged)
        return merged

    def _replacing(self, db: int, keys: Collection[bytes]) -> None:
        if self.lists:
            self.lists.replaced(db, keys)

    @asynccontextmanager
    async def _writing(self) -> AsyncIterator[None]:
        try:
            yield
            await self._land()
        finally:
            if self._in_flight and not (done := self._in_flight.done).cancel() and not done.cancelled():
                done.exception()  # the term has ended, which the caller is being told already

    async def _write(
        self, db: int, keys: set[bytes], since: int, build: Callable[[set[bytes]], Batch]
    ) -> None:
        """Starts a batch, and returns while Redis runs it. The keys were chosen as of own frame `since`.

        `build` is told which keys to leave alone, because a client has overwritten them since.
        """

        def written(last: int | None = None) -> list[bytes]:
            return [key for other, key, _, _ in self._own_writes(since, last) if other == db and key in keys]

        def current() -> Batch:
            self.hear_own_writes()
            changed = written()
            spared = {key for key, touch in self.mine.find(db, changed).items() if touch[1] & WHOLE}
            batch = build(spared) if changed else ready
            batch.on_sent = sent.set
            return batch

        def note_end(_: object) -> None:
            ran_after.append(self._term.merger.applied.get(self._term.tail.origin, 0))
            sent.set()

        async def landed() -> None:
            if raced := set(written()):
                await self.prolong(
                    (run for frame in self._own_frames(since) for run in runs_of(frame)), raced
                )
            if self.lists and raced:
                last = ran_after[0] if ran_after else None
                overrun = set(written(last))
                frames = self._own_frames(since, last)
                raced = overrun - await self.lists.put_back(db, overrun, frames)
            self.raced.add([(db, key, 0, 0) for key in raced])
            self._progress.keys_copied += len(keys)

        if keys:
            ready, sent, ran_after = build(set()), asyncio.Event(), list[int]()
            await self._land()
            self._in_flight = _InFlight(self._term.enqueue(current), landed)
            self._in_flight.done.add_done_callback(note_end)
            await sent.wait()

    async def _land(self) -> None:
        if in_flight := self._in_flight:
            self._in_flight = None
            await in_flight.done
            await in_flight.landed()

    async def _copy_keys(self, keys: rdb.Keys) -> None:
        keys = install.without(keys, await self._merge_lists(keys.db, keys.bodies, keys.rdb_version))
        since, shard = self.hear_own_writes(), self._term.tail.shard
        taken = names = {*map(_key, keys.strings), *map(_key, keys.bodies)}
        self._replacing(keys.db, names)
        if self.terms.crosses_gap or self.terms.intact or self.here or self.mine:
            there: dict[bytes, int | None] = dict.fromkeys(names, 0)
            there.update(fingerprints(keys) if self.here else ())
            taken = await self._settle(keys.db, there, partial(_payload, keys))
            keys = install.without(keys, names - taken)

        def build(spared: set[bytes]) -> Batch:
            chosen = install.lasting(install.without(keys, spared), self._renewed(keys.db, taken))
            batch = install.key_batch(chosen, shard.dialect, shard.is_cluster)
            # Overwriting would free a huge value in the foreground.
            for db, key in self.large.huge:
                if db == keys.db and key in taken and key not in spared:
                    batch.mends.add(db, [b"unlink", key])
            return batch

        await self._write(keys.db, taken, since, build)

    def _renewed(self, db: int, keys: set[bytes]) -> set[bytes]:
        """The donor's deadline could end these before they are fetched again, and so at every site."""
        found = self.mine.find(db, list(keys)) if self.mine and not self.terms.final else {}
        renewed = {key for key, (_, flags) in found.items() if flags & RENEWED}
        self.raced.add([(db, key, 0, 0) for key in renewed])
        return renewed

    async def _copy_piece(self, piece: rdb.Piece) -> None:
        shard, db, key = self._term.tail.shard, piece.db, piece.key
        staging = install.staging_key(key, shard.is_cluster)
        if piece.first:
            self._digest, self._pieces = rdb.Digest(piece.type_name), []
        if self._digest is None:
            return
        try:
            self._pieces.append(install.piece_commands(piece, staging, shard.dialect))
        except rdb.RdbError as error:
            log.error("cannot copy %s", error)
            now = Side(self.source.report.site, wall_us(), "value")
            self._context.conflicts.write([Record(VERSION, "refused", db, key, now, error=error.cause)])
            self.here.remove(db, [key])
            self._digest = None
        else:
            self._digest.add(piece.part)
            if piece.last or len(self._pieces) == _PIECES_PER_BATCH:
                commands, self._pieces = [command for some in self._pieces for command in some], []
                await self._run(db, commands)
        if self._digest and piece.last:
            value = fingerprint(db, key, self._digest.digest(), piece.deadline_ms)
            since = self.hear_own_writes()
            self._replacing(db, [key])
            mine, theirs = touched(self.mine, db, [key]), touched(self.theirs, db, [key])
            lost = None
            if decide(self.terms, True, True, mine(key), theirs(key)) is Action.OVERRULE:
                lost = [
                    (v[2], piece.deadline_ms or -1)
                    for v in await read_values(self._term.master.node, db, [staging])
                ]
            taken = await self._settle(db, {key: value}, lambda _: lost[0] if lost else None)
            piece.deadline_ms = None if self._renewed(db, taken) else piece.deadline_ms
            await self._write(
                db,
                taken,
                since,
                lambda spared: _batch(db, [] if spared else install.unveil_commands(piece, staging)),
            )
        if piece.last or self._digest is None:
            await self._run(db, [[b"unlink", staging]])

    async def _run(self, db: int, commands: list[Command]) -> None:
        await self._land()
        await self._term.submit(partial(_batch, db, commands))


def _batch(db: int, commands: list[Command]) -> Batch:
    batch = Batch()
    batch.frames.extend_run(db, commands)
    return batch


def _deletes(db: int, keys: set[bytes], spared: set[bytes]) -> Batch:
    return _batch(db, [[b"unlink", key] for key in keys - spared])


def _payload(keys: rdb.Keys, key: bytes) -> tuple[bytes, int]:
    strings = ((rdb.string_body(value), deadline) for name, value, deadline in keys.strings if name == key)
    bodies = ((body, deadline) for name, body, deadline in keys.bodies if name == key)
    body, deadline = next(strings, None) or next(bodies)
    return rdb.payload_of(body, keys.rdb_version), deadline or -1
