"""One shard's master, as its lease holder uses it.

The lease is the `end` field of the own key: the nonce of the last batch. Each batch must name it and
replaces it, so whoever runs a batch fences every other agent and every late copy of an older batch.
"""

import asyncio
import secrets
import time
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import msgpack

from rreplay import rdb
from rreplay.core.effects import READS_OTHER_KEYS, names_of
from rreplay.core.frames import Command
from rreplay.core.merging.batch import Batch, Reply
from rreplay.core.merging.ledger import Server
from rreplay.core.seals import NONCE_BYTES, Seal, decode_seal, encode_seal
from rreplay.core.slots import slots_of, spelled
from rreplay.core.tailing.commands import KeySpec
from rreplay.errors import UserError
from rreplay.store import script
from rreplay.store.connection import Connection, RedisError, info_fields, parse_info
from rreplay.store.transaction import run_transaction, suits

LEASE_S = 3.0
ARRANGED_FACT = "arranged"  # the master's epoch in the Cluster when its slots' positions were last agreed
_MOVING = "BUSY slots are moving to another shard"
_RELEASED_S = 1e9  # a holder that lets go sets the time of renewal to 1970


class LeaseLost(Exception):
    pass


class Stored(NamedTuple):
    seal: Seal
    nonce: bytes
    idle_s: float  # since its holder last renewed it

    @property
    def released(self) -> bool:
        return self.idle_s > _RELEASED_S


