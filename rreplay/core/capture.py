"""Turns the stream into this shard's frames.

A stretch is the local writes before a seal. Its frames are a function of the stream alone, so a
restarted or standby agent derives the same ones. The one thing that the stream lacks is why a lone
DEL happened. The worker judges that and records the verdict in a later seal, and the stretch is
released only then.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from operator import itemgetter

import msgspec

from rreplay.core import commands as table
from rreplay.core.effects import NEED_HISTORY, OWN_PREFIX, SWEEPS
from rreplay.core.frames import Command, Frame, Part, Run, pack_part, site_of, site_uuid, unpack_part
from rreplay.core.routing import KeyRules, Targets
from rreplay.core.seals import KEY_PREFIX, Checkpoint, Seal, Verdict
from rreplay.core.stream import Commands, Cut, Echo, StreamReader

Judge = Callable[[list[tuple[int, bytes]]], bytes]
"""Gives one `Verdict` for each database and key."""

_NOT_PLAIN = NEED_HISTORY | SWEEPS
_name, _key = itemgetter(0), itemgetter(1)


@dataclass
class Chunk:
    start_offset: int
    end_offset: int
    start_db: int
    end_db: int
    parts: tuple[Part, ...]
    unjudged: int


@dataclass
class Stretch:
    seal: Seal
    time_ms: int
    chunks: list[Chunk]
    end_offset: int
    expired_in_echo: list[tuple[int, bytes]]
    verdicts: bytes | None = None
    recorded: bool = False
    frames: list[Frame] = field(default_factory=list)
    checkpoint: Checkpoint | None = None  # set with the frames

    @property
    def unjudged(self) -> int:
        return sum(chunk.unjudged for chunk in self.chunks)

    def lone_deletes(self) -> list[tuple[int, bytes]]:
        return [
            (db, command[1])
            for chunk in self.chunks
            if chunk.unjudged
            for part in chunk.parts
            for db, commands in unpack_part(part)
            for command in commands
            if command[0] == table.UNJUDGED
        ]


def judge_by_events(deletes: list[tuple[int, bytes]], events: Counter[tuple[int, bytes, Verdict]]) -> bytes:
    """One client's delete among a key's expiries makes them all deletes: they share a timestamp."""
    verdicts = {}
    for (db, key), count in Counter(deletes).items():
        expired, evicted = events[db, key, Verdict.EXPIRED], events[db, key, Verdict.EVICTED]
        automatic = Verdict.EVICTED if evicted else Verdict.EXPIRED
        verdicts[db, key] = automatic if expired + evicted >= count else Verdict.DELETED
    return bytes(map(verdicts.__getitem__, deletes))


class Capture:
    def __init__(self, start: Checkpoint, rules: KeyRules, key_specs: Mapping[bytes, table.KeySpec]) -> None:
        self.rules = rules
        self.replication_id = start.replication_id
        self.checkpoint = start  # after the last released stretch
        self.last_seal: Seal | None = None
        self.stretches: deque[Stretch] = deque()  # sealed, and not yet released
        self.ack_requested = False
        self.own_key_lost = False
        self.emptied = False  # a flush ran here that does not replicate
        self._framed = start
        self._key_specs = key_specs
        self._stream = StreamReader(start.offset)
        self._db = self._start_db = start.db
        self._start_offset = start.offset
        self._runs: list[Run] = []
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
        for event in self._stream.feed(data):
            match event:
                case Commands(commands, _):
                    self._add(commands)
                case Cut(offset):
                    self._cut(offset)
                case Echo():
                    self.seal(event)

    def seal(self, echo: Echo) -> None:
        time = b"%d" % echo.time_ms
        for db, command in [*echo.notes, *((db, [b"@expired", key, time]) for db, key in echo.expired)]:
            self._run_for(db).append(command)
        self._db = 0
        self._cut(echo.offset)
        stretch = Stretch(echo.seal, echo.time_ms, self._chunks, echo.offset, echo.expired)
        if not stretch.unjudged:
            stretch.verdicts, stretch.recorded = b"", True
        for earlier in self.stretches:
            if not earlier.recorded and earlier.seal.nonce in echo.seal.verdicts:
                earlier.verdicts, earlier.recorded = echo.seal.verdicts[earlier.seal.nonce], True
        self.stretches.append(stretch)
        self._chunks, self.last_seal, self.own_key_lost = [], echo.seal, False

    def unrecorded_verdicts(self) -> dict[bytes, bytes]:
        return {s.seal.nonce: s.verdicts for s in self.stretches if s.verdicts is not None and not s.recorded}

    def derive(self) -> list[Frame]:
        """The frames of newly judged stretches. They may leave the site once they are released."""
        frames = []
        for stretch in self.stretches:
            if stretch.verdicts is None:
                break
            if stretch.checkpoint is None:
                stretch.frames = list(self._frames(stretch, stretch.verdicts))
                stretch.checkpoint = self._framed = msgspec.structs.replace(
                    self._framed, replication_id=self.replication_id, offset=stretch.end_offset, db=0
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
        if seal.origin != self._framed.origin:
            self._framed = msgspec.structs.replace(self._framed, origin=seal.origin, seq=0)
        seen = {origin: seq for origin, seq in seal.seen.items() if origin != seal.origin}
        # A restart may begin in the middle of a stretch, so verdicts count from its end.
        remaining = iter(verdicts.rjust(stretch.unjudged, bytes([Verdict.UNSURE]))[-stretch.unjudged :])
        for chunk in stretch.chunks:
            parts = chunk.parts
            if chunk.unjudged:
                parts = tuple(_judged(part, remaining, stretch.time_ms) for part in parts)
            seq, timestamp = self._framed.seq + 1, max(seal.timestamp, self._framed.timestamp + 1)
            self._framed = msgspec.structs.replace(self._framed, seq=seq, timestamp=timestamp)
            yield Frame(
                (site_uuid(site_of(seal.origin)),),
                seal.origin,
                seq,
                timestamp,
                seen,
                seal.slots,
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

    def _add(self, commands: list[Command]) -> None:
        normal_length = table.ALREADY_NORMAL.get
        start = 0
        for index in [i for i, c in enumerate(commands) if normal_length(c[0]) != len(c) and not _set_at(c)]:
            if start < index:
                self._run_for(self._db).extend(commands[start:index])
            self._add_one(commands[index])
            start = index + 1
        if start < len(commands):
            self._run_for(self._db).extend(commands[start:])

    def _add_one(self, command: Command) -> None:
        name = command[0]
        if name == b"SELECT":
            self._db = int(command[1])
        elif name == b"REPLCONF":
            self.ack_requested = True
        elif name not in (b"MULTI", b"EXEC"):
            self._pairs += 1
            for normal in table.normal_form(command, self._key_specs):
                db = self._db
                if normal[0] == table.IN_DATABASE:
                    db, normal = int(normal[1]), normal[2]
                elif normal[0] in (b"@move", b"@give"):
                    normal[3] = b"%d.%d" % (self._start_offset, self._pairs)
                if normal[1].startswith(OWN_PREFIX) and not self._keeps_keyless(db, normal):
                    continue
                self._run_for(db).append(normal)

    def _keeps_keyless(self, db: int, command: Command) -> bool:
        shipped = self.rules.route(db, command)[0] != ()
        if command[0] in SWEEPS or (command[0] == table.UNJUDGED and command[1].startswith(KEY_PREFIX)):
            self.own_key_lost = True
        if command[0] == b"@flush" and not shipped:
            self.emptied = True
        return shipped

    def _cut(self, offset: int) -> None:
        runs = self._runs
        split: dict[Targets, list[Run]] = {None: runs} if runs else {}
        if self.rules.splits or any(OWN_PREFIX in b"".join(map(_key, commands)) for _, commands in runs):
            split = self.rules.split(runs)
        if split:
            parts, unjudged = [], 0
            for targets, part in split.items():
                names = {name for _, commands in part for name in set(map(_name, commands))}
                parts.append(pack_part(part, targets, names.isdisjoint(_NOT_PLAIN)))
                if table.UNJUDGED in names:
                    unjudged += sum(c[0] == table.UNJUDGED for _, commands in part for c in commands)
            chunk = Chunk(self._start_offset, offset, self._start_db, self._db, tuple(parts), unjudged)
            self._chunks.append(chunk)
        self._runs, self._start_offset, self._start_db, self._pairs = [], offset, self._db, 0


def _set_at(command: Command) -> bool:
    return len(command) == 5 and command[3] == b"PXAT" and command[0] == b"SET"


def _judged(part: Part, verdicts: Iterator[int], time_ms: int) -> Part:
    forms: dict[int, Command] = {
        Verdict.DELETED: [b"del"],
        Verdict.EXPIRED: [b"@expired", b"%d" % time_ms],
        Verdict.EVICTED: [b"@evicted"],
        Verdict.UNSURE: [b"@gone"],
    }
    runs = []
    for db, commands in unpack_part(part):
        kept = []
        for command in commands:
            if command[0] != table.UNJUDGED:
                kept.append(command)
            elif form := forms.get(next(verdicts)):
                kept.append([form[0], command[1], *form[1:]])
        runs.append((db, kept))
    return pack_part(runs, part.targets, part.plain)
