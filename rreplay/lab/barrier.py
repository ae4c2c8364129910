"""Prove that what each site has written so far has reached the others."""

import itertools
import secrets
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import redis
from redis.crc import key_slot

from rreplay.lab.cluster import Cluster
from rreplay.lab.servers import Deployment
from rreplay.lab.waiting import wait_until


def pass_barrier(sites: dict[str, Deployment], writers: Sequence[str], deadline: float) -> None:
    """Write keys at each writer, wait until every site has them, and delete them again."""
    clients = {name: deployment.client() for name, deployment in sites.items()}
    token = secrets.token_hex(4)
    tags = _tags(list(sites.values()))
    keys = [(writer, f"barrier:{{{tag}}}:{token}:{n}") for n, writer in enumerate(writers) for tag in tags]
    passing = (redis.ConnectionError, redis.exceptions.ClusterDownError, redis.exceptions.ClusterError)
    try:
        for writer, key in keys:
            write = partial(clients[writer].set, key, 1)
            wait_until(write, deadline - time.monotonic(), f"{writer} to take a write", passing)
        for (writer, key), (reader, client) in itertools.product(keys, clients.items()):
            arrived = partial(_has_arrived, key, clients[writer], client)
            wait_until(
                arrived, deadline - time.monotonic(), f"a write at {writer} to reach {reader}", passing
            )
    finally:
        for writer, key in keys:
            clients[writer].delete(key)
        for client in clients.values():
            client.close()


def _has_arrived(key: str, writer: Any, reader: Any) -> bool:
    if reader.exists(key):
        return True
    if not writer.exists(key):  # another site's flush was concurrent with it
        writer.set(key, 1)
    return False


def _tags(deployments: list[Deployment]) -> list[int]:
    """Hash tags that cover every pair of shards with a slot in common, since each pair has its own order."""
    layouts = [deployment.slot_owners() for deployment in deployments if isinstance(deployment, Cluster)]
    paths = list(zip(*layouts, strict=True))
    uncovered = set(paths)
    tags = []
    for tag in itertools.count():
        if not uncovered:
            break
        if (path := paths[key_slot(b"%d" % tag)]) in uncovered:
            uncovered.remove(path)
            tags.append(tag)
    return tags or [0]
