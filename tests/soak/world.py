"""The sites of a soak: a Cluster and a Sentinel group, linked only through a standalone site."""

import os
import random
import shutil
import sys
import time
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path

import redis

from rreplay.agent.service.budget import directory_size
from rreplay.backlog import BacklogReader
from rreplay.backlog.conflicts import ConflictLog
from rreplay.core.frames import runs_of
from rreplay.core.seals import KEY_PREFIX, decode_seal, encode_seal
from rreplay.core.sites.retirement import began_ms
from rreplay.errors import UserError
from rreplay.lab import Cluster, Sentinel, wait_until
from rreplay.lab.contents import connect, pipelined
from tests.soak.clients import Client, note_successor
from tests.soak.growth import WARM_S

LINKS = [("cluster", "relay"), ("relay", "sentinel")]
# Background repair could hide a fault, and the rings must reach their full size early in a run.
_SETTINGS = {"verify_interval": "0s", "retention": "3m"}


class World:
    def __init__(self, lab, seed, rate, without=None):
        servers = {"cluster": lab.cluster(3, 1), "relay": lab.redis(), "sentinel": lab.sentinel()}
        self.group = lab.sites(*servers, links=LINKS, redis=servers, settings=_SETTINGS, start=False)
        self.successors, self.skew_s, self.erased, self.snapped = {}, 0.0, [], {}
        self.clients = {site.name: Client(site, seed, rate, self.successors) for site in self.group}
        self._log_read, self._frames_read = Counter(), Counter()
        for site in self.group:
            site.add_agent(start=False)
        for agent in self.group.agents:
            (clock := agent.directory / "clock").write_bytes(bytes(16))
            path = os.pathsep.join([str(Path(__file__).with_name("shim")), str(Path(__file__).parents[2])])
            agent.env = {"PYTHONPATH": path, "SOAK_CLOCK": str(clock), "SOAK_WITHOUT": without or ""}
        self.survivor = random.Random(seed).choice(self.group.agents)
        self.group.start()
        self.group.barrier(60)

    def mortal(self, agents):
        """One agent is never killed, since a restart would hide what it leaks."""
        return [agent for agent in agents if agent is not self.survivor]

    def conflict_counts(self):
        return {agent: (agent.pid, agent.metric("rreplay_conflicts_total")) for agent in self.group.agents}

    def conflicts(self, workloads):
        """Those of the workloads' keys, by data_dir."""
        return {
            data_dir: [r for r in ConflictLog(data_dir).read() if any(w.owns(r.key) for w in workloads)]
            for data_dir in self._data_dirs()
        }

    def _data_dirs(self):
        return [*(agent.data_dir for agent in self.group.agents), *self.erased]

    def set_clock(self, agent, offset_s):
        with open(agent.env["SOAK_CLOCK"], "r+b") as file:
            file.write(round(offset_s * 1e9).to_bytes(8, sys.byteorder, signed=True))

    def erase(self, agent):
        """The agent loses its data_dir, and the checker keeps it as evidence of what the agent had seen."""
        self.erased.append(agent.data_dir.rename(agent.directory / f"erased{len(self.erased)}"))

    def forget_erased(self):
        while self.erased:
            shutil.rmtree(self.erased.pop())

    def current_streams(self):
        infos = [master.admin.info("replication") for site in self.group for master in site.masters()]
        for info in infos:
            note_successor(self.successors, info)
        return {info["master_replid"] for info in infos}

    def read_by_agents(self):
        """The stretches of each stream in the frames that are new since the last call."""
        read = defaultdict(list)
        self.snapped.clear()
        for reader in (BacklogReader(d / "rings") for d in self._data_dirs() if (d / "rings").exists()):
            for origin in reader.origins():
                for seq, _, frame in _unless_retired(reader.scan(origin, self._frames_read[origin] + 1)):
                    if frame is None:
                        break  # damaged, so another agent's copy goes on from here
                    read[frame.replication_id].append((frame.start_offset, frame.end_offset))
                    self._frames_read[origin] = seq
                    runs = (run for _, run in runs_of(frame))
                    for key in (command[1] for run in runs for command in run if command[0] == b"@snap"):
                        self.snapped[frame.replication_id, key] = frame.end_offset
        return {stream: sorted(ranges) for stream, ranges in read.items()}

    def new_log_lines(self):
        lines = {}
        for agent in self.group.agents:
            log = agent.log()
            lines[agent], self._log_read[agent] = log[self._log_read[agent] :].splitlines(), len(log)
        return lines

    def usage(self):
        """The highest figures among the agents."""
        agents = self.group.agents
        seals = [seal for site in self.group for master in site.masters() for seal in seals_of(master)]
        return {
            "memory_mb": max(agent.total_memory() for agent in agents) >> 20,
            "peak_memory_mb": max(agent.peak_memory() for agent in agents) >> 20,
            "objects": int.from_bytes(Path(self.survivor.env["SOAK_CLOCK"]).read_bytes()[8:], sys.byteorder),
            "handles": max(len(os.listdir(f"/proc/{agent.pid}/fd")) for agent in agents),
            "rings_kb": max(directory_size(agent.data_dir / "rings") for agent in agents) >> 10,
            "other_files_kb": max(directory_size(agent.data_dir, ".ring") for agent in agents) >> 10,
            "origins": len(BacklogReader(self.survivor.data_dir / "rings").origins()),
            "old_origins": max(map(_old_origins, seals)),
            "seal_bytes": max(len(encode_seal(seal)) for seal in seals),
        }


def _unless_retired(entries):
    with suppress(UserError):
        yield from entries


def seals_of(master):
    with connect(master) as connection:
        reads = [("HGET", key, "seal") for key in master.admin.keys(KEY_PREFIX + b"*")]
        return [decode_seal(seal) for seal in pipelined(connection, reads) if isinstance(seal, bytes)]


def _old_origins(seal):
    cutoff_ms = (time.time() - WARM_S - 60) * 1000
    return sum(began_ms(origin) < cutoff_ms for origin in seal.applied)


def wait_replicated(servers):
    """Until every node is a master or follows one, so that the next fault finds a replica to promote."""

    def replicated():
        masters = servers.masters()
        return all(node in masters or any(map(node.follows, masters)) for node in servers.nodes)

    if isinstance(servers, Cluster | Sentinel):
        # Sentinel closes a server's connections when it changes its role.
        wait_until(replicated, 90, "every replica to follow a master", ignore=(redis.ConnectionError,))
    if isinstance(servers, Cluster):
        servers.wait_settled()
