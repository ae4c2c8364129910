"""What each worker tells every agent about its progress."""

import msgspec

from rreplay.core.frames import Origin, Position, SlotRanges


class Report(msgspec.Struct, frozen=True):
    site: str
    shard: str
    slots: SlotRanges
    origin: Origin  # the one that this worker writes now
    seq: int  # its last frame
    applied: Position  # in Redis, its own origin included
    handled: Position  # applied, and every request in it answered; frames after `seq` cover this
    master: str  # host:port
    holder: str  # the agent that holds the lease
    phase: str = "live"  # or what the worker is recovering from
    refused: Position = {}  # the first frame with a write that Redis refused and that is still being retried
    replicated: Position = {}  # on as many local replicas as `ship_after_replicas` asks
    awaited: bool = False  # a client is in WAIT, so other workers report at once
    routes: str = ""  # a digest of the routes in force for the frames after `seq`
    clock_us: int = 0  # frames after `seq` are later; only for sites whose writes never come here
