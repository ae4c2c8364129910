"""Lists, streams and sorted sets that are consumed by position.

The stream says LPOP, not which element. So a remote pop runs only while this copy is in step with
the origin's, and is skipped otherwise: no copy ever loses an element that no client took. When
copies are out of step, the site that consumed last ships a census of what it still has. The others
drop what the census covers but lacks, take its order, and answer with their own if they know of
more that is gone.
"""

from collections.abc import Collection

from rreplay import rdb
from rreplay.core.effects import Cell, Kind
from rreplay.core.frames import Command, site_of
from rreplay.core.keys import lists, replacements, streams
from rreplay.core.keys.adoption import type_of
from rreplay.core.keys.canonical import Canonical
from rreplay.core.keys.history import History, brings_element, is_replacement
from rreplay.core.keys.lanes import Lanes, Strays, trusted
from rreplay.core.keys.steps import SETTLED, WAITING, Moment, Step, is_deadline
from rreplay.core.writes import Write

_PATIENCE_US = 1_000_000  # before a site that did not consume last ships a census itself
_PATIENCE_PER_KEY_US = 2000
_SHORT_LIST = 2000  # elements at each end


def is_queue(right: Canonical) -> bool:
    families = {write.effect.family for write in right.rest} - {""}
    ordered = right.census or any(write.kind in (Kind.PUSH, Kind.TAKE) for write in right.rest)
    return bool(ordered) and len(families) <= 1 and families <= {"list", "zset", "stream"}


def rerun(history: History, writes: list[Write], moment: Moment) -> Step:
    """Runs again what can be, but no element that was taken here. A census makes up for the rest."""
    commands, kept = list[Command](), []
    for write in writes:
        if write.order in history.queue.left:
            commands += filter(None, [history.queue.left[write.order]])
        elif write.kind is Kind.TAKE or write.name == b"@give":
            history.skip(write)
            continue
        else:
            commands.append(moment.runnable(write))
        kept.append(write)
    return Step(commands, kept)


def next_step(history: History, right: Canonical, ran: list[Write], moment: Moment) -> Step:
    if not history.queue.trims:
        return _step(history, right, ran, moment)
    top = history.content
    if history.fingerprint or not isinstance(top, bytes):
        return Step(probe=[b"@top", history.key])
    trims, step = streams.late_trims(history, right, top), _step(history, right, ran, moment)
    return step._replace(commands=[*trims, *step.commands])


def _step(history: History, right: Canonical, ran: list[Write], moment: Moment) -> Step:
    queue = history.queue
    census = right.census
    if (wiped := rerun(history, _wiped(history, right, ran), moment)).writes:
        queue.stray()
        return wiped

    later = [w for w in right.rest if not is_deadline(w) and not (census and census.covers(w))]
    places: Collection[int] = ()
    if _only_replacements_race(history, right, ran):
        pushes_disputed = bool(census) or _is_disputed(right, _others(later), {})
        conforms = census and census is not queue.conformed and not moment.is_own(census)
        depth = _depth_to_conform(history, right, census) if census and conforms else _SHORT_LIST
        mend, places = replacements.by_index(history, right.rest, pushes_disputed, depth, moment)
        if mend is not SETTLED:
            return mend
        if places:
            later, queue.astray, queue.owed = _others(later), False, []
    disputed = _is_disputed(right, later, history.strays)
    if census and census is not queue.conformed:
        queue.said_astray = False
        if not moment.is_own(census):
            step = _conform(history, right, census, later, disputed, moment, places)
            # At once, or a busy site's next census could come first every time.
            answers = queue.owes_census and not step.probe
            return step._replace(note=_census(history, right)) if answers else step
        queue.conformed = census
    if not (disputed or queue.astray or queue.owes_census or queue.owed):
        queue.waiting_since_us = 0
        buried, queue.buried = queue.buried * queue.disordered, 0
        queue.disordered = False
        queue.depth += buried
        return Step(note=_census(history, right)) if buried else SETTLED

    if census:
        history.trim_below(census, moment.floor)
    now_us = moment.now_ms * 1000
    queue.waiting_since_us = queue.waiting_since_us or now_us
    takes = streams.reads_first([w for w in right.rest if w.kind is Kind.TAKE or w.name == b"@give"])
    leads = (disputed and moment.is_own((takes or later)[-1])) or (queue.astray and queue.owed)
    patience_us = _PATIENCE_US + moment.unsettled * _PATIENCE_PER_KEY_US
    if not (leads or queue.owes_census or now_us - queue.waiting_since_us > patience_us):
        return WAITING
    return Step(note=_census(history, right))


def _others(writes: list[Write]) -> list[Write]:
    return [write for write in writes if not is_replacement(write)]


def _only_replacements_race(history: History, right: Canonical, ran: list[Write]) -> bool:
    """With each other and with pushes. Then an index still says which element was meant."""
    sets = list(filter(is_replacement, right.rest))
    if not sets or not (history.queue.astray or right.census or _is_disputed(right, right.rest, {})):
        return False
    firsts = {write.origin: write for write in reversed(sets)}.values()
    if right.start and not all(first.covers(right.start) for first in firsts):
        return False
    others = [write for write in _others(right.rest) if not is_deadline(write)]
    shifts = [write for write in others if write.name not in (b"lpush", b"rpush")]
    if right.census:
        return not shifts and not any(w.kind is Kind.CENSUS and w.command[4] for w in history.writes)
    has_run = {write.order for write in ran}
    return not shifts or (
        all(w.order in has_run and all(first.covers(w) for first in firsts) for w in shifts)
        and not _is_disputed(right, others, history.strays)
    )


