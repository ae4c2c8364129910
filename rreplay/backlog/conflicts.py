"""The conflict log: one JSON line for each write that lost or was refused, in two files of bounded size."""

import os
from collections import Counter
from pathlib import Path

import msgspec

from rreplay.core.frames import site_of
from rreplay.core.writes import Conflict, Write

VERSION = 1
FILE_BYTES = 32 * 1024 * 1024


class Side(msgspec.Struct):
    site: str
    timestamp_us: int
    command: str


class Record(msgspec.Struct, omit_defaults=True):
    version: int
    reason: str
    db: int
    key: bytes  # base64 in the file
    loser: Side
    winner: Side | None = None
    error: str = ""


def _side(write: Write) -> Side:
    return Side(site_of(write.origin), write.timestamp, write.name.decode().lstrip("@"))


class ConflictLog:
    def __init__(self, directory: Path) -> None:
        self.path = directory / "conflicts.jsonl"
        self.counts: Counter[str] = Counter()  # by reason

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
        self.counts.update(record.reason for record in records)
        with open(self.path, "ab", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.write(msgspec.json.Encoder().encode_lines(records))
            if file.tell() > FILE_BYTES:
                self.path.replace(self.path.with_suffix(".1.jsonl"))
