"""Cutting routed parts out of a frame, and checking the parts that arrive.

A part that is cut leaves a stub with its targets. So whoever holds a cut frame can tell exactly
whom it may still serve, however the sites' views of the topology differ or change.
"""

from collections.abc import Sequence

import msgspec
import zstandard

from rreplay.core.frames import Frame, FrameError, Part, site_of
from rreplay.core.sites.topology import Topology

# An empty list in a longer form than msgpack ever writes: it unpacks to no commands, yet is no real part.
_STUB_CONTENT = b"\xdc\x00\x00"
_STUB_BODY = b"\x28\xb5\x2f\xfd\x20\x03\x19\x00\x00" + _STUB_CONTENT  # as one raw zstd block


def fit(
    frame: Frame, topology: Topology, receiver: str, via: Sequence[str], lossy: bool = False
) -> Frame | str:
    """The frame as this site should get it through those sites, or why it cannot: "cut" or "barred".

    `lossy` gives up the parts that were cut, so that the rest of the frame still moves the position.
    """
    origin_site = site_of(frame.origin)
    parts = []
    for part in frame.parts:
        if part.targets is None:
            parts.append(part)
        elif receiver not in topology.carriers(origin_site, part.targets):
            parts.append(Part(part.targets, 0, len(_STUB_CONTENT), memoryview(_STUB_BODY)))
        elif part.body == _STUB_BODY and lossy:
            parts.append(
                msgspec.structs.replace(part, targets=tuple(t for t in part.targets if t != receiver))
            )
        elif part.body == _STUB_BODY:
            return "cut"
        elif topology.may_cross(origin_site, part.targets, via, receiver):
            parts.append(part)
        else:
            return "barred"
    return frame if tuple(parts) == frame.parts else msgspec.structs.replace(frame, parts=tuple(parts))


def check_parts(frame: Frame, site: str) -> None:
    """Raise FrameError for a part that would unpack to another size than it says, or that was withheld."""
    for part in frame.parts:
        try:
            declared = zstandard.frame_content_size(part.body)
        except zstandard.ZstdError as error:
            raise FrameError("a part is not zstd data") from error
        if declared != part.size:
            raise FrameError("a part is not of its stated size")
        if part.body == _STUB_BODY and (part.targets is None or site in part.targets):
            raise FrameError("a part for this site was cut out")
