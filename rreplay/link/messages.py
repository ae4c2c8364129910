"""What agents say on a link, apart from frames.

Messages are msgpack maps and unknown fields are ignored, so a field with a default can be added
without a new version. `Hello` and `Refuse` must stay readable by every version.
"""

from typing import Annotated, Any

import msgspec

from rreplay.core.frames import UNDECODABLE, Origin
from rreplay.core.sites.topology import NodeId

OLDEST_VERSION = 1
NEWEST_VERSION = 1

MAX_SEQ = 2**63 - 1

Seq = Annotated[int, msgspec.Meta(ge=0, le=MAX_SEQ)]
Name = Annotated[str, msgspec.Meta(min_length=1, max_length=255, pattern=r"^[^\x00-\x1f\x7f-\x9f]*\Z")]


class ProtocolError(ValueError):
    """The other side sent something that no agent sends."""


class _Message(msgspec.Struct, tag=str.lower, tag_field="t", omit_defaults=True, gc=False):
    pass


class Hello(_Message):
    oldest_version: int
    newest_version: int
    site: Name
    agent: Name
    instance: Name
    dialled_at: int  # by the dialler's clock, or 0; of two links between two agents the older stays


class Refuse(_Message):
    reason: Name
    detail: str


class Heartbeat(_Message):
    clock_us: int  # wall clock
    stamp_us: int  # monotonic clock, to be echoed
    echo_us: int | None  # the stamp last received, plus the time since
    have: dict[Origin, Seq] = {}  # the last seq of the rings that grew
    fastest: tuple[int, int] = 0, 0  # the lead of the fastest wall clock known, and the hops to it


class Update(msgspec.Struct, array_like=True, gc=False):
    key: tuple[str, ...]
    version: Seq
    author: NodeId
    value: Any
    is_delta: bool  # against the last value of this key on this link


class Gossip(_Message):
    updates: list[Update]


class Subscribe(_Message):
    origin: Origin
    seq: Seq


class Unsubscribe(_Message):
    origin: Origin


class Lack(_Message):
    """The sender cannot give the frame that is due. This ends the subscription."""

    origin: Origin
    resume: Seq  # the next seq worth asking it for
    why: str  # "gone", "cut" (it lacks a needed part) or "barred" (not this way)


class Open(_Message):
    call: bytes
    route: list[NodeId]  # the agents still to pass
    caller_site: str
    name: str
    request: bytes


class Reply(_Message):
    call: bytes
    body: bytes


class Credit(_Message):
    call: bytes
    amount: int


class End(_Message):
    call: bytes
    error: str | None = None


CallMessage = Open | Reply | Credit | End
Message = Hello | Refuse | Heartbeat | Gossip | Subscribe | Unsubscribe | Lack | CallMessage

encode = msgspec.msgpack.Encoder().encode
decode = msgspec.msgpack.decode
_decode_message = msgspec.msgpack.Decoder(Message).decode


def decode_message(data: bytes | bytearray) -> Message:
    try:
        message: Message = _decode_message(data)
    except UNDECODABLE as error:
        raise ProtocolError(str(error)) from error
    return message
