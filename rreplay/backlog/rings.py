"""All of an agent's rings, with the cache and the disk budget that they share."""

import heapq
import logging
import shutil
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from rreplay.backlog.ring import Ring, RingInfo, ring_directory, stored_origins
from rreplay.backlog.segment import Stored, write_checkpoint
from rreplay.core.frames import Frame, Origin, Position, encode_frame
from rreplay.core.sites.retirement import Retired

CACHE_BYTES = 16 * 1024 * 1024
MAX_RESERVE_BYTES = 1024**3
_RESERVE_SHARE = 20  # a twentieth of the disk is left to others
_FRAME_OBJECT_BYTES = 2000
_SEEN_ENTRY_BYTES = 120
_MAX_PENDING_CHECKPOINTS = 64
_IDLE_TRIMS = 30

log = logging.getLogger(__name__)


class Backlog:
    def __init__(self, directory: Path, ring_size: int, disk_budget: int | None = None) -> None:
        self.directory = directory
        self.ring_size = ring_size
        self.disk_budget = disk_budget
        self.on_append: list[Callable[[Frame], None]] = []
        self.on_damage: list[Callable[[Origin], None]] = []
        self.on_mend: list[Callable[[Frame], None]] = []
        self.on_retire: list[Callable[[], None]] = []  # every position must then go through `renamed`
        self.retired = Retired()
        self.before_discard: Callable[[Origin, int, int], None] | None = None
        self.damaged: set[tuple[Origin, int]] = set()  # held, but unreadable until mended
        self._cache: OrderedDict[tuple[Origin, int], Stored] = OrderedDict()
        self._cached_bytes = 0
        self._syncer = ThreadPoolExecutor(1, "ring-sync")  # an fsync must not stall the event loop
        self._checkpoints: deque[Future[None]] = deque()
        self._trims = 0
        self._written_at_trim: dict[Origin, int] = {}
        self._expiring: dict[Origin, Ring] = {}  # of retired origins; only `retention` still keeps them
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._rings = {origin: self._open(origin) for origin in stored_origins(directory)}

    def origins(self) -> list[Origin]:
        return [*self._ringed(), *self.retired.totals]

    def first(self, origin: Origin) -> int:
        """The oldest seq held; `last` + 1 if the ring is empty."""
        ring = self._rings.get(origin)
        return ring.first if ring else self.last(origin) + 1

    def last(self, origin: Origin) -> int:
        ring = self._rings.get(origin)
        return ring.last if ring else self.retired.totals.get(origin, 0)

    def renamed(self, position: Position) -> Position:
        """In the present names, after retiring the origins that it has summed up."""
        if self.retired.learn(position):
            for origin in [origin for origin in self._rings if origin in self.retired]:
                self._expiring[origin] = self._rings.pop(origin)
                self._expiring[origin].release()
                self._written_at_trim.pop(origin, None)
            self.damaged = {key for key in self.damaged if key[0] not in self.retired}
            self._cache, self._cached_bytes = OrderedDict(), 0
            for callback in self.on_retire:
                callback()
        return self.retired.fold(position)

    def get(self, origin: Origin, seq: int) -> Frame | None:
        """None if the frame is not held, or is damaged: then `on_mend` says when it is back."""
        stored = self.stored(origin, seq)
        return stored.frame if stored else None

    def stored(self, origin: Origin, seq: int) -> Stored | None:
        """Like `get`, with the frame's encoding."""
        ring = self._rings.get(origin)
        if ring is None or not ring.first <= seq <= ring.last:
            return None
        if stored := self._cache.get((origin, seq)):
            return stored
        if stored := ring.read(seq):
            stored = self._with_present_names(stored)
            if self._cached_bytes + _weight(stored) <= CACHE_BYTES:
                self._remember(stored)  # after a start, the window's frames are read several times
        if stored is None and (origin, seq) not in self.damaged:
            log.warning("frame %d of %r is damaged on disk; asking other agents for it", seq, origin)
            self.damaged.add((origin, seq))
            for callback in self.on_damage:
                callback(origin)
        return stored

    def append(self, frame: Frame, leaves_hole: bool = False) -> None:
        """Add the frame after `last`. OSError adds nothing.

        A higher seq restarts the ring there, or leaves a hole of frames that count as damaged.
        """
        self.renamed(frame.seen)
        origin, stored = frame.origin, self._with_present_names(Stored(frame, encode_frame(frame)))
        if origin in self.retired:
            return
        if frame.seq <= self.last(origin):
            raise ValueError(f"frame {frame.seq} of {origin!r} is not after {self.last(origin)}")
        ring = self._rings.get(origin)
        if ring is None:
            ring = self._rings[origin] = self._open(origin)
        ring.append(frame, stored.encoded, leaves_hole)
        self._written_at_trim[origin] = self._trims
        self._remember(stored)
        for callback in self.on_append:
            callback(frame)

    def skip(self, origin: Origin, last: int) -> None:
        """Go on after this seq, with none of the frames up to it. OSError changes nothing."""
        if origin in self.retired:
            return
        if origin not in self._rings:
            self._rings[origin] = self._open(origin)
        self._rings[origin].restart(last + 1)

    def mend(self, frame: Frame) -> None:
        """Replace a damaged frame with a good copy."""
        if (frame.origin, frame.seq) in self.damaged:
            self._rings[frame.origin].patch(frame.seq, encode_frame(frame))
            self.damaged.remove((frame.origin, frame.seq))
            for callback in self.on_mend:
                callback(frame)

    def rewrite(self, frame: Frame) -> None:
        """Replace a frame that no other agent has."""
        self._rings[frame.origin].patch(frame.seq, encode_frame(frame))
        if cached := self._cache.pop((frame.origin, frame.seq), None):
            self._cached_bytes -= _weight(cached)

    def trim(self, stable: Mapping[Origin, int], older_than: float | None) -> None:
        """Erase stable segments more than `older_than` seconds old, and what the disk has no room for."""
        self._release_idle_rings()
        cutoff = 0 if older_than is None else int((time.time() - older_than) * 1e6)
        if cutoff:
            self._erase_before(cutoff, stable)
        disk = shutil.disk_usage(self.directory)
        reserve = min(disk.total // _RESERVE_SHARE, MAX_RESERVE_BYTES)
        over_budget = 0 if self.disk_budget is None else self.size() - self.disk_budget
        freed = self._erase_retired(cutoff, max(over_budget, reserve - disk.free))
        freed += self._free(max(over_budget, reserve - disk.free) - freed, stable)
        self._free(max(over_budget, reserve // 4 - disk.free) - freed, None)
        self.damaged = {(origin, seq) for origin, seq in self.damaged if seq >= self.first(origin)}

    def size(self) -> int:
        return sum(ring.size for ring in (*self._rings.values(), *self._expiring.values()))

    def describe(self) -> dict[Origin, RingInfo]:
        return {origin: self._rings[origin].describe() for origin in self._ringed()}

    def offset_after(self, origin: Origin, seq: int) -> int:
        """The ring's write offset just after this frame: the offset of a peer that has come so far."""
        ring = self._rings.get(origin)
        if ring is None:
            return 0
        try:
            return ring.offset_after(seq)
        except OSError:  # a segment that is lost must not stop the reports that would show it
            return ring.segment_of(seq + 1).offset

    def close(self) -> None:
        for ring in self._rings.values():
            ring.release()
        self._syncer.shutdown()
        self._collect_checkpoints()

    def _ringed(self) -> list[Origin]:
        return [origin for origin, ring in self._rings.items() if ring.segments]

    def _with_present_names(self, stored: Stored) -> Stored:
        seen = self.retired.fold(stored.frame.seen)
        return (
            stored if seen is stored.frame.seen else stored._replace(frame=replace(stored.frame, seen=seen))
        )

    def _erase_retired(self, cutoff: int, wanted: int) -> int:
        freed = 0
        for origin, ring in list(self._expiring.items()):
            if (
                freed < wanted
                or ring.last < ring.first
                or ring.segment_of(ring.last).newest_timestamp() < cutoff
            ):
                shutil.rmtree(ring.directory, ignore_errors=True)
                freed += self._expiring.pop(origin).size
        return freed

    def _open(self, origin: Origin) -> Ring:
        directory = ring_directory(self.directory, origin)
        return Ring(directory, self.ring_size, partial(self._announce_discard, origin), self._checkpoint)

    def _announce_discard(self, origin: Origin, first: int, last: int) -> None:
        if self.before_discard:
            self.before_discard(origin, first, last)

    def _checkpoint(self, descriptor: int, header: bytes) -> None:
        self._checkpoints.append(self._syncer.submit(write_checkpoint, descriptor, header))
        self._collect_checkpoints()

    def _collect_checkpoints(self) -> None:
        pending = self._checkpoints
        while pending and (pending[0].done() or len(pending) > _MAX_PENDING_CHECKPOINTS):
            if error := pending.popleft().exception():
                log.warning("cannot sync a ring segment: %s", error)

    def _remember(self, stored: Stored) -> None:
        if _weight(stored) > CACHE_BYTES // 2:
            return
        self._cache[stored.frame.origin, stored.frame.seq] = stored
        self._cached_bytes += _weight(stored)
        while self._cached_bytes > CACHE_BYTES:
            self._cached_bytes -= _weight(self._cache.popitem(last=False)[1])

    def _release_idle_rings(self) -> None:
        self._trims += 1
        for origin, written in list(self._written_at_trim.items()):
            if self._trims - written > _IDLE_TRIMS:
                self._rings[origin].release()
                del self._written_at_trim[origin]

    def _erase_before(self, cutoff: int, stable: Mapping[Origin, int]) -> None:
        for origin, ring in self._rings.items():
            while ring.first <= ring.last and ring.segments[0].oldest_timestamp() < cutoff:
                oldest = ring.segments[0]
                if oldest.last <= stable.get(origin, 0) and oldest.newest_timestamp() < cutoff:
                    ring.discard_oldest()
                    continue
                if len(ring.segments) == 1:
                    with suppress(OSError):  # a full disk needs the rest of the trim all the more
                        ring.roll()  # or a trickle of writes would keep its oldest frames for ever
                break

    def _free(self, wanted: int, stable: Mapping[Origin, int] | None) -> int:
        """Erase the oldest segments of any ring, only stable ones if a position is given."""
        if wanted <= 0:
            return 0
        candidates: list[tuple[int, Origin]] = []

        def offer(origin: Origin) -> None:
            ring = self._rings[origin]
            if ring.first <= ring.last and (stable is None or ring.segments[0].last <= stable.get(origin, 0)):
                heapq.heappush(candidates, (ring.segments[0].newest_timestamp(), origin))

        for origin in self._rings:
            offer(origin)
        freed = 0
        while candidates and freed < wanted:
            _, origin = heapq.heappop(candidates)
            ring = self._rings[origin]
            before = ring.size
            ring.discard_oldest()
            freed += before - ring.size
            offer(origin)
        return freed


def _weight(stored: Stored) -> int:
    return 2 * len(stored.encoded) + _FRAME_OBJECT_BYTES + _SEEN_ENTRY_BYTES * len(stored.frame.seen)
