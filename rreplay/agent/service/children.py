"""Starts an agent's further processes, deals the shards out to them, and gathers what they report."""

import asyncio
import shutil
from collections import Counter
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from rreplay.agent.console.control import Command
from rreplay.agent.console.share import silent_shard
from rreplay.agent.context import Context, agent_of, number_of
from rreplay.agent.feature import Feature
from rreplay.agent.service.keeper import Keeper, is_counter
from rreplay.agent.service.orders import (
    COMMAND_CALL,
    Orders,
    Sample,
    Share,
    child_directories,
)
from rreplay.agent.service.placement import place, process_count
from rreplay.agent.service.roster import Roster
from rreplay.agent.shard.term import Term
from rreplay.backlog import BacklogReader
from rreplay.backlog.ring import stored_origins
from rreplay.core.frames import site_of
from rreplay.errors import UserError
from rreplay.link import CallError
from rreplay.store.connection import Node
from rreplay.store.topology import Seat

_TICK_S = 1.0


class Children(Feature):
    def __init__(
        self, context: Context, terms: Mapping[str, Term], own_commands: Mapping[str, Command], lock: int
    ) -> None:
        """Each child inherits `lock`, so no agent starts on this `data_dir` until the last has ended."""
        super().__init__(context, terms)
        self.commands = {"sync.held": self._list_deletes, "sync.deletes": self._settle_deletes}
        self._own_commands, self._lock = own_commands, lock
        self._places: dict[str, int] = {}
        self._seats: dict[str, Seat] = {}  # the last of each shard that is placed
        self._children: dict[int, Keeper] = {}
        self._running: dict[int, asyncio.Task[None]] = {}
        self._placed = asyncio.Event()
        self._roster = Roster(0.0)
        self._whole = False  # whether every shard of the site is placed

    @property
    def ready(self) -> bool:
        children = (self._children[number] for number in self._numbers())
        return all(child.share and child.share.ready for child in children)

    def shares(self) -> list[Share]:
        return [child.share for child in self._children.values() if child.share]

    def silent_shards(self) -> list[dict[str, Any]]:
        places = self._places.items()
        return [
            silent_shard(name, self._seats[name]) for name, n in places if n and not self._children[n].share
        ]

    def stalls(self) -> list[str]:
        silent = (self._children[n].name for n in sorted(self._numbers()) if not self._children[n].share)
        return [f"process {name} is starting or does not answer, so its shards wait" for name in silent]

    def samples(self) -> dict[Sample, float]:
        """What the children add to the features' own metrics."""
        added: dict[Sample, float] = dict(sum((c.totals for c in self._children.values()), Counter[Sample]()))
        for sample, value in (pair for share in self.shares() for pair in share.samples):
            if not is_counter(sample):
                added[sample] = added.get(sample, 0) + value
        return added

    async def refresh(self) -> None:
        await asyncio.gather(*(self._children[number].refresh() for number in self._running))

    def _numbers(self) -> set[int]:
        return set(self._places.values()) - {0}

    def deal(self, roster: Roster) -> Roster:
        """Sends each child its part of the roster, and returns that of the main process."""
        if roster.shards:
            self._place(roster)
            self._seats = {name: roster.seats.get(name) or self._seats[name] for name in self._places}
        self.context.processes, self._roster = 1 + len(self._numbers()), roster
        self.send_orders()
        return self._part(roster, 0)

    def send_orders(self) -> None:
        context, config = self.context, self.context.config
        if self._children and context.mesh.address:
            host, port = context.mesh.address
            main = "127.0.0.1" if host in ("0.0.0.0", "::") else host, port
            config = replace(config, peers={n: replace(p, addresses=()) for n, p in config.peers.items()})
            for number, child in self._children.items():
                part = self._part(self._roster, number)
                seats = {
                    name: seat._replace(node=Node(seat.node.address)) for name, seat in part.seats.items()
                }
                child.order(Orders(config, main, context.processes, part._replace(seats=seats)))

    def _part(self, roster: Roster, number: int) -> Roster:
        return roster._replace(seats={n: s for n, s in roster.seats.items() if self._places[n] == number})

    def _place(self, roster: Roster) -> None:
        context, self._whole = self.context, not roster.problem
        if self._whole:
            self._places = {shard: n for shard, n in self._places.items() if shard in roster.shards}
        if roster.shards <= self._places.keys():
            return
        former = {
            shard: number_of(report.holder)
            for (site, shard), report in context.mesh.reports().items()
            if site == context.config.site and agent_of(report.holder) == context.agent_id
        }
        count = process_count(context.config, len(roster.masters))
        self._places = place(roster.shards, self._places, former, count)
        for number in self._numbers() - self._children.keys():
            self._children[number] = Keeper(context, number, self._lock)
        self._placed.set()

    async def run(self) -> None:
        for directory in child_directories(self.context.config.data_dir):
            self._take_frames(directory)  # before any worker starts, since its shard may have moved
        async with asyncio.TaskGroup() as tasks:
            while True:
                self._placed.clear()
                for number in self._numbers() - self._running.keys():
                    self._running[number] = tasks.create_task(self._children[number].keep_running())
                if self._whole:
                    await self._dismiss_idle()
                with suppress(TimeoutError):
                    async with asyncio.timeout(_TICK_S):
                        await self._placed.wait()

    async def _dismiss_idle(self) -> None:
        """The rings of a process without shards would take from the disk budget."""
        for number in self._running.keys() - self._numbers():
            share = self._children[number].share
            if number not in self._numbers() and not (share and share.shards):
                (task := self._running.pop(number)).cancel()
                await asyncio.wait([task])
        for directory in child_directories(self.context.config.data_dir):
            if int(directory.name) not in {*self._running, *self._numbers()} and self._take_frames(directory):
                await asyncio.to_thread(shutil.rmtree, directory, ignore_errors=True)

    def _take_frames(self, directory: Path) -> bool:
        """Those that a child made and had not passed on when it ended. False if the disk refuses them."""
        backlog, rings = self.context.backlog, directory / "rings"
        try:
            for origin in stored_origins(rings) if rings.is_dir() else ():
                if site_of(origin) == self.context.config.site:
                    for seq, _, frame in BacklogReader(rings).scan(origin, backlog.last(origin) + 1):
                        if frame is None or seq != backlog.last(origin) + 1:
                            break
                        backlog.append(frame)
        except OSError:
            return False
        return True

    async def _everywhere(self, name: str, request: Any) -> list[Any]:
        """The replies of every process to one command."""
        mesh, site = self.context.mesh, self.context.config.site
        replies = [reply async for reply in self._own_commands[name](request)]
        for child in [self._children[number] for number in sorted(self._numbers())]:
            try:
                replies += [
                    reply async for reply in mesh.call(site, COMMAND_CALL, (name, request), child.name)
                ]
            except CallError as error:
                raise UserError(f"process {child.name}: {error}") from None
        return replies

    async def _list_deletes(self, request: Any) -> AsyncIterator[Any]:
        replies = await self._everywhere("sync.held", request)
        yield {
            "deletes": sum(reply["deletes"] for reply in replies),
            "keys": [key for reply in replies for key in reply["keys"]],
        }

    async def _settle_deletes(self, request: Any) -> AsyncIterator[Any]:
        yield sum(await self._everywhere("sync.deletes", request))
