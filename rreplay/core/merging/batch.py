"""One run of the apply script, and its reply."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

from rreplay import rdb
from rreplay.core.effects import NEED_HISTORY, OWN_PREFIX, Named, names_of
from rreplay.core.frames import Command, Frame, Position, Run, site_of
from rreplay.core.merging.coalesce import coalesce_runs
from rreplay.core.packed import Packed
from rreplay.core.tailing.commands import OWN_FUNCTION
from rreplay.core.writes import Conflict, Key, Stamp, Write
from rreplay.rdb.older import older_stream

_MOST_ARGUMENTS = 7000  # as in the apply script
_EXPANDED = frozenset({b"@restore", b"@snap", b"@function"})
_NOT_RUN = NEED_HISTORY | {b"@filled"}
_NOT_WRITES = _NOT_RUN | {b"@check", b"@drift"}


class Section(list[Run]):
    def add(self, db: int, *commands: Command) -> None:
        self.extend_run(db, list(commands))

    def extend_run(self, db: int, commands: Sequence[Command]) -> None:
        if isinstance(commands, Packed):
            self.append((db, commands))
        elif self and self[-1][0] == db and isinstance(run := self[-1][1], Named):
            run.add(commands)
        else:
            self.append((db, Named().add(commands)))


@dataclass
class Batch:
    """The sections run in this order, between the opening and the closing marker."""

    guards: Section = field(default_factory=Section)
    mends: Section = field(default_factory=Section)
    notes: Section = field(default_factory=Section)  # they read the key before the frames change it
    frames: Section = field(default_factory=Section)
    probes: Section = field(default_factory=Section)
    advanced: Position = field(default_factory=dict)
    causes: list[tuple[Frame | Stamp | Write, int, Sequence[Command]]] = field(default_factory=list)
    notices: Section = field(default_factory=Section)  # for applications, of what `causes` changed
    on_sent: Callable[[], None] = lambda: None  # work to do while Redis runs it

    @property
    def writes(self) -> bool:
        return bool(self.mends or self.frames)

    def __bool__(self) -> bool:
        return bool(self.writes or self.notes or self.probes or self.advanced)

    def notify(self, stream: bytes, length: int) -> None:
        """Add an entry to that stream, in database 0, for each write that runs."""
        for cause, db, commands in self.causes:
            keys = [c[1] for c in commands if c[0] not in _NOT_WRITES and not c[1].startswith(OWN_PREFIX)]
            if keys:
                site, timestamp = site_of(cause.origin).encode(), b"%d" % cause.timestamp
                self.notices.add(0, [b"@notify", stream, b"%d" % length, b"%d" % db, site, timestamp, keys])

    def refused_function(self, call: Command, error: str) -> list[Conflict]:
        """The write behind a command that ran outside the script."""
        found = []
        for cause, db, commands in self.causes:
            stamp = Stamp(cause.timestamp, cause.origin, cause.seq, cause.seen)
            sent = (c for c in commands if c[0] == b"@function" and c[2:] == call[1:])
            found += [Conflict(db, c[1], "refused", stamp.write(0, c), None, error.encode()) for c in sent]
        return found[-1:]

    def script(self, dialect: rdb.Dialect, cluster: bool) -> tuple[list[Run], list[Command]]:
        """What the script runs, and the commands that Redis allows only outside one."""
        outside: list[Command] = []
        mends = [(db, _expanded(commands, dialect, outside)) for db, commands in self.mends]
        frames = [
            (db, commands)
            for db, runs in groupby(self.frames, itemgetter(0))
            for commands in coalesce_runs([_expanded(run[1], dialect, outside) for run in runs], cluster)
        ]
        notes = [(db, [[b"@note", note[1], note] for note in commands]) for db, commands in self.notes]
        return [*self.guards, *mends, *notes, *frames, *self.notices, *self.probes], outside


def _expanded(commands: Sequence[Command], dialect: rdb.Dialect, outside: list[Command]) -> Sequence[Command]:
    names = names_of(commands)
    if names.isdisjoint(_EXPANDED) and names.isdisjoint(_NOT_RUN):
        return commands
    expanded = []
    for command in commands:
        if command[0] == b"@function":
            outside.append([OWN_FUNCTION, *command[2:]])
        elif command[0] in _EXPANDED:
            expanded.append(_restore(command, dialect))
        elif command[0] not in _NOT_RUN:
            expanded.append(command)
    return expanded


def _restore(command: Command, dialect: rdb.Dialect) -> Command:
    _, key, payload, deadline = command
    if not payload:
        return [b"del", key]
    try:
        steps = rdb.restore_commands(key, payload, dialect)
        # A stream's entry cannot be added in parts.
        if max(map(len, steps)) > _MOST_ARGUMENTS and (older := older_stream(payload)):
            steps = rdb.restore_commands(key, older, dialect)
        return [b"@restore", key, steps, deadline, command[0]]
    except rdb.RdbError as error:
        return [b"@refuse", key, error.cause.encode()]


class Reply(NamedTuple):
    refused: set[Key]  # changed since their probe
    disordered: set[Key]  # lists that changed too much to be reordered
    survived: set[Key]  # told to expire, but not due here
    mismatched: dict[Key, bool]  # differ from a check; whether they exist here
    renewed: list[tuple[Key, bytes, bytes]]  # had an unexpected deadline: that one, and any that did not run
    probes: dict[Key, bytes]
    contents: dict[Key, tuple[Any, bytes]]  # with the fingerprint
    wiped: dict[Key, Any]  # queues as they were before the batch first deleted or replaced them
    scanned: tuple[bytes, list[bytes]] | None = None
    heard: bool = False  # whether the keyspace events carry this batch's mark
    failures: Sequence[tuple[int, Command]] = ()  # notes that the batch could not record itself

    @classmethod
    def parse(cls, events: list[Command]) -> "Reply":
        reply = cls(set(), set(), set(), {}, [], {}, {}, {})
        for what, db, key, *detail in events:
            match what:
                case b"refused":
                    reply.refused.add((db, key))
                case b"disordered":
                    reply.disordered.add((db, key))
                case b"survived":
                    reply.survived.add((db, key))
                case b"mismatch":
                    reply.mismatched[db, key] = bool(detail[0])
                case b"renewed":
                    reply.renewed.append(((db, key), detail[0], detail[1]))
                case b"probe":
                    reply.probes[db, key] = detail[0]
                case b"content":
                    reply.contents[db, key] = detail[0], detail[1]
                case b"wiped":
                    reply.wiped.setdefault((db, key), detail[0])
                case b"scan":
                    reply = reply._replace(scanned=(detail[0], detail[1]))
                case b"listeners":
                    reply = reply._replace(heard=bool(detail[0]))
        return reply
