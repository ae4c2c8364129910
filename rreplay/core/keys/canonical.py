"""The right order of one key's writes: where its value starts, and what follows.

The start is the latest of: an overwrite, an expiry that stands, or a snapshot that covers both.
An expiry ends the writes that its origin had seen, and no others. It does not stand if another
site renewed the same copy meanwhile, or says that it did (`copies.py`).
"""

import functools
from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import NamedTuple

from rreplay.core.effects import Cell, FieldDeadline, Kind, deadline_of, is_doom, narrowed
from rreplay.core.frames import Command, Origin
from rreplay.core.writes import Write

WHOLE = (Kind.OVERWRITE, Kind.DERIVE)
RESETS = (*WHOLE, Kind.SNAPSHOT, Kind.NOTICE)
MARKS = (Kind.NOTICE, Kind.SNAPSHOT, Kind.CENSUS, Kind.SIGNAL)
_OVERDUE = 2**52 - 1  # the apply script's stand-in for a deadline that has passed
_WITH_DEADLINE = frozenset({b"set", b"@expire", b"persist", b"@restore"})
_NOTICES_TRIED = 4  # per origin, newest first; older ones end nothing that a newer one would not

by_order = attrgetter("order")
_kind = attrgetter("kind")


class Canonical(NamedTuple):
    start: Write | None  # None: the value from before the window
    rest: list[Write]
    census: Write | None


class Living(NamedTuple):
    """What overwrites and expiries leave of a key's writes."""

    overwrite: Write | None  # the latest, even if it has expired since
    ended: list[Write]  # the notices that stand
    writes: list[Write]

    @property
    def has_base(self) -> bool:
        """Whether the value from before the window is part of the key."""
        return not self.overwrite and not self.ended


class _Same(tuple[Write, ...]):
    """Writes as the key of a cache. They never change, but cannot be hashed."""

    def __hash__(self) -> int:
        return hash(tuple(map(id, self)))


def living(ordered: list[Write]) -> Living:
    """Expiries are costly to weigh, and each look at a key asks about the same writes several times."""
    has_notices = Kind.NOTICE in map(_kind, ordered)
    return _remembered(_Same(ordered)) if has_notices else _living(ordered)


@functools.lru_cache(maxsize=32)
def _remembered(ordered: _Same) -> Living:
    return _living(list(ordered))


def _living(ordered: list[Write]) -> Living:
    changes = [w for w in ordered if w.kind not in MARKS]
    at = next((i for i in reversed(range(len(changes))) if changes[i].kind in WHOLE), None)
    overwrite, writes = None if at is None else changes[at], changes[at:]
    notices = [w for w in ordered if w.kind is Kind.NOTICE] if len(changes) < len(ordered) else []
    if not notices:
        return Living(overwrite, [], writes)
    void = {name for w in ordered if w.command[0] == b"@kept" for name in w.command[2:]}
    notices = [n for n in notices if not void or name_of(n) not in void]
    if snapshots := [w for w in ordered if w.kind is Kind.SNAPSHOT and 0 < int(w.command[3]) < _OVERDUE]:
        notices = [n for n in notices if not any(_shows_renewal(s, n, ordered) for s in snapshots)]
    ended = _standing(notices, [w for w in changes if not is_doom(w.command)])
    return Living(overwrite, ended, _survivors(writes, ended) if ended else writes)


def _shows_renewal(snapshot: Write, notice: Write, ordered: list[Write]) -> bool:
    """A recovery ships the key in place of writes that no agent read, a renewal among them."""
    if notice.name != b"@expired" or not snapshot.concurrent(notice):
        return False
    if not int(notice.command[2]) < (deadline_of(snapshot.command) or 0) < _OVERDUE:
        return False
    # Otherwise the writes tell whether that deadline is of the same copy, and whether it won.
    others = (w for w in ordered if w.kind is not Kind.SNAPSHOT and w is not notice)
    return not any(
        (w.kind is Kind.NOTICE and snapshot.covers(w))
        or (deadline_of(w.command) is not None and not (snapshot.covers(w) and notice.covers(w)))
        for w in others
    )


def without_revived(kept: list[Write], writes: list[Write]) -> list[Write]:
    """Leaves out what an expiry has ended, and would look alive once the other writes are forgotten."""
    before, after = ({w.order for w in living(sorted(each, key=by_order)).writes} for each in (writes, kept))
    return [write for write in kept if write.order in before or write.order not in after]


def living_for(write: Write, ordered: list[Write]) -> Living:
    """As that write's origin saw it."""
    return living([w for w in ordered if write.covers(w)])


def name_of(notice: Write) -> bytes:
    return b"%s %d" % (notice.origin.encode(), notice.seq)


def canonical(writes: Iterable[Write]) -> Canonical:
    ordered = sorted(writes, key=by_order)
    now = living(ordered)
    start, rest, required = now.overwrite, now.writes, [now.overwrite] if now.overwrite else []
    if start and rest and rest[0] is start:
        rest = rest[1:]
    elif now.ended:
        start = max(now.ended, key=by_order)
        required += now.ended

    rest = effective(_without_renewed_fields(rest))
    marks = [w for w in ordered if w.kind in MARKS]
    snapshots = _covering(marks, Kind.SNAPSHOT, required)
    if any(mark.kind is Kind.NOTICE for mark in marks):
        snapshots = (snapshot for snapshot in snapshots if _is_whole(snapshot, ordered, now))
    if snapshot := next(snapshots, None):
        start, rest, required = snapshot, [w for w in rest if not snapshot.covers(w)], [snapshot]
    return Canonical(start, rest, next(_covering(marks, Kind.CENSUS, required), None))


