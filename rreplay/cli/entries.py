"""The commands in the rings, as `backlog dump`, `backlog tail` and `explain` find and print them."""

import functools
import heapq
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any, NamedTuple

from rreplay.backlog import BacklogReader
from rreplay.cli.output import escape, note
from rreplay.core.frames import Frame, FrameError, Origin, decompressed, unpack_part
from rreplay.core.readable import redis_commands


class Search(NamedTuple):
    key: bytes | None = None
    db: int | None = None
    offset: int = 0
    since_us: int = 0
    until_us: int = 0


@functools.lru_cache(maxsize=1024)
def _uuids(path: tuple[bytes, ...]) -> list[str]:
    return [str(uuid.UUID(bytes=site)) for site in path]


class Found(NamedTuple):
    frame: Frame
    offset: int
    targets: tuple[str, ...] | None
    db: int
    words: list[bytes]

    def command(self, limit: int | None) -> str:
        return " ".join([escape(word, limit) for word in self.words])

    def line(self, limit: int | None) -> str:
        path = " RREPLAY ".join(_uuids(self.frame.path))
        return f"RREPLAY {path} ({self.command(limit)}) {self.db} {self.frame.timestamp}"

    def document(self, limit: int | None) -> dict[str, Any]:
        return {
            "origin": self.frame.origin,
            "seq": self.frame.seq,
            "offset": self.offset,
            "path": _uuids(self.frame.path),
            "targets": self.targets,
            "db": self.db,
            "timestamp_us": self.frame.timestamp,
            "command": [escape(word, limit) for word in self.words],
        }


def origins_named(reader: BacklogReader, name: str | None) -> list[Origin]:
    """`name` is a site, `site/shard` or a whole origin."""
    return [origin for origin in reader.origins() if name is None or f"{origin}/".startswith(f"{name}/")]


@contextmanager
def progress_bar(reader: BacklogReader, origins: list[Origin]) -> Iterator[Callable[[Origin, int], None]]:
    """Gives a function to call with the offset that a ring has been read to. Shows only on a terminal."""
    if not sys.stderr.isatty():
        yield lambda origin, offset: None
        return
    from rich.console import Console
    from rich.progress import Progress

    rings = {origin: info for origin, info in reader.describe().items() if origin in origins}
    reached = {origin: info.write_offset - info.bytes for origin, info in rings.items()}
    console = Console(stderr=True, soft_wrap=True)
    with Progress(console=console, transient=True, redirect_stdout=sys.stdout.isatty()) as bar:
        task = bar.add_task("Reading the rings", total=sum(info.bytes for info in rings.values()))

        def advance(origin: Origin, offset: int) -> None:
            bar.advance(task, offset - reached[origin])
            reached[origin] = offset

        yield advance


def find(reader: BacklogReader, origins: list[Origin], search: Search) -> Iterator[Found]:
    """In the order of timestamps, holding one frame of each ring at a time."""
    with progress_bar(reader, origins) as advance:

        def of_ring(origin: Origin) -> Iterator[Found]:
            for seq, offset, frame in reader.scan(origin, offset=search.offset, timestamp=search.since_us):
                if frame and 0 < search.until_us < frame.timestamp:
                    return
                advance(origin, offset)
                yield from in_frame(origin, seq, offset, frame, search)

        yield from by_time(map(of_ring, origins))


def by_time(rings: Iterable[Iterable[Found]]) -> Iterator[Found]:
    return iter(heapq.merge(*rings, key=attrgetter("frame.timestamp")))


def in_frame(origin: Origin, seq: int, offset: int, frame: Frame | None, search: Search) -> Iterator[Found]:
    try:
        if frame is None:
            raise FrameError
        for part in frame.parts:
            # Most parts lack the key, and searching their bytes is far cheaper than unpacking them.
            if search.key is not None and search.key not in decompressed(part):
                continue
            for db, commands in unpack_part(part):
                for words in redis_commands(commands, search.key) if search.db in (None, db) else ():
                    yield Found(frame, offset, part.targets, db, words)
    except FrameError:
        note(f"frame {seq} of {origin} is damaged, and is left out")
