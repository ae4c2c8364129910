"""The stream's own bytes for a chunk, which serve as a frame's body if no write in it needs rewriting."""

from rreplay.core import resp
from rreplay.core.effects import OWN_PREFIX
from rreplay.core.frames import Command

_MOST_BYTES = 512 * 1024  # a large value or transaction is not held twice


class Verbatim:
    def __init__(self) -> None:
        self._data: bytearray | None = bytearray()
        self._before = self._after = 0  # bytes of commands that are no writes, such as SELECT
        self._writes = 0
        self.names: frozenset[bytes] = frozenset()

    def read(self, data: bytearray, names: frozenset[bytes]) -> None:
        self.names |= names
        if self._data is None or len(self._data) + len(data) > _MOST_BYTES:
            self.spoil()
        elif self._data:
            self._data += data
        else:
            self._data = data

    def keep(self, count: int) -> None:
        """The next commands are writes in their normal form."""
        self._writes += count
        if self._after:
            self.spoil()

    def skip(self, command: Command) -> None:
        if self._data is not None and self._writes:
            self._after += len(resp.pack(tuple(command)))
        elif self._data is not None:
            self._before += len(resp.pack(tuple(command)))

    def spoil(self) -> None:
        self._data = None

    def of(self, count: int) -> memoryview | None:
        """The bytes of the writes, if there are just that many and none can be to an own key."""
        if self._data is None or count != self._writes or resp.find(self._data, OWN_PREFIX) >= 0:
            return None
        return memoryview(self._data)[self._before : len(self._data) - self._after]
