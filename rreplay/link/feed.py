"""The sending side: serves each neighbour's subscriptions from the rings."""

from collections.abc import Sequence

from rreplay.backlog import Backlog
from rreplay.core.frames import Frame, Origin, encode_frame
from rreplay.link.connection import Link
from rreplay.link.knowledge import Knowledge
from rreplay.link.messages import MAX_SEQ, Lack, ProtocolError
from rreplay.link.parts import fit

MAX_SUBSCRIPTIONS = 100_000


def offer(
    backlog: Backlog,
    knowledge: Knowledge,
    origin: Origin,
    seq: int,
    receiver: str,
    via: Sequence[str] = (),
    lossy: bool = False,
) -> bytes | Lack | None:
    """One frame as that site should get it, or why not. None if it is still to come."""
    if knowledge.withholds(origin, seq, receiver):
        return None
    stored = backlog.stored(origin, seq)
    if stored is None:
        if seq > backlog.last(origin):
            return None
        return Lack(origin, max(seq + 1, backlog.first(origin)), "gone")
    frame = stored.frame
    if all(part.targets is None for part in frame.parts):
        return stored.encoded
    fitted = fit(frame, knowledge.topology, receiver, via, lossy)
    if isinstance(fitted, Frame):
        return stored.encoded if fitted is frame else encode_frame(fitted)
    return Lack(origin, seq + 1, fitted)


class Feed:
    """One link's subscriptions. It holds no frames: a slow link simply falls behind in the rings."""

    def __init__(self, link: Link, backlog: Backlog, knowledge: Knowledge) -> None:
        self._link = link
        self._backlog = backlog
        self._knowledge = knowledge
        self.cursors: dict[Origin, int] = {}  # the next seq to send
        self._due: dict[Origin, None] = {}  # served in turn

    def subscribe(self, origin: Origin, seq: int) -> None:
        if len(self.cursors) >= MAX_SUBSCRIPTIONS:
            raise ProtocolError(f"more than {MAX_SUBSCRIPTIONS} subscriptions")
        self.cursors[origin] = seq
        self.wake(origin)

    def unsubscribe(self, origin: Origin) -> None:
        self.cursors.pop(origin, None)
        self._due.pop(origin, None)

    def skip(self, frame: Frame) -> None:
        """The neighbour sent this frame, so it needs nothing up to it."""
        if self.cursors.get(frame.origin, MAX_SEQ) <= frame.seq:
            self.cursors[frame.origin] = frame.seq + 1

    def wake(self, origin: Origin) -> None:
        if origin in self.cursors:
            self._due[origin] = None
            self._link.pump()

    def wake_all(self) -> None:
        self._due.update(dict.fromkeys(self.cursors))
        self._link.pump()

    def next_frame(self) -> bytes | None:
        while self._due:
            origin = next(iter(self._due))
            del self._due[origin]
            seq = self.cursors[origin]
            if self._knowledge.topology.allows(self._knowledge.site, self._link.site):
                answer = offer(self._backlog, self._knowledge, origin, seq, self._link.site)
            else:
                answer = Lack(origin, MAX_SEQ, "barred")
            if isinstance(answer, bytes):
                self.cursors[origin] = seq + 1
                if seq < self._backlog.last(origin):
                    self._due[origin] = None
                return answer
            if answer:
                del self.cursors[origin]
                self._link.send(answer)
        return None
