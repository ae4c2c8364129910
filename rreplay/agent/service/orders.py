"""What an agent's main process and its children tell each other.

Orders go down a child's standard input, whose end stops it. The main process asks for everything else
over their link, so a child that answers is also one that frames can reach.
"""

import asyncio
import pickle
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import Struct

from rreplay.agent.service.roster import Roster
from rreplay.config import Address, Config
from rreplay.core.frames import Position

SHARE_CALL = "process.share"
COMMAND_CALL = "process.command"
_DIRECTORY = "processes"

Sample = tuple[str, tuple[tuple[str, str], ...]]
"""A metric's name and labels."""


class Orders(NamedTuple):
    config: Config  # never read from the file, which may have been edited since
    main: Address
    processes: int
    roster: Roster


class Share(Struct):
    """One process's part of the status."""

    ready: bool
    shards: list[dict[str, Any]]
    sync: dict[str, Any]
    stalls: list[str]
    problems: list[str]
    homeless: list[tuple[tuple[str, int], int]]
    floors: list[Position]
    counts: dict[str, int]
    conflicts: dict[str, int]
    samples: list[tuple[Sample, float]]


def directory_of(config: Config, number: int) -> Path:
    return config.data_dir / _DIRECTORY / str(number)


def child_directories(data_dir: Path) -> list[Path]:
    return sorted(path for path in (data_dir / _DIRECTORY).glob("*") if path.name.isdecimal())


async def write_orders(writer: asyncio.StreamWriter, orders: Orders) -> None:
    data = pickle.dumps(orders)
    writer.write(len(data).to_bytes(4) + data)
    await writer.drain()


async def read_orders(reader: asyncio.StreamReader) -> Orders:
    orders: Orders = pickle.loads(await reader.readexactly(int.from_bytes(await reader.readexactly(4))))
    return orders
