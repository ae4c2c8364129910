"""The contended keys of one shard: their histories, and when each is looked at next."""

import heapq
import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from rreplay.core.effects import Kind, deadline_of
from rreplay.core.frames import Command, Position
from rreplay.core.keys import miscounts
from rreplay.core.keys.history import Content, History
from rreplay.core.keys.mend import LONG_HISTORY, next_step
from rreplay.core.keys.revival import revive
from rreplay.core.keys.steps import SETTLED, Moment, Step
from rreplay.core.merging.batch import Batch
from rreplay.core.merging.window import Window
from rreplay.core.writes import Conflict, Floor, Key, Write

MOST_UNSETTLED = 5000  # beyond this, no more frames are taken until mends catch up

_MOST_RESTING = 4000
_MOST_UNCHECKED = 1000
_WORK_PER_BATCH = 4000  # in writes compared
_WORK_PER_KEY = 10
_REST_US = 2000  # a hot key's next client write often makes the mend needless
_REST_PER_WRITE_US = 40
_REST_PER_KILOBYTE_US = 200
_LONGEST_REST_FOR_SIZE_US = 4_000_000
_REST_OF_CALM_QUEUE_US = 30_000  # a producer and a consumer keep it contended, yet seldom wrong
_WAIT_US = 100_000
_WAIT_PER_KEY_US = 200
_LONGEST_BACKOFF_US = 30_000_000
_WITH_VALUE = (Kind.SNAPSHOT, Kind.CENSUS)


def _size(content: Content) -> int:
    return len(content) if isinstance(content, bytes) else 200 * len(content[0])


def _has_conformed(history: History, before: Write | None) -> bool:
    """To a new census, and with no request for the key to answer besides."""
    census = history.queue.conformed
    if census is None or census is before or history.queue.owes_census:
        return False
    return all(write.command[0] != b"@want" for write in history.writes)


def _is_asked_for(history: History, moment: Moment) -> bool:
    return any(write.command[0] == b"@want" and not moment.is_own(write) for write in history.writes)


def _drifts(history: History, replayed: Sequence[Write]) -> list[Command]:
    """A migration may have moved a deadline that is about to be set again."""
    setters = [write.order for write in replayed if deadline_of(write.command) is not None]
    drifts = (write for write in history.writes if write.command[0] == b"@drift") if setters else ()
    return [write.command for write in drifts if write.order > max(setters)]


