"""How far a shard's refill has got. It is kept with the seal, so it outlasts the agent and the Redis."""

from collections import Counter
from functools import partial
from itertools import takewhile

import msgspec

from rreplay.agent.shard.resume import Start
from rreplay.backlog import Backlog
from rreplay.core.frames import Origin, Position
from rreplay.repair.own_lists import Taken, taken_in

FACT = "refill"


class Refill(msgspec.Struct):
    origin: Origin
    since: int  # Redis has lost none of that origin's writes after this frame
    accounted: bool  # its lists have had nothing but those writes and the donors' elements
    copied_from: Position | None = None  # every list that has been copied has the pushes up to here
    copied_to: Position = {}  # and none has any beyond this, or beyond what the shard has applied
    began_empty: dict[Origin, int | None] = {}  # with the last frame before any key was copied

    def store(self, facts: dict[str, str]) -> None:
        facts[FACT] = msgspec.json.encode(self).decode()

    def update(self, facts: dict[str, str]) -> None:
        """Unless a flush has ended this refill."""
        if FACT in facts:
            self.store(facts)

    def taken(self, backlog: Backlog) -> Taken:
        """What clients popped in the refills that were cut short."""
        taken: Taken = {}
        for origin, last in self.began_empty.items():
            seqs = range(1, 1 + (last or 0))
            frames = takewhile(bool, map(partial(backlog.get, origin), seqs if origin != self.origin else ()))
            for key, elements in taken_in(filter(None, frames)).items():
                taken.setdefault(key, Counter()).update(elements)
        return taken


def _stored(facts: dict[str, str]) -> Refill | None:
    return msgspec.json.decode(facts[FACT], type=Refill) if FACT in facts else None


def note_break(facts: dict[str, str], start: Start) -> None:
    """For a stream that does not go on from the last seal."""
    earlier, sealed = _stored(facts), start.kept or {}
    # The seal may be an old copy, so it says nothing of the frames after it.
    began_empty: dict[Origin, int | None] = {
        origin: sealed.get(origin, 0) if last is None else last
        for origin, last in (earlier.began_empty if earlier else {}).items()
    }
    began_empty |= {} if start.has_data else {start.origin: None}
    Refill(start.origin, 0, not start.has_data, began_empty=began_empty).store(facts)


def current(facts: dict[str, str], origin: Origin, seq: int) -> Refill:
    """After a flush or a failover, it begins anew from that frame."""
    refill = _stored(facts)
    if refill is None or refill.origin != origin:
        refill = Refill(origin, seq, accounted=False, began_empty=refill.began_empty if refill else {})
        refill.store(facts)
    return refill
