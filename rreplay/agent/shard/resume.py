"""Where in Redis's stream a new lease holder goes on."""

import asyncio
import secrets
import time
import zlib
from collections.abc import Sequence
from contextlib import closing
from typing import Literal, NamedTuple

from msgspec.structs import replace

from rreplay.agent.context import Context, wall_us
from rreplay.backlog import Backlog
from rreplay.core.frames import Frame, Origin, Position, shard_of, site_of
from rreplay.core.seals import Checkpoint, Seal
from rreplay.core.sites.holdings import furthest
from rreplay.core.sites.retirement import began_ms, origin_at
from rreplay.core.tailing.capture import Capture
from rreplay.core.tailing.rewind import Half, Overlap, counts_of, half_of
from rreplay.store.connection import CALL_TIMEOUT_S
from rreplay.store.replica import Replica
from rreplay.store.shard import Shard, key_counts

RULES_FACT = "rules"

_PATIENCE_S = 1.0
_POLL_S = 0.02
_EXEC_BYTES = 14  # a frame starts with the EXEC of the batch before it, and every write is longer


class Start(NamedTuple):
    replica: Replica
    checkpoint: Checkpoint
    origin: Origin  # for new seals
    history: Literal["unbroken", "first", "broken"]  # whether the stream goes on from the last seal
    has_data: bool = False  # where it does not: whether Redis held any keys at the checkpoint
    kept: Position | None = None  # the shard's own frames that Redis has, where the stream cannot tell
    halves: Sequence[Half] = ()
    overlaps: Sequence[Overlap] = ()


