"""A copy of a shard's seal on disk, for when the own key is flushed while no agent runs."""

import asyncio
from contextlib import suppress
from pathlib import Path

from rreplay.agent.shard.tail import Tail
from rreplay.backlog.files import replace_file
from rreplay.core.seals import Seal, decode_seal, encode_seal

_SAVE_S = 1.0


class SavedSeal:
    def __init__(self, directory: Path) -> None:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.directory, self._path = directory, directory / "seal"

    def load(self) -> Seal | None:
        return decode_seal(self._path.read_bytes()) if self._path.exists() else None

    def save(self, seal: Seal) -> None:
        replace_file(self._path, encode_seal(seal))

    def remove(self) -> None:
        self._path.unlink(missing_ok=True)

    async def keep(self, tail: Tail) -> None:
        saved = None
        while True:
            if (seal := tail.last_seal) and seal is not saved:
                with suppress(OSError):  # an older copy serves too, and the rings tell of a full disk
                    await asyncio.to_thread(self.save, seal)  # a rename waits for the disk
                    saved = seal
            await asyncio.sleep(_SAVE_S)
