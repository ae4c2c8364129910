"""The conflict log: one JSON line for each write that lost or was refused, in two files of bounded size."""

import fcntl
import logging
import os
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from rreplay.core.frames import site_of
from rreplay.core.readable import redis_words
from rreplay.core.writes import Conflict, Write
from rreplay.errors import UserError

VERSION = 1
FILE_BYTES = 32 * 1024 * 1024
SMALL_BYTES = 1024
MOST_WAITING = 10_000  # records that the disk has not taken

log = logging.getLogger(__name__)


class Side(msgspec.Struct, omit_defaults=True):
    site: str
    timestamp_us: int
    command: str
    words: list[bytes] | None = None  # the whole command, value included, if it is small


class Record(msgspec.Struct, omit_defaults=True):
    version: int
    reason: str
    db: int
    key: bytes  # base64 in the file
    loser: Side
    winner: Side | None = None
    error: str = ""


def _side(write: Write) -> Side:
    words = redis_words(write.command)
    name = words[0].lower().decode(errors="replace").lstrip("@")
    small = sum(map(len, words)) + len(words) <= SMALL_BYTES
    return Side(site_of(write.origin), write.timestamp, name, words if small else None)


@contextmanager
def _locked(directory: Path) -> Iterator[None]:
    """An agent's processes share the log. A lock on the file would not outlast its rotation."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


class ConflictLog:
    def __init__(self, directory: Path) -> None:
        self.path = directory / "conflicts.jsonl"
        self.counts: Counter[str] = Counter()  # by reason
        self.file_bytes = FILE_BYTES
        self._older = self.path.with_suffix(".1.jsonl")
        self._failing = False
        self._waiting: deque[Record] = deque(maxlen=MOST_WAITING)

    def add(self, conflicts: list[Conflict]) -> None:
        self.write(
            [
                Record(
                    VERSION,
                    c.reason,
                    c.db,
                    c.key,
                    _side(c.loser),
                    c.winner and _side(c.winner),
                    c.error.decode(errors="replace"),
                )
                for c in conflicts
            ]
        )

    def write(self, records: list[Record]) -> None:
        """With no records, it only tries again those that wait."""
        self.counts.update(record.reason for record in records)
        if not (records or self._waiting):
            return
        try:
            with (
                _locked(self.path.parent),
                open(self.path, "a+b", opener=lambda path, flags: os.open(path, flags, 0o600)) as file,
            ):
                torn = file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n"
                file.write(b"\n" * torn + msgspec.json.Encoder().encode_lines([*self._waiting, *records]))
                if file.tell() > self.file_bytes:
                    self.path.replace(self._older)
        except OSError as error:  # replication matters more than its log
            if not self._failing:
                log.error("conflicts are counted but not logged yet: %s: %s", self.path, error.strerror)
            self._failing = True
            self._waiting += records
        else:
            self._failing = False
            self._waiting.clear()

    def read(self) -> Iterator[Record]:
        """In the order of logging. A line that a crash tore, or that is being written, is left out."""
        decode = msgspec.json.Decoder(Record).decode
        for path in (self._older, self.path):
            with suppress(FileNotFoundError), path.open("rb") as file:
                for line in file:
                    with suppress(msgspec.DecodeError):
                        if (record := decode(line)).version != VERSION:
                            raise UserError(
                                f"{path} has format {record.version}; run the rreplay that wrote it"
                            )
                        yield record
