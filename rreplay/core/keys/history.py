"""What a worker knows about one contended key: its writes, and the order in which they ran here."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from rreplay.core.effects import COUNTING, NEVER, Cell, Kind, deadline_of, defused, is_doom, narrowed
from rreplay.core.frames import Command, Origin, site_of
from rreplay.core.keys import leftovers
from rreplay.core.keys.canonical import MARKS, RESETS, WHOLE, by_order, canonical, without_revived
from rreplay.core.keys.lanes import Lanes, Strays, trusted
from rreplay.core.keys.states import ExpiryState, QueueState
from rreplay.core.keys.winners import Winners
from rreplay.core.merging.pops import counted_pop
from rreplay.core.writes import Conflict, Floor, Write

_EXACT = frozenset({b"set", b"del", b"incr", b"incrby", b"@expired", b"@function"})
"""Conflicts among these leave nothing for the digest check to find."""

_HOLD_MS = 1000
_SUMMARIES = (Kind.NOTICE, Kind.SNAPSHOT, Kind.CENSUS)

Content = bytes | list[Any]
"""A value as DUMP gives it, or a list's `Ends` and then any elements that the probe named by index."""


@dataclass(slots=True, eq=False)
class History:
    db: int
    key: bytes
    floor: Floor
    writes: list[Write] = field(default_factory=list)
    ran: list[Write] = field(default_factory=list)
    in_flight: list[Write] = field(default_factory=list)  # they run after any local write yet to be heard of
    replayable_after: int = 0  # an overwrite before this has lost some of its followers
    needed_until: int = 0  # the timestamp of the last write that makes this history matter
    contender: Write | None = None  # the later of the last concurrent pair
    unchecked: bool = False
    must_check: bool = False  # even if the contender is another site's
    lacking: bool = False  # the copy here is not what `ran` says
    unsure: bool = False  # after a restart, concurrent writes may have run in any order
    displaced: bool = False  # so the start may have run over later writes
    owes_snapshot: bool = False
    failures: int = 0
    miscounts: list[Write] = field(default_factory=list)  # the failures of increments, until it settles
    gave_up_ms: int = 0  # on an answer to its request for a snapshot
    due_us: int = 0
    rested_us: int = 0

    expiry: ExpiryState = field(default_factory=ExpiryState)
    queue: QueueState = field(default_factory=QueueState)
    content: Content | None = None  # as of the last probe, with its fingerprint
    fingerprint: bytes = b""  # empty if the probe read only a stream's top id
    # Of a mend in flight that `ran` will not show: the length of `ran` before it, and what it removes.
    mending: tuple[int, set[Cell]] | None = None

    # Indexes of `writes`
    strays: Strays = field(init=False)
    _winners: Winners = field(init=False)
    _last: dict[Origin, Write] = field(init=False)
    _census: Write | None = field(init=False)
    _snapshot: Write | None = field(init=False)
    _family: str = field(init=False)
    _implied: Write | None = field(init=False)
    _notices: dict[Origin, Write] = field(init=False)
    _lanes: Lanes = field(init=False)

    def __post_init__(self) -> None:
        self._forget()

    def _forget(self) -> None:
        self._census = self._snapshot = self._implied = None
        self._last, self._notices, self.strays = {}, {}, {}
        self._family, self._lanes, self._winners = "", Lanes(), Winners()

    def load(self, writes: list[Write]) -> None:
        """Start from writes that are known to have settled."""
        self.writes = []
        self._forget()
        for write in self._usable(sorted(writes, key=by_order)):
            self.add(write)
        start, rest, census = canonical(self.writes)
        self.ran = [start, *rest] if start else rest
        self.queue.conformed, self.queue.in_step = census, True

    def _usable(self, writes: list[Write]) -> list[Write]:
        """A summary is no start once writes that it does not cover are forgotten. It is stable by
        then, so it goes, with all that it covers."""
        for summary in [w for w in writes if w.kind in _SUMMARIES]:
            if not summary.stamp.has_seen(self.floor.position):
                writes = [w for w in writes if w is not summary and not summary.covers(w)]
                self.replayable_after = summary.timestamp
        return writes

    def trim(self, floor: Floor) -> None:
        self.floor = floor
        if any(write.within(floor.position) for write in self.writes):
            ran = self.since_reset()[1]
            newer = [write for write in self.writes if not write.within(floor.position)]
            self.load(without_revived(newer, self.writes) if self._notices else newer)
            self.expiry.ran_before = {
                k: v for k, v in self.expiry.ran_before.items() if k[0] > floor.timestamp
            }
            # With fewer notices in sight, other writes may look dead. What has run stays what it is.
            start, kept = self.since_reset()[0], {write.order for write in self.writes}
            self.ran = [*([start] if start else []), *(write for write in ran if write.order in kept)]

    def forget_below(self, floor: Floor) -> None:
        """As `trim`, for a key that is not settled."""
        start, rest = self.since_reset()
        self.trim(floor)
        self.ran = [write for write in (start, *rest) if write and not write.within(floor.position)]

    def reopen(self, floor: Floor, writes: list[Write]) -> None:
        """Take in the settled writes above this lower floor, also those that went with a summary."""
        first = {write.origin: write.order for write in sorted(self.writes, key=by_order, reverse=True)}
        older = [write for write in writes if write.origin not in first or write.order < first[write.origin]]
        newer, ran, conformed, in_step = self.writes, self.ran, self.queue.conformed, self.queue.in_step
        self.floor = floor
        self.load(older)
        for write in newer:
            self.add(write)
        if self.mending:
            self.mending = self.mending[0] + len(self.ran), self.mending[1]
        self.ran += ran
        self.queue.conformed, self.queue.in_step = conformed or self.queue.conformed, in_step

    def since_reset(self) -> tuple[Write | None, list[Write]]:
        return since_reset(self.ran)

    def in_copy(self, pending: Sequence[Write] = ()) -> list[Write]:
        """The writes that made the copy here, with those inside a snapshot that it started from."""
        start, rest = since_reset([*self.ran, *pending])
        if not start or start.kind is not Kind.SNAPSHOT:
            return rest
        return [
            *sorted((w for w in self.writes if w.kind not in MARKS and start.covers(w)), key=by_order),
            *rest,
        ]

    @property
    def has_notices(self) -> bool:
        return bool(self._notices)

    @property
    def has_census(self) -> bool:
        return self._census is not None

    @property
    def is_list(self) -> bool:
        """Or, where only a skipped pop or an empty census is left of its writes, perhaps another queue."""
        content = self._census.command[2] if self._census else b""
        skipped = any(write.name == b"@astray" for write in self.strays.values())
        is_queue = bool(self._census or skipped) and (isinstance(content, list) or not content)
        return self._family == "list" or (is_queue and not self._family)

    def is_unanswered(self, site: str) -> bool:
        """Whether that site has asked for the key, and no snapshot has followed."""
        snapshots = [write for write in self.writes if write.kind is Kind.SNAPSHOT]
        wants = (w for w in self.writes if w.name == b"@want" and site_of(w.origin) == site)
        return not all(any(snapshot.covers(want) for snapshot in snapshots) for want in wants)

    def ran_own(self, write: Write) -> None:
        renews = write.name in (b"@expire", b"persist") and not is_doom(write.command)
        if renews or write.name in COUNTING:
            self.expiry.ran_before[write.order] = self.ran, len(self.ran)
        self.ran += self.with_implied(write)

    def trim_below(self, census: Write, floor: Floor) -> None:
        """A busy queue may never settle, but what its census has fixed and is stable can go."""
        if (
            floor is not self.floor
            and census.stamp.has_seen(floor.position)
            and not census.within(floor.position)
        ):
            kept = self.queue.in_step, self.queue.conformed
            self.queue.buried += sum(
                len(w.command) - 2 for w in self.writes if w.within(floor.position) and w.kind is Kind.PUSH
            )
            self.trim(floor)
            self.queue.in_step, self.queue.conformed = kept

    def add(self, write: Write, conflicts: list[Conflict] | None = None) -> None:
        self._imply_delete(write)
        self.writes.append(write)
        self.content = None
        kind = write.kind
        for other in (self._winners.last if write.name == b"@check" else self._last).values():
            if not write.covers(other):
                self._contend(write, other)
        self._last[write.origin] = write
        if kind is Kind.SIGNAL:
            if write.name in (b"@want", b"@kept", b"@astray"):
                self.needed_until = max(self.needed_until, write.timestamp)
            if write.name in (b"@astray", b"@want"):  # a pop from a copy that is wrong takes another element
                self.strays[write.origin] = write
            return
        if kind is Kind.CENSUS or kind is Kind.SNAPSHOT:
            self.needed_until = max(self.needed_until, write.timestamp)
            self.queue.in_step = False
            if kind is Kind.CENSUS and (not self._census or self._census.order < write.order):
                self._census = write
            self._snapshot = write if kind is Kind.SNAPSHOT else self._snapshot
            return
        if kind is Kind.TAKE and self._snapshot and not write.covers(self._snapshot):
            self.queue.in_step = False  # the snapshot may stand for pops that no agent read
        if self._lanes.add(write, self._census) or not trusted(write, self._census, self.strays):
            self.queue.in_step = False
        if kind is Kind.NOTICE and write.name != b"@emptied":
            self._notices[write.origin] = write
        elif kind is not Kind.NOTICE:
            if conflicts is not None and write.name != b"@hexpired":
                for loser, winner in self._winners.losses(write):
                    conflicts.append(Conflict(self.db, self.key, "lost", loser, winner))
            self._winners.add(write)

    def _imply_delete(self, write: Write) -> None:
        """A write of another type, made after every other, proves that a queue was popped empty."""
        before, family = self._family, write.effect.family
        if write.kind in WHOLE or write.name == b"@emptied" or family not in ("", "opaque"):
            self._family = family
        emptied = before in ("list", "zset") and self._family not in ("", before)
        implied = None
        if emptied and all(map(write.covers, self._winners.last.values())):
            was_empty_here = self.queue.in_step
            deletion = write.stamp.write(write.order[2] - 0.5, [b"@emptied", self.key])
            self.add(deletion)
            self._family, implied = family, deletion if was_empty_here else None
        self._implied = implied

    def with_implied(self, write: Write) -> list[Write]:
        """What running the write that was just added amounts to."""
        return [self._implied, write] if self._implied else [write]

    def _contend(self, write: Write, other: Write) -> None:
        later = max(write, other, self.contender or write, key=by_order)
        self.contender, self.needed_until = later, max(self.needed_until, later.timestamp)
        self.unchecked = self.unchecked or write.name not in _EXACT or other.name not in _EXACT

    def admit(self, write: Write, now_ms: int) -> Command | None:
        """What to run of a remote write that was just added, leaving out what is known to have lost."""
        kind, name = write.kind, write.name
        if kind is Kind.SIGNAL or name == b"@expired":
            return write.command  # neither can harm a newer value
        if kind in (Kind.SNAPSHOT, Kind.CENSUS) or name == b"@fetch":
            return None
        if self._winners.overwrote(write):
            return None
        if name == b"del" and any(
            w.order > write.order and w.effect.family in ("list", "zset") for w in self._winners.last.values()
        ):
            return None  # afterwards nothing would show which of the later pushes were popped
        contended = not all(w is write or write.covers(w) for w in self._winners.last.values())
        if contended and (kind is Kind.NOTICE or name == b"@hexpired"):
            return None
        setter = self._winners.assigned.get(("hash", write.command[2])) if name == b"@hexpire" else None
        if setter and setter.order > write.order and setter.name != b"@hkeep":
            return None
        unsafe = self.lacking or not self.queue.in_step or (contended and counted_pop(write.command))
        if (kind is Kind.TAKE or name == b"@give") and unsafe:
            self.skip(write)
            return None
        if kind is Kind.ASSIGN or kind is Kind.ADD or name == b"@zrun":
            if self._is_late(write):
                self.expiry.held_until_ms = self.expiry.held_until_ms or now_ms + _HOLD_MS
                self.expiry.held.append(write)
                return None
            family, assigned = write.effect.family, self._winners.assigned
            command = narrowed(
                write.command, lambda cell: assigned.get((family, cell), write).order <= write.order
            )
            if command is None:
                return None
            write = write._replace(command=command)
        self.in_flight += self.with_implied(write)
        return defused(write.command, now_ms) if contended else write.command

    def _is_late(self, write: Write) -> bool:
        """Running it would show clients a scrap of an expired key, until its origin's notice arrives."""
        if not self._notices or any(map(write.covers, self._notices.values())):
            return False
        reset = next((w for w in reversed(self.ran + self.in_flight) if w.kind in RESETS), None)
        return reset is not None and reset.kind is Kind.NOTICE and not self._winners.overwrote(reset)

    def outran_renewal(self, own: Write) -> bool:
        """Whether the copy expired inside the batch in flight, between a deadline and its renewal."""
        if own.name != b"@expired":
            return False
        deadlines = [at for write in self.in_flight if (at := deadline_of(write.command)) is not None]
        return bool(deadlines) and min(deadlines) <= int(own.command[2]) < deadlines[-1]

    def unless_renewed(self, commands: int, writes: int, lacking: bool) -> Command:
        """Goes before a mend that must not run over a renewal that nobody has heard of yet."""
        deadline, self.expiry.found = self.expiry.found, b""
        if not deadline:
            start, rest = self.since_reset()
            known = (deadline_of(write.command) for write in reversed([start, *rest]) if write)
            last = next((at for at in known if at is not None), NEVER)
            deadline = b"-1" if last == NEVER else b"%d" % last
        self.expiry.tentative = writes, lacking
        return [b"@unless_renewed", self.key, deadline, b"%d" % commands]

    def withdraw(self, deadline: bytes, spared: bytes) -> None:
        """The key had this deadline instead, so the mend did not run, or else the shorter one named."""
        self.expiry.found, self.expiry.doomed = deadline, None
        if spared:
            self.in_flight = [w for w in self.in_flight if w.command[:3] != [b"@expire", self.key, spared]]
        else:
            del self.in_flight[: self.expiry.tentative[0]]
            self.lacking = self.lacking or self.expiry.tentative[1]

    def skip(self, write: Write) -> None:
        self.queue.stray()
        if brings_element(write):
            self.queue.owed.append(write)
        elif is_trim(write):
            self.queue.trims.append(write)

    def refuse(self) -> None:
        """The key changed after its probe, so nothing guarded ran in this batch."""
        for write in self.in_flight:
            if write.kind is Kind.TAKE or write.name == b"@give":
                self.skip(write)
        self.in_flight = [w for w in self.in_flight if w.kind not in (Kind.NOTICE, Kind.SNAPSHOT)]
        self.queue.stray()

    def wipe(self, content: Content) -> None:
        """The batch in flight has replaced this copy of a queue, maybe just after a client's pop."""
        at = next((at for at, write in enumerate(self.in_flight) if write.kind in RESETS), None)
        if at is None or self.lacking:
            return
        ran, start = self.in_copy(self.in_flight[:at]), self.in_flight[at]
        if not leftovers.matter(ran, lambda _: True):
            return
        again = {write.order for write in self.in_flight[at:]}
        left = {order: command for order, command in leftovers.of(ran, content).items() if order not in again}
        self.queue.left |= left
        # A sorted set is mended by member, so those that were popped count as added again.
        for write in (w for w in ran if w.name == b"zadd" and w.order in left):
            kept = set((left[write.order] or [])[3::2])
            popped = narrowed(write.command, set(write.command[3::2]).difference(kept).__contains__)
            ended = write.order < start.order if start.kind in WHOLE else start.covers(write)
            self.in_flight += [write._replace(command=popped)] if popped and not ended else []

    def land(self) -> None:
        """The batch in flight has run, after every local write heard of so far."""
        if self.mending:
            raced_from, members = self.mending
            self.lacking = self.lacking or any(w.kind in WHOLE for w in self.ran[raced_from:])
            self.ran[raced_from:] = [
                w for w in self.ran[raced_from:] if members.isdisjoint(w.effect.cells(w.command))
            ]
        self.ran += [w for w in self.in_flight if not (self.expiry.outlived and w.command[0] == b"@hexpired")]
        self.in_flight, self.mending = [], None


def since_reset(ran: list[Write]) -> tuple[Write | None, list[Write]]:
    """The last write to replace the whole copy, and what ran after it."""
    at = next((i for i in reversed(range(len(ran))) if ran[i].kind in RESETS), -1)
    return ran[at] if at >= 0 else None, ran[at + 1 :]


def brings_element(write: Write) -> bool:
    """Whether it adds an element to a list, but runs only where the list is in step."""
    return write.name == b"@give" or is_replacement(write)


def is_replacement(write: Write) -> bool:
    return write.name == b"@ltake" and write.command[2][0].lower() == b"lset"


def is_trim(write: Write) -> bool:
    return write.name == b"@xtake" and write.command[2][0].lower() == b"xtrim"