def new_origin(context: Context, shard: str) -> Origin:
    retired = context.backlog.retired.latest(shard)
    now_ms = max(context.clock.now(wall_us()) // 1000, began_ms(retired) + 1 if retired else 0)
    return origin_at(shard, now_ms, secrets.token_hex(2))


def rules_digest(context: Context) -> str:
    return f"{zlib.crc32(context.rules.pack()):x}"


def promoted_at(replication_id: str, info: dict[str, str]) -> int | None:
    """How much of that stream this master had when it was promoted, if it followed that stream."""
    return int(info["second_repl_offset"]) - 1 if info["master_replid2"] == replication_id else None


async def await_rings(context: Context, seal: Seal, heads: Position) -> None:
    """Frames of another holder may still be on their way here. Waits for as long as any arrive."""
    backlog, held, deadline = context.backlog, -1, 0.0
    while True:
        reports = context.mesh.reports().values()
        own = seal.checkpoint.seq if seal.checkpoint.origin == seal.origin else 0
        own = max([own, *(report.applied.get(seal.origin, 0) for report in reports)])
        wanted = backlog.renamed(furthest([seal.applied, {seal.origin: own}, heads]))
        if all(backlog.last(origin) >= seq for origin, seq in wanted.items()):
            return
        if held < (held := sum(min(backlog.last(origin), seq) for origin, seq in wanted.items())):
            deadline = time.monotonic() + _PATIENCE_S
        elif time.monotonic() > deadline:
            if any(seq > max(backlog.last(o), seal.applied.get(o, 0)) for o, seq in heads.items()):
                # Going on would ship their writes again. The lease stays free for the agent that has them.
                raise ConnectionError("another agent has frames from its last master that this one lacks")
            return
        await asyncio.sleep(_POLL_S)


def _checkpoints(seal: Seal, context: Context, clustered: bool, promotion: int | None) -> list[Checkpoint]:
    """The places to go on from, the best first: where this agent's ring ends, and where the seal says."""
    stored, backlog = seal.checkpoint, context.backlog
    origin = seal.origin if backlog.last(seal.origin) else stored.origin
    last = backlog.last(origin)
    frame = backlog.get(origin, last)
    if frame is None or (origin, last) == (stored.origin, stored.seq):
        return [stored]
    ring = Checkpoint(frame.replication_id, frame.end_offset, frame.end_db, origin, last, frame.timestamp)
    if origin == stored.origin and last < stored.seq:
        return [ring, stored]
    if ring.offset == promotion:
        return [ring]  # if it was sealed alone, the stream has no seal to make the same frame again
    # A frame does not say which migrations were running, and the same rules derive the same frames again.
    return [stored, ring] if clustered and seal.facts.get(RULES_FACT) == rules_digest(context) else [ring]


def can_continue(checkpoint: Checkpoint, info: dict[str, str]) -> bool:
    """Whether Redis's backlog has the stream from there on."""
    own = checkpoint.replication_id == info["master_replid"]
    end = int(info["master_repl_offset"]) if own else promoted_at(checkpoint.replication_id, info)
    if end is None or info["repl_backlog_active"] != "1":
        return False
    return int(info["repl_backlog_first_byte_offset"]) - 1 <= checkpoint.offset <= end


async def attach(shard: Shard, checkpoint: Checkpoint) -> tuple[Replica, Checkpoint] | None:
    # A PSYNC that fails costs Redis a fork, and is answered only after repl-diskless-sync-delay.
    if not can_continue(checkpoint, await shard.connection.info("replication")):
        return None
    replica = await Replica.open(shard.connection.node)
    try:
        answer = await replica.psync(checkpoint.replication_id, checkpoint.offset)
    except BaseException:
        replica.close()
        raise
    if answer[0] != "CONTINUE":
        replica.close()
        return None
    return replica, replace(checkpoint, replication_id=answer[1])


async def resume(
    context: Context, shard: Shard, name: str, seal: Seal | None, info: dict[str, str], all_framed: bool
) -> Start:
    """`name` is `site/shard`, and `seal` the last one known. `all_framed` says that the ring has every write
    of the old master's stream, at least as far as this master followed it."""
    if seal is None or site_of(seal.origin) != site_of(name) or seal.origin in context.backlog.retired:
        return await _begin_anew(context, shard, name, "broken" if seal else "first", {})
    start = await _go_on(context, shard, name, seal, info, all_framed)
    return start or await _begin_anew(context, shard, name, "broken", _sealed_by(seal, context.backlog))


async def _go_on(
    context: Context, shard: Shard, name: str, seal: Seal, info: dict[str, str], all_framed: bool
) -> Start | None:
    end = promoted_at(seal.checkpoint.replication_id, info)
    kept = {} if end is None else _kept(seal, end, context.backlog)
    if any(seq > seal.applied.get(o, 0) and not context.backlog.get(o, seq) for o, seq in kept.items()):
        return None  # frames after the seal have left the ring, so nothing tells which of them Redis has
    if end is not None and (all_framed or any(seq < context.backlog.last(o) for o, seq in kept.items())):
        return await _rewind(context, shard, seal, end, kept)
    # Another agent may have shipped frames that this one has not heard of, so their numbers stay unused.
    origin = seal.origin if end is None else new_origin(context, name)
    for checkpoint in _checkpoints(seal, context, shard.is_cluster, end):
        overlaps = [] if end is None else await _overlaps(context, shard, seal, checkpoint, end)
        if attached := await attach(shard, checkpoint):
            return Start(*attached, origin, "unbroken", overlaps=overlaps)
    return None


def _kept(seal: Seal, end: int, backlog: Backlog) -> Position:
    """For each epoch that ran on the old master, the last frame that the new one has whole."""
    kept = {seal.origin: backlog.last(seal.origin)}
    for origin in backlog.origins():
        if origin == seal.origin or (
            shard_of(origin) == shard_of(seal.origin) and origin not in seal.applied
        ):
            seq = backlog.last(origin)
            while (frame := backlog.get(origin, seq)) and _reaches_past(frame, seal, end):
                kept[origin] = seq = seq - 1
    return kept


def _reaches_past(frame: Frame, seal: Seal, end: int) -> bool:
    return frame.replication_id == seal.checkpoint.replication_id and frame.end_offset > end


def _sealed_by(seal: Seal, backlog: Backlog) -> Position:
    """The last frame of the stretch that this seal closed. Its frames are a microsecond apart."""
    seq, latest = seal.applied.get(seal.origin, 0), seal.timestamp
    while (frame := backlog.get(seal.origin, seq + 1)) and frame.timestamp <= latest:
        seq, latest = seq + 1, max(latest, frame.timestamp + 1)
    return {seal.origin: seq}


async def _rewind(context: Context, shard: Shard, seal: Seal, end: int, kept: Position) -> Start | None:
    """A new epoch from the promotion on. What lies beyond it in the old one comes back as remote writes."""
    halves = []
    for origin, seq in kept.items():
        frame = context.backlog.get(origin, seq + 1)
        if frame and frame.start_offset + _EXEC_BYTES < end:
            if (half := await measure(context, shard, frame, end)) is None:
                return None
            halves.append(half)
    origin = new_origin(context, shard_of(seal.origin))
    attached = await attach(shard, Checkpoint(seal.checkpoint.replication_id, end, 0, origin, 0, 0))
    return attached and Start(*attached, origin, "unbroken", False, kept, halves)


async def measure(context: Context, shard: Shard, frame: Frame, end: int) -> Half | None:
    """How much of the frame lies before that offset."""
    start = Checkpoint(frame.replication_id, frame.start_offset, frame.start_db, frame.origin, 0, 0)
    capture = await _read_again(context, shard, start, end)
    return half_of(frame, capture.chunker.unsealed()) if capture else None


async def _overlaps(context: Context, shard: Shard, seal: Seal, start: Checkpoint, end: int) -> list[Overlap]:
    capture = await _read_again(context, shard, start, end)
    if not (capture and capture.has_unsealed_writes):
        return []
    sealed = capture.stretches[-1].end_offset if capture.stretches else start.offset
    return [
        Overlap(
            seal.origin, seal.checkpoint.replication_id, sealed, end, counts_of(capture.chunker.unsealed())
        )
    ]


async def _read_again(context: Context, shard: Shard, start: Checkpoint, end: int) -> Capture | None:
    """A capture of the stream between two places, if Redis still has it."""
    capture = Capture(start, context.rules, await shard.key_specs(), shard.is_cluster)
    if start.offset >= end or (attached := await attach(shard, start)) is None:
        return None
    missing, complete = end - start.offset, asyncio.Event()

    def feed(data: bytes) -> None:
        nonlocal missing
        capture.feed(data[:missing])
        if not (missing := max(0, missing - len(data))):
            complete.set()

    with closing(attached[0]) as replica:
        replica.pour(feed)
        async with asyncio.timeout(CALL_TIMEOUT_S):
            await complete.wait()
    return capture


async def seal_that_arrived(context: Context, shard: Shard, remembered: Seal, end: int) -> Seal | None:
    """For a promoted master with no own key. The seal that this agent remembers may never have reached it,
    so only one in the stream that it followed tells which remote writes it has."""
    capture = await _read_again(context, shard, remembered.checkpoint, end)
    return capture.last_seal if capture and not capture.chunker.emptied else None


async def begin_at_promotion(context: Context, shard: Shard, name: str, seal: Seal, end: int) -> Start:
    """For a promoted master whose position nothing tells. Its clients' writes since then are all read."""
    origin, kept = new_origin(context, name), _sealed_by(seal, context.backlog)
    if attached := await attach(shard, Checkpoint(seal.checkpoint.replication_id, end, 0, origin, 0, 0)):
        return Start(*attached, origin, "broken", True, kept)
    return await _begin_anew(context, shard, name, "broken", kept)


async def _start_backlog(shard: Shard) -> None:
    if (await shard.connection.info("replication"))["repl_backlog_active"] != "1":
        with closing(await Replica.open(shard.connection.node)) as replica:
            await replica.start_backlog(shard.connection)


async def _attach_at(
    context: Context, shard: Shard, name: str, info: dict[str, str]
) -> tuple[Replica, Checkpoint]:
    here = Checkpoint(
        info["master_replid"], int(info["master_repl_offset"]), 0, new_origin(context, name), 0, 0
    )
    if (attached := await attach(shard, here)) is None:
        raise ConnectionError("Redis's backlog overflowed while attaching")
    return attached


async def _begin_anew(
    context: Context, shard: Shard, name: str, history: Literal["first", "broken"], kept: Position
) -> Start:
    if not shard.own_key:
        raise ConnectionError("all of its slots are moving")
    await _start_backlog(shard)
    info, has_data = await shard.mark_start()
    replica, checkpoint = await _attach_at(context, shard, name, info)
    return Start(replica, checkpoint, checkpoint.origin, history, has_data, kept)


async def begin_added(context: Context, shard: Shard, name: str, seal: Seal | None) -> Start:
    """For a master added to a Cluster, which gets its data and its positions with its slots."""
    if seal and (attached := await attach(shard, seal.checkpoint)):
        return Start(*attached, seal.origin, "unbroken")
    await _start_backlog(shard)
    info = await shard.connection.info("replication", "keyspace")
    replica, checkpoint = await _attach_at(context, shard, name, info)
    return Start(replica, checkpoint, checkpoint.origin, "unbroken", bool(key_counts(info)))
