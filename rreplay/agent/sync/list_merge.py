"""Joins a donor's lists to those that clients use during a refill. `repair/own_lists.py` has the rule."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from functools import partial

from rreplay import rdb
from rreplay.agent.shard.term import Term
from rreplay.agent.sync.refill import Refill
from rreplay.agent.sync.source import Source
from rreplay.backlog.index import BARS_MERGE
from rreplay.backlog.tables import KeyTable
from rreplay.core.frames import Frame, Position, Run
from rreplay.core.keys.lists import MARGIN
from rreplay.core.merging.batch import Batch
from rreplay.core.writes import Key
from rreplay.repair.losers import read_values
from rreplay.repair.own_lists import (
    OwnList,
    OwnLists,
    Pushes,
    Taken,
    elements_of,
    left_by,
    pushes_in,
    regular_pushes,
)

_CENSUS_DEPTH = 16 * MARGIN
_CENSUSES_PER_BATCH = 20
_MOST_LATE_LISTS = 200

Entry = tuple[bytes, bytes, int | None]
"""A key, the donor's body or nothing, and its deadline."""


def runs_between(term: Term, after: Position, until: Position) -> Iterable[Run | None]:
    """Of other origins' frames. None stands for a frame that is not here."""
    window = term.merger.window
    for origin in until.keys() - {term.tail.origin}:
        for seq in range(after.get(origin, 0) + 1, until[origin] + 1):
            frame = window.frame(origin, seq)
            yield from window.select(frame).runs if frame else [None]


