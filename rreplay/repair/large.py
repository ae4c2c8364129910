"""The large keys of a shard's own image, so that neither Redis nor the agent handles too much at once."""

from collections.abc import Iterator

from rreplay import rdb
from rreplay.backlog.tables import KeyTable
from rreplay.core.writes import Key
from rreplay.repair.image import Image

# Redis takes some 20 ms to DUMP either.
HUGE_BYTES = 4 * 1024 * 1024
HUGE_PIECES = 128

_NOTED_BYTES = 4096
_BATCH_BYTES = 1024 * 1024


class LargeKeys:
    def __init__(self, sizes: KeyTable) -> None:
        self.huge: dict[Key, tuple[rdb.Extent, int | None]] = {}  # with the deadline
        self.image: Image | None = None  # open, if any key is huge
        self._sizes = sizes
        self._pieces = 0

    def note(self, content: rdb.Keys | rdb.Piece) -> None:
        if isinstance(content, rdb.Keys):
            entries = (*content.strings, *content.bodies)
            self._sizes.add([(content.db, e[0], len(e[1]), 0) for e in entries if len(e[1]) > _NOTED_BYTES])
            return
        self._pieces = 1 if content.first else self._pieces + 1
        if content.last:
            self._sizes.add([(content.db, content.key, _BATCH_BYTES, 0)])
            if (extent := content.extent) and (extent.size > HUGE_BYTES or self._pieces > HUGE_PIECES):
                self.huge[content.db, content.key] = extent, content.deadline_ms

    def is_huge(self, db: int, key: bytes) -> bool:
        return (db, key) in self.huge

    def batches(self, db: int, keys: list[bytes]) -> Iterator[list[bytes]]:
        sizes, start, size = self._sizes.find(db, keys), 0, 0
        for end, key in enumerate(keys, 1):
            size += sizes.get(key, (0,))[0]
            if size >= _BATCH_BYTES or end == len(keys):
                yield keys[start:end]
                start, size = end, 0
