"""Shares `disk_budget` between the rings, which can shrink, and everything else in `data_dir`."""

import asyncio
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from rreplay.agent.console.text import human_size
from rreplay.agent.context import Context
from rreplay.agent.feature import Feature
from rreplay.agent.shard.term import Term
from rreplay.backlog.conflicts import FILE_BYTES

_TICK_S = 2.0
_CONFLICT_FILES_PER_BUDGET = 20  # so its two files take a tenth
_LEAST_RING_SHARE = 4  # without rings, nothing would replicate


def directory_size(directory: Path, without: str = "") -> int:
    """`without` is the ending of the folders to leave out."""
    size = 0
    for folder, folders, names in os.walk(directory):
        folders[:] = [name for name in folders if not (without and name.endswith(without))]
        for name in names:
            with suppress(OSError):
                size += os.lstat(os.path.join(folder, name)).st_size
    return size


class Budget(Feature):
    def __init__(self, context: Context, terms: Mapping[str, Term]) -> None:
        super().__init__(context, terms)
        self._other_bytes = 0

    async def run(self) -> None:
        context = self.context
        while True:
            if budget := context.config.disk_budget:
                self._other_bytes = await asyncio.to_thread(directory_size, context.config.data_dir, ".ring")
                for_rings = max(budget - self._other_bytes, budget // _LEAST_RING_SHARE)
                context.backlog.disk_budget = for_rings // context.processes
                context.conflicts.file_bytes = min(FILE_BYTES, budget // _CONFLICT_FILES_PER_BUDGET)
            else:
                context.backlog.disk_budget, context.conflicts.file_bytes = None, FILE_BYTES
            await asyncio.sleep(_TICK_S)

    def problems(self) -> list[str]:
        budget = self.context.config.disk_budget
        if not budget or self._other_bytes + budget // _LEAST_RING_SHARE <= budget:
            return []
        taken = human_size(self._other_bytes)
        return [f"indexes and stored values take {taken}, so data_dir may pass disk_budget; raise it"]
