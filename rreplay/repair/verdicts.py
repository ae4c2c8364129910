"""What a recovering shard does with one key, given its own copy and a donor's."""

import enum
from typing import NamedTuple

from rreplay.backlog.index import DELETED, DERIVED, EXPIRED, OVERWROTE, RENEWED

WHOLE = OVERWROTE | DERIVED  # a copy that such a write left needs nothing of the donor's

Touch = tuple[int, int] | None
"""The timestamp and flags of a key's writes in the frames that only one side has applied."""


class Action(enum.Enum):
    KEEP = enum.auto()
    TAKE = enum.auto()  # the donor's copy, or its lack of one
    YIELD = enum.auto()  # the same, but the copy here may hold writes that exist nowhere else
    SHIP = enum.auto()  # the copy here
    FORGET = enum.auto()  # it was deleted here, though no frame says so
    OVERRULE = enum.auto()  # the same, and the donor's may hold writes that exist nowhere else


class Terms(NamedTuple):
    unknown_writes: bool  # the data here has changes that no frame tells of
    group_wins: bool  # and there is no seal to say that they are the newer
    crosses_gap: bool = False  # the data here is right for its position
    final: bool = False  # the donor will never get the frames that it lacks
    blind: bool = False  # the donor has forgotten which keys it wrote
    intact: bool = False  # a key that is missing here was deleted here


def decide(terms: Terms, here: bool, there: bool, mine: Touch, theirs: Touch) -> Action:
    """For a key whose copies differ."""
    if terms.crosses_gap:
        if here and theirs and not theirs[0] and theirs[1] & EXPIRED and not terms.blind:
            return Action.SHIP  # nobody wrote it there, and it has outlived that deadline here
        if mine and theirs and terms.final:
            return Action.OVERRULE if mine[0] > theirs[0] else Action.YIELD
        if mine:
            return Action.KEEP
        return Action.TAKE if theirs else Action.YIELD if terms.blind else Action.KEEP
    if mine and mine[1] & WHOLE:
        return Action.KEEP
    if mine and mine[1] & RENEWED and here and not there and theirs and not theirs[1] & DELETED:
        return Action.KEEP  # it expired there, and this may be the only copy
    if not here:
        return Action.FORGET if terms.intact and not (mine or theirs or terms.blind) else Action.TAKE
    if theirs or (terms.blind and not terms.group_wins):
        return Action.YIELD if terms.unknown_writes else Action.TAKE
    if there and terms.group_wins:
        return Action.YIELD if terms.unknown_writes else Action.TAKE
    return Action.SHIP
