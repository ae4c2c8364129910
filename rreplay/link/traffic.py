"""What flows over the links that are up: heartbeats, and each frame and message to where it belongs."""

from rreplay.backlog import Backlog
from rreplay.core.frames import Frame, Origin, Position
from rreplay.link.calls import Calls
from rreplay.link.connection import Link
from rreplay.link.feed import Feed
from rreplay.link.intake import Intake
from rreplay.link.knowledge import Knowledge
from rreplay.link.messages import CallMessage, Gossip, Heartbeat, Lack, Message, Subscribe, Unsubscribe


class Traffic:
    def __init__(self, backlog: Backlog, knowledge: Knowledge, intake: Intake, calls: Calls) -> None:
        self.max_skew_us = 0.0  # a clock that is further ahead is not believed
        self._backlog, self._knowledge, self._intake, self._calls = backlog, knowledge, intake, calls
        self._feeds: dict[Link, Feed] = {}
        self._grown: dict[Origin, int] = {}  # since the last heartbeat
        backlog.on_append.insert(0, self._appended)  # frames go on their way before local work on them
        backlog.on_retire.append(self._retired)

    def add_link(self, link: Link) -> None:
        feed = self._feeds[link] = Feed(link, self._backlog, self._knowledge)
        link.next_frame, link.on_frame, link.on_message = feed.next_frame, self._on_frame, self._on_message
        self._knowledge.gossip.add_link(link)
        self._knowledge.gossip.flush()
        self._beat(link, self._heads())

    def remove_link(self, link: Link) -> None:
        del self._feeds[link]
        self._knowledge.gossip.remove_link(link)
        self._intake.remove_link(link)
        self._calls.remove_link(link)

    def wake(self) -> None:
        """Frames that were held back may be free to go."""
        for feed in self._feeds.values():
            feed.wake_all()

    def repeat_heads(self) -> None:
        """The next heartbeats name every ring, and not only those that grew."""
        self._grown.update(self._heads())

    def tick(self) -> None:
        grown, self._grown = self._grown, {}
        for link in list(self._feeds):
            self._beat(link, grown)
            link.check_silence()
        self._knowledge.gossip.flush()

    def fastest_clock(self) -> tuple[int, int]:
        """How far the fastest believable wall clock of any reachable agent is ahead, and the hops to it."""
        # A lead that only goes round in a loop runs out of hops.
        most_us, most_hops = self.max_skew_us, len(self._knowledge.topology.routes)
        heard = (link.fastest for link in self._feeds)
        return max([(0, 0), *((us, hops) for us, hops in heard if us <= most_us and hops < most_hops)])

    def _heads(self) -> Position:
        return {origin: self._backlog.last(origin) for origin in self._backlog.origins()}

    def _beat(self, link: Link, have: Position) -> None:
        if self._knowledge.holds_back and link.site != self._knowledge.site:
            have = {
                origin: min(last, self._knowledge.released(origin)) for origin, last in self._heads().items()
            }
        link.beat(have, self.fastest_clock())

    def _on_frame(self, link: Link, data: bytearray) -> None:
        frame = self._intake.open(data)
        self._feeds[link].skip(frame)
        self._intake.receive(link, frame)

    def _on_message(self, link: Link, message: Message) -> None:
        if isinstance(message, CallMessage):
            self._calls.receive(link, message)
        elif isinstance(message, Gossip):
            self._knowledge.gossip.receive(link, message)
        elif isinstance(message, Heartbeat):
            self._intake.note_have(link, message.have)
        elif isinstance(message, Subscribe):
            self._feeds[link].subscribe(message.origin, message.seq)
        elif isinstance(message, Unsubscribe):
            self._feeds[link].unsubscribe(message.origin)
        elif isinstance(message, Lack):
            self._intake.note_lack(link, message)

    def _appended(self, frame: Frame) -> None:
        for feed in self._feeds.values():
            feed.wake(frame.origin)
        self._grown[frame.origin] = frame.seq
        if frame is not self._intake.storing:
            self._knowledge.claim(frame.origin)

    def _retired(self) -> None:
        self._grown.update(self._backlog.retired.totals)
        self._knowledge.drop_retired()
        self._intake.drop_retired()
