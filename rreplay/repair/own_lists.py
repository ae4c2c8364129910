"""The lists that clients use at a shard while it is refilled.

The donor's copy of such a list still has what they popped, since a pop does not name its element. So it
does not replace the list here. Its older elements join that list, and a census then tells the other sites
what is gone.
"""

from collections import Counter, deque
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from rreplay.core.effects import EFFECTS, NO_KEY, SWEEPS, Kind
from rreplay.core.frames import Command, Frame, Run, runs_of
from rreplay.core.keys.canonical import canonical
from rreplay.core.keys.history import History, brings_element
from rreplay.core.merging.pops import pop_of
from rreplay.core.tailing.partial import DEADLINES, suits_merge
from rreplay.core.writes import Key

MOST_BYTES = 32 * 1024 * 1024  # of pushes, beyond which every list is replaced like any other key

_ELEMENT_OVERHEAD_BYTES = 100
_PUSHES = (b"lpush", b"rpush")

Taken = dict[Key, Counter[bytes]]


def is_only_astray(history: History) -> bool:
    """Whether a list that has yet to settle has every element that it should, in whatever order."""
    if history.lacking or history.queue.owed or history.expiry.held or history.owes_snapshot:
        return False
    right, (start, ran) = canonical(history.writes), history.since_reset()
    if history.unsure and (right.start or any(map(brings_element, right.rest))):
        return False
    pushes = {write.order for write in right.rest if write.kind is Kind.PUSH}
    return (
        (start and start.order) == (right.start and right.start.order)
        and pushes == {write.order for write in ran if write.kind is Kind.PUSH}
        and all(write.effect.family == "list" for write in right.rest)
    )


def _commands(frames: Iterable[Frame]) -> Iterator[tuple[Frame, int, Command]]:
    for frame in frames:
        for db, commands in runs_of(frame):
            yield from ((frame, db, command) for command in commands)


def _size(elements: list[bytes]) -> int:
    return sum(map(len, elements)) + _ELEMENT_OVERHEAD_BYTES * len(elements)


def taken_in(frames: Iterable[Frame]) -> Taken:
    """What clients popped in these frames, the first of which began on an empty Redis."""
    return _played(frames)[1]


def left_by(frames: Iterable[Frame]) -> dict[Key, deque[bytes]]:
    """The lists that such frames leave, where they do nothing but push and pop."""
    return _played(frames)[0]


def _played(frames: Iterable[Frame]) -> tuple[dict[Key, deque[bytes]], Taken]:
    lists: dict[Key, deque[bytes]] = {}
    unknown: set[Key] = set()
    taken: Taken = {}
    size = 0
    for _, db, command in _commands(frames):
        name, key = command[0].lower(), (db, command[1])
        if name in SWEEPS or size > MOST_BYTES:
            return {}, taken
        if key in unknown or EFFECTS[name].kind in (Kind.SIGNAL, Kind.CENSUS):
            continue
        if name in _PUSHES:
            elements = lists.setdefault(key, deque())
            (elements.extendleft if name == b"lpush" else elements.extend)(command[2:])
            size += _size(command[1:])
        elif name == b"@pop" and len(elements := lists.get(key, deque())) >= int(command[3]):
            pop = elements.popleft if command[2] == b"L" else elements.pop
            taken.setdefault(key, Counter()).update(pop() for _ in range(int(command[3])))
        else:
            unknown.add(key)
            size += _size([command[1]])
    return {key: elements for key, elements in lists.items() if key not in unknown}, taken


class Pushes(NamedTuple):
    by_list: dict[Key, list[Command]]  # also of those that were only popped
    irregular: set[Key]  # something other than pushes and pops happened to them


def pushes_in(runs: Iterable[Run | None], only: Container[Key] | None = None) -> Pushes | None:
    """None if a run is missing, or they are many."""
    found, size = Pushes({}, set()), 0
    for run in runs:
        if run is None or size > MOST_BYTES:
            return None
        for command in run[1]:
            name, key = command[0].lower(), (run[0], command[1])
            if only is not None and key not in only:
                continue
            if name in _PUSHES:
                found.by_list.setdefault(key, []).append(command)
                size += _size(command[1:])
            elif name == b"@pop" or (name == b"@census" and (isinstance(command[2], list) or not command[2])):
                found.by_list.setdefault(key, [])
            elif name not in (b"@astray", b"@check", b"@census", b"@filled"):
                found.irregular.add(key)
            size += _size([key[1]])
    return found


def regular_pushes(
    runs: Iterable[Run | None], only: Container[Key] | None = None
) -> dict[Key, list[Command]]:
    by_list, irregular = pushes_in(runs, only) or Pushes({}, set())
    return {key: commands for key, commands in by_list.items() if key not in irregular}


def elements_of(pushes: Iterable[Command]) -> Counter[bytes]:
    return Counter(element for push in pushes for element in push[2:])


