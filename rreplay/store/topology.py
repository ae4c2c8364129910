"""Finds a site's shards and their masters."""

import ssl
from contextlib import closing
from typing import NamedTuple

from rreplay.config import Address, Config
from rreplay.core.frames import ALL_SLOTS, SlotRanges
from rreplay.core.seals import own_key
from rreplay.errors import UserError
from rreplay.store.connection import Connection, Node


class Master(NamedTuple):
    shard: str  # stays the same through failovers
    node: Node
    slots: SlotRanges
    own_key: bytes


def node_at(address: Address, config: Config) -> Node:
    redis, files, tls = config.redis, config.redis_tls, None
    if redis.tls:
        tls = ssl.create_default_context(cafile=files.ca_file)
        if files.cert_file:
            tls.load_cert_chain(files.cert_file, files.key_file)
    return Node(address, redis.username, redis.password, tls)


async def find_masters(config: Config) -> list[Master]:
    node = node_at(config.redis.addresses[0], config)
    with closing(await Connection.open(node)) as connection:
        info = await connection.info()
    if config.redis.kind != "direct" or info.get("cluster_enabled") == "1":
        raise UserError("only a standalone Redis is supported")
    return [Master("0", node, ALL_SLOTS, own_key(b"main"))]
