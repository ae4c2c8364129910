"""Frames are a function of the stream's bytes, however those are read and wherever a reader starts."""

import contextlib
import itertools
from unittest import mock

import hiredis
import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rreplay.core.frames import ALL_SLOTS, decompressed, unpack_part
from rreplay.core.seals import VERSION, Checkpoint, Seal, Verdict, encode_seal, own_key
from rreplay.core.sites.routing import KeyRules
from rreplay.core.tailing import stream
from rreplay.core.tailing.capture import Capture
from rreplay.errors import UserError

START = Checkpoint("id", 1000, 0, "a/0/1", 0, 0)
OWN = own_key(b"main")


@pytest.fixture(autouse=True, scope="module")
def small_chunks():
    with mock.patch.object(stream, "CHUNK_BYTES", 150):
        yield


def resp(*commands):
    return b"".join(hiredis.pack_command(tuple(command)) for command in commands)


def opening(number, verdicts=()):
    nonce, recorded = b"%016d" % number, dict(verdicts)
    seal = Seal(VERSION, nonce, "a/0/1", number * 1000, ALL_SLOTS, {}, {}, recorded, START, {}, "me", {})
    return b"hset", OWN, b"seal", encode_seal(seal)


def closing(number):
    return b"hset", OWN, b"end", b"%016d" % number, b"at", b"1", b"notes", msgpack.packb([])


def echo(number, *commands):
    return resp([b"MULTI"], opening(number), *commands, closing(number), [b"EXEC"])


# No client can know the nonce of a real seal, and those start at 1.
IMITATIONS = [resp(opening(0)), resp(closing(0)), echo(0), resp([b"EXEC"]), resp([b"MULTI"]), b"*", b"\r\n*"]
values = st.one_of(
    st.binary(max_size=30),
    st.builds(lambda text, end: text[:end], st.sampled_from(IMITATIONS), st.none() | st.integers(0, 70)),
)
keys = st.sampled_from([b"a", b"b", b"*", b"*4\r\n$4\r\nhset\r\n"])
writes = st.one_of(
    st.tuples(st.sampled_from([b"SET", b"set", b"RPUSH", b"SADD"]), keys, values),
    st.tuples(st.just(b"hset"), keys, st.just(b"seal"), values),
    st.tuples(st.just(b"SET"), keys, values, st.just(b"PXAT"), st.just(b"4000000000000")),
    st.builds(lambda key, count: (b"SREM", key, *[b"member"] * count), keys, st.integers(1, 3)),
)
others = st.one_of(
    st.tuples(st.just(b"SELECT"), st.sampled_from([b"0", b"3"])),
    st.tuples(st.just(b"DEL"), keys),
    st.tuples(st.just(b"LMOVE"), keys, keys, st.just(b"LEFT"), st.just(b"RIGHT")),
    st.just((b"PING",)),
)


def steps_of(commands):
    step = st.tuples(st.sampled_from(["plain", "transaction", "echo"]), st.lists(commands, max_size=5))
    return st.lists(step, max_size=12)


def stream_of(steps):
    data = b""
    for number, (kind, commands) in enumerate([*steps, ("echo", [])], 1):
        if kind == "echo":
            data += echo(number, *commands)
        else:
            data += resp([b"MULTI"], *commands, [b"EXEC"]) if kind == "transaction" else resp(*commands)
    return data


def frames_of(*reads, start=START, clustered=False):
    capture = Capture(start, KeyRules(), {}, clustered)
    for data in reads:
        capture.feed(data)
    for stretch in capture.stretches:
        stretch.verdicts = bytes([Verdict.DELETED]) * stretch.unjudged
    return capture.derive()


def commands_of(frame):
    return [command for part in frame.parts for _, commands in unpack_part(part) for command in commands]


def test_the_verdict_that_another_agent_recorded_replaces_this_ones():
    capture, released = Capture(START, KeyRules(), {}), []
    capture.feed(resp([b"DEL", b"a"]) + echo(1) + resp([b"SET", b"b", b"1"]) + echo(2))
    capture.stretches[0].verdicts = bytes([Verdict.EVICTED])
    assert commands_of(capture.derive()[0]) == [[b"@evicted", b"a"]]
    capture.feed(resp(opening(3, {b"%016d" % 1: bytes([Verdict.DELETED])}), closing(3)))
    capture.derive()
    capture.release(released.append)
    assert [(frame.seq, commands_of(frame)) for frame in released] == [
        (1, [[b"del", b"a"]]),
        (2, [[b"SET", b"b", b"1"]]),
    ]


@given(steps_of(writes | others), st.randoms(), st.booleans())
def test_the_size_of_reads_changes_no_frame(steps, chance, clustered):
    data = stream_of(steps)
    whole = frames_of(data, clustered=clustered)
    for cuts in (range(len(data)), sorted(chance.randrange(len(data)) for _ in range(8))):
        reads = [data[start:end] for start, end in itertools.pairwise([0, *cuts, len(data)])]
        assert frames_of(*reads, clustered=clustered) == whole


