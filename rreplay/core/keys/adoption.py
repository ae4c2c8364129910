"""A queue takes a new start without being rebuilt.

A replay pushes again what clients have popped since, because a pop does not name its element. So where
this copy has all that it should, bar what was popped, it only drops what the new start ends.
"""

from collections import Counter
from itertools import dropwhile

from rreplay import rdb
from rreplay.core.effects import NEVER, Kind, deadline_of
from rreplay.core.frames import Command
from rreplay.core.keys import lists
from rreplay.core.keys.canonical import Canonical
from rreplay.core.keys.history import Content, History, brings_element
from rreplay.core.keys.steps import Step, is_deadline
from rreplay.core.writes import Write

_NAMED = {"list": (b"lpush", b"rpush", b"@insert", b"@give"), "zset": (b"zadd", b"zrem", b"@zrun")}


def type_of(content: Content) -> str:
    if not content:
        return ""
    try:
        return rdb.payload_type(content) if isinstance(content, bytes) else "list"
    except rdb.RdbError:
        return "unknown"  # the batch that restores it reports why


def adopt(history: History, right: Canonical) -> Step | None:
    """None if the key must be replayed."""
    queue = history.queue
    start, key = right.start, history.key
    if (
        not start
        or history.lacking
        or not (start.kind in (Kind.SNAPSHOT, Kind.NOTICE) or start.name == b"del")
    ):
        return None
    payload = start.command[2] if start.kind is Kind.SNAPSHOT else b""
    families = {type_of(payload), *(write.effect.family for write in right.rest)} - {""}
    family = families.pop() if len(families) == 1 else ""
    if family not in _NAMED or (family == "zset" and all(w.kind is not Kind.TAKE for w in history.writes)):
        return None
    ran = history.in_copy()
    has_run = {write.order for write in ran}
    kept = [write for write in right.rest if write.order in has_run and not is_deadline(write)]
    named = all(w.name in _NAMED[family] or (w.kind is Kind.TAKE and not brings_element(w)) for w in kept)
    if not named or not (payload or kept) or _shares_a_score(history.writes):
        return None

    # A long list that was deleted is mostly to go. Its ends tell a replay what to put back.
    ends_do = not (payload or history.displaced or any(write.name == b"@insert" for write in kept))
    if probe := lists.probe(history, lists.reach_of_leftovers(ran) if ends_do else lists.WHOLE_LIST):
        return probe
    content = history.content or b""
    if type_of(content) not in ("", family) or (isinstance(content, list) and content[1]):
        return None
    try:
        mine, expected = _elements(content, family), _expected(_elements(payload, family), kept, family)
    except rdb.RdbError:
        return None
    have, need = Counter(mine), Counter(expected)
    takes = [write for write in kept if write.kind is Kind.TAKE]
    need += _moved_in(mine, have - need, kept, ran)
    if (payload or history.displaced) and (need - have).total() > sum(map(_taken, takes)):
        return None

    history.ran, queue.conformed, queue.owed = [start, *kept], None, []
    queue.astray |= any(w.kind is Kind.TAKE and w.order not in has_run for w in right.rest)
    queue.owes_census |= bool(takes) or (family == "list" and mine != expected)
    queue.in_step = history.displaced = False
    commands: list[Command] = []
    if extra := list((have - need).elements()):
        commands.append([b"@drop", key, b"1", extra, b"0"] if family == "list" else [b"zrem", key, *extra])
    if not any(map(is_deadline, right.rest)) and have & need:
        deadline = deadline_of(start.command) or NEVER
        commands.append([b"persist", key] if deadline == NEVER else [b"pexpireat", key, b"%d" % deadline])
    return Step(commands)


def _moved_in(
    mine: list[bytes], extra: Counter[bytes], kept: list[Write], ran: list[Write]
) -> Counter[bytes]:
    """A move does not name its element. It is among the outermost that no push names, if it is here."""
    gives, moved = {write.order for write in kept if write.name == b"@give"}, Counter[bytes]()
    if not gives:
        return moved
    orders = {write.order for write in kept}
    since = list(dropwhile(lambda write: write.order not in gives, ran))
    unnamed = extra - Counter(_expected([], [w for w in since if w.order not in orders], "list"))
    for end, elements in (b"L", mine), (b"R", mine[::-1]):
        left = sum(write.name == b"@give" and write.command[2] == end for write in since)
        for element in elements:
            if left and moved[element] < unnamed[element]:
                moved[element], left = moved[element] + 1, left - 1
    return moved


def _shares_a_score(writes: list[Write]) -> bool:
    """Whether a score may depend on the order of two sites' writes, which dropping members cannot mend."""
    origins = {write.command[3]: write.origin for write in writes if write.name == b"@zrun"}
    return bool(origins) and any(
        origins.get(cell, w.origin) != w.origin for w in writes for cell in w.effect.cells(w.command)
    )


def _elements(content: Content, family: str) -> list[bytes]:
    if not isinstance(content, bytes):
        return list(content[0])
    return (
        [] if not content else rdb.list_elements(content) if family == "list" else rdb.zset_members(content)
    )


def _expected(elements: list[bytes], writes: list[Write], family: str) -> list[bytes]:
    """If nothing had been popped."""
    if family == "list":
        return [element for element in lists.expected([*elements], writes, False) if element is not None]
    members = set(elements)
    for write in writes:
        if write.name in (b"zadd", b"@zrun"):
            members.update(write.command[3::2])
        elif write.name == b"zrem":
            members.difference_update(write.command[2:])
    return list(members)


def _taken(take: Write) -> int:
    """At most, or none where the command does not say."""
    if take.name in (b"@pop", b"@move"):
        return int(take.command[3]) if take.name == b"@pop" else 1
    name, _, *arguments = take.command[2]
    if name.lower() in (b"lpop", b"rpop", b"lrem", b"zpopmin", b"zpopmax"):
        return abs(int(arguments[0])) if arguments else 1
    return 0