class ListMerge:
    def __init__(
        self, term: Term, source: Source, refill: Refill, taken: Taken, copied_from: Position | None
    ) -> None:
        """`copied_from` is how far the lists go that earlier attempts copied."""
        self._term, self._source, self._refill, self._seq = term, source, refill, refill.since
        self._copied_from = copied_from
        self._late: Pushes | None = None  # between there and this image
        self._late_of: set[Key] | None = None  # where those were too many, the lists that were looked at
        self._own = OwnLists(source.header.position.get(term.tail.origin, 0), taken)
        self._disputed = set(self._in_scope(source.header.disputed))
        self._arrived: set[Key] = set()  # of the disputed
        self._absent = set(self._disputed)  # at the donor, so that the copy here lacks nothing either
        self._own.spoiled.update(source.header.unsettled)

    def _hear(self) -> None:
        merger, origin = self._term.merger, self._term.tail.origin
        while self._seq < merger.applied.get(origin, 0):
            self._seq += 1
            if frame := merger.window.frame(origin, self._seq):
                self._own.hear([frame])
            else:
                self._own.give_up()

    def replaced(self, db: int, keys: Collection[bytes]) -> None:
        """What clients pushed to these keys so far is not here any more."""
        self._hear()
        lists = self._own.lists
        self._absent.difference_update((db, key) for key in (keys if self._absent else ()))
        if spoiled := [(db, key) for key in (keys if lists else ()) if (db, key) in lists]:
            self._own.spoiled.update(spoiled)
            self._give_up_accounts()

    def _give_up_accounts(self) -> None:
        self._refill.accounted = False
        self._refill.update(self._term.tail.facts)

    async def put_back(self, db: int, keys: Collection[bytes], frames: list[Frame]) -> set[bytes]:
        """A copy ran over what these frames wrote to these keys. Returns the lists that have it again."""
        self._hear()
        left = left_by(frames)
        lists = {key for key in keys if (db, key) in left and self._own.get(db, key)}
        if pushes := [[b"rpush", key, *left[db, key]] for key in lists if left[db, key]]:
            batch = Batch()
            batch.frames.extend_run(db, pushes)
            await self._term.submit(lambda: batch)
        return lists

    def catch_up(self, after: Position, until: Position, batch: Batch) -> set[Key]:
        """For frames that the image lacks. Returns the lists that need only the pushes put in the batch."""
        self._hear()
        pushes = regular_pushes(runs_between(self._term, after, until))
        keys = sorted(
            set(self._in_scope(pushes)) - self._own.spoiled, key=lambda key: key not in self._own.lists
        )
        for db, key in (keys := keys[:_MOST_LATE_LISTS]):
            batch.frames.extend_run(db, pushes[db, key])
            _note_filled(batch, db, key, elements_of(pushes[db, key]))
        self._disputed.update(keys)
        self._arrived.update(keys)
        return set(keys)

    def _in_scope(self, keys: Iterable[Key]) -> list[Key]:
        return [key for key in keys if self._source.scope.select(key[0], [key[1:]])]

    def begin(self) -> None:
        """A list that is in use elsewhere is merged too, so that a later attempt knows what it has had."""
        self._hear()
        if self._own.given_up:
            return
        early = regular_pushes(self._source.header.early)
        for key in self._in_scope(early):  # their frame brings these again
            self._own.lists.setdefault(key, OwnList()).known.update(elements_of(early[key]))
        if self._copied_from is None:
            return
        runs = partial(runs_between, self._term, self._copied_from, self._source.header.position)
        self._late = pushes_in(runs())
        self._late_of = None if self._late else set(self._own.lists)
        self._late = self._late or pushes_in(runs(), self._late_of)
        by_list, irregular = self._late or Pushes({}, set())
        for key in self._in_scope(by_list.keys() - irregular):
            own, pushes = self._own.lists.setdefault(key, OwnList()), by_list[key]
            if pushes and not own.pushed:
                own.newest_first = pushes[-1][0].lower() == b"lpush"

    async def merge(
        self,
        db: int,
        entries: list[Entry],
        version: int,
        mine: KeyTable,
        is_huge: Callable[[int, bytes], bool],
    ) -> set[bytes]:
        """Returns the keys that are done. The caller replaces the others."""
        self._hear()
        if not (self._own.lists or self._disputed or self._own.spoiled):
            return set()
        lists = [entry for entry in entries if not entry[1] or rdb.body_type(entry[1], version) == "list"]
        copied = {(db, key) for key, body, _ in lists if body}
        self._arrived.update(self._disputed & copied)
        if not copied.isdisjoint(self._own.spoiled):
            self._give_up_accounts()  # the donor's copy may lack elements
        lists = [entry for entry in lists if self._own.get(db, entry[0]) and not is_huge(db, entry[0])]
        if not (keys := [key for key, _, _ in lists]):
            return set()
        before = {key: self._own.lists[db, key].so_far() for key in keys}
        here = {key: value for _, key, value, _ in await read_values(self._term.master.node, db, keys)}
        await self._term.submit()  # the frames now have every write that those values show
        self._hear()
        barred, batch, merged = _barred(mine, db, keys), Batch(), set()
        for key, body, deadline_ms in lists:
            own, payload = self._own.get(db, key), here.get(key)
            if not own or key in barred or (payload and rdb.payload_type(payload) != "list"):
                continue
            elements = rdb.list_elements(payload) if payload else []
            theirs = rdb.list_elements(rdb.payload_of(body, version)) if body else []
            commands, new = None, Counter[bytes]()
            if self._late and (self._late_of is None or (db, key) in self._late_of):
                new = elements_of(self._late.by_list.get((db, key), ())) - own.filled
                regular = (db, key) not in self._late.irregular
                commands = own.rejoining(key, theirs, elements, before[key], new, regular)
            if commands is None and own.explains(elements):
                commands = own.joining(key, theirs, deadline_ms)
            if commands is not None:
                batch.frames.add(db, *commands)
                _note_filled(batch, db, key, new)
                merged.add(key)
        await self._term.submit(lambda: batch)
        return merged

    async def finish(self, mine: KeyTable, wrong: list[KeyTable]) -> tuple[set[Key], set[Key]]:
        """The lists that a census now settles, and the disputed ones that must be fetched instead."""
        self._hear()
        own = self._own
        keys = set() if own.given_up else (own.lists.keys() | self._arrived | self._absent) - own.spoiled
        keys = {
            (db, key)
            for db, key in keys
            if self._source.scope.select(db, [(key,)])
            and not (_barred(mine, db, [key]) or any(table.find(db, [key]) for table in wrong))
        }
        notes = [(db, [b"@census", key, b"", b"%d" % _CENSUS_DEPTH]) for db, key in sorted(keys)]
        flushes = self._term.flushes
        for at in range(0, len(notes), _CENSUSES_PER_BATCH):
            await self._term.note(notes[at : at + _CENSUSES_PER_BATCH], flushes)
        return keys, self._disputed - keys


def _note_filled(batch: Batch, db: int, key: bytes, elements: Counter[bytes]) -> None:
    if elements:
        batch.notes.add(db, [b"@filled", key, *elements.elements()])


def _barred(mine: KeyTable, db: int, keys: list[bytes]) -> set[bytes]:
    return {key for key, (_, flags) in mine.find(db, keys).items() if flags & BARS_MERGE}
