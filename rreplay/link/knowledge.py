"""What the gossip means: agents, reports, announcements, writers, forgotten sites and paused links."""

import asyncio
import logging
import threading
import time
import zlib
from pathlib import Path
from typing import Any

import msgspec

from rreplay.backlog.files import replace_file
from rreplay.core.frames import Origin, Position, shard_of
from rreplay.core.sites.reports import Report
from rreplay.core.sites.retirement import Retired
from rreplay.core.sites.topology import Node, NodeId, Topology, node_id
from rreplay.errors import UserError
from rreplay.link.gossip import GossipMap, Key, Record
from rreplay.link.messages import decode, encode

_FILE_MAGIC = b"RRMESH"
_FILE_VERSION = 1
_SAVE_REPORTS_EVERY_S = 5.0
_DEPARTED_AGENT_US = 3600 * 10**6

log = logging.getLogger(__name__)


class Knowledge:
    def __init__(self, node: Node, path: Path, retired: Retired | None = None) -> None:
        self.me = node_id(node.site, node.agent)
        self.site = node.site
        self.gossip = GossipMap(self.me, self._interpret, self._hears_directly)
        self.changed = asyncio.Event()
        self.reshaped_at = 0.0  # when the topology last changed, on the monotonic clock
        self.reports: dict[tuple[str, str], Report] = {}  # of the sites that are not forgotten
        self.writers: dict[Origin, NodeId] = {}
        self.rewritten: set[Origin] = set()  # origins with a new writer, for the owner to clear
        self.forgotten: dict[str, list[str]] = {}  # with the instances that were running then
        self.paused: set[tuple[str, str]] = set()  # who paused whom
        self.promoted = False  # this site writes, whatever its config says
        self.holds_back = False  # frames leave this site only once its replicas have them
        self.withheld: Position = {}  # from these frames on, no agent gets any yet
        self._all_reports: dict[tuple[str, str], Report] = {}
        self._nodes: dict[NodeId, tuple[int, Node]] = {}
        self._facts: dict[str, dict[NodeId, Record]] = {}
        self._topology: Topology | None = None
        self._path, self._retired = path, retired or Retired()
        self._save_at: float | None = None
        self._saving = threading.Lock()
        self._load()
        self.describe_self(node)

    @property
    def topology(self) -> Topology:
        if self._topology is None:
            by_age = sorted(self._nodes.items(), key=lambda item: (item[1][0], item[0]))
            self._topology = Topology(self.me, {name: node for name, (_, node) in by_age}, self.forgotten)
        return self._topology

    def describe_self(self, node: Node) -> None:
        self.gossip.put(("node", self.me), node)

    def publish(self, shard: str, report: Report | None) -> None:
        self.gossip.put(("report", self.site, shard), report)

    def claim(self, origin: Origin) -> None:
        if self.writers.get(origin) != self.me:
            self.gossip.put(("writer", origin), self.me)

    def announce(self, name: str, value: Any) -> None:
        self.gossip.put(("fact", name, self.me), value)

    def forget(self, site: str) -> None:
        instances = {node.instance for _, node in self._nodes.values() if node.site == site}
        self.gossip.put(("forget", site), sorted(instances.union(self.forgotten.get(site, ()))))

    def welcome_back(self, site: str) -> None:
        if site in self.forgotten:
            self.gossip.put(("forget", site), None)

    def set_paused(self, site: str, paused: bool) -> None:
        self.gossip.put(("pause", self.site, site), paused)

    def set_promoted(self, promoted: bool) -> None:
        self.gossip.put(("promote", self.site), promoted)

    def released(self, origin: Origin) -> int:
        """The last frame that may leave this site, while it holds frames back."""
        site, _, shard = shard_of(origin).partition("/")
        ours = [report for report in self.reports.values() if report.site == self.site]
        writer = [report for report in ours if (report.site, report.shard) == (site, shard)]
        return min((report.replicated.get(origin, 0) for report in writer or ours), default=0)

    def withholds(self, origin: Origin, seq: int, receiver: str) -> bool:
        if origin in self.withheld and seq >= self.withheld[origin]:
            return True
        return self.holds_back and receiver != self.site and seq > self.released(origin)

    def facts(self, name: str) -> list[tuple[Node, bool, Any]]:
        """Each agent's value and whether it is live: the live ones last, and the newest last of those."""
        topology = self.topology
        ranked = sorted(
            (agent in topology.routes, record.version, agent, record)
            for agent, record in self._facts.get(name, {}).items()
            if agent in topology.nodes
        )
        return [(topology.nodes[agent], live, record.value) for live, _, agent, record in ranked]

    def drop_departed_agents(self) -> None:
        """Drop agents that are long gone and whose site has newer ones. A live one would be told again."""
        topology = self.topology
        newest = {node.site: name for name, node in topology.nodes.items()}
        cutoff = time.time_ns() // 1000 - _DEPARTED_AGENT_US
        for name, node in topology.nodes.items():
            if name not in topology.routes and newest[node.site] != name and self._nodes[name][0] < cutoff:
                del self._nodes[name]
                self.gossip.drop(("node", name))
                for fact, records in self._facts.items():
                    if records.pop(name, None):
                        self.gossip.drop(("fact", fact, name))
                self._topology = None

    def drop_retired(self) -> None:
        for key in [key for key in self.gossip.records if key[0] == "writer" and key[1] in self._retired]:
            self.gossip.drop(key)
            self.writers.pop(key[1], None)
        for (site, shard), report in list(self._all_reports.items()):
            self._set_report(site, shard, report)

    def unsaved(self, at_once: bool = False) -> bytes | None:
        """The state to hand to `save`, if that is due."""
        if self._save_at is None or (not at_once and self._save_at > time.monotonic()):
            return None
        self._save_at = None
        return encode(list(self.gossip.records.items()))

    def save(self, state: bytes) -> None:
        """Safe to run in a thread."""
        head = _FILE_MAGIC + bytes([_FILE_VERSION]) + zlib.crc32(state, _FILE_VERSION).to_bytes(4)
        try:
            with self._saving:  # the last save, at a stop, may meet one that is still in its thread
                replace_file(self._path, head + state, synced=True)
        except OSError as error:
            log.warning("cannot save %s: %s", self._path, error.strerror)
            self._save_at = time.monotonic() + _SAVE_REPORTS_EVERY_S

    def _load(self) -> None:
        if not self._path.exists():
            return
        data = self._path.read_bytes()
        version, checksum, state = int.from_bytes(data[6:7]), data[7:11], data[11:]
        if not data.startswith(_FILE_MAGIC) or zlib.crc32(state, version).to_bytes(4) != checksum:
            log.warning("%s is damaged; learning the topology again from peers", self._path)
            return
        if version != _FILE_VERSION:
            raise UserError(
                f"{self._path} has format {version} and this agent reads format {_FILE_VERSION}; "
                "run the version of rreplay that wrote it"
            )
        for key, record in decode(state, type=list[tuple[Key, Record]]):
            self.gossip.merge(key, record)

    def _interpret(self, key: Key, record: Record) -> None:
        """Kinds that this version does not know are kept and passed on."""
        value = record.value
        match key:
            case ("report", site, shard):
                self._set_report(site, shard, None if value is None else msgspec.convert(value, Report))
            case ("node", name):
                self._nodes[name] = record.version, msgspec.convert(value, Node)
                self._reshape()
            case ("writer", origin) if origin not in self._retired:
                self.writers[origin] = msgspec.convert(value, str)
                self.rewritten.add(origin)
            case ("fact", name, agent):
                self._facts.setdefault(name, {})[agent] = record
            case ("forget", site) if site != self.site:
                self._set_forgotten(site, msgspec.convert(value, list[str] | None))
            case ("promote", site) if site == self.site:
                self.promoted = bool(value)
                self._reshape()
            case ("pause", site, other):
                (self.paused.add if value else self.paused.discard)((site, other))
                self._reshape()
        due = time.monotonic() + (_SAVE_REPORTS_EVERY_S if key[:1] == ("report",) else 0)
        self._save_at = min(due, self._save_at or due)
        self.changed.set()

    def _set_report(self, site: str, shard: str, report: Report | None) -> None:
        if report is None:
            self._all_reports.pop((site, shard), None)
            self.reports.pop((site, shard), None)
        else:
            applied, handled, replicated = map(
                self._retired.fold, (report.applied, report.handled, report.replicated)
            )
            report = msgspec.structs.replace(report, applied=applied, handled=handled, replicated=replicated)
            self._all_reports[site, shard] = report
            if site not in self.forgotten:
                self.reports[site, shard] = report

    def _set_forgotten(self, site: str, instances: list[str] | None) -> None:
        if instances is None:
            self.forgotten.pop(site, None)
        else:
            self.forgotten[site] = instances
        self.reports.clear()
        self.reports.update(
            {k: report for k, report in self._all_reports.items() if k[0] not in self.forgotten}
        )
        self._reshape()

    def _reshape(self) -> None:
        self._topology = None
        self.reshaped_at = time.monotonic()

    def _hears_directly(self, key: Key, record: Record, neighbour: NodeId) -> bool:
        # Reports are nearly all of the gossip; flooding them would cost a full mesh its size squared.
        topology = self.topology
        return (
            key[:1] == ("report",)
            and record.author != self.me
            and record.author in topology.routes
            and neighbour in topology.neighbours[record.author]
        )
