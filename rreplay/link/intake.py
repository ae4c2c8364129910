"""The receiving side: which neighbour each origin comes from, and what goes into the rings.

An origin comes from this agent's parent in the tree rooted at its writer. Without a parent that
delivers, it comes from any neighbour whose heartbeats say that it has more. When no neighbour can
give the next frame, `recover` asks every reachable agent.
"""

import logging
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from rreplay.backlog import Backlog
from rreplay.backlog.ring import can_name_ring
from rreplay.core.frames import MAX_PATH, Frame, FrameError, Origin, decode_frame, site_of, site_uuid, visit
from rreplay.core.sites.retirement import is_sum
from rreplay.link.connection import Link
from rreplay.link.knowledge import Knowledge
from rreplay.link.messages import MAX_SEQ, Lack, ProtocolError, Subscribe, Unsubscribe
from rreplay.link.parts import check_parts

_STALLED_TICKS = 2
_STALLED_DEMOTION_S = 30.0
_MAX_ORIGINS = 100_000

log = logging.getLogger(__name__)


@dataclass
class _Source:
    """How one origin is being received."""

    upstream: Link | None = None
    asked_for: int = 0
    have: dict[Link, int] = field(default_factory=dict)
    resume: dict[Link, int] = field(default_factory=dict)  # has nothing for us before this seq
    demoted_until: dict[Link, float] = field(default_factory=dict)
    last_at_tick: int = -1
    stalled_ticks: int = 0


