"""A promoted replica may have the start of a frame and not its end.

If the next holder has that frame, it runs the rest: the frame is a half. If not, it ships the start as its
own, and the agent that comes back with the frame must take that overlap out.
"""

from collections import Counter
from collections.abc import Mapping

import msgspec

from rreplay.core.frames import Command, Frame, Origin, Part, Run, pack_part, unpack_part
from rreplay.core.sites.routing import Targets
from rreplay.core.tailing.commands import UNJUDGED, is_of_fields
from rreplay.core.writes import Key

FACT = "halves"
OVERLAPS_FACT = "overlaps"

_JUDGED = frozenset({b"del", b"@expired", b"@evicted", b"@gone"})
_REMOVALS = _JUDGED | {UNJUDGED, b"hdel", b"@hexpired", b"@drift"}  # their form depends on a verdict


class Half(msgspec.Struct, array_like=True, frozen=True):
    origin: Origin
    seq: int
    counts: list[int]  # for each part, how many of its commands the data has

    def commands(self, frame: Frame) -> list[tuple[int, Command]]:
        parts = zip(frame.parts, self.counts, strict=True)
        return [placed for part, count in parts for placed in _flat(unpack_part(part))[:count]]

    def has_run(self, frame: Frame) -> Counter[Key]:
        """How many commands on each key."""
        return Counter((db, command[1]) for db, command in self.commands(frame))


class Overlap(msgspec.Struct, array_like=True, frozen=True):
    """Writes in a replaced master's stream that were sealed only at the new one."""

    origin: Origin  # which ended there
    replication_id: str
    start_offset: int
    end_offset: int
    counts: list[tuple[Targets, int]]  # of the writes in the last chunk, removals apart

    def taken_out_of(self, frame: Frame) -> Frame:
        inside = self.start_offset <= frame.start_offset < self.end_offset
        if not inside or frame.replication_id != self.replication_id:
            return frame
        parts = frame.parts if frame.end_offset > self.end_offset else ()
        rests = (_rest(part, dict(self.counts).get(part.targets, 0)) for part in parts)
        return msgspec.structs.replace(
            frame,
            start_offset=self.end_offset,
            end_offset=max(frame.end_offset, self.end_offset),
            parts=tuple(filter(None, rests)),
        )


def counts_of(unsealed: Mapping[Targets, list[Run]]) -> list[tuple[Targets, int]]:
    return [
        (targets, sum(command[0].lower() not in _REMOVALS for _, command in _flat(runs)))
        for targets, runs in unsealed.items()
    ]


def _rest(part: Part, count: int) -> Part | None:
    runs: list[Run] = []
    for db, commands in unpack_part(part):
        start = 0
        while count and start < len(commands):
            count -= commands[start][0].lower() not in _REMOVALS
            start += 1
        runs += [(db, commands[start:])] if start < len(commands) else []
    return pack_part(runs, part.targets, part.plain) if runs else None


def _flat(runs: list[Run]) -> list[tuple[int, Command]]:
    return [(db, command) for db, commands in runs for command in commands]


def half_of(frame: Frame, kept: Mapping[Targets, list[Run]]) -> Half:
    """`kept` is what a capture makes of the stream from the frame's start to where the replica stopped."""
    counts = []
    for part in frame.parts:
        whole, count = _flat(unpack_part(part)), 0
        for db, command in _flat(kept.get(part.targets, [])):
            if count < len(whole):
                next_db, following = whole[count]
                drifted = following == [b"@drift", *command[1:]]
                # A lone DEL that was nobody else's business is not in the frame.
                same = (next_db, following[1]) == (db, command[1]) and following[0] in _JUDGED
                count += (
                    command[0] != UNJUDGED or is_of_fields(command) or (same and len(command) == 2) or drifted
                )
        counts.append(count)
    return Half(frame.origin, frame.seq, counts)


def halves_of(facts: Mapping[str, str]) -> list[Half]:
    return msgspec.json.decode(facts.get(FACT, "[]"), type=list[Half])


def overlaps_of(facts: Mapping[str, str]) -> list[Overlap]:
    return msgspec.json.decode(facts.get(OVERLAPS_FACT, "[]"), type=list[Overlap])


def as_fact(records: list[Half] | list[Overlap]) -> str:
    return msgspec.json.encode(records).decode()
