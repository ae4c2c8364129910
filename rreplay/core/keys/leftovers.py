"""What was left of each push when a queue's copy was replaced.

A write that the new start does not end runs again. It must not bring back what a client has taken here,
and a move does not even name its element. The copy as it was tells both.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

from rreplay import rdb
from rreplay.core.effects import Kind, narrowed
from rreplay.core.frames import Command
from rreplay.core.writes import Order, Write

Left = dict[Order, Command | None]

_PUSHES = {b"L": b"lpush", b"R": b"rpush"}


def matter(ran: list[Write], is_own: Callable[[Write], bool]) -> bool:
    return any(
        is_own(write)
        and (write.name == b"@give" or (write.kind is Kind.TAKE and write.effect.family != "stream"))
        for write in ran
    )


def of(ran: list[Write], content: Any) -> Left:
    """`content` is a list's head, hidden length and tail, or else a payload. No key is an empty one."""
    if not isinstance(content, bytes):
        return _of_list(ran, *content[:3])
    if not content:
        return _of_list(ran, [], 0, []) | _of_zset(ran, set())
    return _of_zset(ran, set(rdb.zset_members(content))) if rdb.payload_type(content) == "zset" else {}


def _of_zset(ran: list[Write], members: set[bytes]) -> Left:
    return {w.order: narrowed(w.command, members.__contains__) for w in ran if w.name == b"zadd"}


def _of_list(ran: list[Write], head: list[bytes], hidden: int, tail: list[bytes]) -> Left:
    left: Left = {}
    present, gives, depth = Counter(head + tail), [], 0
    for write in reversed(ran):
        if write.name == b"@give":
            depth += 1
        elif write.kind is Kind.PUSH:
            depth += len(write.command) - 2
        if hidden and depth > len(tail):
            break  # it may lie in the middle
        if write.name == b"@give":
            gives.append(write)
        elif write.name in _PUSHES.values():
            kept = [element for element in write.command[2:] if _takes(present, element)]
            left[write.order] = [*write.command[:2], *kept] if kept else None
    ends = {b"L": iter(head), b"R": reversed(tail or head)}
    for write in gives:
        key, end = write.command[1:3]
        element = next((element for element in ends[end] if _takes(present, element)), None)
        left[write.order] = None if element is None else [_PUSHES[end], key, element]
    return left


def _takes(present: Counter[bytes], element: bytes) -> bool:
    present[element] -= 1
    return present[element] >= 0