class Shard:
    def __init__(self, connection: Connection, own_key: bytes, info: dict[str, str]) -> None:
        self.connection, self.own_key = connection, own_key
        self.dialect = rdb.dialect_of(info)
        self.is_cluster = info.get("cluster_enabled") == "1"
        self.nonce = self._sent = b""
        self.disturbed = False  # a batch was refused because slots are moving
        self.homeless = False  # the own key has gone with its slot
        self.renewed_at = time.monotonic()
        self.function_errors: list[tuple[Command, str]] = []
        if self.dialect.version < (7, 0):
            version = ".".join(map(str, self.dialect.version))
            raise UserError(f"Redis at {connection.node} is version {version}; upgrade it to 7.0 or newer")
        self._set_clock(info, self.renewed_at)

    def _set_clock(self, info: dict[str, str], asked_at: float) -> None:
        self._clock_ahead_s = int(info["server_time_usec"]) / 1e6 - asked_at

    def now_ms(self) -> int:
        """On Redis's clock, which deadlines go by, without asking it. This host's may differ, or jump."""
        return int((time.monotonic() + self._clock_ahead_s) * 1000)

    async def info(self, *sections: str) -> dict[str, str]:
        asked_at, info = time.monotonic(), await self.connection.info("server", *sections)
        self._set_clock(info, asked_at)
        return info

    async def read(self) -> Stored | None:
        fields, (seconds, microseconds) = [
            await self.connection.call(*command)
            for command in (("HMGET", self.own_key, "seal", "end", "at"), ("TIME",))
        ]
        seal, nonce, at_ms = fields
        if seal is None or nonce is None:
            return None
        return Stored(decode_seal(seal), nonce, int(seconds) + int(microseconds) / 1e6 - int(at_ms) / 1e3)

    def take(self, stored: Stored | None) -> None:
        """The next batch takes the lease, unless the own key has changed since it was read."""
        self.nonce, self.renewed_at = stored.nonce if stored else b"", time.monotonic()

    async def run(self, seal: Seal, batch: Batch) -> Reply:
        """If Redis refuses the batch, none of it has run."""
        runs, outside = batch.script(self.dialect, self.is_cluster)
        if self.is_cluster:
            runs = [(db, _within_slots(commands)) for db, commands in runs]
        if outside:
            replies = await self.connection.pipeline([tuple(command) for command in outside])
            for command, reply in zip(outside, replies, strict=True):
                if isinstance(reply, RedisError) and reply.code != "ERR":
                    raise reply
                if isinstance(reply, RedisError) and "not found" not in str(reply):
                    self.function_errors.append((command, str(reply)))
        # An agent that was frozen cannot know that nobody took over before the key was flushed.
        began = time.monotonic()
        may_create = began - self.renewed_at < LEASE_S
        arguments = partial(script.arguments, self.own_key, self.nonce, may_create, seal)
        fence = []
        if self.is_cluster and runs:
            fence = [spelled(seal.slots).encode(), seal.facts.get(ARRANGED_FACT, "").encode()]
        result, self._sent = None, seal.nonce
        if not self.is_cluster and suits(runs):
            closing = (b"EVAL", script.SEAL.source, b"0", *arguments([]))
            opening = encode_seal(seal)
            result = await run_transaction(
                self.connection, self.own_key, self.nonce, opening, runs, closing, batch.on_sent
            )
        else:
            asyncio.get_running_loop().call_soon(batch.on_sent)
        code = script.APPLY if batch.writes else script.SEAL
        reply, failures = result or (await self._evaluate(code, arguments(runs) + fence), [])
        self.nonce, self.renewed_at = seal.nonce, began
        return Reply.parse(msgpack.unpackb(reply, raw=True))._replace(failures=failures)

    async def renew(self) -> bool:
        """False if the own key is gone or another agent's."""
        began = time.monotonic()
        if renewed := bool(await self._evaluate(script.RENEW, [self.own_key, self.nonce])):
            self.renewed_at = began
        return renewed

    async def fence(self, stored: Stored) -> Stored:
        """Takes the lease without a seal, so that no agent goes on from what it read before."""
        fenced = stored._replace(nonce=secrets.token_bytes(NONCE_BYTES))
        if not await self._evaluate(script.RENEW, [self.own_key, stored.nonce, b"end", fenced.nonce]):
            raise LeaseLost("another agent has taken this shard")
        self.take(fenced)
        return fenced

    async def release(self) -> None:
        for nonce in {self.nonce, self._sent}:  # a batch may still be in flight
            await self._evaluate(script.RENEW, [self.own_key, nonce, b"at", b"0"])

    async def _evaluate(self, code: script.Script, arguments: list[bytes]) -> Any:
        try:
            try:
                return await self.connection.call("EVALSHA", code.sha, 0, *arguments)
            except RedisError as error:
                if error.code != "NOSCRIPT":
                    raise
            return await self.connection.call("EVAL", code.source, 0, *arguments)
        except RedisError as error:
            if error.code == "FENCED":
                raise LeaseLost(str(error)) from None
            self.homeless = self.homeless or "non local key" in str(error)
            if self.homeless or str(error).startswith(_MOVING):
                self.disturbed = True
                raise RedisError(_MOVING) from None
            raise

    async def mark_start(self) -> tuple[dict[str, str], bool]:
        """INFO at a place in the stream where database 0 is selected, and whether there were users' keys."""
        text, had_own_key = await self._evaluate(script.START, [self.own_key])
        info = parse_info(text)
        return info, sum(key_counts(info).values()) > had_own_key

    async def key_specs(self) -> dict[bytes, KeySpec]:
        return {row[0].lower(): KeySpec(*row[3:6]) for row in await self.connection.call("COMMAND")}

    async def database_count(self) -> int:
        try:
            return (
                1 if self.is_cluster else int((await self.connection.call("CONFIG", "GET", "databases"))[1])
            )
        except (RedisError, IndexError):
            return Server.databases


def _within_slots(commands: Sequence[Command]) -> Sequence[Command]:
    """A command across slots is never tried: on Valkey 9.1 it makes later calls of every script fail too."""
    if READS_OTHER_KEYS.isdisjoint(names_of(commands)):
        return commands
    return [
        [b"@refuse", c[1], b"its keys are in different slots"]
        if c[0] in READS_OTHER_KEYS and len(set(slots_of([c[1], *c[2]]))) > 1
        else c
        for c in commands
    ]


def eviction_policy(info: dict[str, str]) -> str:
    return info["maxmemory_policy"] if int(info["maxmemory"]) else "noeviction"


def key_counts(info: dict[str, str]) -> dict[int, int]:
    databases = {name: value for name, value in info.items() if name[:2] == "db" and name[2:].isdigit()}
    return {int(name[2:]): int(info_fields(value)["keys"]) for name, value in databases.items()}


def replica_offsets(info: dict[str, str]) -> list[int]:
    """What each real, online replica has acknowledged. Agents announce no port."""
    replicas = [
        info_fields(value) for name, value in info.items() if name[:5] == "slave" and name[5:].isdigit()
    ]
    return [int(r["offset"]) for r in replicas if r["state"] == "online" and r["port"] != "0"]
