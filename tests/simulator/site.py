"""One simulated site: the shipped core and apply script, stepped by hand beside a real Redis.

Time is virtual and lies far in the future, so Redis expires nothing by itself. The site does that
for it, by its own skewed clock.
"""

import hashlib
import socket
from collections import Counter

import hiredis
import msgpack

from rreplay import rdb
from rreplay.backlog.rows import DiskRows
from rreplay.core import seals
from rreplay.core.clock import HybridClock
from rreplay.core.frames import ALL_SLOTS
from rreplay.core.merging.batch import Batch, Reply
from rreplay.core.merging.ledger import Server
from rreplay.core.merging.merger import Merger
from rreplay.core.merging.selection import Opener, Selector
from rreplay.core.seals import Checkpoint, Seal, Verdict
from rreplay.core.sites.reports import Report
from rreplay.core.sites.routing import KeyRules
from rreplay.core.sites.stability import Stability
from rreplay.core.tailing.capture import Capture
from rreplay.core.tailing.stretches import judge_by_events
from rreplay.store import script
from rreplay.store.connection import parse_info

OWN_KEY = seals.own_key(b"main")
DATABASES = 2

_VIRTUAL_TIME = b"""
local function reap(key)
  local deadline = key and redis.pcall('pexpiretime', key)
  if type(deadline) == 'number' and deadline >= 0 and deadline <= tonumber(ARGV[3]) then
    redis.call('pexpireat', key, 1)
  end
end
local function timed(run)
  return function(name, key, ...)
    if name == 'time' then return {0, ARGV[3] * 1000} end
    if name == 'select' then return run(name, key) end
    reap(key)
    local result = run(name, key, ...)
    if name == 'pexpireat' then reap(key) end
    return result
  end
end
local call, try = timed(redis.call), timed(redis.pcall)
"""
_REAL_TIME = b"local call, try = redis.call, redis.pcall"
assert _REAL_TIME in script.APPLY.source


class Wire:
    def __init__(self, port):
        self.socket = socket.create_connection(("127.0.0.1", port), timeout=30)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._reader = hiredis.Reader()

    def __call__(self, *command):
        self.socket.sendall(hiredis.pack_command(command))
        while (reply := self._reader.gets()) is False:
            self._reader.feed(self.socket.recv(1 << 16))
        return reply


class Redis:
    """A real server and everything that it has streamed. One serves many runs."""

    def __init__(self, server):
        self.server, self.call = server, Wire(server.port)
        self.dialect = rdb.dialect_of(parse_info(self.call("INFO")))
        self.sha = self.call("SCRIPT", "LOAD", script.APPLY.source.replace(_REAL_TIME, _VIRTUAL_TIME))
        self.call("CONFIG", "SET", "repl-ping-replica-period", 3600, "repl-timeout", 7200)
        self._replica = Wire(server.port).socket
        self._replica.sendall(b"PSYNC ? -1\r\n")
        self._file = self._replica.makefile("rb")
        self._offset = int(self._line().split()[2])
        self._file.read(int(self._line()[1:]))
        self.stream = bytearray()

    def _line(self):
        while not (line := self._file.readline().strip()):
            pass
        return line

    def reset(self):
        self.call("FLUSHALL")
        self.call("SELECT", 0)
        self.call("SET", OWN_KEY, 1)
        self.call("DEL", OWN_KEY)
        self.read()
        self.stream = bytearray()

    def read(self):
        offset = int(parse_info(self.call("INFO", "replication"))["master_repl_offset"])
        self.stream += self._file.read(offset - self._offset)
        self._offset = offset


class Rings(dict):
    def origins(self):
        return list(self)

    def first(self, origin):
        return 1

    def last(self, origin):
        return len(super().get(origin, ()))

    def get(self, origin, seq):
        return self[origin][seq - 1] if 1 <= seq <= self.last(origin) else None

    def store(self, frame):
        if frame.seq > self.last(frame.origin):
            self.setdefault(frame.origin, []).append(frame)
        else:
            assert frame == self.get(frame.origin, frame.seq), "a restart derived a different frame"


