"""Apply, then compare and mend: the next step that brings one key to its right order.

Every step can itself race with a client. The stream shows that, and the rule runs again.
"""

from rreplay.core.effects import Cell, FieldDeadline, Kind, deadline_of, is_doom, narrowed, without_deadline
from rreplay.core.keys import copies, leftovers, lists, queues
from rreplay.core.keys.adoption import adopt
from rreplay.core.keys.canonical import Canonical, by_order, canonical, effective, living
from rreplay.core.keys.history import History, brings_element
from rreplay.core.keys.steps import SETTLED, WAITING, Moment, Step, is_deadline
from rreplay.core.writes import Floor, Order, Write

LONG_HISTORY = 200

_CELL_KINDS = (Kind.ASSIGN, Kind.ADD)
_EMPTY: Order = (0, "", 0)
_NOTICE_MS = 10_000
_LAST_WORD_MS = 2000

CellState = tuple[Order | None, set[Order]]
"""A cell's last assignment, and the increments since."""


def next_step(history: History, moment: Moment) -> Step:
    if history.has_notices and (note := copies.kept(history, moment)):
        return Step(note=note)
    right = canonical(history.writes)
    if len(history.writes) > LONG_HISTORY and _is_right_below(history, right, moment.floor):
        history.forget_below(moment.floor)
        right = canonical(history.writes)
    if _holds(history, right, moment):
        return WAITING
    if history.expiry.found_no_key and right.start and _is_counted_after_doom(right.rest):
        history.displaced, history.expiry.found_no_key = True, False
    lacking = history.lacking or history.displaced
    step = _compare(history, right, moment)
    if step.writes and (history.has_notices or any(map(is_deadline, step.writes))):
        condition = history.unless_renewed(len(step.commands), len(step.writes), lacking)
        step = step._replace(commands=[condition, *step.commands])
    if history.has_notices and (step.writes or step is SETTLED) and (note := copies.doom(history, moment)):
        return step._replace(note=note)
    if step is not SETTLED:
        return step
    history.ran = [right.start, *right.rest] if right.start else right.rest
    if history.owes_snapshot or _is_asked(history, right, moment):
        return _snapshot(history, right, moment)
    if _awaits_notice(right, moment) or _awaits_rival(history, moment):
        return WAITING
    history.queue.in_step, history.failures, history.expiry.outlived, history.queue.left = True, 0, False, {}
    return SETTLED


def _is_right_below(history: History, right: Canonical, floor: Floor) -> bool:
    """A hot key may never settle. Its stable writes can go all the same, once no mend needs them."""
    in_doubt = history.lacking or history.unsure or history.displaced or history.failures
    if floor is history.floor or in_doubt or history.has_notices or queues.is_queue(right):
        return False
    position, start = floor.position, right.start
    if any(
        write.kind is Kind.SNAPSHOT and not write.within(position) and not write.stamp.has_seen(position)
        for write in history.writes
    ):
        return False
    ran_start, ran = history.since_reset()
    if _identity(start) != _identity(ran_start):
        return bool(start and not start.within(position) and start.timestamp >= history.replayable_after)
    ran = effective(ran)
    wanted, found = ([w for w in writes if w.within(position)] for writes in (right.rest, ran))
    if _only_cells(right.rest + ran):
        return wanted == sorted(found, key=by_order)
    return wanted == found == ran[: len(found)]


def _snapshot(history: History, right: Canonical, moment: Moment) -> Step:
    if queues.may_hold_taken(history, right, moment):
        return WAITING
    history.owes_snapshot = False
    return Step(note=[b"@snap", history.key])


def _awaits_notice(right: Canonical, moment: Moment) -> bool:
    """Another site's deadline has just passed. It may not have run here, so its notice ends this copy."""
    for write in reversed([right.start, *right.rest]):
        if write and (deadline := deadline_of(write.command)) is not None:
            return not moment.is_own(write) and 0 <= moment.now_ms - deadline < _NOTICE_MS
    return False


def _awaits_rival(history: History, moment: Moment) -> bool:
    """An increment that failed here has not lost while another site's snapshot, which has it, may come."""
    return bool(history.miscounts) and not history.miscounts[-1].within(moment.stable)


def _holds(history: History, right: Canonical, moment: Moment) -> bool:
    if (
        history.expiry.held
        and moment.now_ms < history.expiry.held_until_ms
        and right.start
        and right.start.kind is Kind.NOTICE
    ):
        held = {write.order for write in history.expiry.held}
        if any(write.order in held for write in right.rest):
            return True
    history.expiry.held, history.expiry.held_until_ms = [], 0
    return False


