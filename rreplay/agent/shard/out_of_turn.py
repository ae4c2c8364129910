"""Slots that moved both ways leave two shards waiting for each other, so one ships its writes out of turn.

Peers then run a slot's later writes before its earlier ones. The new owner has the right values, and ships
those keys as snapshots when it adopts the slot, before any peer's notice can end them.
"""

from collections.abc import Iterator

import msgspec

from rreplay.agent.context import Context, wall_us
from rreplay.agent.shard.term import Term
from rreplay.backlog import Backlog
from rreplay.backlog.index import touches
from rreplay.core.effects import NO_KEY
from rreplay.core.frames import Frame, SlotRanges, shard_of
from rreplay.core.slots import ranges_of, shared_slots, slot_mask, slot_of, united, without
from rreplay.core.tailing.partial import is_partial

_FACT = "out_of_turn"  # since when, and the slots whose keys are yet to be shipped
_KEPT_US = 600_000_000  # a slot may have moved on before it was adopted
_KEYS_PER_BATCH = 500


def _noted(facts: dict[str, str], now_us: int) -> tuple[int, SlotRanges]:
    since_us, slots = msgspec.json.decode(facts.get(_FACT, "[0, []]"), type=tuple[int, SlotRanges])
    return (since_us, slots) if slots and now_us - since_us < _KEPT_US else (now_us, ())


def note(context: Context, facts: dict[str, str], slots: set[int]) -> None:
    since_us, earlier = _noted(facts, context.clock.now(wall_us()))
    facts[_FACT] = msgspec.json.encode((since_us, united(earlier, ranges_of(slots)))).decode()


def _own_frames(backlog: Backlog, shard: str, since_us: int) -> Iterator[Frame]:
    for origin in [origin for origin in backlog.origins() if shard_of(origin) == shard]:
        for seq in range(backlog.last(origin), backlog.first(origin) - 1, -1):
            if frame := backlog.get(origin, seq):
                if frame.timestamp < since_us:
                    break
                yield frame


async def make_good(context: Context, term: Term) -> None:
    """The first batch is queued before this waits for anything."""
    facts = term.tail.facts
    if is_partial(facts):
        return  # the copy here is in doubt, and the sync compares those keys anyway
    since_us, slots = _noted(facts, context.clock.now(wall_us()))
    if adopted := shared_slots(slots, term.master.slots):
        frames, mask = _own_frames(context.backlog, shard_of(term.tail.origin), since_us), slot_mask(adopted)
        written = {(db, key) for frame in frames for db, key, at, _ in touches(frame) if at and key != NO_KEY}
        keys = [(db, key) for db, key in written if mask[slot_of(key)]]
        for start in range(0, len(keys), _KEYS_PER_BATCH):
            await term.snapshot(keys[start : start + _KEYS_PER_BATCH])
        since_us, slots = _noted(facts, context.clock.now(wall_us()))
    if left := without(slots, adopted):
        facts[_FACT] = msgspec.json.encode((since_us, left)).decode()
    else:
        facts.pop(_FACT, None)
