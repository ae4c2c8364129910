"""Which lone DELs of a stretch a slot migration left behind, as far as the shard's own stream tells."""

from collections import deque

from rreplay.core.frames import Command, SlotRanges
from rreplay.core.slots import slot_mask, slots_of
from rreplay.core.tailing.capture import Capture
from rreplay.core.tailing.commands import UNJUDGED
from rreplay.core.tailing.imports import is_arrival
from rreplay.core.tailing.stretches import Stretch
from rreplay.core.writes import Key


def departures(
    capture: Capture, stretch: Stretch, settled: SlotRanges, suspect: SlotRanges
) -> tuple[list[int], dict[Key, int]]:
    """The places of those that are a migration's, and of those that are if their key reached another shard.

    `suspect` are slots that may have gone and come back.
    """
    commands = list(stretch.unjudged_commands())
    slots = slots_of([command[1] for _, command in commands])
    is_settled, is_suspect = slot_mask(settled), slot_mask(suspect)
    later: dict[Key, deque[Command]] = {}
    for db, command in capture.unreleased(set(slots), stretch):
        later.setdefault((db, command[1]), deque()).append(command)
    certain, doubtful = [], {}
    for index, ((db, command), slot) in enumerate(zip(commands, slots, strict=True)):
        following = later[db, command[1]]
        while following.popleft()[0] != UNJUDGED:
            pass
        if is_arrival(command) or (following and is_arrival(following[0])):
            certain.append(index)  # the key came, or it went and came back
        elif (not following and not is_settled[slot]) or (
            is_suspect[slot] and all(other[0] != UNJUDGED for other in following)
        ):
            doubtful[db, command[1]] = index
    return certain, doubtful
