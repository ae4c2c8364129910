"""Finds a site's masters: the one server, the one that the Sentinels name, or a Cluster's."""

import functools
import re
import ssl
from collections import deque
from contextlib import closing
from typing import NamedTuple

from rreplay.config import Address, Config
from rreplay.config.model import RedisTls
from rreplay.core.frames import ALL_SLOTS, SlotRanges
from rreplay.core.slots import ranges_of, united, without
from rreplay.errors import UserError
from rreplay.store.connection import Connection, Node, RedisError

_ANSWER_S = 1.0


class _UnknownMaster(UserError):
    """Final only if the other Sentinels say so too: one that was reset or is new knows no master."""


class Master(NamedTuple):
    shard: str  # stays the same through failovers
    node: Node
    slots: SlotRanges
    own_key: bytes


class Layout(NamedTuple):
    """The slots of one master. Only a node's own line names the moving ones."""

    owned: SlotRanges = ALL_SLOTS
    migrating: SlotRanges = ()
    importing: SlotRanges = ()
    epoch: int = 0  # rises when it takes a slot

    @property
    def settled(self) -> SlotRanges:
        return without(self.owned, self.migrating)


class Seat(NamedTuple):
    """A master, before it is known which shard it serves."""

    node: Node
    node_id: str = ""  # outside a Cluster there is none
    layout: Layout = Layout()
    epoch: int = 0
    failing: bool = False


@functools.lru_cache(maxsize=1)
def _tls_context(files: RedisTls, _modified: tuple[int, ...]) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=files.ca_file)
    if files.cert_file:
        context.load_cert_chain(files.cert_file, files.key_file, password="")  # never prompt
    return context


def node_at(address: Address, config: Config) -> Node:
    redis, files, tls = config.redis, config.redis_tls, None
    if redis.tls:
        paths = filter(None, (files.ca_file, files.cert_file, files.key_file))
        try:
            tls = _tls_context(files, tuple(path.stat().st_mtime_ns for path in paths))
        except OSError as error:
            raise UserError(
                f"cannot load the files of [redis_tls]: {error}; give readable, unencrypted PEM files"
            ) from None
    return Node(address, redis.username, redis.password, tls)


@functools.lru_cache(maxsize=1024)
def _layout(slots: str) -> Layout:
    owned = re.findall(r"(?<!\S)(\d+)(?:-(\d+))?(?!\S)", slots)
    return Layout(
        united(tuple((int(first), int(last or first)) for first, last in owned)),
        ranges_of(map(int, re.findall(r"\[(\d+)->-", slots))),
        ranges_of(map(int, re.findall(r"\[(\d+)-<-", slots))),
    )


def _members(text: bytes) -> list[list[str]]:
    """Id, address, flags, master, ping, pong, epoch, link state and slots."""
    return [f"{line} ".split(" ", 8) for line in text.decode(errors="replace").splitlines() if line]


async def own_layout(connection: Connection) -> Layout:
    members = _members(await connection.call("CLUSTER", "NODES"))
    return next(_layout(m[8])._replace(epoch=int(m[6])) for m in members if "myself" in m[2])


def _address(announced: str, asked: Node) -> Address:
    """From `ip:port@bus,hostname`. A certificate names the host where one is announced."""
    endpoint, _, rest = announced.partition("@")
    ip, _, port = endpoint.rpartition(":")
    hostname = [*rest.split(","), ""][1]
    return (hostname if hostname and asked.tls else ip or asked.address[0]), int(port)


class Locator:
    """Keeps one connection, and moves on to another node when that one fails."""

    def __init__(self) -> None:
        self.is_cluster = False
        self._connection: Connection | None = None
        self._addresses: deque[Address] = deque()

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None
        self._addresses.rotate(-1)

    async def seats(self, config: Config) -> list[Seat]:
        self._learn(config.redis.addresses)
        errors: list[Exception] = []
        for _ in range(len(self._addresses)):
            try:
                return await self._ask(config)
            except (OSError, RedisError, _UnknownMaster) as error:
                self.close()
                errors.append(error)
        raise next((error for error in reversed(errors) if not isinstance(error, _UnknownMaster)), errors[-1])

    def _learn(self, addresses: tuple[Address, ...]) -> None:
        known = set(self._addresses)
        self._addresses.extend(address for address in addresses if address not in known)

    async def _ask(self, config: Config) -> list[Seat]:
        if config.redis.kind == "sentinel":
            return [await self._ask_sentinel(config)]
        if self._connection is None:
            self._connection = await Connection.open(node_at(self._addresses[0], config))
            info = await self._connection.info("server", "cluster")
            if "sentinel" in (info.get("redis_mode"), info.get("server_mode")):
                raise UserError(
                    f"{self._connection.node} is a Sentinel; set redis = redis+sentinel://HOST:PORT/MASTER-NAME"
                )
            self.is_cluster = info.get("cluster_enabled") == "1"
        if self.is_cluster:
            return await self._ask_cluster(self._connection, config)
        return [Seat(node_at(config.redis.addresses[0], config))]

    async def _ask_cluster(self, connection: Connection, config: Config) -> list[Seat]:
        seats, addresses = [], []
        members = _members(await connection.call("CLUSTER", "NODES", timeout=_ANSWER_S))
        for node_id, announced, flag_list, _, _, _, epoch, _, slots in members:
            flags = set(flag_list.split(","))
            if flags & {"handshake", "noaddr"}:
                continue
            addresses.append(address := _address(announced, connection.node))
            if "master" in flags:
                node, failing = node_at(address, config), bool(flags & {"fail", "fail?"})
                seats.append(Seat(node, node_id, _layout(slots), int(epoch), failing))
        self._addresses = deque(address for address in self._addresses if address in addresses)
        self._learn(tuple(addresses))
        owners = [seat for seat in seats if seat.layout.owned]
        if 2 * sum(seat.failing for seat in owners) > len(owners):
            self.close()  # this node is probably the one that is cut off
        return seats

    async def _ask_sentinel(self, config: Config) -> Seat:
        redis = config.redis
        if self._connection is None:
            tls = node_at(self._addresses[0], config).tls
            sentinel = Node(self._addresses[0], redis.sentinel_username, redis.sentinel_password, tls)
            self._connection = await Connection.open(sentinel)
        reply = await self._connection.call(
            "SENTINEL", "GET-MASTER-ADDR-BY-NAME", redis.master_name or "", timeout=_ANSWER_S
        )
        if reply is None:
            raise _UnknownMaster(
                f"the Sentinel at {self._connection.node} watches no master named {redis.master_name!r}; "
                "correct the name at the end of `redis`"
            )
        return Seat(node_at((reply[0].decode(), int(reply[1])), config))


async def find_masters(config: Config) -> list[Master]:
    """The masters that own slots now, for a one-off look. Only a running agent knows their shards."""
    with closing(Locator()) as locator:
        seats = await locator.seats(config)
    return [Master("", seat.node, seat.layout.owned, b"") for seat in seats if seat.layout.owned]