def _is_asked(history: History, right: Canonical, moment: Moment) -> bool:
    snapshot = right.start if right.start and right.start.kind is Kind.SNAPSHOT else None
    if right.census and queues.defers_to_consumer(history, right, moment):
        return False
    return any(
        write.command[0] == b"@want"
        and not moment.is_own(write)
        and not (snapshot and snapshot.covers(write))
        for write in history.writes
    )


def _identity(start: Write | None) -> Order | None:
    if start is None:
        return None
    return _EMPTY if start.kind is Kind.NOTICE or start.name == b"del" else start.order


def _compare(history: History, right: Canonical, moment: Moment) -> Step:
    ran_start, ran = history.since_reset()
    start = right.start
    replayable = bool(start and start.kind is not Kind.DERIVE and start.timestamp >= history.replayable_after)
    unsure, history.unsure = history.unsure, False
    # A replay would bring back what clients here have taken since. A census settles those instead.
    consumed = unsure and any(write.kind is Kind.TAKE and moment.is_own(write) for write in right.rest)
    differs = _identity(start) != _identity(ran_start)
    if unsure and (differs or not consumed) and start and replayable and _may_be_displaced(start, history):
        history.displaced = True

    if history.expiry.outlived and start and start.kind is Kind.NOTICE and not right.rest:
        history.lacking, history.expiry.outlived = True, False
    if history.lacking or history.displaced or differs:
        # A command that this server refuses would be refused again, but a snapshot may cover it.
        fresh = not history.failures or (
            start and start.kind is Kind.SNAPSHOT and not _has_failed(history, start)
        )
        if not (replayable and fresh):
            history.lacking, history.displaced = history.lacking or history.displaced, False
            return _ask(history, right, moment)
        return adopt(history, right) or _replay(history, right, moment)

    queue = queues.is_queue(right) or (history.queue.owes_census and all(map(is_deadline, right.rest)))
    if queue and unsure:
        history.queue.astray = True
        history.queue.owed = [w for w in right.rest if brings_element(w) and not moment.is_own(w)]
    step = _mend_cells(history, right.rest, ran, unsure and not queue, queue, moment)
    if step is None and replayable:
        return adopt(history, right) or _replay(history, right, moment)
    if step is None and not (queue and history.queue.astray):
        return _snapshot(history, right, moment)
    if step is None or (step is SETTLED and queue):
        return queues.next_step(history, right, ran, moment)
    if step is SETTLED:
        history.queue.astray = history.queue.owes_census = False
        history.queue.owed = []
    return step


def _is_counted_after_doom(writes: list[Write]) -> bool:
    return any(is_doom(write.command) for write in writes) and not all(map(is_deadline, writes))


def _has_failed(history: History, snapshot: Write) -> bool:
    return any(write.order == snapshot.order for write in history.ran)


def _may_be_displaced(start: Write, history: History) -> bool:
    """By a concurrent write, or by a mend of earlier ones that raced with it just before the restart."""
    return start.kind is not Kind.OVERWRITE or len(history.writes) > 1


def _only_cells(writes: list[Write]) -> bool:
    families = {write.effect.family for write in writes} - {""}
    return len(families) <= 1 and all(write.kind in _CELL_KINDS for write in writes)


def _cells(writes: list[Write]) -> dict[Cell, CellState]:
    cells: dict[Cell, CellState] = {}
    for write in writes:
        for cell in write.effect.cells(write.command):
            if write.kind is Kind.ASSIGN:
                cells[cell] = write.order, set()
            else:
                cells.setdefault(cell, (None, set()))[1].add(write.order)
    return cells


def _orders(writes: list[Write], cells: set[Cell]) -> dict[Cell, list[Order]]:
    """The order in which each of these cells was written."""
    orders: dict[Cell, list[Order]] = {}
    for write in writes:
        for cell in cells.intersection(write.effect.cells(write.command)):
            orders.setdefault(cell, []).append(write.order)
    return orders


