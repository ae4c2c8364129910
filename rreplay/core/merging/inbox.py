"""Picks the next remote frames: in timestamp order, and each after everything that it had seen."""

from collections.abc import Callable, Iterator
from itertools import chain
from operator import attrgetter

from rreplay.core.frames import Frame, Origin, Position, shard_of
from rreplay.core.merging.window import Frames


def in_order(
    frames: Frames,
    after: Position,
    until: Position,
    blocked: dict[Origin, str],
    believable: Callable[[Frame], bool] = lambda _: True,
    ran: bool = False,
) -> Iterator[Frame]:
    """Says in `blocked` why an origin stops short of `until`. Frames that `ran` need nothing beyond it."""
    position = dict(after)
    heads: dict[Origin, Frame] = {}

    def peek(origin: Origin) -> None:
        seq = position.get(origin, 0) + 1
        if seq > until[origin]:
            return
        frame = frames.get(origin, seq)
        if frame is None:
            blocked[origin] = "gap" if seq < frames.first(origin) else "damaged"
        elif believable(frame):
            heads[origin] = frame
        else:
            blocked[origin] = "clock"

    for origin in until:
        peek(origin)
    while heads:
        for frame in sorted(heads.values(), key=attrgetter("timestamp", "origin")):
            seen = {o: min(seq, until.get(o, 0)) for o, seq in frame.seen.items()} if ran else frame.seen
            if all(position.get(origin, 0) >= seq for origin, seq in seen.items()):
                break
        else:
            blocked.update(dict.fromkeys(heads, "waiting"))
            return
        yield frame
        position[frame.origin] = frame.seq
        del heads[frame.origin]
        peek(frame.origin)


def as_ran(frames: Frames, after: Position, until: Position, shard: str) -> Iterator[Frame]:
    """Each of the shard's own frames comes after those that it had seen, and before all others."""
    position = dict(after)
    own = {origin: seq for origin, seq in until.items() if shard_of(origin) == shard}
    for frame in chain(in_order(frames, after, own, {}, ran=True), [None]):
        seen = frame.seen if frame else until
        earlier = {o: min(seq, until[o]) for o, seq in seen.items() if o in until and o not in own}
        for other in in_order(frames, position, earlier, {}, ran=True):
            position[other.origin] = other.seq
            yield other
        if frame:
            yield frame
