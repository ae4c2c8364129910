"""Gathers the stream's local writes, in normal form, into compressed chunks that wait for a seal."""

from collections.abc import Callable, Iterable, Mapping
from itertools import chain, repeat
from operator import itemgetter

from rreplay.core import resp
from rreplay.core.effects import NEED_HISTORY, OWN_PREFIX, SWEEPS, names_of
from rreplay.core.frames import (
    Command,
    Part,
    Run,
    pack_part,
    resp_part,
)
from rreplay.core.seals import KEY_PREFIX, Checkpoint
from rreplay.core.sites.routing import KeyRules, Targets
from rreplay.core.slots import slots_of
from rreplay.core.tailing import commands as table
from rreplay.core.tailing.imports import Imports
from rreplay.core.tailing.stream import Echo
from rreplay.core.tailing.stretches import Chunk, outside
from rreplay.core.tailing.verbatim import Verbatim

_NO_WRITES = frozenset({b"SELECT", b"REPLCONF", b"MULTI", b"EXEC"})
_NOT_PLAIN = NEED_HISTORY | SWEEPS
_key = itemgetter(1)


def _keys_of(runs: Iterable[Run]) -> list[bytes]:
    keys: list[bytes] = []
    for _, commands in runs:
        keys += map(_key, commands)
    return keys


class Chunker:
    def __init__(
        self, start: Checkpoint, rules: KeyRules, key_specs: Mapping[bytes, table.KeySpec], clustered: bool
    ) -> None:
        self.rules = rules
        self.key_specs = key_specs
        self.imports = Imports(start.imports, key_specs) if clustered else None
        self.chunks: list[Chunk] = []
        self.runs: list[tuple[int, list[Command]]] = []  # since the last cut
        self.ack_requested = False
        self.own_key_lost = False
        self.emptied = False  # a flush ran here that does not replicate
        self.hold: Callable[[Part], Part] = lambda part: part  # may move its body out of memory
        self._transaction: tuple[int, int] | None = None  # the runs and commands before an open MULTI
        self._db = self._start_db = start.db
        self._start_offset = start.offset
        self._verbatim = Verbatim()
        self._pairs = 0

    @property
    def in_transaction(self) -> bool:
        return self._transaction is not None

    def drop_open_transaction(self) -> None:
        """For a stream that has ended: half a transaction is no write."""
        if self._transaction:
            (runs, commands), self._transaction = self._transaction, None
            del self.runs[runs:]
            self._verbatim.spoil()
            if runs:
                del self.runs[-1][1][commands:]

    def unsealed(self) -> dict[Targets, list[Run]]:
        """The writes since the last cut, as they would be split into parts."""
        return self.rules.split([*self.runs])

    def open_slots(self) -> set[int]:
        return self._slots_of(self.runs)

    def close(self, echo: Echo) -> list[Chunk]:
        """The chunks that this echo seals, with what its batch adds to them."""
        time, self._transaction = b"%d" % echo.time_ms, None
        if echo.notes and outside(self.open_slots(), echo.seal.slots):
            self.cut(echo.offset)  # a snapshot must keep the seal's own `seen`
        for db, command in [*echo.notes, *((db, [b"@expired", key, time]) for db, key in echo.expired)]:
            self._run_for(db).append(command)
        self._db = 0
        self.cut(echo.offset)
        chunks, self.chunks, self.own_key_lost = self.chunks, [], False
        return chunks

    def close_alone(self, echo: Echo) -> list[Chunk]:
        """For an echo that is not in the stream, which goes on in the same database."""
        db = self._db
        self._verbatim.spoil()  # the bytes on either side may hold half a command
        chunks = self.close(echo)
        self._verbatim.spoil()
        self._db = self._start_db = db
        return chunks

    def _slots_of(self, runs: Iterable[Run]) -> set[int]:
        if self.imports is None:
            return set()
        return set(slots_of([key for key in _keys_of(runs) if not key.startswith(OWN_PREFIX)]))

    def _run_for(self, db: int) -> list[Command]:
        if not self.runs or self.runs[-1][0] != db:
            self.runs.append((db, []))
        return self.runs[-1][1]

    def add(self, commands: list[Command], names: frozenset[bytes], data: bytearray) -> None:
        self._verbatim.read(data, names - _NO_WRITES)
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
                self._transaction = len(self.runs), len(self.runs[-1][1]) if self.runs else 0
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

    def cut(self, offset: int) -> None:
        parts, unjudged, slots = self._parts([*self.runs]) if self.runs else ([], 0, set())
        if parts:
            held = tuple(map(self.hold, parts))
            chunk = Chunk(self._start_offset, offset, self._start_db, self._db, held, unjudged, slots)
            self.chunks.append(chunk)
        self.runs, self._start_offset, self._start_db, self._pairs = [], offset, self._db, 0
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
