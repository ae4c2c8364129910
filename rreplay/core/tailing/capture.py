"""Turns the stream into this shard's frames.

A stretch is the local writes before a seal. Its frames are a function of the stream alone, so a
restarted or standby agent derives the same ones. The one thing that the stream lacks is why a lone
DEL happened. The worker judges that and records the verdict in a later seal, and the stretch is
released only then. In a Cluster the same goes for the place of writes to slots that the seal does not name.
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from operator import itemgetter

import msgspec

from rreplay.core.effects import OWN_PREFIX
from rreplay.core.frames import Command, Frame, shard_of, site_of, site_uuid
from rreplay.core.seals import Checkpoint, Placing, Seal, Verdict
from rreplay.core.sites.routing import KeyRules
from rreplay.core.slots import slots_of
from rreplay.core.tailing import commands as table
from rreplay.core.tailing.chunker import Chunker
from rreplay.core.tailing.partial import is_partial, marked_astray
from rreplay.core.tailing.stream import Commands, Cut, Echo, StreamError, StreamReader
from rreplay.core.tailing.stretches import Chunk, Stretch, judged, outside

_key = itemgetter(1)


class Capture:
    def __init__(
        self,
        start: Checkpoint,
        rules: KeyRules,
        key_specs: Mapping[bytes, table.KeySpec],
        clustered: bool = False,
    ) -> None:
        self.chunker = Chunker(start, rules, key_specs, clustered)
        self.replication_id = start.replication_id
        self.checkpoint = start  # after the last released stretch
        self.last_seal: Seal | None = None
        self.stretches: deque[Stretch] = deque()  # sealed, and not yet released
        self.commands_read = 0  # outside echoes
        self.framed = start  # after the last derived stretch
        self._stream = StreamReader(start.offset, shard_of(start.origin) if clustered else None)

    @property
    def offset(self) -> int:
        return self._stream.offset

    @property
    def has_unsealed_writes(self) -> bool:
        return bool(self.chunker.runs or self.chunker.chunks)

    @property
    def safe_offset(self) -> int:
        """No write before this offset is missing from the released frames."""
        return self.checkpoint.offset if self.has_unsealed_writes or self.stretches else self.offset

    def feed(self, data: bytes | memoryview) -> None:
        try:
            self._feed(data)
        except (TypeError, LookupError, AttributeError, ValueError) as error:
            raise StreamError(f"the replication stream is malformed ({type(error).__name__})") from error

    def _feed(self, data: bytes | memoryview) -> None:
        for event in self._stream.feed(data):
            match event:
                case Commands(commands, names, read):
                    self.commands_read += len(commands)
                    self.chunker.add(commands, names, read)
                case Cut(offset):
                    self.chunker.cut(offset)
                case Echo():
                    self._seal(event, self.chunker.close(event))

    def _seal(self, echo: Echo, chunks: list[Chunk]) -> None:
        imports = dict(self.chunker.imports.running) if self.chunker.imports else {}
        foreign = {slot for chunk in chunks for slot in outside(chunk.slots, echo.seal.slots)}
        stretch = Stretch(echo.seal, echo.time_ms, chunks, echo.offset, imports, foreign)
        if not stretch.unjudged and not foreign:
            stretch.verdicts, stretch.recorded = b"", True
        for earlier in self.stretches:
            if not earlier.recorded and earlier.seal.nonce in echo.seal.verdicts:
                ruling = echo.seal.verdicts[earlier.seal.nonce], echo.seal.placings.get(earlier.seal.nonce)
                if ruling != (earlier.verdicts, earlier.placing):
                    self._underive(earlier)
                (earlier.verdicts, earlier.placing), earlier.recorded = ruling, True
        self.stretches.append(stretch)
        self.last_seal = echo.seal

    def _underive(self, first: Stretch) -> None:
        """Another agent's ruling reached Redis before this one's, and a frame must be the same everywhere."""
        self.framed = self.checkpoint
        for stretch in self.stretches:
            if stretch.end_offset >= first.end_offset:
                stretch.frames, stretch.checkpoint = [], None
            self.framed = stretch.checkpoint or self.framed

    def unrecorded_verdicts(self) -> dict[bytes, bytes]:
        return {s.seal.nonce: s.verdicts for s in self.stretches if s.verdicts is not None and not s.recorded}

    def unrecorded_placings(self) -> dict[bytes, Placing]:
        return {s.seal.nonce: s.placing for s in self.stretches if s.placing and not s.recorded}

    def seal_alone(self, seal: Seal, time_ms: int) -> None:
        """Ends a stretch here, with a seal that Redis never got."""
        echo = Echo(seal, time_ms, [], [], self.offset)
        self._seal(echo, self.chunker.close_alone(echo))

    def unreleased(self, slots: set[int], since: Stretch | None = None) -> Iterator[tuple[int, Command]]:
        """The writes to these slots that are in no released frame yet, each key's in order."""
        cut = (run for chunk in self._unreleased_chunks(since) if chunk.slots & slots for run in chunk.runs())
        for db, commands in (*cut, *self.chunker.runs):
            for command, slot in zip(commands, slots_of(list(map(_key, commands))), strict=True):
                if slot in slots and not command[1].startswith(OWN_PREFIX):
                    yield db, command

    def unreleased_slots(self) -> set[int]:
        return self.chunker.open_slots().union(*(chunk.slots for chunk in self._unreleased_chunks()))

    def _unreleased_chunks(self, since: Stretch | None = None) -> Iterator[Chunk]:
        stretches = (s for s in self.stretches if since is None or s.end_offset >= since.end_offset)
        return chain(*(stretch.chunks for stretch in stretches), self.chunker.chunks)

    def derive(self) -> list[Frame]:
        """The frames of newly judged stretches. They may leave the site once they are released."""
        frames = []
        for stretch in self.stretches:
            if stretch.verdicts is None:
                break
            if stretch.checkpoint is None:
                stretch.frames = list(self._frames(stretch, stretch.verdicts))
                stretch.checkpoint = self.framed = msgspec.structs.replace(
                    self.framed,
                    replication_id=self.replication_id,
                    offset=stretch.end_offset,
                    db=0,
                    imports=stretch.imports,
                )
                frames += stretch.frames
        return frames

    def release(self, store: Callable[[Frame], None]) -> None:
        """If `store` raises, the same frames are offered again next time."""
        while self.stretches and (stretch := self.stretches[0]).recorded and stretch.checkpoint:
            for frame in stretch.frames:
                store(frame)
            self.checkpoint = stretch.checkpoint
            self.stretches.popleft()

    def _frames(self, stretch: Stretch, verdicts: bytes) -> Iterator[Frame]:
        seal = stretch.seal
        if seal.origin != self.framed.origin:
            self.framed = msgspec.structs.replace(self.framed, origin=seal.origin, seq=0)
        placing = stretch.placing or Placing(seal.seen, seal.timestamp)
        # A restart may begin in the middle of a stretch, so verdicts count from its end.
        remaining = iter(verdicts.rjust(stretch.unjudged, bytes([Verdict.UNSURE]))[-stretch.unjudged :])
        for chunk in stretch.chunks:
            parts = chunk.parts
            if chunk.unjudged:
                parts = tuple(judged(part, remaining, stretch.time_ms) for part in parts)
            if recovering := is_partial(seal.facts):
                parts = tuple(map(marked_astray, parts))
            seq, timestamp = self.framed.seq + 1, max(placing.timestamp, self.framed.timestamp + 1)
            slots = chunk.covering(seal.slots) if stretch.foreign else seal.slots
            seen = seal.seen if slots == seal.slots else placing.seen
            self.framed = msgspec.structs.replace(self.framed, seq=seq, timestamp=timestamp)
            yield Frame(
                (site_uuid(site_of(seal.origin)),),
                seal.origin,
                seq,
                timestamp,
                {origin: seq for origin, seq in seen.items() if origin != seal.origin},
                slots,
                self.replication_id,
                chunk.start_offset,
                chunk.end_offset,
                chunk.start_db,
                chunk.end_db,
                parts,
                recovering,
            )