def _mend_cells(
    history: History, right: list[Write], ran: list[Write], unsure: bool, queue: bool, moment: Moment
) -> Step | None:
    """None if only the whole key can be mended."""
    if queue:
        alive = {write.order for write in right}
        if any(w.kind is Kind.PUSH and w.order not in alive for w in ran):
            return None
        scored = {cell for w in right + ran if w.kind is Kind.OPAQUE for cell in w.effect.cells(w.command)}
        if scored and _orders(right, scored) != _orders(effective(ran), scored):
            return None
    elif not _only_cells(right + ran):
        order = [[w.order for w in writes if not is_deadline(w)] for writes in (right, effective(ran))]
        if (unsure and history.contender) or order[0] != order[1]:
            return None
        right, ran = ([w for w in writes if is_deadline(w)] for writes in (right, ran))

    wanted, found = _cells(right), _cells(effective(ran))
    again: set[Cell] = set()
    missing: set[Order] = set()
    for cell in wanted.keys() | found.keys():
        assignment, increments = wanted.get(cell, (None, set()))
        ran_assignment, ran_increments = found.get(cell, (None, set()))
        if assignment == ran_assignment and ran_increments <= increments and not (unsure and assignment):
            missing |= increments - ran_increments
        elif assignment:
            again |= {cell, FieldDeadline(cell)} if isinstance(cell, bytes) else {cell}
        elif isinstance(cell, FieldDeadline) and wanted.get(cell.field, (None,))[0]:
            again.add(cell.field)
        else:
            return None
    writes = []
    for write in right if again or missing else ():
        command = write.command if write.order in missing else None
        if write.kind in _CELL_KINDS and (command := command or narrowed(write.command, again.__contains__)):
            writes.append(write._replace(command=command))
    if missing:
        # The deadline found no key if these writes were all that it had.
        writes = [*(w for w in writes if not is_deadline(w)), *filter(is_deadline, right)]
    commands = [moment.runnable(w) if history.contender or not is_deadline(w) else w.command for w in writes]
    return Step(commands, writes) if writes else SETTLED


def _replay(history: History, right: Canonical, moment: Moment) -> Step:
    start, rest, key = right.start, right.rest, history.key
    assert start is not None
    if queues.is_queue(right) and not (history.lacking or history.displaced):
        ran = history.in_copy()
        if leftovers.matter(ran, moment.is_own):
            if probe := lists.probe(history, lists.reach_of_leftovers(ran)):
                return probe
            history.queue.left |= leftovers.of(ran, history.content)
    if start.kind is Kind.NOTICE or (start.kind is Kind.SNAPSHOT and not start.command[2]):
        first = [b"del", key]
    else:
        first = moment.runnable(start)
        if any(deadline_of(write.command) is not None for write in rest):
            first = without_deadline(first)
    history.lacking, history.displaced, history.queue.conformed, history.queue.owed = False, False, None, []
    if queues.is_queue(right):
        again = queues.rerun(history, rest, moment)
        # No site conforms to its own census, yet this copy is no longer what that one showed.
        history.queue.astray |= bool(right.census and moment.is_own(right.census))
        return Step([first, *again.commands], [start, *again.writes])
    rest = sorted(rest, key=lambda write: is_deadline(write) and _may_find_no_key(write, rest, history))
    return Step([first, *map(moment.runnable, rest)], [start, *rest])


def _may_find_no_key(deadline: Write, rest: list[Write], history: History) -> bool:
    """In its own place in a replay: the writes before it have ended, or later ones stand for them."""
    if is_doom(deadline.command):
        return True
    alive = living(sorted(history.writes, key=by_order)).writes if deadline is rest[0] else []
    return any(w.kind in _CELL_KINDS and not is_deadline(w) and w.order < deadline.order for w in alive)


def _may_be_answered(history: History, moment: Moment) -> bool:
    """A site with a queue to settle lets a request become stable, and answers only once its census is."""
    wants = [w for w in history.writes if w.name == b"@want" and moment.is_own(w)]
    censuses = (w for w in history.writes if w.kind is Kind.CENSUS and not moment.is_own(w))
    return len(wants) < 2 or not all(map(wants[-2].covers, censuses))


def _ask(history: History, right: Canonical, moment: Moment) -> Step:
    """Only another site has the value. If every site has heard and none has it, this copy must do."""
    history.queue.waiting_since_us = 0
    last = next(
        (
            w
            for w in reversed(history.writes)
            if w.kind is Kind.SNAPSHOT or (w.name == b"@want" and moment.is_own(w))
        ),
        None,
    )
    if last is None or last.kind is Kind.SNAPSHOT:
        history.gave_up_ms = 0
        return Step(note=[b"@want", history.key])
    if not last.within(moment.stable):
        return WAITING
    others_ask = any(w.name == b"@want" and not moment.is_own(w) for w in history.writes)
    if not others_ask and (history.failures or _may_be_answered(history, moment)):
        return Step(note=[b"@want", history.key])
    # A site that has no copy either goes last, so that it cannot outvote one that has.
    if not history.gave_up_ms:
        expired, ran = history.since_reset()
        lost = expired and expired.kind is Kind.NOTICE and not right.start and _only_cells(right.rest)
        if lost and not history.failures and _cells(effective(ran)) != _cells(right.rest):
            # What came before the window has expired everywhere, but the rest is still known.
            return _replay(history, right._replace(start=expired), moment)
        history.gave_up_ms = moment.now_ms
        return Step(note=[b"@snap", history.key, b"if present"])
    if moment.now_ms < history.gave_up_ms + _LAST_WORD_MS:
        return WAITING
    history.lacking = False
    return Step(note=[b"@snap", history.key])
