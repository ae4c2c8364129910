"""Brings a list in line with a census.

Of a long list, a census and a probe carry only the ends, where pushes and pops happen. The middle
is found again by its length and its neighbours, and then counts as one element.
"""

from collections import Counter, deque
from collections.abc import Iterable, Iterator
from itertools import compress, count, filterfalse
from operator import ne
from typing import NamedTuple

from rreplay.core.effects import Kind
from rreplay.core.frames import Command
from rreplay.core.keys.history import History, brings_element, is_replacement
from rreplay.core.keys.steps import Step
from rreplay.core.merging.pops import pop_of
from rreplay.core.writes import Write

WHOLE_LIST = 2**40
MARGIN = 64

_ANCHOR = 16
_SLACK = 10_000  # pushes between a probe and its mend
_MIDDLE = None

Elements = list[bytes | None]


class Ends(NamedTuple):
    head: list[bytes]
    hidden: int
    tail: list[bytes]


def reach(writes: Iterable[Write]) -> int:
    """How deep into either end these writes can have changed a list."""
    depth, replaced = MARGIN, 0
    for write in writes:
        name, command = write.name, write.command
        if name in (b"lpush", b"rpush"):
            depth += len(command) - 2
        elif name == b"@give":
            depth += 1
        elif pop := pop_of(command):
            depth += pop[1]
        elif is_replacement(write):
            replaced = max(replaced, abs(int(command[2][2])))
        elif write.effect.family == "list":
            return WHOLE_LIST
    return depth + replaced


def reach_of_leftovers(writes: Iterable[Write]) -> int:
    """How much of each end shows what is left of these writes' pushes."""
    return MARGIN + sum(len(write.command) - 2 for write in writes if write.kind is Kind.PUSH)


def probe(history: History, depth: int) -> Step | None:
    """None once the last probe shows that much of each end. It reads more, as clients go on pushing."""
    content = history.content
    is_short = isinstance(content, list) and content[1] and len(content[0]) < depth
    if content is None or not history.fingerprint or is_short:
        return Step(probe=[b"@content", history.key, b"%d" % (depth + _SLACK)])
    return None


def _places(elements: list[bytes], anchor: list[bytes]) -> Iterator[int]:
    starts = compress(count(), map(anchor[0].__eq__, elements))
    return (at for at in starts if elements[at : at + len(anchor)] == anchor)


def _aligned(listed: Ends, mine: Ends) -> tuple[Elements, Elements] | None:
    """Both as elements around the same middle."""
    if not listed.hidden:
        return None if mine.hidden else ([*listed.head], [*mine.head])
    head, tail = mine.head, mine.tail if mine.hidden else mine.head
    size = len(mine.head) + mine.hidden + len(mine.tail)
    starts = set(_places(tail, listed.tail[:_ANCHOR]))
    for at in _places(head, listed.head[-_ANCHOR:]):
        end = at + len(listed.head[-_ANCHOR:])
        if (start := end + listed.hidden - (size - len(tail))) in starts:
            return [*listed.head, _MIDDLE, *listed.tail], [*head[:end], _MIDDLE, *tail[start:]]
    return None


def expected(listed: Elements, later: list[Write], with_pops: bool) -> Elements:
    elements = deque(listed)
    for write in later:
        name, command = write.name, write.command
        if name == b"lpush":
            elements.extendleft(command[2:])
        elif name in (b"rpush", b"@insert"):
            elements.extend(command[2 if name == b"rpush" else 4 :])
        elif write.kind is Kind.TAKE and with_pops:
            for _ in range(min(len(elements), int(command[3]) if name == b"@pop" else 1)):
                elements.popleft() if command[2] == b"L" else elements.pop()
    return list(elements)


def _without(elements: Elements, unwanted: Counter[bytes | None]) -> Elements:
    """Takes each from the head, and out of `unwanted`."""
    if (first := unwanted.total()) == 0 or Counter(elements[:first]).items() == unwanted.items():
        unwanted.clear()
        return elements[first:]
    kept = []
    for element in elements:
        if unwanted.get(element):
            unwanted[element] -= 1
        else:
            kept.append(element)
    return kept


def _sides(elements: Elements) -> tuple[Elements, Elements]:
    """What lies before and after the middle, each from the outside in."""
    at = elements.index(_MIDDLE)
    return elements[:at], elements[:at:-1]