def unread_push(
    key: bytes, elements: list[bytes], before: list[Command], since: list[Command]
) -> Command | None:
    """What clients pushed to a list while no agent read the stream, given the pushes before and since."""
    names = {push[0].lower() for push in (*before, *since)}
    if not before or len(names) != 1:
        return None
    name = names.pop()
    older, newer = elements_of(before), elements_of(since)
    oldest_first = elements if name == b"rpush" else elements[::-1]
    # Those ahead of every known element are older than the frames that were looked at.
    start = next((at for at, element in enumerate(oldest_first) if element in older), 0)
    unread = _without(oldest_first[start:], older + newer)
    return [name, key, *unread] if unread else None


@dataclass
class OwnList:
    pushed: Counter[bytes] = field(default_factory=Counter)
    known: Counter[bytes] = field(default_factory=Counter)  # what the donor has that must not come from there
    filled: Counter[bytes] = field(default_factory=Counter)  # other sites' late pushes that it has had
    popped: int = 0  # at least
    unnamed: int = 0  # elements that moves brought
    newest_first: bool = False
    has_deadline: bool = False

    def so_far(self) -> "OwnList":
        return OwnList(pushed=self.pushed.copy(), popped=self.popped)

    def explains(self, elements: list[bytes]) -> bool:
        return (Counter(elements) - self.pushed).total() <= self.unnamed

    def _older(self, theirs: list[bytes]) -> list[bytes]:
        """The donor's elements that no client here has pushed, newest first."""
        return _without(theirs if self.newest_first else theirs[::-1], self.known)

    def rejoining(
        self,
        key: bytes,
        theirs: list[bytes],
        here: list[bytes],
        before: "OwnList",
        new: Counter[bytes],
        regular: bool,
    ) -> list[Command] | None:
        """For a list that an earlier attempt has copied. It has had all but the `new` elements.

        `before` is `so_far` from before `here` was read. None if the list was not copied, or if it is
        not `regular` and the pops here do not account for all else that it lacks.
        """
        present = Counter(here)
        copied = present - self.pushed
        fewest_taken = before.popped - (self.pushed - present).total()
        absent = _without(self._older(theirs)[::-1], copied)
        gone = Counter(absent) - new
        if self.unnamed or not (copied or self.filled or fewest_taken > 0):
            return None
        if not regular and gone.total() > self.popped - (before.pushed - present).total():
            return None
        newer = _without(absent, gone)
        return [[b"lpush" if self.newest_first else b"rpush", key, *newer]] if newer else []

    def joining(self, key: bytes, theirs: list[bytes], deadline_ms: int | None) -> list[Command]:
        """They commute with whatever clients push and pop meanwhile."""
        older = self._older(theirs)
        commands = [[b"rpush" if self.newest_first else b"lpush", key, *older]] if older else []
        if deadline_ms is not None and not self.has_deadline:
            commands.append([b"pexpireat", key, b"%d" % deadline_ms])
        return commands


def _without(elements: list[bytes], unwanted: Counter[bytes]) -> list[bytes]:
    left, kept = unwanted.copy(), []
    for element in elements:
        if left[element]:
            left[element] -= 1
        else:
            kept.append(element)
    return kept


class OwnLists:
    def __init__(self, donor_seq: int, taken: Taken) -> None:
        """The donor has this shard's frames up to `donor_seq`. `taken` was popped in earlier epochs."""
        self.lists = {key: OwnList(known=elements.copy()) for key, elements in taken.items()}
        self.spoiled: set[Key] = set()  # the copy here may lack an element that no client took
        self.given_up = False
        self._donor_seq, self._size = donor_seq, 0

    def get(self, db: int, key: bytes) -> OwnList | None:
        return None if (db, key) in self.spoiled else self.lists.get((db, key))

    def give_up(self) -> None:
        self.given_up, self.lists, self.spoiled = True, {}, set()

    def hear(self, frames: Iterable[Frame]) -> None:
        for frame, db, command in () if self.given_up else _commands(frames):
            name, key = command[0].lower(), (db, command[1])
            if name in SWEEPS or self._size > MOST_BYTES:
                self.give_up()
                return
            is_of_list = name == b"@filled" or EFFECTS[name].family == "list"
            if key[1] == NO_KEY or not (key in self.lists or is_of_list):
                continue
            if key not in self.lists:
                self.lists[key] = OwnList()
                self._size += 10 * _size([key[1]])
            own = self.lists[key]
            if name in _PUSHES:
                own.pushed.update(command[2:])
                own.known.update(command[2:] if frame.seq <= self._donor_seq else ())
                own.newest_first = name == b"lpush"
                self._size += _size(command[2:])
            elif name == b"@filled":
                own.filled.update(command[2:])
                self._size += _size(command[2:])
            elif not suits_merge(name):
                self.spoiled.add(key)
            if pop := pop_of(command):
                own.popped += pop[1] if name == b"@pop" else 1
            own.unnamed += name == b"@give"
            own.has_deadline = own.has_deadline or name in DEADLINES
