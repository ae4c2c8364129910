"""What a worker keeps in Redis: one hash per shard, written at the start and the end of each batch.

The `seal` field is the shard's whole durable state. In the stream it also closes a stretch of local
writes and opens the echo, which the `end` field closes.
"""

import enum

import msgspec

from rreplay.core.effects import OWN_PREFIX
from rreplay.core.frames import Origin, Position, SlotRanges
from rreplay.errors import UserError

VERSION = 1
NONCE_BYTES = 16
KEY_PREFIX = OWN_PREFIX + b":{"
KEY_BYTES = len(KEY_PREFIX) + 5


class Verdict(enum.IntEnum):
    """Why a lone DEL is in the stream."""

    DELETED = 0
    EXPIRED = 1
    EVICTED = 2
    UNSURE = 3
    LOCAL = 4  # nobody else's business


class Checkpoint(msgspec.Struct, array_like=True, frozen=True):
    """A place in the stream from which the following frames can be derived."""

    replication_id: str
    offset: int
    db: int
    origin: Origin
    seq: int
    timestamp: int
    imports: dict[bytes, SlotRanges] = {}  # atomic slot migrations that are running, by name


class Placing(msgspec.Struct, array_like=True, frozen=True):
    """Puts writes to slots that came from another shard after that shard's."""

    seen: Position
    timestamp: int


class Seal(msgspec.Struct, array_like=True, frozen=True):
    version: int
    nonce: bytes
    origin: Origin
    timestamp: int
    slots: SlotRanges
    seen: Position  # applied before this batch
    advanced: Position  # what this batch adds to that
    verdicts: dict[bytes, bytes]  # by the nonce that sealed a stretch, one `Verdict` per lone DEL
    checkpoint: Checkpoint  # every frame before it is in the holder's ring
    floor: Position  # where a restart begins to rebuild the window
    holder: str
    facts: dict[str, str]  # kept for the layers above, such as the site's instance id
    placings: dict[bytes, Placing] = {}  # recorded with the verdicts

    @property
    def applied(self) -> Position:
        return self.seen | self.advanced


encode_seal = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Seal).decode


def decode_seal(data: bytes) -> Seal:
    try:
        seal = _decode(data)
    except msgspec.DecodeError as error:
        raise UserError(f"the agent's own key in Redis is damaged or from a newer version: {error}") from None
    if seal.version != VERSION:
        raise UserError(f"the agent's own key in Redis has version {seal.version}; upgrade this agent")
    return seal


def own_key(tag: bytes) -> bytes:
    """The shard's hash. The tag has four characters and picks the slot."""
    return KEY_PREFIX + tag + b"}"