class Site:
    def __init__(self, world, name, redis, skew_us):
        self.world, self.name, self.redis, self.skew_us = world, name, redis, skew_us
        self.origin = f"{name}/0/1"
        self.rings, self.reports = Rings(), {}
        self.rules = KeyRules(flush="all")
        self.counts, self.conflicts = Counter(), []
        self._events = Counter()
        self._nonce, self._batches, self._db = b"", 0, 0
        self._last_seal = self._rows = None
        redis.reset()
        self.restart()

    @property
    def now_us(self):
        return self.world.now_us + self.skew_us

    @property
    def now_ms(self):
        return self.now_us // 1000

    def call(self, db, *command):
        if db != self._db:
            self._db = db
            self.redis.call("SELECT", db)
        return self.redis.call(*command)

    def client(self, *command, db=0):
        self.expire()
        reply = self.call(db, *command)
        self.world.log(self, db, command, "->", reply)
        return reply

    def expire(self):
        for db, key in self.world.mortal:
            if 0 <= self.call(db, "PEXPIRETIME", key) <= self.now_ms:
                self.call(db, "PEXPIREAT", key, 1)
                self._events[db, key, Verdict.EXPIRED] += 1
                self.world.log(self, db, key, "expired")

    def restart(self):
        """As after SIGKILL: only the rings and Redis are left."""
        self.world.log(self, "restart")
        seal = self._last_seal
        start = seal.checkpoint if seal else Checkpoint("id", 0, 0, self.origin, 0, 0)
        self.clock = HybridClock(60_000_000)
        self.capture = Capture(start, self.rules, {})
        self._fed, self._flight, self._new = start.offset, None, []
        self._stability = Stability(self.name, "0")
        applied, self.floor = (seal.applied, seal.floor) if seal else ({}, {})
        self.clock.pass_own(seal.timestamp if seal else 0)
        for _ in range(2):
            self._send(Batch(), applied)
            self._receive(blind=bool(self.world.mortal))
            applied[self.origin] = self.capture.checkpoint.seq
        if self._rows:
            self.counts += self.merger.contests.counts
            self._rows.clear()
        self._rows = DiskRows(self.world.directory / self.name)
        selector = Selector(Opener(self.name), self.rules, ALL_SLOTS)
        self.merger = Merger(
            self.origin, self.floor, self.rings, selector, self._rows, self.clock, Server(DATABASES)
        )
        list(self.merger.rebuilding(applied, self.now_us))
        self._new = []

    def step(self):
        """Plan, run or finish a batch. Clients may write between any two."""
        merger = self.merger
        match self._flight:
            case None:
                batch = merger.plan(self.now_us)
                self._feed()
                capture = self.capture
                if batch or capture.has_unsealed_writes or capture.stretches or capture.chunker.own_key_lost:
                    self._flight = batch, self._seal(batch, merger.applied)
            case batch, Seal() as seal:
                self._flight = batch, self._run(batch, seal)
                while merger.fold_ahead():
                    pass
            case batch, Reply() as reply:
                self._receive(blind=self.world.blind and self.world.random.random() < 0.5)
                merger.enter_local(self._new)
                merger.finish(batch, reply)
                self._new, self._flight = [], None
        self.counts["conflicts"] += len(merger.ledger.conflicts)
        self.conflicts += merger.ledger.conflicts
        merger.ledger.conflicts = []

    @property
    def idle(self):
        return self._flight is None

    def report(self):
        merger = self.merger
        if self.idle:
            seq = merger.applied.get(self.origin, 0)
            report = Report(
                self.name,
                "0",
                ALL_SLOTS,
                self.origin,
                seq,
                dict(merger.applied),
                dict(merger.handled),
                "",
                "",
            )
            self.reports[self.name] = self.world.now_us, report
            reports = {(site, "0"): report for site, (_, report) in self.reports.items()}
            merger.advance(self._stability.stable(reports, self.world.names, merger.applied, merger.handled))
            self.floor = merger.restart_floor

    def close(self):
        self.counts += self.merger.contests.counts
        self._rows.clear()
        self.call(0, "PING")

    def _seal(self, batch, seen):
        self._batches += 1
        nonce = hashlib.md5(b"%d" % self._batches).digest()
        verdicts, checkpoint = self.capture.unrecorded_verdicts(), self.capture.checkpoint
        timestamp = self.clock.now(self.now_us)
        return Seal(
            seals.VERSION,
            nonce,
            self.origin,
            timestamp,
            ALL_SLOTS,
            dict(seen),
            batch.advanced,
            verdicts,
            checkpoint,
            dict(self.floor),
            "",
            {},
        )

    def _send(self, batch, seen):
        self._run(batch, self._seal(batch, seen))

    def _run(self, batch, seal):
        runs, _ = batch.script(self.redis.dialect, cluster=False)
        arguments = script.arguments(OWN_KEY, self._nonce, True, seal, runs)
        arguments[2] = self.now_ms  # a flag that only has to be set, so it can carry the virtual time
        reply = self.call(0, "EVALSHA", self.redis.sha, 0, *arguments)
        assert not isinstance(reply, Exception), reply
        self._nonce, self._last_seal = seal.nonce, seal
        self._sealed_events, self._events = self._events, Counter()
        events = msgpack.unpackb(reply, raw=True)
        self.world.log(self, "batch", runs, batch.advanced, "->", events[:-1])
        return Reply.parse(events)

    def _feed(self):
        self.redis.read()
        stream = self.redis.stream
        middle = self.world.random.randint(self._fed, len(stream))
        self.capture.feed(stream[self._fed : middle])
        self.capture.feed(stream[middle:])
        self._fed = len(stream)

    def _receive(self, blind):
        self._feed()
        for stretch in self.capture.stretches:
            if stretch.verdicts is None:
                stretch.verdicts = judge_by_events(stretch.lone_deletes(), self._sealed_events)
                if blind:
                    self.world.unsure = True
                    stretch.verdicts = bytes([Verdict.UNSURE]) * stretch.unjudged
        for frame in self.capture.derive():
            self.world.log_frame(self, frame)
            self._new.append(frame)
        self.capture.release(self.rings.store)
