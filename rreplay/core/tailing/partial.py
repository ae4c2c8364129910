"""Pops that clients make while their shard is being recovered.

The copy there may lack elements, so the same pop would take another element at a peer. Its frame says so.
"""

from collections.abc import Mapping, Sequence

from rreplay.core.effects import EFFECTS, Kind
from rreplay.core.frames import Command, Part, pack_part, unpack_part

RECOVERY_FACT = "recovery"
GAP = "gap"  # the one recovery during which the copy is right for its position

DEADLINES = (b"@expire", b"persist")

_TAKES = {name for name, e in EFFECTS.items() if e.kind is Kind.TAKE and e.family in ("list", "zset")}


def is_partial(facts: Mapping[str, str]) -> bool:
    return facts.get(RECOVERY_FACT, GAP) != GAP


def suits_merge(name: bytes) -> bool:
    """Whether a list that lacks its older elements can take this command, and get those later."""
    effect = EFFECTS[name]
    adds_nothing = effect.kind in (Kind.SIGNAL, Kind.CENSUS) or name.lower() in DEADLINES
    return adds_nothing or (effect.family == "list" and name != b"@insert")


def marked_astray(part: Part) -> Part:
    if part.names and _TAKES.isdisjoint(part.names):
        return part
    runs = unpack_part(part)
    if not any(command[0] in _TAKES for _, commands in runs for command in commands):
        return part
    return pack_part([(db, _marked(commands)) for db, commands in runs], part.targets, plain=False)


def _marked(commands: Sequence[Command]) -> list[Command]:
    keys = dict.fromkeys(command[1] for command in commands if command[0] in _TAKES)
    return [*([b"@astray", key] for key in keys), *commands]
