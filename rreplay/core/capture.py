"""Turns the stream into this shard's frames.

A stretch is the local writes before a seal. Its frames are a function of the stream alone, so a
restarted or standby agent derives the same ones. The one thing that the stream lacks is why a lone
DEL happened. The worker judges that and records the verdict in a later seal, and the stretch is
released only then. In a Cluster the same goes for the place of writes to slots that the seal does not name.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, repeat
from operator import itemgetter

import msgspec

from rreplay.core import commands as table
from rreplay.core import resp
from rreplay.core.effects import NEED_HISTORY, OWN_PREFIX, SWEEPS, names_of
from rreplay.core.frames import (
    Command,
    Frame,
    Part,
    Run,
    pack_part,
    resp_part,
    shard_of,
    site_of,
    site_uuid,
)
from rreplay.core.imports import Imports
from rreplay.core.partial import is_partial, marked_astray
from rreplay.core.routing import KeyRules, Targets
from rreplay.core.seals import KEY_PREFIX, Checkpoint, Placing, Seal, Verdict
from rreplay.core.slots import slots_of
from rreplay.core.stream import Commands, Cut, Echo, StreamError, StreamReader
from rreplay.core.stretches import Chunk, Stretch, judged, outside
from rreplay.core.verbatim import Verbatim

_NO_WRITES = frozenset({b"SELECT", b"REPLCONF", b"MULTI", b"EXEC"})
_NOT_PLAIN = NEED_HISTORY | SWEEPS
_key = itemgetter(1)


def _keys_of(runs: Iterable[Run]) -> list[bytes]:
    keys: list[bytes] = []
    for _, commands in runs:
        keys += map(_key, commands)
    return keys


class Capture:
    def __init__(
        self,
        start: Checkpoint,
        rules: KeyRules,
        key_specs: Mapping[bytes, table.KeySpec],
        clustered: bool = False,
    ) -> None:
        self.rules = rules
        self.key_specs = key_specs
        self.imports = Imports(start.imports, key_specs) if clustered else None
        self.replication_id = start.replication_id
        self.checkpoint = start  # after the last released stretch
        self.last_seal: Seal | None = None
        self.stretches: deque[Stretch] = deque()  # sealed, and not yet released
        self.ack_requested = False
        self.commands_read = 0  # outside echoes
        self.own_key_lost = False
        self.emptied = False  # a flush ran here that does not replicate
        self.framed = start  # after the last derived stretch
        self.hold: Callable[[Part], Part] = lambda part: part  # may move its body out of memory
        self._stream = StreamReader(start.offset, shard_of(start.origin) if clustered else None)
        self._transaction: tuple[int, int] | None = None  # the runs and commands before an open MULTI
        self._db = self._start_db = start.db
        self._start_offset = start.offset
        self._runs: list[tuple[int, list[Command]]] = []
        self._verbatim = Verbatim()
        self._chunks: list[Chunk] = []
        self._pairs = 0

    @property
    def offset(self) -> int:
        return self._stream.offset

    @property
    def has_unsealed_writes(self) -> bool:
        return bool(self._runs or self._chunks)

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
                    self._verbatim.read(read, names - _NO_WRITES)
                    self._add(commands, names)
                case Cut(offset):
                    self._cut(offset)
                case Echo():
                    self.seal(event)

    def seal(self, echo: Echo) -> None:
        time, named, self._transaction = b"%d" % echo.time_ms, echo.seal.slots, None
        if echo.notes and outside(self._slots_of(self._runs), named):
            self._cut(echo.offset)  # a snapshot must keep the seal's own `seen`
        for db, command in [*echo.notes, *((db, [b"@expired", key, time]) for db, key in echo.expired)]:
            self._run_for(db).append(command)
        self._db = 0
        self._cut(echo.offset)
        imports = dict(self.imports.running) if self.imports else {}
        foreign = {slot for chunk in self._chunks for slot in outside(chunk.slots, named)}
        stretch = Stretch(echo.seal, echo.time_ms, self._chunks, echo.offset, imports, foreign)
        if not stretch.unjudged and not foreign:
            stretch.verdicts, stretch.recorded = b"", True
        for earlier in self.stretches:
            if not earlier.recorded and earlier.seal.nonce in echo.seal.verdicts:
                earlier.verdicts, earlier.recorded = echo.seal.verdicts[earlier.seal.nonce], True
                earlier.placing = echo.seal.placings.get(earlier.seal.nonce)
        self.stretches.append(stretch)
        self._chunks, self.last_seal, self.own_key_lost = [], echo.seal, False

    def unrecorded_verdicts(self) -> dict[bytes, bytes]:
        return {s.seal.nonce: s.verdicts for s in self.stretches if s.verdicts is not None and not s.recorded}

    def unrecorded_placings(self) -> dict[bytes, Placing]:
        return {s.seal.nonce: s.placing for s in self.stretches if s.placing and not s.recorded}

    @property
    def in_transaction(self) -> bool:
        return self._transaction is not None

    def seal_alone(self, seal: Seal, time_ms: int) -> None:
        """Ends a stretch here, with a seal that Redis never got."""
        db = self._db
        self._verbatim.spoil()  # the bytes on either side may hold half a command
        self.seal(Echo(seal, time_ms, [], [], self.offset))
        self._verbatim.spoil()
        self._db = self._start_db = db

    def drop_open_transaction(self) -> None:
        """For a stream that has ended: half a transaction is no write."""
        if self._transaction:
            (runs, commands), self._transaction = self._transaction, None
            del self._runs[runs:]
            self._verbatim.spoil()
            if runs:
                del self._runs[-1][1][commands:]

    def unsealed(self) -> dict[Targets, list[Run]]:
        """The writes since the last cut, as they would be split into parts."""
        return self.rules.split([*self._runs])

    def unreleased(self, slots: set[int], since: Stretch | None = None) -> Iterator[tuple[int, Command]]:
        """The writes to these slots that are in no released frame yet, each key's in order."""
        cut = (run for chunk in self._unreleased_chunks(since) if chunk.slots & slots for run in chunk.runs())
        for db, commands in (*cut, *self._runs):
            for command, slot in zip(commands, slots_of(list(map(_key, commands))), strict=True):
                if slot in slots and not command[1].startswith(OWN_PREFIX):
                    yield db, command

    def unreleased_slots(self) -> set[int]:
        return self._slots_of(self._runs).union(*(chunk.slots for chunk in self._unreleased_chunks()))

    def _unreleased_chunks(self, since: Stretch | None = None) -> Iterator[Chunk]:
        stretches = (s for s in self.stretches if since is None or s.end_offset >= since.end_offset)
        return chain(*(stretch.chunks for stretch in stretches), self._chunks)

    def _slots_of(self, runs: Iterable[Run]) -> set[int]:
        if self.imports is None:
            return set()
        return set(slots_of([key for key in _keys_of(runs) if not key.startswith(OWN_PREFIX)]))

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
            if is_partial(seal.facts):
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
            )

    def _run_for(self, db: int) -> list[Command]:
        if not self._runs or self._runs[-1][0] != db:
            self._runs.append((db, []))
        return self._runs[-1][1]

    def _add(self, commands: list[Command], names: frozenset[bytes]) -> None:
        if self.imports is not None and (self.imports or b"CLUSTER" in map(bytes.upper, names)):
            for command in commands:
                if table.not_normal([command], names):
                    self._add_one(command)
                elif not (self.imports and self.imports.is_imported(self._db, command)):
                    self._run_for(self._db).append(command)
            return
        start = 0
        for index in (*table.not_normal(commands, names), len(commands)):
            if start < index:
                self._run_for(self._db).extend(commands[start:index])
                self._verbatim.keep(index - start)
            if index < len(commands):
                self._add_one(commands[index])
            start = index + 1

    def _add_one(self, command: Command) -> None:
        if (name := command[0]) in _NO_WRITES:
            self._verbatim.skip(command)
            if name == b"SELECT":
                self._db = int(command[1])
            elif name == b"REPLCONF":
                self.ack_requested = True
            elif name == b"MULTI":
                self._transaction = len(self._runs), len(self._runs[-1][1]) if self._runs else 0
            else:
                self._transaction = None
            return
        self._verbatim.spoil()
        self._pairs += 1
        for db, normal in self._normal_forms(command):
            if normal[0] == table.IN_DATABASE:
                db, normal = int(normal[1]), normal[2]
            elif normal[0] == b"@function":
                db = 0  # a library is the same one whichever database its client had selected
            elif normal[0] in (b"@move", b"@give"):
                normal[3] = b"%d.%d" % (self._start_offset, self._pairs)
            if not normal[1].startswith(OWN_PREFIX) or self._keeps_keyless(db, normal):
                self._run_for(db).append(normal)

    def _normal_forms(self, command: Command) -> Iterable[tuple[int, Command]]:
        if self.imports is not None:
            return self.imports.sort(self._db, command)
        return zip(repeat(self._db), table.normal_form(command, self.key_specs))

    def _keeps_keyless(self, db: int, command: Command) -> bool:
        shipped = self.rules.route(db, command)[0] != ()
        if command[0] in SWEEPS or (command[0] == table.UNJUDGED and command[1].startswith(KEY_PREFIX)):
            self.own_key_lost = True
        if command[0] == b"@flush" and not shipped and (command[2] == b"all" or self.rules.has_database(db)):
            self.emptied = True
        return shipped

    def _cut(self, offset: int) -> None:
        parts, unjudged, slots = self._parts([*self._runs]) if self._runs else ([], 0, set())
        if parts:
            held = tuple(map(self.hold, parts))
            chunk = Chunk(self._start_offset, offset, self._start_db, self._db, held, unjudged, slots)
            self._chunks.append(chunk)
        self._runs, self._start_offset, self._start_db, self._pairs = [], offset, self._db, 0
        self._verbatim = Verbatim()

    def _parts(self, runs: list[Run]) -> tuple[list[Part], int, set[int]]:
        """With how many of their commands are unjudged, and their slots."""
        # A Cluster's peers are mostly Clusters, whose script reads msgpack.
        if len(runs) == 1 and self.imports is None and not self.rules.read_only_site:
            [(db, commands)] = runs
            data = self._verbatim.of(len(commands))
            if data and not (self.rules.narrows and self.rules.singled_out(db, commands)):
                return [resp_part(db, data, len(commands), self._verbatim.names)], 0, set()
        split: dict[Targets, list[Run]] = {None: runs}
        if self.rules.splits or resp.find(b"".join(keys := _keys_of(runs)), OWN_PREFIX) >= 0:
            split = self.rules.split(runs)
            slots = self._slots_of(chain.from_iterable(split.values()))
        else:
            slots = set() if self.imports is None else set(slots_of(keys))
        parts, unjudged = [], 0
        for targets, part in split.items():
            names = frozenset().union(*(names_of(commands) for _, commands in part))
            parts.append(pack_part(part, targets, names.isdisjoint(_NOT_PLAIN), names))
            if table.UNJUDGED in names:
                unjudged += sum(c[0] == table.UNJUDGED for _, commands in part for c in commands)
        return parts, unjudged, slots
