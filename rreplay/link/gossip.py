"""A small map that every agent ends up with. The higher version of a key wins.

Each link remembers what went over it, so only changed keys travel, and of a map only the entries
that changed. Changes that wait for a slow link are coalesced.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

from rreplay.core.sites.topology import NodeId
from rreplay.link.connection import Link
from rreplay.link.messages import Gossip, ProtocolError, Update, decode, encode

Key = tuple[str, ...]

_UPDATES_PER_MESSAGE = 32
_CONGESTED_BYTES = 4 * 1024 * 1024


class Record(NamedTuple):
    version: int
    author: NodeId
    value: Any  # never changed in place; None is a deletion

    def supersedes(self, other: "Record | None") -> bool:
        return other is None or self[:2] > other[:2]


@dataclass
class _Exchange:
    due: dict[Key, None]
    sent: dict[Key, Record] = field(default_factory=dict)
    received: dict[Key, Record] = field(default_factory=dict)


class GossipMap:
    def __init__(
        self,
        me: NodeId,
        on_record: Callable[[Key, Record], None],
        hears_directly: Callable[[Key, Record, NodeId], bool],
    ) -> None:
        """`on_record` sees each record before it is kept, and raises if it is malformed."""
        self.records: dict[Key, Record] = {}
        self._me = me
        self._on_record = on_record
        self._hears_directly = hears_directly
        self._written: set[Key] = set()  # by this run of the agent
        self._exchanges: dict[Link, _Exchange] = {}

    def put(self, key: Key, value: Any) -> None:
        value = decode(encode(value))  # a private copy, just as other agents will see it
        known = self.records.get(key)
        self._written.add(key)
        if known is None or known.value != value or known.author != self._me:
            self._write(key, value, known.version if known else 0)

    def merge(self, key: Key, record: Record) -> None:
        known = self.records.get(key)
        if not record.supersedes(known):
            return
        if known and known.author == record.author == self._me and key in self._written:
            self._write(key, known.value, record.version)  # an earlier run's clock was ahead
        else:
            self._keep(key, record)

    def drop(self, key: Key) -> None:
        """Remove a key here only."""
        del self.records[key]
        for exchange in self._exchanges.values():
            exchange.sent.pop(key, None)
            if key in exchange.received and not isinstance(exchange.received[key].value, dict):
                del exchange.received[key]  # a dict may still get a delta

    def add_link(self, link: Link) -> None:
        self._exchanges[link] = _Exchange(dict.fromkeys(self.records))

    def remove_link(self, link: Link) -> None:
        del self._exchanges[link]

    def review(self) -> None:
        """Links came or went, so an agent may have missed what it was expected to hear directly."""
        for exchange in self._exchanges.values():
            exchange.due = dict.fromkeys(self.records)

    def receive(self, link: Link, gossip: Gossip) -> None:
        received = self._exchanges[link].received
        for update in gossip.updates:
            value = update.value
            if update.is_delta:
                try:
                    value = _patched(received[update.key].value, value)
                except (KeyError, TypeError, ValueError, AttributeError) as error:
                    raise ProtocolError("a delta does not fit what came before") from error
            received[update.key] = record = Record(update.version, update.author, value)
            self.merge(update.key, record)

    def flush(self) -> None:
        for link, exchange in list(self._exchanges.items()):
            while exchange.due and link.control_backlog < _CONGESTED_BYTES:
                keys = list(islice(exchange.due, _UPDATES_PER_MESSAGE))
                if updates := [update for key in keys if (update := self._take(key, link, exchange))]:
                    link.send(Gossip(updates))

    def _take(self, key: Key, link: Link, exchange: _Exchange) -> Update | None:
        del exchange.due[key]
        record, sent = self.records.get(key), exchange.sent.get(key)
        if not (record and record.supersedes(sent) and record.supersedes(exchange.received.get(key))):
            return None
        if self._hears_directly(key, record, link.node):
            return None
        exchange.sent[key] = record
        if sent and isinstance(sent.value, dict) and isinstance(record.value, dict):
            return Update(key, record.version, record.author, _delta(sent.value, record.value), True)
        return Update(key, *record, False)

    def _write(self, key: Key, value: Any, after: int) -> None:
        self._keep(key, Record(max(time.time_ns() // 1000, after + 1), self._me, value))

    def _keep(self, key: Key, record: Record) -> None:
        self._on_record(key, record)
        self.records[key] = record
        for exchange in self._exchanges.values():
            exchange.due[key] = None


def _delta(old: dict[Any, Any], new: dict[Any, Any]) -> list[Any]:
    changed, nested = {}, {}
    for name, value in new.items():
        if name not in old or old[name] != value:
            if isinstance(value, dict) and isinstance(old.get(name), dict):
                nested[name] = _delta(old[name], value)
            else:
                changed[name] = value
    return [changed, nested, dict.fromkeys(old.keys() - new.keys())]


def _patched(old: dict[Any, Any], delta: list[Any]) -> dict[Any, Any]:
    changed, nested, removed = delta
    new: dict[Any, Any] = old | changed | {name: _patched(old[name], inner) for name, inner in nested.items()}
    for name in removed:
        del new[name]
    return new