class Intake:
    def __init__(
        self,
        backlog: Backlog,
        knowledge: Knowledge,
        links: Mapping[str, Link],
        recover: Callable[[Origin], None],
    ) -> None:
        self.counts: Counter[str] = Counter()
        self.storing: Frame | None = None  # the frame being appended, while its callbacks run
        self.disk_error: str | None = None
        self._backlog = backlog
        self._knowledge = knowledge
        self._links = links
        self._recover = recover
        self._uuid = site_uuid(knowledge.site)
        self._sources: defaultdict[Origin, _Source] = defaultdict(_Source)
        self._watched: set[Origin] = set()  # a neighbour may be ahead
        self._waiting_for_disk = False

    def upstreams(self) -> dict[Origin, str]:
        return {origin: source.upstream.node for origin, source in self._sources.items() if source.upstream}

    def open(self, data: bytes | bytearray) -> Frame:
        """Decode and check a frame from another agent."""
        frame = decode_frame(memoryview(data))
        check_parts(frame, self._knowledge.site)
        if not (0 < frame.seq < MAX_SEQ and abs(frame.timestamp) <= MAX_SEQ):
            raise FrameError("seq or timestamp is out of range")
        if len(frame.path) == MAX_PATH and self._uuid not in frame.path:
            raise FrameError(f"frame passed more than {MAX_PATH} sites")
        if frame.origin not in self._sources and not can_name_ring(frame.origin):
            raise FrameError("the origin's name is too long")
        if is_sum(frame.origin):
            raise FrameError("a sum of retired origins has no frames")
        return frame

    def visited(self, frame: Frame) -> Frame:
        # A frame that we lack was asked for, even if it has passed this site before.
        return visit(frame, self._uuid) or frame

    def receive(self, link: Link, frame: Frame) -> None:
        wanted = self._backlog.last(frame.origin) + 1
        if frame.seq < wanted or frame.origin in self._backlog.retired:
            looped = link.site != self._knowledge.site and self._uuid in frame.path
            self.counts["loops_dropped" if looped else "duplicates"] += 1
        elif not self._knowledge.topology.allows(link.site, self._knowledge.site):
            self.counts["wrong_way"] += 1
        elif frame.seq == wanted:
            self.store(frame)
        elif (source := self._sources[frame.origin]).upstream is link and source.asked_for != wanted:
            self.counts["gaps_requested"] += 1
            self._subscribe(frame.origin, link)

    def store(self, frame: Frame) -> bool:
        """Append a frame from another agent. False if the disk does not take it."""
        self.storing = self.visited(frame)
        try:
            self._backlog.append(self.storing)
        except OSError as error:
            if self.disk_error is None:
                log.warning("cannot store frames: %s; they wait at the other sites", error.strerror)
            self.disk_error = error.strerror
            self.counts["disk_errors"] += 1
            self._waiting_for_disk = True
            self._subscribe(frame.origin, None)
            self._watched.add(frame.origin)
            return False
        finally:
            self.storing = None
        self.disk_error = None
        return True

    def note_have(self, link: Link, have: Mapping[Origin, int]) -> None:
        self._backlog.renamed({o: last for o, last in have.items() if is_sum(o) and self._is_due(o, link)})
        for origin, last in have.items():
            if is_sum(origin) or origin in self._backlog.retired:
                continue
            if origin not in self._sources and (
                len(self._sources) >= _MAX_ORIGINS or not can_name_ring(origin)
            ):
                raise ProtocolError(f"an origin's name is too long, or there are over {_MAX_ORIGINS} origins")
            source = self._sources[origin]
            source.have[link] = last
            self._watched.add(origin)
            if source.upstream is None:
                self.choose(origin)

    def note_lack(self, link: Link, lack: Lack) -> None:
        source = self._sources.get(lack.origin)
        if source and source.upstream is link:
            source.upstream = None
            source.resume[link] = lack.resume
            if lack.resume < MAX_SEQ:
                source.have[link] = max(source.have.get(link, 0), lack.resume - 1)
            if lack.why == "cut":
                source.demoted_until[link] = math.inf  # it would lack the next routed part too
            self._watched.add(lack.origin)
            self.choose(lack.origin)

    def remove_link(self, link: Link) -> None:
        for source in self._sources.values():
            source.have.pop(link, None)
            if source.upstream is link:
                source.upstream = None

    def drop_retired(self) -> None:
        for origin in [origin for origin in self._sources if origin in self._backlog.retired]:
            self._subscribe(origin, None)
            del self._sources[origin]
            self._watched.discard(origin)

    def reshape(self) -> None:
        for origin in self._sources.keys() | self._knowledge.writers.keys():
            source = self._sources[origin]
            source.resume.clear()
            source.demoted_until.clear()
            self._watched.add(origin)
            self.choose(origin)

    def tick(self) -> None:
        self._waiting_for_disk = False
        for origin in list(self._watched):
            source, last = self._sources[origin], self._backlog.last(origin)
            behind = any(have > last for have in source.have.values())
            stalled = behind and last == source.last_at_tick
            source.stalled_ticks = source.stalled_ticks + 1 if stalled else 0
            source.last_at_tick = last
            if not behind:
                self._watched.remove(origin)
            self.choose(origin)

    def choose(self, origin: Origin) -> None:
        """Subscribe to the best neighbour, and start a recovery if no neighbour will do."""
        if origin in self._backlog.retired:
            return
        if self._waiting_for_disk:
            self._watched.add(origin)
            return
        source, last = self._sources[origin], self._backlog.last(origin)
        topology, now = self._knowledge.topology, time.monotonic()

        def usable(link: Link) -> bool:
            return source.resume.get(link, 0) <= last + 1 and topology.allows(link.site, topology.site)

        def demoted(link: Link) -> bool:
            return source.demoted_until.get(link, 0) > now

        ahead = [link for link, have in source.have.items() if have > last]
        givers = [link for link in ahead if usable(link)]
        current = source.upstream if source.upstream and usable(source.upstream) else None
        stalled = source.stalled_ticks >= _STALLED_TICKS and current not in givers
        if current and stalled and givers:
            source.demoted_until[current] = max(
                source.demoted_until.get(current, 0), now + _STALLED_DEMOTION_S
            )

        writer = self._knowledge.writers.get(origin, "")
        parent = self._links.get(topology.parent(writer) or "")
        if parent and usable(parent) and not demoted(parent):
            best: Link | None = parent
        elif current and (
            current in givers or (parent and not stalled) or (not givers and writer != topology.me)
        ):
            best = current
        else:
            best = min(
                givers, key=lambda link: (demoted(link), link.site != topology.site, link.node), default=None
            )
        if best is not source.upstream:
            self._subscribe(origin, best)
        if not givers and (best is None or stalled) and any(self._is_due(origin, link) for link in ahead):
            self._recover(origin)

    def _is_due(self, origin: Origin, holder: Link) -> bool:
        topology = self._knowledge.topology
        return topology.allows(holder.site, topology.site) or topology.leads_to(
            site_of(origin), topology.site
        )

    def _subscribe(self, origin: Origin, link: Link | None) -> None:
        source = self._sources[origin]
        if source.upstream and source.upstream is not link:
            source.upstream.send(Unsubscribe(origin))
        source.upstream = link
        source.stalled_ticks = 0
        if link:
            source.asked_for = self._backlog.last(origin) + 1
            link.send(Subscribe(origin, source.asked_for))
