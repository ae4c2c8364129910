"""Commands that stay bytes for as long as nobody looks at one.

Most writes meet no other site's, so the bytes that one Redis streamed can go to the other as they are.
"""

from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any, TypeGuard

import msgpack

from rreplay.core import resp
from rreplay.core.frames import Command, decode_commands, encode_commands

_SAMPLE_BYTES = 32 * 1024
_LARGE_BYTES = 6 * 1024


class Packed(Sequence[Command]):
    def __init__(self, data: bytes | bytearray, count: int, names: frozenset[bytes], is_resp: bool) -> None:
        self.data, self.names, self.is_resp = data, names, is_resp
        self._count = count
        self._opened: list[Command] | None = None
        self._sample: list[Command] | None = None

    @classmethod
    def of(cls, commands: Sequence[Command]) -> "Packed":
        names = frozenset(map(itemgetter(0), commands))
        return cls(bytes(encode_commands(commands)), len(commands), names, is_resp=False)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Command]:
        return iter(self._open())

    def __getitem__(self, index: Any) -> Any:
        return self._open()[index]

    def sample(self) -> list[Command]:
        """Some of the first commands."""
        if self._opened or len(self.data) <= _SAMPLE_BYTES:
            return self._open()
        if self._sample is None and self.is_resp:
            self._sample = resp.parse(self.data, 0, _SAMPLE_BYTES)
        elif self._sample is None:
            unpacker = msgpack.Unpacker(raw=True)
            unpacker.feed(self.data[:_SAMPLE_BYTES])
            unpacker.read_array_header()
            self._sample = list(unpacker)
        return self._sample

    def _open(self) -> list[Command]:
        if self._opened is None:
            self._opened = decode_commands(self.data, self.is_resp)
        return self._opened


def is_resp(commands: Sequence[Command]) -> TypeGuard[Packed]:
    return isinstance(commands, Packed) and commands.is_resp


def worth_keeping_packed(runs: Sequence[Sequence[Command]]) -> bool:
    """Small runs cost less once they are opened and joined."""
    sizes = [len(run.data) for run in runs if isinstance(run, Packed)]
    return len(sizes) == len(runs) > 0 and sum(sizes) >= _LARGE_BYTES * len(runs)
