"""Makes one shard's keys agree with one donor's image, key by key."""

import logging
from collections.abc import Callable
from contextlib import aclosing
from functools import partial

from rreplay import rdb
from rreplay.agent.context import Context, wall_us
from rreplay.agent.source import Progress, Source
from rreplay.agent.term import Term
from rreplay.backlog.conflicts import VERSION, Record, Side
from rreplay.backlog.index import EVERY_DATABASE, OVERWROTE, touches
from rreplay.backlog.tables import KeyTable
from rreplay.core.batch import Batch
from rreplay.core.effects import NO_KEY
from rreplay.core.frames import Command
from rreplay.repair import install
from rreplay.repair.image import fingerprint, fingerprints
from rreplay.repair.losers import Losers, read_values
from rreplay.repair.verdicts import Action, Terms, Touch, decide

_PIECES_PER_BATCH = 4
_TAKEN = (Action.TAKE, Action.YIELD)

log = logging.getLogger(__name__)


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
        self, context: Context, term: Term, source: Source, table: Callable[[], KeyTable], progress: Progress
    ) -> None:
        self.source, self.terms, self.reason = source, Terms(False, False), ""
        self.here = table()  # with fingerprints; a key leaves once the image has named it
        self.mine, self.theirs = table(), table()
        self.to_ship, self.raced, self.missing = table(), table(), table()
        self.renewed = table()  # to ship unless they have expired here, since the donor moved their deadline
        self.libraries: set[bytes] = set()
        self.own_seq = 0  # how far this shard's own frames are in `mine`
        self._context, self._term, self._progress = context, term, progress
        self._losers = Losers(context.config.data_dir)
        self._digest: rdb.Digest | None = None  # of the big key that is being put together
        self._pieces: list[list[Command]] = []

    async def run(self, now_ms: int) -> None:
        batch = Batch()
        async with aclosing(self.source.contents(now_ms, self._progress, self.terms.crosses_gap)) as contents:
            async for content in contents:
                if isinstance(content, rdb.Keys):
                    await self._copy_keys(content)
                elif isinstance(content, rdb.Piece):
                    await self._copy_piece(content)
                else:
                    batch.frames.add(0, command := install.function_command(content.code))
                    self.libraries.add(command[1])
        await self._term.submit(lambda: batch)

    def has_strays(self) -> bool:
        """Whether some key here is neither in the image nor explained by this shard's own frames."""
        self.hear_own_writes()
        return any(len(self.mine.find(db, keys)) < len(keys) for db, keys in self.here.pages())

    async def settle_rest(self) -> None:
        """The keys that the image lacks."""
        for db, keys in self.here.pages():
            taken = await self._settle(db, dict.fromkeys(keys), lambda _: None)
            await self._write(db, taken, partial(_deletes, taken))

    def hear_own_writes(self) -> list[tuple[int, bytes]]:
        merger, origin, heard = self._term.merger, self._term.tail.origin, []
        while self.own_seq < merger.applied.get(origin, 0):
            self.own_seq += 1
            if frame := merger.window.frame(origin, self.own_seq):
                self.mine.add(rows := self.source.scope.rows(touches(frame)))
                heard += [row[:2] for row in rows]
        return heard

    async def _settle(
        self, db: int, there: dict[bytes, int | None], payload: Callable[[bytes], tuple[bytes, int] | None]
    ) -> set[bytes]:
        """Of these keys, given with the donor's fingerprints, those to take. Losers are stored first."""
        self.hear_own_writes()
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
            self._losers.keep(self.reason, await read_values(self._term.master.node, db, yielded))
            record_loss(self._context, self.reason, db, yielded, site, donor)
        if overruled := by_action[Action.OVERRULE]:
            self._losers.keep(self.reason, [(db, key, *lost) for key in overruled if (lost := payload(key))])
            record_loss(self._context, self.reason, db, overruled, donor, site)
        self.to_ship.add([(db, key, 0, 0) for key in by_action[Action.SHIP]])
        self.missing.add([(db, key, 0, 0) for key in by_action[Action.FORGET]])
        return {key for action in _TAKEN for key in by_action[action]}

    async def _write(
        self, db: int, keys: set[bytes], commands: Callable[[set[bytes]], list[Command]]
    ) -> None:
        """`commands` is told which keys to leave alone, because a client has just overwritten them."""

        def build() -> Batch:
            batch = Batch()
            heard.update(key for other, key in self.hear_own_writes() if other == db and key in keys)
            spared = {key for key, touch in self.mine.find(db, list(heard)).items() if touch[1] & OVERWROTE}
            batch.frames.extend_run(db, commands(spared))
            return batch

        heard: set[bytes] = set()
        if keys:
            await self._term.submit(build)
            heard.update(key for other, key in self.hear_own_writes() if other == db and key in keys)
            self.raced.add([(db, key, 0, 0) for key in heard])
            self._progress.keys_copied += len(keys)

    async def _copy_keys(self, keys: rdb.Keys) -> None:
        names = {entry[0] for entries in (keys.strings, keys.bodies) for entry in entries}
        self.hear_own_writes()
        if self.terms.crosses_gap or self.terms.intact or self.here or self.mine:
            taken = await self._settle(keys.db, dict(fingerprints(keys)), partial(_payload, keys))
        else:
            taken = names
        dialect = self._term.tail.shard.dialect
        await self._write(
            keys.db, taken, lambda spared: install.key_commands(keys, dialect, names - taken | spared)
        )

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
            mine, theirs = touched(self.mine, db, [key]), touched(self.theirs, db, [key])
            lost = None
            if decide(self.terms, True, True, mine(key), theirs(key)) is Action.OVERRULE:
                lost = [
                    (v[2], piece.deadline_ms or -1)
                    for v in await read_values(self._term.master.node, db, [staging])
                ]
            taken = await self._settle(db, {key: value}, lambda _: lost[0] if lost else None)
            await self._write(
                db, taken, lambda spared: [] if spared else install.unveil_commands(piece, staging)
            )
        if piece.last or self._digest is None:
            await self._run(db, [[b"unlink", staging]])

    async def _run(self, db: int, commands: list[Command]) -> None:
        batch = Batch()
        batch.frames.extend_run(db, commands)
        await self._term.submit(lambda: batch)


def _deletes(keys: set[bytes], spared: set[bytes]) -> list[Command]:
    return [[b"unlink", key] for key in keys - spared]


def _payload(keys: rdb.Keys, key: bytes) -> tuple[bytes, int]:
    strings = ((rdb.string_body(value), deadline) for name, value, deadline in keys.strings if name == key)
    bodies = ((body, deadline) for name, body, deadline in keys.bodies if name == key)
    body, deadline = next(strings, None) or next(bodies)
    return rdb.payload_of(body, keys.rdb_version), deadline or -1
