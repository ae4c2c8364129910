"""Joins a donor's lists to those that clients use during a refill. `repair/own_lists.py` has the rule."""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from itertools import takewhile

from rreplay import rdb
from rreplay.agent.source import Source
from rreplay.agent.term import Term
from rreplay.backlog import Backlog
from rreplay.backlog.index import BARS_MERGE
from rreplay.backlog.tables import KeyTable
from rreplay.core.batch import Batch
from rreplay.core.frames import Origin
from rreplay.core.lists import MARGIN
from rreplay.core.writes import Key
from rreplay.repair.losers import read_values
from rreplay.repair.own_lists import OwnLists, Taken, taken_in

_CENSUS_DEPTH = 16 * MARGIN
_CENSUSES_PER_BATCH = 20

Entry = tuple[bytes, bytes, int | None]
"""A key, the donor's body or nothing, and its deadline."""


class Refill:
    """What an agent remembers of one shard's refill. It outlasts a Redis that is lost again meanwhile."""

    def __init__(self) -> None:
        self.since = 0  # Redis has lost none of the writes after this frame of the present origin
        self._origin: Origin = ""
        self._flushes = 0
        self._began_empty: dict[Origin, int | None] = {}  # with the last frame before any key was copied

    def begin(self, term: Term) -> None:
        tail = term.tail
        fresh = tail.origin != self._origin and tail.start.history != "unbroken" and not tail.start.has_data
        self._origin, self._flushes = tail.origin, 0
        self.since = 0 if fresh else term.merger.applied.get(tail.origin, 0)
        if fresh:
            self._began_empty[tail.origin] = None

    async def note_flushes(self, term: Term) -> None:
        if (flushes := term.flushes) != self._flushes:
            self.forget_if_flushed(term)
            await term.submit()
            self.since, self._flushes = term.merger.applied.get(self._origin, 0), flushes

    def forget_if_flushed(self, term: Term) -> None:
        if term.flushes:
            self._began_empty.pop(self._origin, None)

    def copying_begins(self, term: Term) -> None:
        if self._began_empty.get(self._origin, 0) is None:
            self._began_empty[self._origin] = term.merger.applied.get(self._origin, 0)

    def taken(self, backlog: Backlog) -> Taken:
        """What clients popped in the refills that were cut short."""
        taken: Taken = {}
        for origin, last in self._began_empty.items():
            seqs = range(1, 1 + (backlog.last(origin) if last is None else last))
            frames = takewhile(
                bool, map(partial(backlog.get, origin), seqs if origin != self._origin else ())
            )
            for key, elements in taken_in(filter(None, frames)).items():
                taken.setdefault(key, Counter()).update(elements)
        return taken

    def end(self) -> None:
        self._began_empty.clear()


class ListMerge:
    def __init__(self, term: Term, source: Source, since: int, taken: Taken) -> None:
        """Redis has lost none of this shard's writes after frame `since`."""
        self._term, self._source, self._seq = term, source, since
        self._own = OwnLists(source.header.position.get(term.tail.origin, 0), taken)
        self._disputed = set(source.header.disputed)
        self._arrived: set[Key] = set()  # of the disputed
        self._own.spoiled.update(source.header.unsettled)

    def _hear(self) -> None:
        merger, origin = self._term.merger, self._term.tail.origin
        while self._seq < merger.applied.get(origin, 0):
            self._seq += 1
            if frame := merger.window.frame(origin, self._seq):
                self._own.hear([frame])
            else:
                self._own.give_up()

    def replaced(self, db: int, keys: Iterable[bytes]) -> None:
        """What clients pushed to these keys so far is not here any more."""
        self._hear()
        if lists := self._own.lists:
            self._own.spoiled.update((db, key) for key in keys if (db, key) in lists)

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
        if not (self._own.lists or self._disputed):
            return set()
        lists = [entry for entry in entries if not entry[1] or rdb.body_type(entry[1], version) == "list"]
        self._arrived.update(self._disputed.intersection((db, key) for key, body, _ in lists if body))
        lists = [entry for entry in lists if self._own.get(db, entry[0]) and not is_huge(db, entry[0])]
        if not (keys := [key for key, _, _ in lists]):
            return set()
        here = {key: payload for _, key, payload, _ in await read_values(self._term.master.node, db, keys)}
        await self._term.submit()
        self._hear()
        barred, batch, merged = _barred(mine, db, keys), Batch(), set()
        for key, body, deadline_ms in lists:
            own, payload = self._own.get(db, key), here.get(key)
            if not own or key in barred or (payload and rdb.payload_type(payload) != "list"):
                continue
            if own.explains(rdb.list_elements(payload) if payload else []):
                theirs = rdb.list_elements(rdb.payload_of(body, version)) if body else []
                batch.frames.add(db, *own.joining(key, theirs, deadline_ms))
                merged.add(key)
        await self._term.submit(lambda: batch)
        return merged

    async def finish(self, mine: KeyTable, wrong: list[KeyTable]) -> tuple[set[Key], set[Key]]:
        """The lists that a census now settles, and the disputed ones that must be fetched instead."""
        self._hear()
        own = self._own
        keys = set() if own.given_up else (own.lists.keys() | self._arrived) - own.spoiled
        keys = {
            (db, key)
            for db, key in keys
            if self._source.scope.select(db, [(key,)])
            and not (_barred(mine, db, [key]) or any(table.find(db, [key]) for table in wrong))
        }
        ordered, flushes = sorted(keys), self._term.flushes

        def build(some: list[Key]) -> Batch:
            batch = Batch()
            for db, key in some if self._term.flushes == flushes else ():
                batch.notes.add(db, [b"@census", key, b"", b"%d" % _CENSUS_DEPTH])
            return batch

        for at in range(0, len(ordered), _CENSUSES_PER_BATCH):
            await self._term.submit(partial(build, ordered[at : at + _CENSUSES_PER_BATCH]))
        return keys, self._disputed - keys


def _barred(mine: KeyTable, db: int, keys: list[bytes]) -> set[bytes]:
    return {key for key, (_, flags) in mine.find(db, keys).items() if flags & BARS_MERGE}
