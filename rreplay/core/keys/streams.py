"""A stream's side of a census: it takes the consuming site's copy whole, so that the ids there hold."""

from rreplay.core.effects import Kind, defused
from rreplay.core.frames import Command, Origin
from rreplay.core.keys.canonical import Canonical
from rreplay.core.keys.history import History, is_trim
from rreplay.core.keys.steps import Moment, Step, is_deadline
from rreplay.core.writes import Conflict, Write


def reads_first(takes: list[Write]) -> list[Write]:
    """A producer that caps a stream is not its consumer, and its copy may lack what a group has read."""
    if all(write.name != b"@group" for write in takes):
        return takes
    return [write for write in takes if not is_trim(write)]


def install(
    history: History, right: Canonical, census: Write, later: list[Write], disputed: bool, moment: Moment
) -> Step:
    """A stream takes the census's ids, unless this site has handed out its own since."""
    queue = history.queue
    takes = [w for w in right.rest if w.kind is Kind.TAKE and (moment.is_own(w) or w.origin == census.origin)]
    takes = reads_first(takes)
    declines = (takes and moment.is_own(takes[-1])) or (census.command[4] and not queue.astray)
    key, top = history.key, None if history.fingerprint else history.content
    if top is None and not declines:
        return Step(probe=[b"@top", key])
    queue.conformed, queue.waiting_since_us = census, 0
    if declines:
        queue.owes_census = True
        return Step()
    history.trim_below(census, moment.floor)
    writes = [w for w in later if w.kind is Kind.PUSH or not disputed]
    queue.astray, queue.in_step = len(writes) < len(later), not disputed
    history.mending = len(history.ran), set()
    lost = _undone(history, right, census, writes, moment)
    writes += filter(is_deadline, right.rest)
    restore = defused([b"@restore", *census.command[1:4]], moment.now_ms)
    return Step([[b"@lift", key, top], restore, *map(moment.runnable, writes), [b"@lower", key]], lost=lost)


def _undone(
    history: History, right: Canonical, census: Write, again: list[Write], moment: Moment
) -> list[Conflict]:
    """This site's reads, acknowledgements and deletes that the census may lack, and that do not run again."""
    strays = [w for w in history.writes if w.name == b"@astray" and not moment.is_own(w)]
    first_strays = {write.origin: write for write in reversed(strays)}.values()
    kept = {write.order for write in again}
    undone = [
        write
        for write in right.rest
        if write.kind is Kind.TAKE and moment.is_own(write) and not is_trim(write)
        if write.order > history.queue.undone_until and write.order not in kept
        if not all(other.covers(write) for other in (census, *first_strays))
    ]
    history.queue.undone_until = undone[-1].order if undone else history.queue.undone_until
    return [Conflict(history.db, history.key, "lost", write, census) for write in undone]


def late_trims(history: History, right: Canonical, top: bytes) -> list[Command]:
    """Makes up for skipped trims. Each spares what its origin had not seen, and all that may lie above."""
    newest: dict[tuple[Origin, bytes], Write] = {(w.origin, w.command[2][2]): w for w in history.queue.trims}
    caps = [write for write in history.queue.trims if write.command[2][2] == b"MAXLEN"]
    lowest = [min(reversed(caps), key=lambda write: int(write.command[2][3]))] if caps else []
    added = [write for write in right.rest if write.kind is Kind.PUSH]
    alive, commands = {write.order for write in right.rest}, []
    for trim in (w for w in (*lowest, *newest.values()) if w.order in alive):
        unseen = [write for write in added if not trim.covers(write)]
        firsts = {write.origin: write for write in reversed(unseen)}.values()
        spared = sum(not all(first.covers(write) for first in firsts) for write in added)
        commands.append([b"@trim", history.key, top, b"%d" % len(unseen), b"%d" % spared, trim.command[2]])
    history.queue.trims = []
    return commands
