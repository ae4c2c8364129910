"""Which copy of a key a client wrote on, where an expiry has ended some copies and not others.

Other sites can only guess that from what the write had seen. Its own site knows what had run there,
so it answers for its clients: it voids the notices that would take away what they renewed, and gives
a deadline to a counter that they counted on from a copy that has ended.
"""

from typing import NamedTuple

from rreplay.core.effects import COUNTING, Kind, deadline_of, is_doom
from rreplay.core.frames import Command
from rreplay.core.keys.canonical import Living, by_order, living, living_for, name_of
from rreplay.core.keys.history import History, since_reset
from rreplay.core.keys.steps import Moment, is_deadline
from rreplay.core.writes import Write

_GHOST_LIFE_MS = 1000


class _Copy(NamedTuple):
    has_base: bool
    writes: list[Write]

    def loses_to(self, notice: Write, now: Living) -> bool:
        first = now.overwrite
        if self.has_base and not first:
            return True
        return any(
            notice.covers(write) and not is_deadline(write) and not (first and write.order < first.order)
            for write in self.writes
        )


def _copy_under(own: Write, history: History, ordered: list[Write]) -> _Copy:
    """What the key held here when a client made that write."""
    if own.order not in history.expiry.ran_before:
        then = living_for(own, ordered)
        return _Copy(then.has_base, then.writes)
    ran, length = history.expiry.ran_before[own.order]
    start, rest = since_reset(ran[:length])
    if start and start.kind is Kind.SNAPSHOT:
        then = living_for(start, ordered)
        return _Copy(then.has_base, then.writes + rest)
    return _Copy(not start, [start, *rest] if start and start.kind is not Kind.NOTICE else rest)


def kept(history: History, moment: Moment) -> Command | None:
    """Names the notices that would end some of what a client here has renewed beyond them."""
    ordered = sorted(history.writes, key=by_order)
    deadlines = [
        (w, deadline_of(w.command) or 0) for w in ordered if is_deadline(w) and not is_doom(w.command)
    ]
    own = [write for write, _ in deadlines if moment.is_own(write)]
    if not own:
        return None
    renewal, now = own[-1], living(ordered)
    if not now.ended or (now.overwrite and renewal.order < now.overwrite.order):
        return None
    deadline = deadline_of(renewal.command) or 0
    if any(n.name == b"@expired" and n.covers(renewal) and int(n.command[2]) >= deadline for n in now.ended):
        return None  # the renewed copy has had its time too
    shortest_since = min(at for write, at in deadlines if write.order >= renewal.order)
    shortest = min(at for _, at in deadlines)
    copy = _copy_under(renewal, history, ordered)
    void = {
        name_of(notice)
        for notice in now.ended
        if notice.name == b"@expired"
        and (due := int(notice.command[2])) < shortest_since
        # One that had seen the renewal came of an older deadline that ran late, or else of a client's.
        and (shortest <= due or not notice.covers(renewal))
        and copy.loses_to(notice, now)
    }
    return [b"@kept", history.key, *sorted(void)] if void else None


def doom(history: History, moment: Moment) -> Command | None:
    """A client that counted on from a count that has ended did not see 1, so it will set no deadline."""
    ordered = sorted(history.writes, key=by_order)
    now = living(ordered)
    # A deadline that found no key at another site is lost in that site's snapshot of none.
    if empty := next((w for w in reversed(ordered) if w.kind is Kind.SNAPSHOT and not w.command[2]), None):
        now = now._replace(writes=[write for write in now.writes if not empty.covers(write)])
    counted = [write for write in now.writes if write.name in COUNTING and moment.is_own(write)]
    if (
        all(notice.name == b"@emptied" for notice in now.ended)
        or not counted
        or history.expiry.doomed is counted[0]
    ):
        return None
    if any(is_deadline(write) or write is now.overwrite for write in now.writes):
        return None
    copy, alive = _copy_under(counted[0], history, ordered), {write.order for write in now.writes}
    if not (
        copy.has_base
        or any(write.order not in alive and not is_deadline(write) for write in copy.writes)
        or any(is_deadline(write) and write.concurrent(counted[-1]) for write in ordered)
    ):
        return None
    history.expiry.doomed = counted[0]
    return [b"@doom", history.key, b"%d" % (moment.now_ms + _GHOST_LIFE_MS)]
