"""One client at each site. It never sends a write twice, and notes where in Redis's stream each one went."""

import random
import re
import threading
import time
from contextlib import contextmanager

import redis
from redis.crc import key_slot

from rreplay.lab import Cluster, Sentinel, wait_until
from rreplay.lab.contents import pipelined
from rreplay.lab.host import LOOPBACK
from rreplay.lab.servers import client_options
from tests.soak.history import Fate

_TIMEOUT_S = 1.5
_ROUTE_S = 0.5
_REDIRECTS = 3
_PROOF_OF_SERVICE = 5  # writes
_FIELDS = re.compile(rb"(master_replid2?|master_repl_offset|second_repl_offset):(\S+)")
_AGENT_OFFSET = re.compile(rb",port=0,state=online,offset=(\d+)")
_REDIRECT = (redis.exceptions.MovedError, redis.exceptions.AskError)


class Client(threading.Thread):
    def __init__(self, site, seed, rate, successors):
        super().__init__(daemon=True)
        self.site, self.successors = site, successors
        self.workloads, self.ops = [], []
        self.turn = threading.Lock()  # whoever holds it keeps this client waiting
        self.served, self._resting = 0, False
        self.stopping = threading.Event()
        self._chance, self._pause = random.Random(f"{seed} {site}"), 1 / rate
        self._connections, self._owners, self._routed_at = {}, {}, 0

    def run(self):
        while not self.stopping.wait(self._pause):
            with self.turn:
                if self.workloads:
                    [workload] = self._chance.choices(self.workloads, [w.weight for w in self.workloads])
                    op, commands = workload.next(self.site.name, self._chance)
                    self.ops.append(op)
                    self._perform(op, commands)
                    self.served += op.fate is Fate.KEPT and op.action != "read"
        for connection in self._connections.values():
            connection.disconnect()

    @contextmanager
    def resting(self):
        self._resting = True
        try:
            with self.turn:
                yield
        finally:
            self._resting = False

    def wait_served(self):
        """A fault that calls this before it mends never ends if it blocks the client."""
        goal = self.served + _PROOF_OF_SERVICE
        wait_until(lambda: self.served >= goal or self._resting, 120, f"Redis at {self.site} to take writes")

    def _perform(self, op, commands):
        op.start, op.fate, slot = time.time(), Fate.REFUSED, key_slot(op.key)
        try:
            port, asking = self._port(slot), []
            for _ in range(_REDIRECTS):
                connection = self._connect(port)
                op.fate = Fate.UNKNOWN
                *replies, info = pipelined(connection, [*asking, *commands, ("INFO", "replication")])
                error = next((reply for reply in replies if isinstance(reply, Exception)), None)
                op.fate, op.reply = (Fate.REFUSED, error) if error else (Fate.KEPT, replies[-1])
                if not isinstance(error, _REDIRECT):
                    break
                moved = isinstance(error, redis.exceptions.MovedError)
                port, asking = error.port, [] if moved else [("ASKING",)]
                if moved:
                    self._owners[slot] = port
            if op.fate is Fate.KEPT:
                self._place(op, info)
        except redis.RedisError as error:
            op.reply = error
            self._owners.clear()
            self.stopping.wait(0.05)
        op.end = time.time()

    def _place(self, op, info):
        fields = {name.decode(): value.decode() for name, value in _FIELDS.findall(info)}
        op.stream, op.offset = fields["master_replid"], int(fields["master_repl_offset"])
        op.agent_offset = max(map(int, _AGENT_OFFSET.findall(info)), default=0)
        note_successor(self.successors, fields)

    def _port(self, slot):
        servers = self.site.redis
        if isinstance(servers, Cluster):
            return self._owners.get(slot) or self._chance.choice(servers.nodes).port
        if not isinstance(servers, Sentinel):
            return servers.port
        if not self._owners or time.monotonic() > self._routed_at + _ROUTE_S:
            watcher = self._chance.choice(servers.sentinels)
            self._owners[None] = watcher.admin.sentinel_master(servers.master_name)["port"]
            self._routed_at = time.monotonic()
        return self._owners[None]

    def _connect(self, port):
        if port not in self._connections:
            options = client_options(None) | {"socket_timeout": _TIMEOUT_S}
            self._connections[port] = redis.Connection(LOOPBACK, port, **options)
        self._connections[port].connect()
        return self._connections[port]


def note_successor(successors, info):
    if (parted_at := int(info["second_repl_offset"])) > 0:
        successors[info["master_replid2"]] = info["master_replid"], parted_at - 1