def _census(history: History, right: Canonical) -> Command:
    queue = history.queue
    is_stream = any(write.effect.family == "stream" for write in right.rest)
    incomplete = queue.astray if is_stream else bool(queue.owed)
    queue.astray = queue.owes_census = False
    queue.waiting_since_us = 0
    depth = lists.reach(right.rest) + queue.depth
    return [b"@census", history.key, b"1" if incomplete else b"", b"%d" % depth]


def defers_to_consumer(history: History, right: Canonical, moment: Moment) -> bool:
    """Until the consumer answers this site's census, this copy may hold what it took. So a request for the
    key is left to the consumer, unless that has asked too."""
    last = next((write for write in reversed(right.rest) if write.kind is Kind.TAKE), None)
    if not last or moment.is_own(last) or not right.census or not moment.is_own(right.census):
        return False
    return not any(w.name == b"@want" and site_of(w.origin) == site_of(last.origin) for w in history.writes)


def may_hold_taken(history: History, right: Canonical, moment: Moment) -> bool:
    """Until a consumer has answered the census, a snapshot could bring back what it took."""
    census = right.census
    if not census or census.within(moment.stable):
        return False
    takes = [write for write in history.writes if write.kind is Kind.TAKE]
    if not takes:
        return moment.is_own(census)  # a refill's, whose window has none of the pops
    return any(take.origin != census.origin and not moment.is_own(take) for take in takes)


def _wiped(history: History, right: Canonical, ran: list[Write]) -> list[Write]:
    """Pushes that a late overwrite or a replay ran over."""
    pushes = [write for write in right.rest if write.kind is Kind.PUSH]
    present = {write.order for write in (*ran, *history.queue.owed)}
    wiped = [write for write in pushes if write.order not in present]
    credited = history.queue.conformed
    return [w for w in wiped if w.name != b"@give" or not (credited and credited.covers(w))]


def _is_disputed(right: Canonical, later: list[Write], strays: Strays) -> bool:
    lanes, start = Lanes(), right.start
    for write in later:
        if lanes.add(write) or not trusted(write, right.census, strays):
            return True
        if write.kind is Kind.TAKE and start and not right.census and not write.covers(start):
            return True
        if write.name == b"@insert" and right.census and not write.covers(right.census):
            return True
    return False


def _depth_to_conform(history: History, right: Canonical, census: Write) -> int:
    """Enough to find the census's ends again, whatever has happened since."""
    ends = census.command[2]
    listed = len(ends[0]) if ends and not isinstance(ends, bytes) and ends[1] else lists.WHOLE_LIST
    return listed + lists.reach(right.rest) + history.queue.depth


def _conform(
    history: History,
    right: Canonical,
    census: Write,
    later: list[Write],
    disputed: bool,
    moment: Moment,
    places: Collection[int],
) -> Step:
    queue = history.queue
    payload, incomplete = census.command[2], bool(census.command[4])
    families = {write.effect.family for write in right.rest} - {""}
    family = type_of(payload) or next(iter(families), "list" if queue.owed else "")
    if family == "stream":
        return streams.install(history, right, census, later, disputed, moment)
    content, history.content = history.content, None
    if content is None or not history.fingerprint:
        return Step(probe=[b"@content", history.key, b"%d" % _depth_to_conform(history, right, census)])
    queue.conformed, queue.waiting_since_us = census, 0
    history.trim_below(census, moment.floor)
    types = {family, type_of(content)} - {""}
    if types == {"list"}:
        ends = lists.Ends._make(content[:3] or ([], 0, []))
        step = lists.conform(history, census, ends, later, disputed, places)
    elif types == {"zset"} and isinstance(content, bytes):
        step = _conform_zset(history, census, content, later)
    else:
        queue.astray, queue.owed, history.unchecked = False, [], True
        step = Step()
    # Sites that are all owed elements would only talk over the one that has them.
    can_help = not queue.owed or any(moment.is_own(w) and brings_element(w) for w in right.rest)
    queue.owes_census = (queue.owes_census or incomplete) and can_help
    queue.in_step = not (disputed or queue.astray or queue.owes_census or queue.owed)
    return step


def _conform_zset(history: History, census: Write, content: bytes, later: list[Write]) -> Step:
    mine = set(rdb.zset_members(content)) if content else set()
    listed = set(rdb.zset_members(census.command[2])) if census.command[2] else set()
    touched = {cell for write in later for cell in write.effect.cells(write.command)}
    gone: set[Cell] = set(mine - listed - touched)
    history.queue.astray = any(write.kind is Kind.TAKE for write in later)
    history.queue.owes_census = bool(listed - mine - touched)
    history.mending = len(history.ran), gone
    return Step([[b"zrem", history.key, *gone]] if gone else [])
