"""A copy of a shard's seal on disk, for when the own key is flushed while no agent runs."""

import asyncio
from pathlib import Path

from rreplay.agent.shard.tail import Tail
from rreplay.core.seals import Seal, decode_seal, encode_seal

_SAVE_S = 1.0


class SavedSeal:
    def __init__(self, directory: Path) -> None:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.directory, self._path = directory, directory / "seal"

    def load(self) -> Seal | None:
        return decode_seal(self._path.read_bytes()) if self._path.exists() else None

    def save(self, seal: Seal) -> None:
        fresh = self._path.with_suffix(".new")
        fresh.write_bytes(encode_seal(seal))
        fresh.replace(self._path)

    def remove(self) -> None:
        self._path.unlink(missing_ok=True)

    async def keep(self, tail: Tail) -> None:
        saved = None
        while True:
            if tail.last_seal is not saved and (saved := tail.last_seal):
                await asyncio.to_thread(self.save, saved)  # a rename waits for the disk
            await asyncio.sleep(_SAVE_S)
