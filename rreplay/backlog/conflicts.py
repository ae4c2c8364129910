"""The conflict log: one JSON line for each write that lost or was refused, in two files of bounded size.

An agent's processes share it, and none waits for another, which may be frozen. An append of whole lines
needs no lock, and a rotation is left to whoever has it.
"""

import fcntl
import logging
import os
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

import msgspec

from rreplay.backlog.files import opened
from rreplay.core.frames import site_of
from rreplay.core.readable import redis_words
from rreplay.core.writes import Conflict, Write
from rreplay.errors import UserError

VERSION = 1
FILE_BYTES = 32 * 1024 * 1024
SMALL_BYTES = 1024
MOST_WAITING = 10_000  # records that the disk has not taken
_LINES_PER_WRITE = 1000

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


class ConflictLog:
    def __init__(self, directory: Path) -> None:
        self.path = directory / "conflicts.jsonl"
        self.counts: Counter[str] = Counter()  # by reason
        self.file_bytes = FILE_BYTES
        self._older = self.path.with_suffix(".1.jsonl")
        self._waiting: deque[bytes] = deque()
        self._error: str | None = None
        self._dropped = 0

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
        self._waiting += (msgspec.json.encode(record) + b"\n" for record in records)
        try:
            while self._waiting:
                with opened(self.path, os.O_RDWR | os.O_APPEND | os.O_CREAT) as descriptor:
                    self._append(descriptor)
                    self._rotate_if_full(descriptor)
        except OSError as error:  # replication matters more than its log
            self._error = error.strerror
            while len(self._waiting) > MOST_WAITING:
                self._waiting.popleft()
                self._dropped += 1
        else:
            if self._dropped:
                log.error("%s lacks %d conflicts that the disk had no room for", self.path, self._dropped)
            self._error, self._dropped = None, 0

    def problems(self) -> list[str]:
        if self._error is None:
            return []
        return [
            f"cannot write to {self.path} ({self._error}), so conflicts are counted and only the latest "
            f"{MOST_WAITING:,} will be logged; free space in data_dir"
        ]

    def _append(self, descriptor: int) -> None:
        """A filling disk takes part of a write, and the lines that it took must not be written again."""
        size = os.fstat(descriptor).st_size
        torn = size and os.pread(descriptor, 1, size - 1) != b"\n"
        lines = list(islice(self._waiting, _LINES_PER_WRITE))
        written = os.write(descriptor, b"\n" * torn + b"".join(lines)) - torn
        for line in lines:
            if written < len(line) - 1:  # a line can be read without its end
                break
            written -= len(self._waiting.popleft())

    def _rotate_if_full(self, descriptor: int) -> None:
        if (ours := os.fstat(descriptor)).st_size > self.file_bytes:
            # A lock on the file would not outlast its rotation.
            with opened(self.path.parent) as directory, suppress(BlockingIOError, FileNotFoundError):
                fcntl.flock(directory, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if os.path.samestat(ours, self.path.stat()):
                    self.path.replace(self._older)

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
