"""What clients wrote at a shard while no agent read its stream, found by comparison with a donor."""

from collections.abc import Callable
from contextlib import aclosing

from xxhash import xxh3_64_intdigest

from rreplay import rdb
from rreplay.agent.shard.term import Term
from rreplay.agent.sync.copying import Copy, touched
from rreplay.agent.sync.list_merge import runs_between
from rreplay.backlog.index import EXPIRED, OVERWROTE, RENEWED, REPLACED
from rreplay.backlog.tables import KeyTable, Row
from rreplay.core.effects import NO_KEY, SWEEPS
from rreplay.core.frames import Command, Frame, Position, runs_of, unpack_part
from rreplay.core.writes import Key
from rreplay.repair.losers import read_deadlines, read_values
from rreplay.repair.own_lists import regular_pushes, unread_push
from rreplay.repair.pace import Pace

_LOOKED_BACK_COMMANDS = 2_000_000  # for each origin
_LOOKED_BACK_FRAMES = 10_000  # likewise, for pushes
_MOST_BUSY_LISTS = 200
_SAME, _CHANGED, _UNKNOWN = range(3)  # in the low bits of a timestamp, so that the latest write's is kept
_OUTCOMES = 4
_NO_STRING = -1
_IDLE = frozenset({b"@want", b"@check", b"@drift", b"@publish"})


