"""Joins a donor's lists to those that clients use during a refill. `repair/own_lists.py` has the rule."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable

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
from rreplay.repair.own_lists import OwnLists, Taken, left_by, pushes_in

_CENSUS_DEPTH = 16 * MARGIN
_CENSUSES_PER_BATCH = 20
_MOST_LATE_LISTS = 200
_READS = 5  # of a list that clients keep changing

Entry = tuple[bytes, bytes, int | None]
"""A key, the donor's body or nothing, and its deadline."""

_Counts = tuple[Counter[bytes], int] | None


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
        self._own = OwnLists(source.header.position.get(term.tail.origin, 0), taken)
        self._disputed = {key for key in source.header.disputed if source.scope.select(key[0], [key[1:]])}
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
        lists = self._own.lists
        if spoiled := [(db, key) for key in (keys if lists else ()) if (db, key) in lists]:
            self._own.spoiled.update(spoiled)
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
        pushes = pushes_in(runs_between(self._term, after, until)) or {}
        keys = [key for key in pushes if self._source.scope.select(key[0], [key[1:]])]
        keys = sorted(set(keys) - self._own.spoiled, key=lambda key: key not in self._own.lists)
        for key in (keys := keys[:_MOST_LATE_LISTS]):
            batch.frames.extend_run(key[0], pushes[key])
        self._disputed.update(keys)
        self._arrived.update(keys)
        return set(keys)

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
        newer = None
        if self._copied_from is not None:
            runs = runs_between(self._term, self._copied_from, self._source.header.position)
            newer = pushes_in(runs, {(db, key) for key in keys})
        here = await self._read(db, keys, _READS if newer is not None else 1)
        barred, batch, merged = _barred(mine, db, keys), Batch(), set()
        for key, body, deadline_ms in lists:
            own, (payload, pops) = self._own.get(db, key), here[key]
            if not own or key in barred or (payload and rdb.payload_type(payload) != "list"):
                continue
            elements = rdb.list_elements(payload) if payload else []
            theirs = rdb.list_elements(rdb.payload_of(body, version)) if body else []
            commands = None
            if newer is not None and pops:
                unseen = Counter(element for push in newer.get((db, key), ()) for element in push[2:])
                commands = own.rejoining(key, theirs, elements, *pops, unseen)
            if commands is None and own.explains(elements):
                commands = own.joining(key, theirs, deadline_ms)
            if commands is not None:
                batch.frames.add(db, *commands)
                merged.add(key)
        await self._term.submit(lambda: batch)
        return merged

    async def _read(self, db: int, keys: list[bytes], tries: int) -> dict[bytes, tuple[bytes, _Counts]]:
        """Each key's value, with the pushes and the number of pops that led to it, where that is certain."""

        def counts(key: bytes) -> _Counts:
            own = self._own.get(db, key)
            return (own.pushed.copy(), own.popped) if own and tries > 1 else None

        found: dict[bytes, tuple[bytes, _Counts]] = {}
        for _ in range(tries):
            before = {key: counts(key) for key in keys}
            values = {key: value for _, key, value, _ in await read_values(self._term.master.node, db, keys)}
            await self._term.submit()
            self._hear()
            changed = {key for key in keys if counts(key) != before[key]}
            found |= {key: (values.get(key, b""), None if key in changed else before[key]) for key in keys}
            if not (keys := list(changed)):
                break
        return found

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
        notes = [(db, [b"@census", key, b"", b"%d" % _CENSUS_DEPTH]) for db, key in sorted(keys)]
        flushes = self._term.flushes
        for at in range(0, len(notes), _CENSUSES_PER_BATCH):
            await self._term.note(notes[at : at + _CENSUSES_PER_BATCH], flushes)
        return keys, self._disputed - keys


def _barred(mine: KeyTable, db: int, keys: list[bytes]) -> set[bytes]:
    return {key for key, (_, flags) in mine.find(db, keys).items() if flags & BARS_MERGE}
