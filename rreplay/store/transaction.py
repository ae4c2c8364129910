"""A large batch of ordinary commands as MULTI, which costs Redis a third less than the script does.

The markers are the same, and WATCH stands in for the script's check of the lease.
"""

import asyncio
from collections.abc import Callable

from rreplay.core.batch import Packed
from rreplay.core.effects import names_of
from rreplay.core.frames import Command, Run
from rreplay.store.connection import Argument, Connection, RedisError, is_large

_WORTH_COMMANDS = 200


def suits(runs: list[Run]) -> bool:
    names = {name for _, commands in runs for name in names_of(commands)}
    # Fused SETs come first.
    size = sum(len(commands) + len(commands[0]) // 2 for _, commands in runs if commands)
    if any(name[:1] == b"@" for name in names):
        return False
    return size >= _WORTH_COMMANDS or any(is_large(c) for _, commands in runs for c in commands)


async def run_transaction(
    connection: Connection,
    own_key: bytes,
    previous: bytes,
    seal: bytes,
    work: list[Run] | Packed,
    closing: tuple[Argument, ...],
    meanwhile: Callable[[], None],
) -> tuple[bytes, list[tuple[int, Command]]] | None:
    """The closing script's reply, and a note for each command that failed. None if nothing ran."""
    runs: list[Run] = [(work.db, [])] if isinstance(work, Packed) else work
    # A SELECT that failed inside would send its commands to the wrong database.
    selects: list[tuple[Argument, ...]] = [("SELECT", to) for db, _ in runs if db for to in (db, 0)]
    *checks, last = await connection.pipeline([*selects, ("WATCH", own_key), ("HGET", own_key, "end")])
    if last != previous or RedisError in map(type, checks):
        await connection.pipeline([("UNWATCH",)])
        return None
    if isinstance(work, Packed):
        connection.send_unread([[b"MULTI"], [b"hset", own_key, b"seal", seal], *_select(work.db, work.db)])
        connection.send_packed(work.data, work.length)
        connection.send_unread([*_select(work.db, 0), list(closing)])
        meanwhile = work.on_sent
    else:
        connection.send_unread([[b"MULTI"], *_queued(own_key, seal, runs), list(closing)])
    asyncio.get_running_loop().call_soon(meanwhile)
    [replies] = await connection.pipeline([("EXEC",)])
    if not isinstance(replies, list):
        return None
    if isinstance(replies[-1], RedisError):
        raise ConnectionError(f"a batch ran, but its closing marker failed: {replies[-1]}")
    if RedisError not in map(type, replies):
        return replies[-1], []
    runs = [work.run()] if isinstance(work, Packed) else runs
    return replies[-1], _failures(_queued(own_key, seal, runs), replies)


def _select(db: int, to: int) -> list[Command]:
    return [[b"select", to]] if db else []


def _queued(own_key: bytes, seal: bytes, runs: list[Run]) -> list[Command]:
    queued: list[Command] = [[b"hset", own_key, b"seal", seal]]
    for db, commands in runs:
        queued += [*_select(db, db), *commands, *_select(db, 0)]
    return queued


def _failures(queued: list[Command], replies: list[object]) -> list[tuple[int, Command]]:
    db, notes = 0, []
    for command, reply in zip(queued, replies, strict=False):
        if command[0] == b"select":
            db = command[1]
        elif isinstance(reply, RedisError):
            notes.append((db, [b"@failed", command[1], command[0].lower(), str(reply).encode()]))
    return notes