def _is_whole(snapshot: Write, ordered: list[Write], now: Living) -> bool:
    """Not if it was taken after an expiry that no longer stands."""
    then = living_for(snapshot, ordered)
    if now.has_base and not then.has_base:
        return False
    held = {write.order for write in then.writes}
    return all(write.order in held for write in now.writes if snapshot.covers(write))


def effective(writes: list[Write]) -> list[Write]:
    """Without what a later write in the list assigns again."""
    kept: list[Write] = []
    assigned: dict[str, set[Cell]] = {}
    has_field_deadlines = any(write.command[0] == b"@hexpire" for write in writes)
    for write in reversed(writes):
        if write.kind is Kind.ASSIGN or write.kind is Kind.ADD or write.command[0] == b"@zrun":
            dead = assigned.setdefault(write.effect.family, set())
            cells = write.effect.cells(write.command)
            if not dead.isdisjoint(cells):
                command = narrowed(write.command, set(cells).difference(dead).__contains__)
                if command is None:
                    continue
                write = write._replace(command=command)
            if write.kind is Kind.ASSIGN:
                dead.update(cells)
                if has_field_deadlines and write.name in (b"hset", b"hdel", b"@hexpired"):
                    dead.update([FieldDeadline(cell) for cell in cells if isinstance(cell, bytes)])
        kept.append(write)
    return kept[::-1]


def _without_renewed_fields(writes: list[Write]) -> list[Write]:
    """A field's expiry does not stand if another site set or renewed the field meanwhile."""
    if all(write.command[0] != b"@hexpired" for write in writes):
        return writes
    renewals: dict[Cell, list[Write]] = {}
    for write in writes:
        if write.name in (b"hset", b"@hexpire"):
            for field in write.command[2::2]:
                renewals.setdefault(field, []).append(write)
    kept = []
    for write in writes:
        command: Command | None = write.command
        if write.name == b"@hexpired":
            due = {c for c in write.command[2:] if not any(map(write.concurrent, renewals.get(c, ())))}
            command = narrowed(write.command, due.__contains__)
        if command:
            kept.append(write._replace(command=command))
    return kept


def _covering(marks: list[Write], kind: Kind, required: list[Write]) -> Iterator[Write]:
    """Newest first."""
    return (m for m in reversed(marks) if m.kind is kind and all(map(m.covers, required)))


def _standing(notices: list[Write], changes: list[Write]) -> list[Write]:
    """Each origin's newest notice that no renewal outlives."""
    by_origin: dict[Origin, list[Write]] = {}
    for notice in reversed(notices):
        by_origin.setdefault(notice.origin, []).append(notice)
    standing: dict[Origin, Write] = {}
    while notices:
        before = dict(standing)
        for origin, own in by_origin.items():
            for notice in own[:_NOTICES_TRIED]:
                if standing.get(origin) is notice or not _renewed(notice, notices, changes, standing):
                    standing[origin] = notice
                    break
        if standing == before:
            break
    return list(standing.values())


def _renewed(notice: Write, notices: list[Write], changes: list[Write], ended: dict[Origin, Write]) -> bool:
    if notice.name == b"@emptied":
        return False
    # A write after one of these was made on a new copy, of which the notice says nothing.
    rebirths: dict[Origin, Write] = {}
    for other in sorted([*notices, *(w for w in changes if w.kind in WHOLE)], key=by_order):
        if not notice.covers(other):
            rebirths.setdefault(other.origin, other)
    expired = notice.name == b"@expired"
    for write in reversed(changes):
        if expired and write.name not in _WITH_DEADLINE:
            continue
        if any(write is birth or write.covers(birth) for birth in rebirths.values()):
            continue
        unseen = not any(end.covers(write) for end in (notice, *ended.values()))
        if not expired:
            if unseen:
                return True
        elif (deadline := deadline_of(write.command)) is not None:
            due = int(notice.command[2])
            return deadline > due and (unseen or _was_overrun(write, due, changes))
    return False


def _was_overrun(renewal: Write, due: int, changes: list[Write]) -> bool:
    """Whether a shorter deadline, which lost to this one, may have run after it and ended the copy."""
    rivals = (deadline_of(write.command) for write in changes if write.concurrent(renewal))
    return any(deadline is not None and deadline <= due for deadline in rivals)


def _survivors(writes: list[Write], ended: list[Write]) -> list[Write]:
    alive = [w for w in writes if not any(end.covers(w) for end in ended)]
    deadlines = (w for w in reversed(writes) if deadline_of(w.command) is not None)
    last = next((w for w in deadlines if not is_doom(w.command) or any(e.covers(w) for e in ended)), None)
    if last and last is writes[-1] and last.kind is Kind.OVERWRITE:
        # Its time was up, seen or not. Its own site's notice may have been lost with a master.
        due = deadline_of(last.command) or 0
        if any(end.name == b"@expired" and due < int(end.command[2]) for end in ended):
            return []
    if last is None or not any(end.covers(last) and end.name == b"@expired" for end in ended):
        return alive
    # A site that had not heard of the deadline will send no notice for what it wrote before it.
    due_us = min((deadline_of(last.command) or 0) * 1000, max(end.timestamp for end in ended))
    # Sites forget older notices at different times, so those must not decide.
    since = [last, *(end for end in ended if not last.covers(end))]
    return [w for w in alive if w.timestamp >= due_us or any(map(w.covers, since))]