class Changes:
    def __init__(self, term: Term, copy: Copy, table: Callable[[], KeyTable]) -> None:
        self._term, self._copy, self._table = term, copy, table
        self._unsettled = set(term.merger.contests.unsettled)
        self._overwritten = table()  # at the donor, and different here
        self._flushes, self._pace = term.flushes, Pace()

    async def find(self, now_ms: int, may_have_evicted: bool, to_fetch: KeyTable) -> None:
        """Fills the copy's tables of what to ship."""
        copy = self._copy
        async with aclosing(copy.source.fingerprints(now_ms)) as pages:
            async for db, rows in pages:
                copy.hear_own_writes()
                keys = [key for key, _ in rows]
                here = copy.here.find(db, keys)
                mine, theirs = touched(copy.mine, db, keys), touched(copy.theirs, db, keys)
                copy.here.remove(db, here)
                sorted_: dict[KeyTable, list[Row]] = {}
                for key, value in rows:
                    flags, differs = (touch := theirs(key)) and touch[1], here.get(key, (value,))[0] != value
                    if flags and flags & OVERWROTE:
                        # No snapshot from before that write would count.
                        table = self._overwritten if differs else None
                    elif key in here and flags and flags & RENEWED:
                        table = copy.renewed
                    elif key in here:
                        # Equal copies may come from different writes, as when each site added 1.
                        table = copy.to_ship if touch or mine(key) or differs else None
                    elif flags and flags & REPLACED:
                        table = None  # its value is on its way
                    elif touch and (may_have_evicted or touch[1] & RENEWED):
                        table = to_fetch
                    else:
                        table = copy.to_ship if touch or mine(key) else copy.missing
                    if table is not None:
                        sorted_.setdefault(table, []).append((db, key, 0, 0))
                for table, some in sorted_.items():
                    table.add(some)
        for db, keys in copy.here.pages():
            deleted = {key for key, touch in copy.theirs.find(db, keys).items() if touch[1] & OVERWROTE}
            self._overwritten.add([(db, key, 0, 0) for key in deleted])
            copy.to_ship.add([(db, key, 0, 0) for key in keys if key not in deleted])
            await self._pace.rest()

    async def settle_overwritten(self) -> None:
        """The donor's value says nothing of these keys, but the rings may tell what they held here.

        A string that has changed is the later write. A value of unknown age loses, and is kept.
        """
        if not self._overwritten:
            return
        term, digests, outcomes = self._term, self._table(), self._table()
        for db, keys in self._overwritten.pages():
            found = dict.fromkeys(keys, _NO_STRING)
            for some in self._copy.large.batches(
                db, [k for k in keys if not self._copy.large.is_huge(db, k)]
            ):
                for _, key, payload, _ in await read_values(term.master.node, db, some):
                    if rdb.payload_type(payload) == "string":
                        found[key] = _short(rdb.payload_digest(payload))
            digests.add([(db, key, digest, 0) for key, digest in found.items()])
        await term.submit()  # the frames now have every write that those values show
        horizon = await self._look_back(digests, outcomes)
        for db, keys in self._overwritten.pages():
            latest, by_outcome = outcomes.find(db, keys), [list[bytes]() for _ in range(_OUTCOMES)]
            for key in keys:
                timestamp, outcome = divmod(latest.get(key, (0,))[0], _OUTCOMES)
                # Until its mend has run, a contended key need not hold its latest write.
                known = timestamp > horizon and (db, key) not in self._unsettled
                by_outcome[outcome if known else _UNKNOWN].append(key)
            await self._copy.keep_losers(db, by_outcome[_UNKNOWN])
            for some in self._copy.large.batches(db, by_outcome[_CHANGED]):
                await term.note([(db, [b"@undo", key]) for key in some], self._flushes)

    async def renew(self) -> None:
        """A key that outlived the donor's expiry was renewed here, and only a frame can void that expiry."""
        copy, term = self._copy, self._term
        for db, keys in copy.to_ship.pages():
            touches = copy.theirs.find(db, keys).items()
            expired = [
                key for key, (_, flags) in touches if flags & (EXPIRED | RENEWED | OVERWROTE) == EXPIRED
            ]
            if expired:
                notes = [
                    [b"persist", key] if deadline < 0 else [b"@expire", key, b"%d" % deadline]
                    for key, deadline in await read_deadlines(term.master.node, db, expired)
                ]
                await term.note([(db, note) for note in notes], self._flushes)
            await self._pace.rest()

    async def name_pushes(self, start: Position) -> None:
        """In a snapshot alone, a consumer elsewhere could not tell new jobs from those that it has taken."""
        copy, term, own = self._copy, self._term, self._term.tail.origin
        busy = regular_pushes(runs_between(term, start, copy.source.header.reach))
        keys = [key for key in busy if copy.to_ship.find(key[0], [key[1]]) and not copy.large.is_huge(*key)]
        if not (keys := keys[:_MOST_BUSY_LISTS]):
            return
        values = [value for db, key in keys for value in await read_values(term.master.node, db, [key])]
        await term.submit()  # the frames now have every write that those values show
        only = set(keys)
        before, since = dict[Key, list[Command]](), dict[Key, list[Command]]()
        for origin, last in dict(term.merger.applied).items():
            for seq in range(last, max(0, last - _LOOKED_BACK_FRAMES), -1):
                if (frame := term.merger.window.frame(origin, seq)) is None:
                    break
                for found, pushes in regular_pushes(term.merger.window.select(frame).runs, only).items():
                    (since if origin == own else before).setdefault(found, []).extend(pushes)
                await self._pace.rest()
        for db, name, payload, _ in values:
            elements = rdb.list_elements(payload) if rdb.payload_type(payload) == "list" else []
            if push := unread_push(name, elements, before.get((db, name), []), since.get((db, name), [])):
                await term.note([(db, push)], self._flushes)

    async def _look_back(self, digests: KeyTable, outcomes: KeyTable) -> float:
        """Notes each key's latest write that ran here. Returns the time after which none was missed."""
        merger, horizon = self._term.merger, 0.0
        for origin, last in dict(merger.applied).items():
            oldest, commands = float("inf"), 0
            for seq in range(last, 0, -1):
                frame = merger.window.frame(origin, seq)
                if frame is None or (commands := commands + frame.count) > _LOOKED_BACK_COMMANDS:
                    horizon = max(horizon, oldest)
                    break
                oldest = frame.timestamp
                if _sweeps(frame):
                    horizon = max(horizon, oldest)
                outcomes.add(_outcomes(frame, digests))
                await self._pace.rest()
        return horizon


def _short(digest: bytes) -> int:
    return xxh3_64_intdigest(digest) >> 1


def _sweeps(frame: Frame) -> bool:
    parts = (part for part in frame.parts if not part.plain)
    return any(c[0] in SWEEPS for part in parts for _, commands in unpack_part(part) for c in commands)


def _outcomes(frame: Frame, digests: KeyTable) -> list[Row]:
    latest: dict[tuple[int, bytes], int] = {}
    for db, commands in runs_of(frame):
        here = digests.find(db, [command[1] for command in commands if command[1] != NO_KEY])
        for command in (c for c in commands if c[1] in here and c[0] not in _IDLE):
            name, digest, outcome = command[0].lower(), here[command[1]][0], _UNKNOWN
            if digest != _NO_STRING and name in (b"set", b"del"):
                same = name == b"set" and _short(rdb.string_digest(command[2])) == digest
                outcome = _SAME if same else _CHANGED
            latest[db, command[1]] = outcome
    return [(*key, frame.timestamp * _OUTCOMES + outcome, 0) for key, outcome in latest.items()]
