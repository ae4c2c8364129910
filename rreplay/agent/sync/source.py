"""Another site's image, read through the mesh. A broken link only delays the reading."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from typing import Any

import msgspec

from rreplay.agent.sync.images import POLL_S, Header, ask, ask_one
from rreplay.backlog.tables import KeyTable
from rreplay.core.frames import Position
from rreplay.core.sites.reports import Report
from rreplay.link import Mesh
from rreplay.link.calls import CallError
from rreplay.repair.image import Content, Fingerprints
from rreplay.repair.parcels import unpack_contents
from rreplay.repair.scope import Scope

_PATIENCE_S = 300.0  # then another donor is tried
_RETRY_S = 0.2


@dataclass
class Progress:
    step: str = "starting"
    donors: list[str] = field(default_factory=list)
    total_bytes: int = 0
    done_bytes: int = 0
    keys_copied: int = 0
    keys_shipped: int = 0
    started: float = field(default_factory=time.monotonic)

    @property
    def left_s(self) -> float | None:
        if not self.done_bytes:
            return None
        return (time.monotonic() - self.started) * (self.total_bytes / self.done_bytes - 1)


class Source:
    def __init__(self, mesh: Mesh, report: Report, scope: Scope, header: Header) -> None:
        self.report, self.scope, self.header = report, scope, header
        self._mesh = mesh

    @classmethod
    async def open(cls, mesh: Mesh, report: Report, scope: Scope, **request: Any) -> "Source":
        request |= {"slots": scope.slots, "scope": scope, "reported": report.slots}
        reply = await ask_one(mesh, report, "image.open", **request)
        header = msgspec.convert(reply, Header)
        return cls(mesh, report, scope, header)

    def ask(self, name: str, **request: Any) -> aclosing[AsyncGenerator[Any, None]]:
        return aclosing(ask(self._mesh, self.report, name, id=self.header.id, scope=self.scope, **request))

    async def ask_one(self, name: str, **request: Any) -> Any:
        return await ask_one(self._mesh, self.report, name, id=self.header.id, scope=self.scope, **request)

    async def contents(
        self, now_ms: int, progress: Progress, only_written: bool
    ) -> AsyncGenerator[Content, None]:
        """`only_written` narrows it to the keys that `written_since` gave, where those were all."""
        done = read = 0
        while True:
            try:
                async with self.ask(
                    "image.contents", done=done, now_ms=now_ms, only_written=only_written
                ) as replies:
                    async for steps, now_read, body in replies:
                        for content in unpack_contents(body):
                            yield content
                        progress.done_bytes += now_read - read
                        done, read = steps, now_read
                return
            except CallError as error:
                await self._await_link(error)

    async def _await_link(self, error: CallError) -> None:
        """Raises the error, unless it came from the link and the image is still there."""
        mesh, deadline = self._mesh, time.monotonic() + _PATIENCE_S
        while time.monotonic() < deadline:
            if self.report.holder in mesh.agents(self.report.site):
                with suppress(CallError):
                    if await ask_one(self._mesh, self.report, "image.resumable", id=self.header.id):
                        return
                    break
            elif mesh.reachable(self.report.site):
                break
            await asyncio.sleep(_RETRY_S)
        raise error

    async def fingerprints(self, now_ms: int) -> AsyncGenerator[Fingerprints, None]:
        async with self.ask("image.fingerprints", now_ms=now_ms) as replies:
            async for db, rows in replies:
                yield db, rows

    async def written_since(self, after: Position, table: KeyTable) -> bool:
        """Adds the keys of the image's frames after a position. False if its site has forgotten some."""
        async with self.ask("index.between", after=after, until=self.header.reach) as replies:
            async for reply in replies:
                if isinstance(reply, bool):
                    return reply
                table.add(reply)
        return False

    async def close(self) -> None:
        with suppress(CallError, TimeoutError):
            async with asyncio.timeout(50 * POLL_S):
                await ask_one(self._mesh, self.report, "image.close", id=self.header.id)
