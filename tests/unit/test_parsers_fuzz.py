"""Ring files, link messages and the control socket, given damaged and arbitrary bytes."""

import asyncio
import socket
import tempfile
import threading
import tracemalloc
from contextlib import closing, suppress
from pathlib import Path

import msgpack
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from mesh_kit import MB, make_frame

from rreplay.agent.console.client import ask_one
from rreplay.agent.console.control import serve_control
from rreplay.agent.console.control_socket import NAME, VERSION
from rreplay.backlog import Backlog, BacklogReader
from rreplay.config.model import Location
from rreplay.lab import wait_until
from rreplay.link import messages

ORIGIN = "a/0/1"
FRAMES = {seq: make_frame(ORIGIN, seq, 8000) for seq in range(1, 41)}  # three segments


@pytest.fixture(scope="module")
def ring_files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("rings")
    with closing(Backlog(directory, MB)) as backlog:
        for frame in FRAMES.values():
            backlog.append(frame)
    return {path.relative_to(directory): path.read_bytes() for path in sorted(directory.glob("*/*.seg"))}


places = st.integers(0, 200) | st.integers(0, 10**6)  # headers and record heads are few among the bytes
damages = st.tuples(st.integers(0, 2), places, st.none() | st.binary(min_size=1, max_size=40))


@settings(max_examples=100)
@given(st.lists(damages, min_size=1, max_size=3))
def test_a_damaged_ring_opens_gives_no_wrong_frame_and_takes_more(ring_files, damage):
    files = [bytearray(data) for data in ring_files.values()]
    for file, at, garbage in damage:
        at %= len(files[file]) + 1
        if garbage is None:
            del files[file][at:]
        else:
            files[file][at : at + len(garbage)] = garbage
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        for path, data in zip(ring_files, files, strict=True):
            (directory / path).parent.mkdir(exist_ok=True)
            (directory / path).write_bytes(data)
        assert all(frame in (None, FRAMES[seq]) for seq, _, frame in BacklogReader(directory).scan(ORIGIN))
        with closing(Backlog(directory, MB)) as backlog:
            readable = {seq: frame for seq in FRAMES if (frame := backlog.get(ORIGIN, seq))}
            assert readable == {seq: FRAMES[seq] for seq in readable}
            if all(garbage for _, _, garbage in damage):
                assert len(readable) >= len(FRAMES) - 2 * len(damage)
            backlog.append(added := make_frame(ORIGIN, backlog.last(ORIGIN) + 1))
        with closing(Backlog(directory, MB)) as backlog:
            assert backlog.get(ORIGIN, added.seq) == added


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    """A control socket with one command, which gives its request back."""

    async def echo(request):
        yield request

    def serve():
        with suppress(asyncio.CancelledError), closing(loop):
            loop.run_until_complete(serving)

    directory, loop = tmp_path_factory.mktemp("control"), asyncio.new_event_loop()
    serving = loop.create_task(serve_control(directory, {"echo": echo}))
    (thread := threading.Thread(target=serve)).start()
    location = Location(directory, "a", directory)
    wait_until(lambda: ask_one(location, "echo", 1), ignore=(Exception,))
    yield location
    loop.call_soon_threadsafe(serving.cancel)
    thread.join()


plain_data = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.text() | st.binary(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=10,
)


@given(plain_data)
@example([bytes(100)] * 3000)  # takes several reads
def test_a_request_arrives_as_it_was_sent(agent, sent):
    assert ask_one(agent, "echo", sent) == sent


@given(st.binary() | (plain_data | st.tuples(st.just(VERSION), plain_data, plain_data)).map(msgpack.packb))
@example(b"\x81\x90\x00")  # a map whose key is a list
@example(b"\x91" * 5000)
@example(b"\xdd\x7f\xff\xff\xf0")  # two thousand million elements to come
@example(b"\xa1\xff")
def test_the_control_socket_outlives_any_bytes(agent, garbage):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(20)
        connection.connect(str(agent.data_dir / NAME))
        connection.sendall(garbage)
        connection.shutdown(socket.SHUT_WR)
        while connection.recv(65536):
            pass
    assert ask_one(agent, "echo", "still here") == "still here"


def test_lists_that_are_only_announced_take_no_memory(agent):
    tracemalloc.start()
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(20)
            connection.connect(str(agent.data_dir / NAME))
            connection.sendall(b"\xdd\x00\xff\xff\xff" * 5)
            connection.shutdown(socket.SHUT_WR)
            assert connection.recv(1) == b""
        assert tracemalloc.get_traced_memory()[1] < 16 * MB
    finally:
        tracemalloc.stop()


MESSAGES = [
    messages.Hello(1, 1, "a", "1", "instance", 1),
    messages.Heartbeat(1, 2, 3, {ORIGIN: 4}, (5, 6)),
    messages.Gossip([messages.Update(("fact", "a"), 1, "a/1", {"x": [1]}, False)]),
    messages.Open(b"call", ["a/1"], "a", "name", b"request"),
]


@given(st.sampled_from(MESSAGES), st.integers(0, 100), st.binary(max_size=6))
@example(MESSAGES[2], -5, b"\x80")  # a map whose key is a map
@example(MESSAGES[2], -3, b"\x91" * 100_000)
@example(MESSAGES[0], 4, b"\xff")
def test_a_damaged_link_message_is_read_or_refused(message, at, replacement):
    packed = bytearray(messages.encode(message))
    assert messages.decode_message(packed) == message
    at %= len(packed)
    packed[at : at + 1] = replacement
    with suppress(messages.ProtocolError):
        assert isinstance(messages.decode_message(packed), messages.Message)