class Contests:
    def __init__(self, window: Window) -> None:
        self.histories: dict[int, dict[bytes, History]] = {}
        self.unsettled: dict[Key, History] = {}
        self.counts: Counter[str] = Counter()
        self.unanswered: dict[Key, Position] = {}  # with what had been applied before the request
        self.strays: dict[Key, Position] = {}  # likewise, before the skip
        self._window = window
        self._resting: dict[Key, History] = {}
        self._queue: list[tuple[int, int, History]] = []
        self._probed: list[History] = []  # they come next, while what was read is fresh
        self._forsaken: list[History] = []  # no site has answered the request for them
        self._unchecked: dict[Key, Write] = {}
        self._waiting: set[Key] = set()  # on frames from other sites, so they must not hold frames up
        self._tiebreak = itertools.count()
        self._in_flight: dict[Key, History] = {}
        self._lost: list[Conflict] = []

    def __len__(self) -> int:
        return len(self.unsettled) + len(self._resting)

    def get(self, db: int, key: bytes) -> History | None:
        return self.histories.get(db, {}).get(key)

    def load(self, db: int, keys: Collection[bytes], applied: Position) -> None:
        """Give these keys histories. Whatever has run on them so far is settled."""
        histories = self.histories.setdefault(db, {})
        new = [key for key in keys if key not in histories]
        self.start(db, self._window.writes(db, new) if new else {}, applied)

    def start(self, db: int, found: dict[bytes, list[Write]], applied: Position) -> None:
        """`load`, for keys that have no history, with their writes."""
        for key, writes in found.items():
            history = self.histories[db][key] = History(db, key, self._window.floor)
            history.load([write for write in writes if write.within(applied)])
            for write in sorted((w for w in writes if not w.within(applied)), key=lambda w: w.order):
                self._add_in_flight(history, write)
            self.touch(history)

    def reopen(self) -> None:
        """The window's floor has gone down, for a frame that had not seen writes which histories lack."""
        floor = self._window.floor
        for db, histories in self.histories.items():
            above = [key for key, history in histories.items() if history.floor.is_above(floor)]
            for key, writes in (self._window.writes(db, above) if above else {}).items():
                histories[key].reopen(floor, writes)

    def check_later(self, db: int, key: bytes, last: Write) -> None:
        """Of a key that was decided without a history. In a flood of those, only some are checked."""
        if len(self._unchecked) < _MOST_UNCHECKED:
            self._unchecked[db, key] = last

    def _add_in_flight(self, history: History, write: Write) -> None:
        history.add(write)
        if write.order[2] <= -1:
            history.lacking = True  # the sweep may or may not have reached this key
        elif write.kind is not Kind.SIGNAL and write.name != b"@expired":
            history.in_flight.append(write)

    def touch(self, history: History) -> None:
        key = history.db, history.key
        self._in_flight[key] = history
        self._waiting.discard(key)
        if key not in self.unsettled:
            self._resting.pop(key, None)
            self.unsettled[key] = history
            self._schedule(history, history.rested_us)
        elif history.due_us > history.rested_us:
            self._schedule(history, history.rested_us)

    def note_strays(self, batch: Batch, applied: Position) -> None:
        """Other sites must know of a skipped pop before this site's next, and until it is made good."""
        for key, history in self._in_flight.items():
            if not history.queue.astray:
                history.queue.said_astray = False
                self.strays.pop(key, None)
            elif not history.queue.said_astray:
                history.queue.said_astray = True
                batch.notes.add(history.db, [b"@astray", history.key])
                self.strays.pop(key, None)
                self.strays[key] = dict(applied)

    def handled(self, applied: Position) -> Position:
        oldest = (next(iter(owed.values()), applied) for owed in (self.unanswered, self.strays))
        return min(oldest, key=lambda position: sum(position.values()))

    def land(self) -> None:
        for history in self._in_flight.values():
            history.land()
        self._in_flight = {}

    def _schedule(self, history: History, due_us: int) -> None:
        history.due_us = due_us
        heapq.heappush(self._queue, (due_us, next(self._tiebreak), history))

    @property
    def next_due_us(self) -> int | None:
        return 0 if self._probed else self._queue[0][0] if self._queue else None

    def is_crowded(self, now_us: int) -> bool:
        due_us = self.next_due_us
        return (
            len(self.unsettled) - len(self._waiting) > MOST_UNSETTLED
            and due_us is not None
            and due_us <= now_us
        )

    def oldest_floor(self) -> Floor:
        owing = (h for h in self._resting.values() if h.unchecked or h.must_check)
        floors = (history.floor for history in itertools.chain(self.unsettled.values(), owing))
        return min((self._window.floor, *floors), key=lambda floor: floor.timestamp)

    def plan(self, batch: Batch, moment: Moment, now_us: int) -> list[Conflict]:
        """Gives the writes that turn out to have lost."""
        work, moment = 0, moment._replace(unsettled=len(self.unsettled))
        probed, self._probed = self._probed, []
        for history in probed:
            self._plan_key(batch, history, moment, now_us)
            work += len(history.writes) + _WORK_PER_KEY
        for history in self._due(now_us) if work <= _WORK_PER_BATCH else ():
            self._plan_key(batch, history, moment, now_us)
            work += len(history.writes) + _WORK_PER_KEY
            if work > _WORK_PER_BATCH:
                break
        if self._forsaken:
            revive(self._window, self._forsaken)
            self._forsaken = []
        floor = self._window.floor
        for key in list(itertools.islice(self._resting, _WORK_PER_BATCH // 4)):
            history = self._resting[key]
            if history.needed_until > floor.timestamp and len(self._resting) <= _MOST_RESTING:
                break
            self._retire(batch, self._resting.pop(key), moment)
        while self._can_check:
            db, name = key = next(iter(self._unchecked))
            if not moment.is_own(self._unchecked.pop(key)):
                continue
            if known := self.get(db, name):
                known.must_check = True
            else:
                batch.notes.add(db, [b"@check", name])
                self.counts["check"] += 1
        lost, self._lost = self._lost, []
        return lost

    @property
    def _can_check(self) -> bool:
        oldest = next(iter(self._unchecked.values()), None)
        return oldest is not None and oldest.timestamp <= self._window.floor.timestamp

    @property
    def can_retire(self) -> bool:
        oldest = next(iter(self._resting.values()), None)
        return self._can_check or (oldest is not None and oldest.needed_until <= self._window.floor.timestamp)

    def _due(self, now_us: int) -> Iterator[History]:
        while self._queue and self._queue[0][0] <= now_us:
            due_us, _, history = heapq.heappop(self._queue)
            if history.due_us == due_us and self.unsettled.get((history.db, history.key)) is history:
                yield history

    def _plan_key(self, batch: Batch, history: History, moment: Moment, now_us: int) -> None:
        db, key = history.db, history.key
        conformed = history.queue.conformed
        step = next_step(history, moment)
        history.content = None
        self._lost += step.lost
        if history.miscounts:
            miscounts.forgive(history, step.writes)
            self._lost += miscounts.lost(history) if step is SETTLED else ()
        (self._waiting.add if step.waiting or history.failures else self._waiting.discard)((db, key))
        size = max((_size(w.command[2]) for w in history.writes if w.kind in _WITH_VALUE), default=0)
        rest_us = _REST_US + len(history.writes) * _REST_PER_WRITE_US
        rest_us += min(size * _REST_PER_KILOBYTE_US // 1024, _LONGEST_REST_FOR_SIZE_US)
        if step is SETTLED and history.writes and history.writes[-1].kind in (Kind.PUSH, Kind.TAKE):
            rest_us += _REST_OF_CALM_QUEUE_US
        backoff_us = min(_LONGEST_BACKOFF_US, 50_000 << min(history.failures, 10)) if history.failures else 0
        history.rested_us = now_us + max(rest_us, backoff_us)
        answered = step.note and step.note[0] in (b"@census", b"@snap")
        # A wait for a snapshot may be one for stability. Any other ends by itself, in a census.
        stalls = step.waiting and not history.queue.waiting_since_us
        owes = step.waiting and not stalls and _is_asked_for(history, moment)
        if step is SETTLED or (step.waiting and not owes) or answered or _has_conformed(history, conformed):
            self.unanswered.pop((db, key), None)
        if stalls:
            self.strays.pop((db, key), None)
        if step is SETTLED:
            del self.unsettled[db, key]
            self.strays.pop((db, key), None)
            if history.needed_until <= self._window.floor.timestamp:
                self._retire(batch, history, moment)
            else:
                # Whether an expiry stands can turn on stable writes, and all sites should judge alike.
                if not history.has_notices or len(history.writes) > LONG_HISTORY:
                    history.trim(self._window.floor)
                self._resting[db, key] = history
            return
        self._take(batch, history, step)
        if step.probe:
            history.due_us = -1  # in no heap entry
            self._probed.append(history)
            return
        self._schedule(
            history, history.rested_us + (_WAIT_US + len(self._waiting) * _WAIT_PER_KEY_US) * step.waiting
        )

    def _take(self, batch: Batch, history: History, step: Step) -> None:
        db, key = history.db, history.key
        self._in_flight[db, key] = history
        if step.commands:
            batch.mends.add(db, *step.commands, *_drifts(history, step.writes))
            batch.causes += [(write, db, [write.command]) for write in step.writes[-1:]]
            history.in_flight += step.writes
            self.counts["replay"] += 1
        else:
            history.ran += step.writes  # nothing was left of them
        if step.note:
            batch.notes.add(db, step.note)
            if step.note[2:] == [b"if present"]:
                self._forsaken.append(history)
            self.counts[step.note[0][1:].decode()] += 1
        if step.probe:
            batch.probes.add(db, step.probe)

    def _retire(self, batch: Batch, history: History, moment: Moment) -> None:
        del self.histories[history.db][history.key]
        contender = history.contender
        if history.must_check or (history.unchecked and contender and moment.is_own(contender)):
            batch.notes.add(history.db, [b"@check", history.key])
            self.counts["check"] += 1
