"""Where in Redis's stream a new lease holder goes on."""

import secrets
from contextlib import closing
from typing import Literal, NamedTuple

from rreplay.backlog import Backlog
from rreplay.core.frames import Origin
from rreplay.core.seals import Checkpoint, Seal
from rreplay.store.connection import Node
from rreplay.store.replica import Replica
from rreplay.store.shard import Shard


class Start(NamedTuple):
    replica: Replica
    checkpoint: Checkpoint
    origin: Origin  # for new seals
    history: Literal["unbroken", "first", "broken"]  # whether the stream goes on from the last seal
    has_data: bool = False  # where it does not: whether Redis held any keys at the checkpoint


def new_origin(shard: str) -> Origin:
    return f"{shard}/{secrets.token_hex(4)}"


def _checkpoint(seal: Seal, backlog: Backlog) -> Checkpoint | None:
    """The last place that both Redis's own key and this agent's ring know of."""
    stored = seal.checkpoint
    origin = seal.origin if backlog.last(seal.origin) else stored.origin
    last = backlog.last(origin)
    if (origin, last) == (stored.origin, stored.seq):
        return stored
    frame = backlog.get(origin, last)
    if frame is None:
        return None
    return Checkpoint(frame.replication_id, frame.end_offset, frame.end_db, origin, last, frame.timestamp)


async def _attach(node: Node, checkpoint: Checkpoint) -> tuple[Replica, Checkpoint] | None:
    replica = await Replica.open(node)
    try:
        answer = await replica.psync(checkpoint.replication_id, checkpoint.offset)
    except BaseException:
        replica.close()
        raise
    if answer[0] != "CONTINUE":
        replica.close()
        return None
    c = checkpoint
    return replica, Checkpoint(answer[1], c.offset, c.db, c.origin, c.seq, c.timestamp)


async def resume(shard: Shard, name: str, seal: Seal | None, backlog: Backlog) -> Start:
    """`name` is `site/shard`, and `seal` the last one known."""
    node = shard.connection.node
    if seal and (checkpoint := _checkpoint(seal, backlog)) and (attached := await _attach(node, checkpoint)):
        return Start(*attached, seal.origin, "unbroken")
    if (await shard.connection.info("replication"))["repl_backlog_active"] != "1":
        with closing(await Replica.open(node)) as replica:
            await replica.start_backlog(shard.connection)
    info, has_data = await shard.mark_start()
    origin = new_origin(name)
    attached = await _attach(
        node, Checkpoint(info["master_replid"], int(info["master_repl_offset"]), 0, origin, 0, 0)
    )
    if attached is None:
        raise ConnectionError("Redis's backlog overflowed while attaching")
    return Start(*attached, origin, "broken" if seal else "first", has_data)
