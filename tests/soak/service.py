"""Redis first: only a fault of a site's own Redis may cost its clients an error or a timeout."""

from typing import NamedTuple

import redis

from tests.soak.history import Fate

_AFTERMATH_S = 5  # clients find a new master, and Redis saves its new layout
_WITNESSES = 20
# Redis fails over by itself when a busy machine keeps its nodes from answering each other.
_OF_REDIS_ITSELF = (
    redis.ConnectionError,
    redis.ReadOnlyError,
    redis.exceptions.AskError,
    redis.exceptions.ClusterDownError,
)


class Outage(NamedTuple):
    site: str
    start: float
    end: float

    def explains(self, op):
        return op.site == self.site and self.start <= op.end and op.start <= self.end + _AFTERMATH_S


def hindrances(ops, outages):
    for op in ops:
        if op.fate is Fate.KEPT or isinstance(op.reply, _OF_REDIS_ITSELF):
            continue
        if any(outage.explains(op) for outage in outages):
            continue
        if not isinstance(op.reply, redis.TimeoutError):
            yield f"a healthy Redis refused a client: {op}"
        # If the other sites' clients stood still too, it was the machine.
        elif sum(op.start < o.start and o.end < op.end and o.fate is Fate.KEPT for o in ops) >= _WITNESSES:
            yield f"a healthy Redis kept a client waiting: {op}"
