"""Send commands that were encoded beforehand, so that the sender takes little of the machine."""

import contextlib
import selectors
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from itertools import count, cycle, islice
from random import Random

import hiredis
from redis.crc import key_slot

from benchmarks.workloads import Command, Workload
from rreplay.lab import Server
from rreplay.lab.cluster import shard_of_slot
from rreplay.lab.host import LOOPBACK

pack_command: Callable[[Command], bytes] = hiredis.pack_command

TIMEOUT = 600
_LAST_REPLY = b"end of load\r\n"


@lru_cache(maxsize=5)
def encode(workload: Workload, commands: int, seed: int = 0, shards: int = 1) -> list[bytearray]:
    """The bytes for each shard of a new Cluster, or for one server."""
    encoded = [bytearray() for _ in range(shards)]
    for command in workload(Random(seed), commands):
        encoded[shard_of(command[1], shards) if shards > 1 else 0] += pack_command(command)
    return encoded


def shard_of(key: str, shards: int) -> int:
    return shard_of_slot(key_slot(key.encode()), shards)


def marker(name: str, shard: int, shards: int) -> str:
    return next(key for n in count() if shard_of(key := f"{name}:{n}", shards) == shard)


def send_all(loads: Sequence[tuple[Server, bytes | bytearray, str]]) -> None:
    """Pipeline each load to its server at once, then set its marker key. Returns when all are answered."""
    with ThreadPoolExecutor(len(loads)) as pool:
        list(pool.map(lambda load: _send(*load), loads))


def _send(server: Server, load: bytes | bytearray, marker_key: str) -> None:
    with _pipeline(server) as connection:
        connection.sendall(load)
        connection.sendall(pack_command(("SET", marker_key, 1)))


def send_singly(server: Server, commands: Sequence[bytes], clients: int) -> None:
    """Each client has one command in flight. Every reply is one short line, so one read gets it whole."""
    with contextlib.ExitStack() as stack, selectors.DefaultSelector() as selector:
        unsent = iter(commands)
        for command in islice(unsent, clients):
            connection = stack.enter_context(socket.create_connection((LOOPBACK, server.port), TIMEOUT))
            selector.register(connection, selectors.EVENT_READ, connection)
            connection.sendall(command)
        while selector.get_map():
            if not (answered := selector.select(TIMEOUT)):
                raise TimeoutError("the server does not answer")
            for key, _ in answered:
                if not (reply := key.data.recv(256)).startswith((b"+", b":")):
                    raise RuntimeError(f"the server refused a command: {reply!r}")
                if command := next(unsent, b""):
                    key.data.sendall(command)
                else:
                    selector.unregister(key.data)


@contextlib.contextmanager
def paced(server: Server, workload: Workload, rate: int, seed: int = 0) -> Iterator[None]:
    """Write `rate` commands a second, a batch every millisecond, while the block runs."""
    commands = [pack_command(command) for command in workload(Random(seed), rate * 10)]
    size = rate // 1000
    batches = [b"".join(commands[start : start + size]) for start in range(0, len(commands), size)]
    done = threading.Event()

    def write() -> None:
        with _pipeline(server) as connection:
            started = time.perf_counter()
            for number, batch in enumerate(cycle(batches)):
                if done.is_set():
                    return
                time.sleep(max(0, started + number / 1000 - time.perf_counter()))
                connection.sendall(batch)

    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(write)
        try:
            yield
        finally:
            done.set()
        writer.result()


@contextlib.contextmanager
def _pipeline(server: Server) -> Iterator[socket.socket]:
    with (
        socket.create_connection((LOOPBACK, server.port), TIMEOUT) as connection,
        ThreadPoolExecutor(1) as pool,
    ):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        reader = pool.submit(_drain, connection)
        try:
            yield connection
        finally:
            connection.sendall(pack_command(("ECHO", _LAST_REPLY.strip())))
        reader.result()


def _drain(connection: socket.socket) -> None:
    """No workload's reply has a line that starts with "-" unless it is an error, so none needs parsing."""
    replies, error = b"\n", b""
    while not replies.endswith(_LAST_REPLY):
        if not (received := connection.recv(1 << 18)):
            raise ConnectionError("the server closed the connection under load")
        replies = replies[-len(_LAST_REPLY) :] + received
        if not error and (start := replies.find(b"\n-")) >= 0:
            error = replies[start + 1 :].partition(b"\r")[0] or b"-"
    if error:
        raise RuntimeError(f"the server refused a command: {error!r}")
