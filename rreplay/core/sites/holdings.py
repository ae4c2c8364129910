"""How far remote frames have run on each slot, while slots change hands.

A shard applies frames to one holding at a time. A slot that starts to move stays behind in a holding of its
own, at the position where it stopped. Its new owner takes that holding over, runs each of its holdings up to
the furthest of them, and then joins them. A slot's position only grows, so of several records the furthest is
true, and a stale one does no harm.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import msgspec

from rreplay.core.frames import Position, SlotRanges, covers, site_of
from rreplay.core.seals import Seal
from rreplay.core.slots import ranges_of, shared_slots, slot_mask, slots_in, united, without

FACT = "holdings"
FLUSHED = "flushed"  # a fact, until the layout shows that no slot was moving at the time of a flush


class Holding(msgspec.Struct, array_like=True, frozen=True):
    slots: SlotRanges
    applied: Position
    floor: Position
    unread: bool = False  # its slots may hold writes that no agent has read

    def renamed(self, rename: Callable[[Position], Position]) -> "Holding":
        return msgspec.structs.replace(self, applied=rename(self.applied), floor=rename(self.floor))


class Arrangement(NamedTuple):
    active: Holding
    others: list[Holding]
    limit: Position | None  # where the active holding meets the others that this shard owns


def holdings_of(seal: Seal) -> list[Holding]:
    """The active one comes first."""
    return [Holding(seal.slots, seal.applied, seal.floor, FLUSHED in seal.facts), *in_facts(seal.facts)]


def in_facts(facts: Mapping[str, str]) -> list[Holding]:
    return msgspec.json.decode(facts.get(FACT, "[]"), type=list[Holding])


def as_fact(others: list[Holding]) -> str:
    return msgspec.json.encode(others).decode()


def furthest(positions: Iterable[Position]) -> Position:
    result: Position = {}
    for position in positions:
        result |= {origin: seq for origin, seq in position.items() if seq > result.get(origin, 0)}
    return result


def nearest(positions: Sequence[Position]) -> Position:
    lowest = {origin: min(position.get(origin, 0) for position in positions) for origin in positions[0]}
    return {origin: seq for origin, seq in lowest.items() if seq}


def remote(position: Position, site: str) -> Position:
    return {origin: seq for origin, seq in position.items() if seq and site_of(origin) != site}


def resolve(slots: Collection[int], records: Sequence[Holding], site: str) -> list[Holding]:
    """Those of the slots that have a record, grouped by how far other sites' frames have run on them."""
    masks = [slot_mask(record.slots) for record in records]
    alike: dict[tuple[int, ...], list[int]] = {}
    for slot in slots:
        alike.setdefault(tuple([mask[slot] for mask in masks]), []).append(slot)
    groups: list[Holding] = []
    for membership, members in alike.items():
        if known := [record for record, member in zip(records, membership, strict=True) if member]:
            applied = remote(furthest(record.applied for record in known), site)
            latest = [record for record in known if covers(record.applied, applied)] or known
            floor, unread = nearest([r.floor for r in latest]), any(record.unread for record in latest)
            group = Holding(ranges_of(members), applied, floor, unread)
            same = [other for other in groups if other.applied == applied]
            groups = [other for other in groups if other not in same] + [_joined([group, *same])]
    return groups


def _joined(holdings: Sequence[Holding]) -> Holding:
    slots = united(*(holding.slots for holding in holdings))
    floor, unread = nearest([holding.floor for holding in holdings]), any(h.unread for h in holdings)
    return Holding(slots, holdings[0].applied, floor, unread)


def arrange(mine: Sequence[Holding], theirs: Sequence[Holding], owned: SlotRanges, site: str) -> Arrangement:
    """The positions in the result name other sites' origins only."""
    held = united(*(holding.slots for holding in mine))
    groups = resolve(slots_in(owned), [h for h in (*mine, *theirs) if shared_slots(h.slots, owned)], site)
    if unknown := without(owned, united(*(group.slots for group in groups))):
        groups.append(Holding(unknown, remote(mine[0].applied, site), mine[0].floor))
    parked = resolve(slots_in(without(held, owned)), mine, site)
    limit = furthest(group.applied for group in groups)
    behind = [group for group in groups if group.applied != limit]
    if behind:
        return Arrangement(behind[0], [group for group in groups if group is not behind[0]] + parked, limit)
    if not groups:
        return Arrangement(Holding((), remote(mine[0].applied, site), mine[0].floor), parked, None)
    return Arrangement(_joined(groups), parked, None)


def still_needed(parked: Sequence[Holding], adopted: Sequence[Holding], site: str) -> list[Holding]:
    """What is left of a shard's parked holdings, given those of the slots' present owners."""
    left = []
    for holding in parked:
        taken = (other.slots for other in adopted if covers(other.applied, remote(holding.applied, site)))
        if slots := without(holding.slots, united(*taken)):
            left.append(msgspec.structs.replace(holding, slots=slots))
    return left