def _drop(key: bytes, mine: Elements, extra: Counter[bytes | None]) -> tuple[list[Command], Elements]:
    """LREM searches from an end, so each element is dropped from the one that it is near."""
    has_middle = _MIDDLE in mine
    sides = _sides(mine) if has_middle else (mine, []) if mine[0] in extra else ([], mine[::-1])
    commands, kept, left = [], [], extra.copy()
    for direction, side in zip((b"1", b"-1"), sides, strict=True):
        before = left.copy()
        kept.append(_without(side, left))
        if dropped := list(_surplus(before, left).elements()):
            commands.append(
                [b"@drop", key, direction, dropped, b"%d" % (has_middle and 2 * len(side) + _SLACK)]
            )
    return commands, [*kept[0], *[_MIDDLE] * has_middle, *kept[1][::-1]]


def _common_suffix(a: Elements, b: Elements) -> int:
    return next(compress(count(), map(ne, reversed(a), reversed(b))), min(len(a), len(b)))


def _surplus(a: Counter[bytes | None], b: Counter[bytes | None]) -> Counter[bytes | None]:
    """`a - b`, with no line of Python for what the two have in common."""
    differing = filterfalse(b.items().__contains__, a.items())
    return Counter({element: n - m for element, n in differing if n > (m := b.get(element, 0))})


def _reorder(key: bytes, mine: Elements, expected: Elements) -> list[Command]:
    """Replaces as little of the ends as it can."""
    if _MIDDLE in mine:
        sides = list(zip((b"L", b"R"), _sides(mine), _sides(expected), strict=True))
    else:
        both = (b"L", mine, expected), (b"R", mine[::-1], expected[::-1])
        sides = [max(both, key=lambda side: _common_suffix(*side[1:]))]
    changes = []
    for end, old, new in sides:
        if old != new:
            same = _common_suffix(old, new)
            changes.append([end, old[: len(old) - same], new[: len(new) - same]])
    return [[b"@reorder", key, changes, b"%d" % _SLACK]]


def conform(
    history: History, census: Write, content: Ends, later: list[Write], disputed: bool, places: Iterable[int]
) -> Step:
    """The elements at `places` are known to be right here."""
    queue = history.queue
    key, incomplete = history.key, bool(census.command[4])
    owed = {write.order for write in queue.owed}
    unknown = [write for write in later if brings_element(write)]
    takes = [write for write in later if write.kind is Kind.TAKE]
    exact = not disputed and not unknown and all(write.name != b"@ltake" for write in takes)
    aligned = _aligned(Ends(*census.command[2] or ([], 0, [])), content)
    if aligned is None:
        queue.disordered = True
        queue.depth, queue.owes_census, queue.astray = queue.depth * 4 + MARGIN, True, True
        return Step()
    listed, mine = aligned
    queue.depth //= 2
    wanted = expected(listed, later, exact)
    if _MIDDLE in listed and _MIDDLE not in wanted:
        wanted, exact = expected(listed, later, False), False
    middle, shorter = mine.index(_MIDDLE) if _MIDDLE in mine else len(mine), len(content.head) - len(mine)
    for place in places if len(wanted) == len(mine) else ():
        if place < middle or (place := place - shorter) > middle:
            wanted[place] = mine[place]
    have, need = Counter(mine), Counter(wanted)
    extra, missing = _surplus(have, need), _surplus(need, have)

    # What a move brought here has no name in the window, so nothing can be called gone.
    keeps_extra = bool(extra) and (incomplete or any(write.order not in owed for write in unknown))
    commands, mine = _drop(key, mine, extra) if extra and not keeps_extra else ([], mine)
    credit = any(map(census.covers, queue.owed))
    if credit:
        queue.owed = [
            w for w in queue.owed if not census.covers(w) or (incomplete and w.origin != census.origin)
        ]
        if missing:
            commands.append([b"rpush", key, *missing.elements()])
            mine += missing.elements()
    else:
        wanted = _without(wanted, missing.copy())
    queue.owes_census = keeps_extra or bool(missing and not credit)
    queue.astray = bool(takes and not exact)
    queue.disordered |= keeps_extra
    if keeps_extra or mine == wanted:
        return Step(commands)
    return Step([*commands, *_reorder(key, mine, wanted)])