@given(steps_of(writes | others))
def test_a_reader_that_starts_after_any_frame_derives_the_rest(steps):
    data = stream_of(steps)
    frames = frames_of(data)
    for done, frame in enumerate(frames, 1):
        start = Checkpoint("id", frame.end_offset, frame.end_db, frame.origin, frame.seq, frame.timestamp)
        assert frames_of(data[frame.end_offset - START.offset :], start=start) == frames[done:]


@given(steps_of(writes))
def test_frames_hold_all_that_clients_wrote_and_no_echo_whatever_values_imitate(steps):
    written = [list(command[1:]) for kind, commands in steps if kind != "echo" for command in commands]
    assert [command[1:] for frame in frames_of(stream_of(steps)) for command in commands_of(frame)] == written


@given(steps_of(writes))
def test_a_transaction_is_never_cut(steps):
    ends = set(itertools.accumulate(frame.count for frame in frames_of(stream_of(steps))))
    before = 0
    for kind, commands in steps:
        if kind == "transaction":
            assert ends.isdisjoint(range(before + 1, before + len(commands)))
        before += len(commands) * (kind != "echo")


def test_only_writes_that_need_no_rewriting_travel_as_redis_streamed_them():
    plain = [(b"SELECT", b"3"), (b"SET", b"a", b"1", b"PXAT", b"9"), (b"INCR", b"b"), (b"SELECT", b"0")]
    conditional = [(b"INCR", b"b"), (b"SET", b"a", b"1", b"XX", b"KEEPTTL")]
    first, second = frames_of(stream_of([("plain", plain), ("echo", []), ("plain", conditional)]))
    assert [(p.is_resp, p.db, p.count, p.names) for p in first.parts] == [(True, 3, 2, (b"INCR", b"SET"))]
    assert not second.parts[0].is_resp
    assert commands_of(second) == [[b"INCR", b"b"], [b"@keep", b"a", b"1"]]


def test_a_long_stretch_is_cut_outside_its_transaction():
    commands = [(b"SET", b"key", b"x" * 100)] * 4
    frames = frames_of(stream_of([("plain", commands), ("transaction", commands), ("plain", commands)]))
    assert [frame.count for frame in frames] == [2, 2, 4, 2, 2]


@pytest.mark.parametrize(
    "garbage",
    [
        b"what\r\n",
        b"+OK\r\n",
        b":0\r\n",
        b"*0\r\n",
        b"*-1\r\n",
        b"*1\r\n:1\r\n",
        resp([b"SELECT", b"x"]),
        resp([b"SET"]),
        resp(opening(1)).replace(b"$4\r\nseal", b"$x\r\nseal"),
        resp(opening(1), (*closing(1)[:-1], b"\xc1")),
    ],
)
def test_what_no_redis_would_stream_is_refused(garbage):
    with pytest.raises(stream.StreamError):
        frames_of(garbage + echo(2))


@pytest.mark.parametrize("replacement", [b"", b"0", b"9", b"*", b"$", b":", b"-", b"\r\n", b"\x00", b"\xff"])
def test_a_stream_damaged_at_any_byte_is_read_or_refused(replacement):
    commands = [(b"SET", b"a", b"1"), (b"SELECT", b"3"), (b"DEL", b"a"), (b"RPUSH", b"b", b"2")]
    data = stream_of([("plain", commands), ("echo", commands), ("transaction", commands)])
    for at in range(len(data)):
        with contextlib.suppress(stream.StreamError, UserError):
            frames = frames_of(data[:at] + replacement + data[at + 1 :])
            # A seal with a damaged origin is another origin's, whose numbers start again.
            for _, of_origin in itertools.groupby(frames, key=lambda frame: frame.origin):
                assert all(frame.seq == seq for seq, frame in enumerate(of_origin, 1))


@pytest.mark.parametrize("last", [(), [(b"SELECT", b"0")]])
@pytest.mark.parametrize("received", [1, 13, 22])
def test_a_stream_that_stops_inside_a_command_leaves_only_whole_ones_in_frames(last, received):
    first, second = (b"SET", b"a", b"1"), (b"SET", b"b", b"2")
    capture = Capture(START, KeyRules(), {})
    capture.feed(echo(1) + resp(first, *last) + resp(second)[:received])
    capture.seal_alone(capture.last_seal, 1)
    capture.feed(resp(second)[received:])
    capture.seal_alone(capture.last_seal, 1)
    parts = [part for frame in capture.derive() for part in frame.parts]
    # A part in RESP goes to a peer's Redis unparsed.
    sent = [decompressed(part) if part.is_resp else resp(*unpack_part(part)[0][1]) for part in parts]
    assert sent == [resp(first), resp(second)]
