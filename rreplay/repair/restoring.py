"""Writes kept values back as a client would, so that they replicate like any other write."""

import time
from contextlib import closing

from rreplay import rdb
from rreplay.config import Config
from rreplay.core.slots import slot_mask, slot_of
from rreplay.errors import UserError
from rreplay.repair.losers import Loser, Losers, read_values
from rreplay.store.connection import Connection, RedisError
from rreplay.store.topology import find_masters


async def restore_losers(config: Config, losers: list[Loser]) -> None:
    store = Losers(config.data_dir)
    try:
        for _, node, slots, _ in await find_masters(config):
            with closing(await Connection.open(node)) as connection:
                dialect, mask = rdb.dialect_of(await connection.info("server")), slot_mask(slots)
                for loser, payload in store.payloads(row for row in losers if mask[slot_of(row.key)]):
                    store.keep("restore", await read_values(node, loser.db, [loser.key]))
                    await connection.call("SELECT", loser.db)
                    await _write(connection, loser, rdb.restore_commands(loser.key, payload, dialect))
    except (OSError, RedisError) as error:
        raise UserError(f"cannot restore: {error or 'Redis does not answer'}; run this again later") from None


async def _write(connection: Connection, loser: Loser, commands: list[list[bytes]]) -> None:
    # With a deadline that has passed, restoring would only delete the key.
    if loser.deadline_ms > time.time() * 1000:
        commands.append([b"pexpireat", loser.key, b"%d" % loser.deadline_ms])
    *queued, results = await connection.pipeline([("MULTI",), *map(tuple, commands), ("EXEC",)])
    for reply in [*queued, *(results if isinstance(results, list) else [results])]:
        if isinstance(reply, RedisError):
            raise reply
