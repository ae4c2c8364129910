"""Recent writes may show that a key was not due to expire, so a client deleted it.

That serves where keyspace events were missed, and on Valkey, which reports `EXPIRE key 0` as an expiry.
"""

import heapq
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from operator import attrgetter

from rreplay.backlog import Backlog
from rreplay.core.effects import EFFECTS, SWEEPS, Kind, deadline_of
from rreplay.core.frames import Command, Frame, Origin, Position, runs_of, site_of
from rreplay.core.seals import Verdict
from rreplay.core.slots import slot_of
from rreplay.core.tailing.stretches import Stretch
from rreplay.core.writes import Key

_MOST_WORK = 200_000  # in commands, with ten for each frame
_LEAST_WORK = 200
_WORK_PER_S = 40_000  # for reported expiries, which never stop coming

Rest = Callable[[], Awaitable[None]]


class Deadlines:
    def __init__(self, backlog: Backlog, doubts_expiries: bool, rest: Rest) -> None:
        self._backlog, self._doubts_expiries, self._rest = backlog, doubts_expiries, rest
        self._spent_until = 0.0

    async def review(self, stretches: list[Stretch], verdicts: bytes) -> bytes:
        """The verdicts of the last of these unreleased stretches."""
        now = time.monotonic()
        if Verdict.UNSURE in verdicts:
            doubtful, allowed = Verdict.UNSURE, _MOST_WORK
        else:
            doubtful, allowed = Verdict.EXPIRED, min(_MOST_WORK, int((now - self._spent_until) * _WORK_PER_S))
            if not self._doubts_expiries or doubtful not in verdicts or allowed < _LEAST_WORK:
                return verdicts
        deletes = list(zip(stretches[-1].lone_deletes(), verdicts, strict=True))
        keys = {key for key, verdict in deletes if verdict == doubtful and key[0] >= 0}
        if not keys:
            return verdicts
        by_client, work = await _not_due(stretches, self._backlog, keys, allowed, self._rest)
        self._spent_until = now - (allowed - work) / _WORK_PER_S
        return bytes(Verdict.DELETED if key in by_client else verdict for key, verdict in deletes)


def _left(command: Command) -> int | None:
    """A copied or renamed key brings a deadline that may be due."""
    effect = EFFECTS.get(command[0])
    return 0 if effect and effect.kind is Kind.DERIVE else deadline_of(command)


async def _not_due(
    stretches: list[Stretch], backlog: Backlog, keys: set[Key], allowed: int, rest: Rest
) -> tuple[set[Key], int]:
    """The keys whose deletes cannot be expiries, and the work that it took to find them."""
    stretch, known, due = stretches[-1], set[Key](), set[Key]()
    deleted = set[Key]()  # a deadline that is set after a key's first delete says nothing of that delete
    for each in stretches:
        for db, commands in (run for chunk in each.chunks for run in chunk.runs()):
            for command in commands:
                if (key := (db, command[1])) not in keys:
                    continue
                if (deadline := _left(command)) is None:
                    deleted.add(key)
                elif deadline <= stretch.time_ms:
                    due.add(key)
                elif key not in deleted:
                    known.add(key)
    # Any origin's last deadline may be the one in force, since a mend may have been still to come.
    found, work = set[tuple[Origin, Key]](), 0
    position = stretch.seal.seen | {stretch.seal.origin: backlog.last(stretch.seal.origin)}
    # The shard may have passed over frames for a slot that it has yet to adopt, so any deadline may hold.
    parked = {key for key in keys if slot_of(key[1]) in stretch.foreign}
    for frame in _newest_first(backlog, position):
        if work + frame.count + 10 > allowed or len(due) == len(keys):
            break
        if frame.seq <= stretch.seal.floor.get(frame.origin, 0) and keys <= (known - parked) | due:
            break  # below the floor, no mend is still to come
        work += frame.count + 10
        await rest()
        runs = list(runs_of(frame))
        if any(command[0] in SWEEPS for _, commands in runs for command in commands):
            break
        for db, commands in reversed(runs):
            for command in reversed([c for c in commands if (db, c[1]) in keys]):
                key, deadline = (db, command[1]), _left(command)
                if deadline is not None and (key in parked or (frame.origin, key) not in found):
                    found.add((frame.origin, key))
                    (due if deadline <= stretch.time_ms else known).add(key)
                    if site_of(frame.origin) == site_of(stretch.seal.origin):
                        parked.discard(key)  # that write came here with the key
    return known - due, work


def _newest_first(backlog: Backlog, position: Position) -> Iterable[Frame]:
    def of(origin: Origin) -> Iterator[Frame]:
        for seq in range(position[origin], backlog.first(origin) - 1, -1):
            if frame := backlog.get(origin, seq):
                yield frame

    return heapq.merge(*map(of, position), key=attrgetter("timestamp"), reverse=True)
