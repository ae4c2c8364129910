"""A promoted replica may have the start of a frame and not its end."""

from collections import Counter
from collections.abc import Mapping

import msgspec

from rreplay.core.commands import UNJUDGED, is_of_fields
from rreplay.core.frames import Command, Frame, Origin, Run, unpack_part
from rreplay.core.routing import Targets
from rreplay.core.writes import Key

FACT = "halves"

_JUDGED = frozenset({b"del", b"@expired", b"@evicted", b"@gone"})


class Half(msgspec.Struct, array_like=True, frozen=True):
    origin: Origin
    seq: int
    counts: list[int]  # for each part, how many of its commands the data has

    def has_run(self, frame: Frame) -> Counter[Key]:
        """How many commands on each key."""
        parts = zip(frame.parts, self.counts, strict=True)
        return Counter((db, c[1]) for part, count in parts for db, c in _flat(unpack_part(part))[:count])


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


def as_fact(halves: list[Half]) -> str:
    return msgspec.json.encode(halves).decode()
