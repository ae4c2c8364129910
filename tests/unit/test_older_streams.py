"""Newer servers' streams load whole on any server, for entries too wide for a script to add."""

import pytest

from rreplay.rdb.older import older_stream

DUMPS = {
    "Redis 8.6": (
        "1a011000000000000000010000000000000001c3262b102b00000011000201000101018161020001400a400c00042005"
        "4007201606620202010601ff02010201010000020101670101010100000000000000010000000000000001e6abaae0a2"
        "010000010203616e6ee6abaae0a2010000e6abaae0a2010000010000000000000001000000000000000103626f62e7ab"
        "aae0a2010000ffffffffffffffff00406440640000000d00dd43b2d3d3deef51"
    ),
    "Valkey 9.1": (
        "15011000000000000000010000000000000001c3262b102b00000011000201000101018161020001400a400c00042005"
        "4007201606620202010601ff0201020101000002010167010101010000000000000001000000000000000135acaae0a2"
        "010000010203616e6e35acaae0a201000035acaae0a2010000010000000000000001000000000000000103626f6235ac"
        "aae0a2010000ffffffffffffffff00500019c13e467afaf09a"
    ),
}


@pytest.mark.parametrize("server", DUMPS)
def test_a_newer_stream_keeps_its_entries_groups_and_pending_ids(lab, server):
    client = lab.redis().client()
    client.restore("s", 0, older_stream(bytes.fromhex(DUMPS[server])))
    assert client.xrange("s") == [(b"1-1", {b"a": b"1"}), (b"1-2", {b"b": b"2"})]
    assert [(c["name"], c["pending"]) for c in client.xinfo_consumers("s", "g")] == [(b"ann", 1), (b"bob", 0)]
    assert client.xinfo_groups("s")[0]["last-delivered-id"] == b"1-1"
