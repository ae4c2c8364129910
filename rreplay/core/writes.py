"""One command on one key, with its place in time."""

from collections.abc import Mapping
from typing import NamedTuple

from rreplay.core.effects import EFFECTS, Effect, Kind
from rreplay.core.frames import Command, Frame, Origin, Position

Order = tuple[int, Origin, float]
"""Timestamp, origin and place in the frame. Every site sorts writes by it."""

Key = tuple[int, bytes]
"""A database and a key in it."""


_NAMES = {spelling: spelling.lower() for spelling in EFFECTS}


class Stamp(NamedTuple):
    timestamp: int
    origin: Origin
    seq: int
    seen: Position

    @classmethod
    def of(cls, frame: Frame) -> "Stamp":
        return cls(frame.timestamp, frame.origin, frame.seq, frame.seen)

    def write(self, index: float, command: Command) -> "Write":
        timestamp, origin, seq, seen = self
        effect = EFFECTS[command[0]]
        fields = (
            (timestamp, origin, index),
            origin,
            seq,
            seen,
            command,
            _NAMES[command[0]],
            effect.kind,
            effect,
        )
        return tuple.__new__(Write, fields)  # spares a call in Python

    def has_seen(self, position: Mapping[Origin, int]) -> bool:
        own = self.origin
        return all(self.seen.get(o, 0) >= seq for o, seq in position.items() if o != own)


class Write(NamedTuple):
    order: Order
    origin: Origin
    seq: int
    seen: Position
    command: Command
    name: bytes  # in lower case
    kind: Kind
    effect: Effect

    @property
    def timestamp(self) -> int:
        return self.order[0]

    @property
    def stamp(self) -> Stamp:
        return Stamp(self.order[0], self.origin, self.seq, self.seen)

    def covers(self, other: "Write") -> bool:
        """Whether `other` had run at this write's origin before it."""
        if self.origin == other.origin:
            return self.order > other.order
        return self.seen.get(other.origin, 0) >= other.seq

    def concurrent(self, other: "Write") -> bool:
        return self.origin != other.origin and not self.covers(other) and not other.covers(self)

    def within(self, position: Mapping[Origin, int]) -> bool:
        return self.seq <= position.get(self.origin, 0)


class Floor(NamedTuple):
    """Frames up to here are forgotten. They are all older than those after it."""

    timestamp: int
    position: Position

    def is_above(self, other: "Floor") -> bool:
        return any(seq > other.position.get(origin, 0) for origin, seq in self.position.items())


class Conflict(NamedTuple):
    db: int
    key: bytes
    reason: str  # "lost" or "refused"
    loser: Write
    winner: Write | None = None
    error: bytes = b""
