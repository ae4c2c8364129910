"""A large batch of ordinary commands as MULTI, which costs Redis a third less than the script does.

The markers are the same, and WATCH stands in for the script's check of the lease.
"""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from itertools import chain

from rreplay.core import resp
from rreplay.core.effects import EFFECTS, names_of
from rreplay.core.frames import Command, Run
from rreplay.core.packed import Packed, is_resp, worth_keeping_packed
from rreplay.store.connection import Argument, Connection, RedisError, is_large

_WORTH_COMMANDS = 200
_OPENING_MARK = b"redis.pcall('spublish', ARGV[1], '')"  # in a script, where a refusal aborts nothing


def suits(runs: list[Run]) -> bool:
    names = {name for _, commands in runs for name in names_of(commands)}
    # The script tells what a deleted queue held.
    if b"del" in names or any(name[:1] == b"@" for name in names):
        return False
    sequences = [commands for _, commands in runs]
    if sum(map(len, sequences)) >= _WORTH_COMMANDS or worth_keeping_packed(sequences):
        return True
    return any(len(c) >= 2 * _WORTH_COMMANDS or is_large(c) for c in chain(*sequences))


async def run_transaction(
    connection: Connection,
    own_key: bytes,
    previous: bytes,
    seal: bytes,
    runs: list[Run],
    closing: tuple[Argument, ...],
    on_sent: Callable[[], None],
) -> tuple[bytes, list[tuple[int, Command]]] | None:
    """The closing script's reply, and a note for each command that failed. None if nothing ran."""
    # A SELECT that failed inside would send its commands to the wrong database.
    selects: list[tuple[Argument, ...]] = [("SELECT", to) for db, _ in runs if db for to in (db, 0)]
    *checks, last = await connection.pipeline([*selects, ("WATCH", own_key), ("HGET", own_key, "end")])
    if last != previous or RedisError in map(type, checks):
        await connection.pipeline([("UNWATCH",)])
        return None
    queued: list[Sequence[Command]] = [
        [[b"hset", own_key, b"seal", seal], [b"EVAL", _OPENING_MARK, b"0", own_key]]
    ]
    for db, commands in runs:
        queued += [[[b"select", db]], _fused(commands), [[b"select", 0]]] if db else [_fused(commands)]
    for commands in [[b"MULTI"]], *queued, [list(closing)]:
        if is_resp(commands):
            connection.send_packed(commands.data, len(commands))
        else:
            connection.send_unread(commands)
    asyncio.get_running_loop().call_soon(on_sent)
    [replies] = await connection.pipeline([("EXEC",)])
    if not isinstance(replies, list):
        return None
    if isinstance(replies[-1], RedisError):
        raise ConnectionError(f"a batch ran, but its closing marker failed: {replies[-1]}")
    return replies[-1], _failures(chain(*queued), replies) if RedisError in map(type, replies) else []


def _fused(commands: Sequence[Command]) -> Sequence[Command]:
    """Packed SETs without deadlines as one MSET, unless a value looks like the start of one."""
    if not (is_resp(commands) and commands.names in ({b"SET"}, {b"set"})):
        return commands
    [name], data = commands.names, bytes(commands.data)
    if resp.find(data, resp.head(name, 5)) >= 0:
        return commands
    pairs = data.rsplit(resp.head(name, 3))  # `split` prepares its search anew for each piece
    if len(pairs) != len(commands) + 1:
        return commands
    pairs[0] = resp.head(b"mset", 2 * len(commands) + 1)
    return Packed(b"".join(pairs), 1, frozenset({b"mset"}), is_resp=True)


def _failures(queued: Iterable[Command], replies: list[object]) -> list[tuple[int, Command]]:
    db, notes = 0, []
    for command, reply in zip(queued, replies, strict=False):
        if command[0] == b"select":
            db = command[1]
        elif isinstance(reply, RedisError):
            name = command[0].lower()
            cell = EFFECTS[name].cells(command) if name in (b"hincrby", b"zincrby") else ()
            notes.append((db, [b"@failed", command[1], name, str(reply).encode(), *cell]))
    return notes
