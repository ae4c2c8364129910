"""The remote writes that this shard's Redis has refused, read from the histories that retry them.

A refusal is in the shard's own frames, so it outlives the agent without any other record.
"""

import hashlib
from collections.abc import Iterator
from typing import NamedTuple

from rreplay.core.effects import Kind
from rreplay.core.frames import Origin, site_of
from rreplay.core.keys.history import History
from rreplay.core.merging.batch import Batch
from rreplay.core.merging.contests import Contests

_NOT_ENTRIES = (Kind.SIGNAL, Kind.SNAPSHOT, Kind.CENSUS)


class Entry(NamedTuple):
    """What one frame wrote to one key. It names the key without revealing it."""

    origin: Origin
    seq: int
    key_id: bytes


class Refusal(NamedTuple):
    entry: Entry
    since_us: int
    history: History


def key_id(db: int, key: bytes) -> bytes:
    return hashlib.blake2b(b"%d:%s" % (db, key), digest_size=8).digest()


def refused_keys(contests: Contests) -> list[History]:
    return [h for h in contests.unsettled.values() if h.failures and (h.lacking or h.in_flight)]


def refusals(history: History, site: str) -> Iterator[Refusal]:
    """From the first refusal on, the copy here shows none of the key's remote writes for certain."""
    own = (w for w in history.writes if w.name == b"@failed" and site_of(w.origin) == site)
    if first := next(own, None):
        remote = [w for w in history.writes if w.kind not in _NOT_ENTRIES and site_of(w.origin) != site]
        # A mend that fails comes after the write that it was for.
        writes = [w for w in remote if not first.covers(w)] or remote[-1:]
        identity = key_id(history.db, history.key)
        for (origin, seq), timestamp in {(w.origin, w.seq): w.timestamp for w in writes}.items():
            yield Refusal(Entry(origin, seq, identity), max(first.timestamp, timestamp), history)


def retry_now(contests: Contests, history: History, afresh: bool = False) -> None:
    """`afresh` also starts the pauses between retries anew."""
    history.failures, history.rested_us = 1 if afresh else history.failures, 0
    contests.touch(history)


def undo(batch: Batch, contests: Contests, history: History) -> None:
    """Ship the copy here as an overwrite. A snapshot could lose to one that answers an earlier retry."""
    batch.notes.add(history.db, [b"@undo", history.key])
    retry_now(contests, history, afresh=True)
