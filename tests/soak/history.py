"""What clients did, and which of their writes must have survived."""

import enum
import math
from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass
from itertools import accumulate


class Fate(enum.Enum):
    KEPT = "acknowledged"
    EXCUSED = "acknowledged, but lost by Redis before any agent saw it"
    UNKNOWN = "its reply was lost"
    REFUSED = "answered with an error"


@dataclass(eq=False, repr=False)
class Op:
    site: str
    action: str
    key: bytes
    field: bytes = b""
    value: object = None
    start: float = 0
    end: float = 0
    fate: Fate = Fate.UNKNOWN
    reply: object = None
    stream: str = ""  # the server's replication id
    offset: int = 0  # of that stream, just after the operation
    agent_offset: int = 0  # what an agent had acknowledged by then
    dropped: bool = False  # the site's Redis went on without it
    unread: bool = False  # Redis kept it, but its stream broke before an agent had read this far
    stamped_by: float = math.inf

    def __repr__(self):
        words = [self.action, self.key.decode(), self.field.decode(), repr(self.value), f"at {self.site}"]
        where = f"{self.stream[:6]}+{self.offset}{' dropped' * self.dropped}{' unread' * self.unread}"
        return f"{' '.join(words)} -> {self.reply!r} ({self.start:.2f} s, {where}, {self.fate.name})"


def settle_fates(ops, successors, current, read_by_agents, broken=(), snapped=None):
    """Excuses the writes that are past both the end of a replaced stream and all that any ring holds of it.

    `successors` maps a stream to the one that took it over and the last offset that they share. `current`
    is the masters' streams now. `read_by_agents()` gives each stream's sorted ranges of offsets in any ring.
    `broken` is the sites whose agents found that a stream did not go on. A write in such a gap that
    Redis then lost is excused too, unless a recovery had shipped its key: `snapped` has the last offset at
    which one did, by stream and key.
    """
    by_stream = defaultdict(list)
    for op in ops:
        if op.fate is Fate.KEPT:
            by_stream[op.stream].append(op)
    read = read_by_agents() if broken or by_stream.keys() - current else {}
    for answered in by_stream.values():
        acknowledged = list(accumulate((op.agent_offset for op in answered), max))
        for index, op in enumerate(answered):
            if (at := bisect_left(acknowledged, op.offset, index)) < len(answered):
                op.stamped_by = answered[at].end
            lineage = [op.stream]
            while lineage[-1] in successors and op.offset <= successors[lineage[-1]][1]:
                lineage.append(successors[lineage[-1]][0])
            op.dropped = lineage[-1] not in current
            ranges = [read[stream] for stream in lineage if stream in read]
            if op.dropped and op.offset > max([acknowledged[-1], *(each[-1][1] for each in ranges)]):
                op.fate = Fate.EXCUSED
            op.unread = op.site in broken and not any(_holds(each, op.offset) for each in ranges)
            shipped = any((snapped or {}).get((stream, op.key), 0) >= op.offset for stream in lineage)
            if op.dropped and op.unread and not shipped:
                op.fate = Fate.EXCUSED


def _holds(ranges, offset):
    before = bisect_left(ranges, (offset,))
    return before > 0 and offset <= ranges[before - 1][1]
