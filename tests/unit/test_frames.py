"""Frames come back as they were sent, and other bytes are refused with a FrameError."""

import contextlib
import zlib

import msgpack
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st
from mesh_kit import make_frame
from msgspec.structs import replace

from rreplay.core import frames
from rreplay.core.frames import Frame, FrameError, Part, decode_frame, encode_frame, pack_part, unpack_part

PREFIX = frames.TAG + bytes([frames.VERSION])

numbers = st.integers(0, 2**63 - 1)
origins = st.sampled_from(["a/0/1", "b/3f/2"])
commands = st.builds(lambda key, value: [b"set", key, value], st.binary(), st.binary())
runs = st.lists(st.tuples(st.integers(0, 15), st.lists(commands, max_size=3)), max_size=3)
parts = st.builds(pack_part, runs, st.none() | st.just(("a", "b")), st.booleans())
any_frame = st.builds(
    Frame,
    st.tuples(st.binary(min_size=16, max_size=16)),
    origins,
    numbers,
    numbers,
    st.dictionaries(origins, numbers),
    st.just(frames.ALL_SLOTS),
    st.text(max_size=40),
    numbers,
    numbers,
    st.integers(0, 15),
    st.integers(0, 15),
    st.lists(parts, max_size=2).map(tuple),
)


def checksummed(packed):
    return PREFIX + zlib.crc32(packed).to_bytes(4) + packed


def part_of(value):
    packed = msgpack.packb(value, use_bin_type=False)
    return Part(None, 1, len(packed), memoryview(zstandard.compress(packed)))


@settings(max_examples=200)
@given(any_frame)
def test_a_frame_decodes_to_itself(frame):
    assert decode_frame(encode_frame(frame)) == frame


@settings(max_examples=200)
@given(runs)
def test_commands_unpack_to_themselves(packed):
    assert list(map(tuple, unpack_part(pack_part(packed)))) == packed


def test_every_flipped_bit_and_every_cut_is_refused():
    encoded = encode_frame(make_frame("a/0/1", 1))
    for at in range(len(encoded)):
        flips = [encoded[:at] + bytes([encoded[at] ^ 1 << bit]) + encoded[at + 1 :] for bit in range(8)]
        for damaged in (encoded[:at], *flips):
            with pytest.raises(FrameError):
                decode_frame(damaged)


@settings(max_examples=600)
@given(any_frame, st.integers(0), st.binary(max_size=5))
def test_damage_under_a_right_checksum_is_read_or_refused(frame, at, replacement):
    packed = bytearray(encode_frame(frame)[len(PREFIX) + 4 :])
    packed[at % len(packed) : at % len(packed) + 1] = replacement
    with contextlib.suppress(FrameError):
        decoded = decode_frame(checksummed(bytes(packed)))
        assert decode_frame(encode_frame(decoded)) == decoded
        for part in decoded.parts:
            unpack_part(part)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"path": (bytes(16),) * (frames.MAX_PATH + 1)}, "passed more than"),
        ({"parts": (Part(None, 1, frames.MAX_FRAME_BYTES + 1, memoryview(b"")),)}, "unpacks to more"),
        ({"parts": (Part(None, 1, -1, memoryview(b"")),)}, "unpacks to more"),
    ],
)
def test_a_frame_past_a_limit_is_refused(change, message):
    with pytest.raises(FrameError, match=message):
        decode_frame(encode_frame(replace(make_frame("a/0/1", 1), **change)))


def test_a_part_that_understates_its_size_is_not_decompressed():
    with pytest.raises(FrameError, match="stated size"):
        unpack_part(replace(part_of([[0, [[b"set", b"key", bytes(10**6)]]]]), size=100))


@pytest.mark.parametrize("packed", [b"\x91" * 100_000, b"\xdd\xff\xff\xff\xff", b"\x81\x90\x00", b"\xc1"])
def test_deep_nesting_and_false_lengths_are_refused(packed):
    with pytest.raises(FrameError):
        unpack_part(Part(None, 1, len(packed), memoryview(zstandard.compress(packed))))


def test_deep_nesting_in_a_field_that_is_skipped_is_refused():
    fields = encode_frame(make_frame("a/0/1", 1))[len(PREFIX) + 4 :]
    with pytest.raises(FrameError, match="malformed"):
        decode_frame(checksummed(bytes([fields[0] + 1]) + fields[1:] + b"\x91" * 100_000 + b"\x00"))


def test_a_streamed_body_that_no_redis_would_send_is_refused():
    with pytest.raises(FrameError, match="not RESP"):
        unpack_part(frames.resp_part(0, memoryview(b"%1\r\n*0\r\n+a\r\n"), 1, frozenset()))
