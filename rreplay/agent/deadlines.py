"""Where keyspace events were missed, recent writes may still show that a key was not due to expire."""

import heapq
from collections.abc import Iterable, Iterator
from operator import attrgetter

from rreplay.backlog import Backlog
from rreplay.core.effects import deadline_of
from rreplay.core.frames import Frame, Origin, Position, unpack_part
from rreplay.core.stretches import Stretch
from rreplay.core.writes import Key

_MOST_WORK = 200_000  # in commands, with ten for each frame: about a tenth of a second


def not_due(stretches: list[Stretch], backlog: Backlog, keys: set[Key]) -> set[Key]:
    """The keys whose deletes in the last of these unreleased stretches cannot be expiries."""
    stretch, known, due = stretches[-1], set[Key](), set[Key]()
    deleted = set[Key]()  # a deadline that is set after a key's first delete says nothing of that delete
    for each in stretches:
        for db, commands in (run for chunk in each.chunks for run in chunk.runs()):
            for command in commands:
                if (key := (db, command[1])) not in keys:
                    continue
                if (deadline := deadline_of(command)) is None:
                    deleted.add(key)
                elif deadline <= stretch.time_ms:
                    due.add(key)
                elif key not in deleted:
                    known.add(key)
    # Any origin's last deadline may be the one in force, since a mend may have been still to come.
    found, work = set[tuple[Origin, Key]](), 0
    position = stretch.seal.seen | {stretch.seal.origin: backlog.last(stretch.seal.origin)}
    for frame in _newest_first(backlog, position):
        if (work := work + frame.count + 10) > _MOST_WORK:
            break
        for db, commands in reversed([run for part in frame.parts for run in unpack_part(part)]):
            for command in reversed([c for c in commands if (db, c[1]) in keys]):
                key, deadline = (db, command[1]), deadline_of(command)
                if deadline is not None and (frame.origin, key) not in found:
                    found.add((frame.origin, key))
                    (due if deadline <= stretch.time_ms else known).add(key)
    return known - due


def _newest_first(backlog: Backlog, position: Position) -> Iterable[Frame]:
    def of(origin: Origin) -> Iterator[Frame]:
        for seq in range(position[origin], backlog.first(origin) - 1, -1):
            if frame := backlog.get(origin, seq):
                yield frame

    return heapq.merge(*map(of, position), key=attrgetter("timestamp"), reverse=True)
