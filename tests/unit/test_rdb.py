"""The RDB reader and payload functions, on data that real servers wrote.

RREPLAY_TEST_OTHER_SERVER names a second server binary to copy into, for checks across versions and vendors.
"""

import os
import random
import struct
import tracemalloc
from dataclasses import replace
from pathlib import Path

import msgspec
import pytest

from rreplay import rdb
from rreplay.lab import Lab
from rreplay.rdb import streams
from rreplay.rdb.cursor import encode_number, encode_string

FAR_MS = 4_000_000_000_000
REDIS_7_0 = rdb.dialect_of({"redis_version": "7.0.15"})
REDIS_8_8 = rdb.dialect_of({"redis_version": "8.8.0"})
VALKEY_9 = rdb.dialect_of({"redis_version": "7.2.4", "valkey_version": "9.0.1"})
INTEGERS = [
    sign * ((1 << bits) + step) for bits in (0, 7, 12, 15, 23, 31, 62) for sign in (1, -1) for step in (-1, 0)
]
AWKWARD = [b"", b"\xff\x00\r\n", b"007", b"-0", *(b"%d" % number for number in INTEGERS)]
TELLING_BYTES = b"\x00\x01\x02\x3f\x40\x7f\x80\x81\xc0\xc1\xc2\xc3\xf8\xf9\xfc\xfe\xff"


@pytest.fixture(scope="module")
def servers():
    with Lab() as lab:
        yield lab.redis(), lab.redis(binary=os.environ.get("RREPLAY_TEST_OTHER_SERVER"))


def emptied(server):
    client = server.client()
    client.flushall()
    client.function_flush()
    return client


@pytest.fixture
def source(servers):
    return emptied(servers[0])


@pytest.fixture
def target(servers):
    return emptied(servers[1])


@pytest.fixture
def save(servers):
    def save():
        servers[0].admin.save()
        return (servers[0].directory / "dump.rdb").read_bytes()

    return save


def dialect(client):
    return rdb.dialect_of(client.info("server"))


def run(client, commands):
    pipeline = client.pipeline(transaction=False)
    for command in commands:
        assert len(command) <= 1000
        assert command[0].islower()
        assert all(type(argument) is bytes for argument in command)
        pipeline.execute_command(*command)
    pipeline.execute()


def add_stream(client, key, count, padding=b""):
    pipeline = client.pipeline(transaction=False)
    for number in range(1, count + 1):
        fields = {"a": number, "b": padding} if number % 7 else {"other": number}
        pipeline.xadd(key, fields, id=f"{number}-{(count - number) % 3}")
    pipeline.execute()
    for group in ("first", "second"):
        client.xgroup_create(key, group, 0)
        client.xreadgroup(group, "zoe", {key: ">"}, count=count // 4)
        client.xreadgroup(group, "ann", {key: ">"}, count=count // 4)
    client.xgroup_createconsumer(key, "first", "idle")
    ids = [entry[0] for entry in client.xrange(key)]
    client.xclaim(key, "first", "ann", 0, [ids[1]])
    client.xdel(key, ids[-1], ids[-3])
    return ids


def fill(client, size):
    """Every type. `size` decides the encodings, and whether keys are big."""
    noise = random.Random(size)
    items = [*dict.fromkeys(AWKWARD), *(b"item:%d" % number for number in range(size))]
    client.mset({b"string:" + item: item for item in AWKWARD} | {"12345": 1, "k" * 200: 2})
    client.set("compressed", b"ab" * 50 * size, pxat=FAR_MS)
    client.set("noise", noise.randbytes(100 * size))
    client.pfadd("hll", *items)
    client.rpush("list", *items, *(noise.randbytes(40) for _ in range(size)))
    client.rpush("short list", "a", 1)
    client.sadd("set", *items)
    client.sadd("integers", *INTEGERS, *range(size))
    client.sadd("short integers", 1, -2)
    client.hset("hash", mapping=dict(zip(items, reversed(items), strict=True)))
    client.hset("repetitive", mapping={f"field{number}": "v" * 20 for number in range(4)})
    client.zadd("zset", {item: index / 10 - 1 for index, item in enumerate(items)})
    client.zadd("zset", {"top": "+inf", "bottom": "-inf", "tiny": 5e-324, "huge": 1e300})
    client.pexpireat("zset", FAR_MS + 1)
    ids = add_stream(client, "stream", max(size, 12), b"x" * 100)
    client.xdel("stream", ids[0], ids[2])
    client.xgroup_create("empty stream", "group", "$", mkstream=True)


def value_of(client, key):
    """Read with ordinary commands, so that nothing under test takes part."""
    match client.type(key):
        case b"string":
            return client.get(key)
        case b"list":
            return client.lrange(key, 0, -1)
        case b"set":
            return client.smembers(key)
        case b"zset":
            return client.zrange(key, 0, -1, withscores=True)
        case b"hash":
            return client.hgetall(key)
    info = client.xinfo_stream(key, full=True)
    groups = [
        [
            [group[field] for field in ("name", "last-delivered-id", "entries-read", "consumers")],
            [
                (entry["message_id"], entry["consumer"], entry["times_delivered"])
                for entry in client.xpending_range(key, group["name"], "-", "+", 10**6)
            ],
        ]
        for group in client.xinfo_groups(key)
    ]
    counters = [info[field] for field in ("last-generated-id", "max-deleted-entry-id", "entries-added")]
    return client.xrange(key), counters, groups


def contents(client):
    return {key: (value_of(client, key), client.pexpiretime(key)) for key in client.scan_iter()}


def read(data, step=None):
    reader = rdb.RdbReader()
    step = step or len(data) or 1
    for start in range(0, len(data), step):
        yield from reader.feed(data[start : start + step])
    reader.close()


def copy(data, client):
    """Load an RDB's keys into `client`, and return their digests."""
    digests, target_dialect = {}, dialect(client)
    for event in read(data, 50_000):
        event = msgspec.msgpack.decode(msgspec.msgpack.encode(event), type=rdb.Event)
        deadlines = []
        if isinstance(event, rdb.Keys):
            for key, value, _ in event.strings:
                client.set(key, value)
                digests[key] = rdb.string_digest(value)
            for key, body, _ in event.bodies:
                run(client, rdb.body_commands(key, body, event.rdb_version, target_dialect))
                digests[key] = rdb.body_digest(body, event.rdb_version)
            deadlines = [(key, deadline_ms) for key, _, deadline_ms in event.strings + event.bodies]
        elif isinstance(event, rdb.Piece):
            if event.first:
                running = rdb.Digest(event.type_name)
                client.rpush("staging", "left over")
            run(client, event.commands(b"staging", target_dialect))
            running.add(event.part)
            if event.last:
                client.rename("staging", event.key)
                digests[event.key] = running.digest()
                deadlines = [(event.key, event.deadline_ms)]
        for key, deadline_ms in deadlines:
            if deadline_ms is not None:
                client.pexpireat(key, deadline_ms)
    return digests


def digest_of(client, key):
    return rdb.payload_digest(client.dump(key))


def digests_of(client):
    return {key: digest_of(client, key) for key in client.scan_iter()}


def outcome(data, step=None):
    """Everything read, with batches undone, and the error at the end if any."""
    seen, keys = [], []
    try:
        for event in read(data, step):
            if isinstance(event, rdb.Keys):
                keys += [(event.db, *row) for row in event.strings + event.bodies]
            else:
                seen.append(msgspec.msgpack.encode(event))
    except rdb.RdbError as error:
        seen.append(str(error))
    return sorted(keys, key=repr), seen


def rdb_file(*records, magic=b"REDIS0010"):
    return magic + b"".join(records) + b"\xff" + bytes(8)


def listpack(*items):
    entries = b"".join(bytes([0x80 | len(item)]) + item + bytes([len(item) + 1]) for item in items)
    return encode_string(struct.pack("<IH", len(entries) + 7, len(items)) + entries + b"\xff")


def ziplist(*entries):
    """`entries` are already encoded."""
    data, previous = b"", 0
    for entry in entries:
        tail = 10 + len(data)
        link = bytes([previous]) if previous < 254 else b"\xfe" + struct.pack("<I", previous)
        data, previous = data + link + entry, len(link + entry)
    return encode_string(struct.pack("<IIH", len(data) + 11, tail, len(entries)) + data + b"\xff")


@pytest.mark.parametrize("size", [5, 600, 6000])
def test_every_type_arrives_equal_through_the_reader(source, target, save, size):
    fill(source, size)
    data = save()
    assert copy(data, target) == digests_of(source) == digests_of(target)
    assert contents(target) == contents(source)
    in_pieces = {event.key for event in read(data) if isinstance(event, rdb.Piece)}
    big = {b"compressed", b"noise", b"list", b"set", b"integers", b"hash", b"zset", b"stream"}
    assert in_pieces == (big if size == 6000 else set())
    assert outcome(data) == outcome(data, 997)


@pytest.mark.parametrize("size", [5, 1500])
@pytest.mark.parametrize("rebuilt", [False, True])
def test_a_payload_replaces_what_the_key_held(source, target, size, rebuilt):
    fill(source, size)
    target_dialect = replace(dialect(target), rdb_version=0) if rebuilt else dialect(target)
    for key in source.scan_iter():
        target.set(key, "old", ex=1000)
        payload = source.dump(key)
        commands = rdb.restore_commands(key, payload, target_dialect)
        assert all(command[2 if command[0] == b"xgroup" else 1] == key for command in commands)
        assert not rebuilt or commands[0] == [b"del", key]
        run(target, commands)
        assert (value_of(target, key), target.ttl(key)) == (value_of(source, key), -1)
        assert rdb.payload_type(payload) == source.type(key).decode()
    assert digests_of(target) == digests_of(source)


def test_a_payload_that_the_target_takes_goes_unchanged(source):
    source.hset("key", "field", "value")
    payload = source.dump("key")
    expected = [[b"restore", b"key", b"0", payload, b"REPLACE"]]
    assert rdb.restore_commands(b"key", payload, dialect(source)) == expected


@pytest.mark.parametrize("rdb_version", [12, 15, 80])
def test_a_known_type_from_a_newer_server_is_restamped(target, rdb_version):
    payload = rdb.payload_of(rdb.string_body(b"value"), rdb_version)
    (command,) = rdb.restore_commands(b"key", payload, dialect(target))
    run(target, [command])
    assert target.get("key") == b"value"


def test_a_stream_too_big_to_hold_back_keeps_its_groups(source, target, save, monkeypatch):
    monkeypatch.setattr(streams, "HELD_BYTES", 100_000)
    add_stream(source, "stream", 4000, b"x" * 100)
    assert copy(save(), target) == digests_of(source)
    assert contents(target) == contents(source)


@pytest.mark.parametrize("size", [5, 3000])
def test_elements_come_in_the_servers_order(source, size):
    fill(source, size)
    assert rdb.list_elements(source.dump("list")) == source.lrange("list", 0, -1)
    assert rdb.zset_members(source.dump("zset")) == source.zrange("zset", 0, -1)
    with pytest.raises(rdb.RdbError, match="type set: expected a list"):
        rdb.list_elements(source.dump("set"))


def test_list_elements_at_every_boundary_of_the_length_encodings(source):
    for length in (63, 64, 125, 126, 4095, 4096, *range(16376, 16381), *range(2097144, 2097149)):
        source.delete("list")
        source.rpush("list", b"x" * length, "after")
        assert rdb.list_elements(source.dump("list")) == [b"x" * length, b"after"]


LEGACY_ENTRIES = (
    *(b"\x01a", b"\xf3", b"\x41\x2c" + b"y" * 300, b"\xfe\x80", b"\x01b", b"\xc0\x00\x80"),
    *(b"\x80\x00\x00\x40\x00" + b"z" * 16384, b"\xf0\x00\x00\x80", b"\x01c", b"\xd0\x00\x00\x00\x80"),
    *(b"\x01d", b"\xe0" + struct.pack("<q", 1 << 40)),
)
LEGACY_BODIES = {
    "linked list": b"\x01\x02\x01a\xc0\x05",
    "text scores": b"\x03\x03\x01a\x031.5\x01b\xfe\x01c\xff",
    "zipmap": b"\x09" + encode_string(b"\x02\x01a\x02\x01xy?\x01b\x00\x00\xff"),
    "ziplist list": b"\x0a" + ziplist(*LEGACY_ENTRIES),
    "ziplist zset": b"\x0c" + ziplist(*LEGACY_ENTRIES),
    "ziplist hash": b"\x0d" + ziplist(*LEGACY_ENTRIES),
    "ziplist quicklist": b"\x0e\x02" + ziplist(*LEGACY_ENTRIES) * 2,
    "first stream": b"\x0f\x00\x00\x05\x01\x01\x01g\x05\x01\x00\x00",
}


@pytest.mark.parametrize("name", LEGACY_BODIES)
def test_a_legacy_encoding_means_what_it_means_to_the_server(source, name):
    payload = rdb.payload_of(LEGACY_BODIES[name], 9)
    source.restore("loaded", 0, payload)
    run(source, rdb.restore_commands(b"rebuilt", payload, replace(REDIS_7_0, rdb_version=0)))
    assert rdb.payload_digest(payload) == digest_of(source, "loaded") == digest_of(source, "rebuilt")


FAR = struct.pack("<q", FAR_MS)
EXPIRING_HASHES = [
    (b"\x16\x02\x01a\x01x" + FAR + b"\x01b\x01y" + struct.pack("<q", -1), 80),
    (b"\x16\x02" + encode_number(FAR_MS) + b"\x01a\x01x\x00\x01b\x01y", 12),
    (b"\x17" + listpack(b"a", b"x", b"%d" % FAR_MS, b"b", b"y", b"0"), 12),
    (b"\x18" + FAR + b"\x02\x01\x01a\x01x\x00\x01b\x01y", 12),
    (b"\x19" + FAR + listpack(b"a", b"x", b"%d" % FAR_MS, b"b", b"y", b"0"), 12),
]


@pytest.mark.parametrize(("body", "rdb_version"), EXPIRING_HASHES)
def test_field_deadlines_cross_vendors_and_are_refused_by_old_servers(body, rdb_version):
    payload = rdb.payload_of(body, rdb_version)
    assert rdb.restore_commands(b"k", payload, REDIS_8_8 if rdb_version == 80 else VALKEY_9) == [
        [b"del", b"k"],
        [b"hset", b"k", b"a", b"x", b"b", b"y"],
        [b"hpexpireat", b"k", b"%d" % FAR_MS, b"FIELDS", b"1", b"a"],
    ]
    assert rdb.payload_digest(payload) == rdb.body_digest(*EXPIRING_HASHES[0])
    assert rdb.payload_digest(payload) != rdb.body_digest(b"\x04\x02\x01a\x01x\x01b\x01y", 10)
    with pytest.raises(
        rdb.RdbError, match=r"key b'k', type hash: Redis 7\.0\.15 cannot hold field deadlines"
    ):
        rdb.restore_commands(b"k", payload, REDIS_7_0)


@pytest.mark.parametrize("size", [3, 600, 30_000])
def test_field_deadlines_arrive(source, target, save, size):
    if min(dialect(source).rdb_version, dialect(target).rdb_version) < 12:
        pytest.skip("needs Redis 7.4 or Valkey 9")
    fields = [f"field:{number}" for number in range(size)]
    source.hset("hash", mapping=dict.fromkeys(fields, "value"))
    source.hpexpireat("hash", FAR_MS, *fields[::3])
    source.hpexpireat("hash", FAR_MS + 5, *fields[1::3])
    assert copy(save(), target) == digests_of(source) == digests_of(target)
    assert target.hpexpiretime("hash", *fields) == source.hpexpiretime("hash", *fields)


def test_hashes_with_templates_equal_plain_ones(target):
    target.hset("plain", mapping={"a": "x", "b": "y"})
    values = listpack(b"7", b"x", b"y")
    template = b"\xf2\x07\x02\x01a\x01b"
    data = rdb_file(template, b"\x1e\x01p" + values, b"\x20\x01q\x07\x01x\x01y", magic=b"REDIS0015")
    copy(data, target)
    for key, body in {
        b"r": b"\x1d\x00" + listpack(b"a", b"b") + values,
        b"s": b"\x1f\x01\x02\x01a\x01b\x01x\x01y",
    }.items():
        run(target, rdb.restore_commands(key, rdb.payload_of(body, 15), REDIS_7_0))
    assert [target.hgetall(key) for key in "pqrs"] == [target.hgetall("plain")] * 4


def test_an_array_is_read_and_refused_by_servers_without_arrays():
    body = b"\x1c\x02\x01\x09\x00\x03\x02hi\x09\x01" + struct.pack("<q", -4)
    (keys, _) = read(rdb_file(body[:1] + b"\x01k" + body[1:], magic=b"REDIS0014"))
    assert keys.bodies == [(b"k", body, None)]
    assert rdb.body_commands(b"k", body, 14, REDIS_8_8)[0][0] == b"restore"
    with pytest.raises(rdb.RdbError, match=r"type array: Valkey 9\.0\.1 cannot hold arrays"):
        rdb.body_commands(b"k", body, 14, VALKEY_9)


@pytest.mark.parametrize("repeats", [1, 30_000])
def test_a_module_value_comes_whole_and_module_state_is_named(repeats):
    module_id = encode_number(0x45E25238DF912C00)
    items = (b"\x02\x07\x05\x02hi\x03" + bytes(4) + b"\x04" + bytes(8)) * repeats + b"\x00"
    metadata = b"\xf3\x01meta\x02\x05\x00"
    records = (
        b"\xf7" + module_id + b"\x02\x02" + items,
        b"\xfc" + FAR + metadata + b"\x07\x01k" + module_id + items,
    )
    aux, keys, _ = read(rdb_file(*records, magic=b"REDIS0013"), 4096)
    body = b"\x07" + module_id + items
    assert (aux, keys.bodies) == (rdb.ModuleAux("ReJSON-RL"), [(b"k", body, FAR_MS)])
    assert rdb.payload_type(rdb.payload_of(metadata + body, 13)) == "module"


def test_opcode_243_is_a_slot_import_for_valkey():
    events = list(read(rdb_file(b"\xf3\x03job\x01\x05\x09", magic=b"VALKEY080")))
    assert events == [rdb.SlotImport([(5, 9)]), rdb.End(checked=False)]


@pytest.mark.parametrize("policy", ["allkeys-lru", "allkeys-lfu"])
def test_databases_functions_aux_fields_and_trailing_bytes(lab, policy):
    server = lab.redis("--maxmemory-policy", policy)
    code = b"#!lua name=library\nredis.register_function('one', function() return 1 end)"
    server.client().function_load(code)
    server.client(3).set("three", 3, pxat=FAR_MS)
    server.client(0).set("zero", "0")
    server.admin.save()
    data = (server.directory / "dump.rdb").read_bytes()
    reader = rdb.RdbReader()
    events = list(reader.feed(data + b"*1\r\n"))
    assert rdb.Aux(b"redis-bits", b"64") in events
    assert rdb.Function(code) in events
    assert (events[-1], reader.finished) == (rdb.End(checked=True), True)
    assert outcome(data)[0] == outcome(data, 1)[0] == [(0, b"zero", b"0", None), (3, b"three", b"3", FAR_MS)]


def test_memory_does_not_grow_with_a_collection(source, save):
    source.eval(
        "for i = 1, 150000 do redis.call('hset', KEYS[1], 'field:' .. i, 'value:' .. i) end", 1, "hash"
    )
    data = save()
    tracemalloc.start()
    try:
        fields = sum(len(event.part.fields) for event in read(data, 16384) if isinstance(event, rdb.Piece))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert fields == 150_000
    assert peak < 1_000_000 < len(data) // 3


def test_digests_ignore_encoding_and_order_of_insertion(source, lab):
    limits = ["hash-max-listpack-entries", "zset-max-listpack-entries", "set-max-intset-entries"]
    options = [word for name in [*limits, "hll-sparse-max-bytes"] for word in (f"--{name}", 0)]
    other = lab.redis(*options, "--list-max-listpack-size", 1, "--stream-node-max-entries", 2).client()
    for client, order in ((source, 1), (other, -1)):
        for number in [*range(-20, 20)][::order]:
            client.hset("hash", number, -number)
            client.zadd("zset", {number: number / 3 or "-0"})
            client.sadd("set", number)
            client.pfadd("hll", number)
        client.rpush("list", *AWKWARD)
        add_stream(client, "stream", 12)
    other.pfcount("hll")
    other.xreadgroup("first", "ann", {"stream": 0})
    assert all(source.dump(key) != other.dump(key) for key in source.scan_iter())
    assert digests_of(source) == digests_of(other)


def test_digests_tell_different_values_apart(source):
    stream = "xadd k 1-1 a b;xadd k 1-2 a b;xgroup create k g 0;xreadgroup group g c count 1 streams k >"
    histories = [
        *("set k a", "set k b", "pfadd k a", "pfadd k b", "sadd k a", "sadd k a b", "sadd k ab"),
        *("rpush k a", "rpush k a b", "rpush k b a", "rpush k ab", "rpush k a a", "rpush k 1", "rpush k 01"),
        *("hset k a b", "hset k b a", "hset k a 1 b 2", "hset k a 2 b 1", "hset k a 1"),
        *("zadd k 1 a", "zadd k 1.0000000000000002 a", "zadd k 1 a 2 b", "zadd k 2 a 1 b"),
        *("xadd k 1-1 a b", "xadd k 1-2 a b", "xadd k 1-1 b a", stream),
        *(
            f"{stream};{step}"
            for step in ("xack k g 1-1", "xclaim k g d 0 1-1", "xdel k 1-2", "xsetid k 9-9")
        ),
        *(f"{stream};{step}" for step in ("xgroup setid k g 1-2", "xgroup create k h 0")),
    ]
    digests = set()
    for history in histories:
        source.delete("k")
        run(source, [command.encode().split() for command in history.split(";")])
        digests.add(digest_of(source, "k"))
    assert len(digests) == len(histories)


@pytest.mark.parametrize(
    ("info", "expected"),
    [
        ({"redis_version": "7.2.4"}, ("redis", (7, 2, 4), 11)),
        ({"redis_version": b"8.4.0"}, ("redis", (8, 4, 0), 12)),
        ({"redis_version": "8.10.1"}, ("redis", (8, 10, 1), 15)),
        ({"redis_version": "7.2.4", "valkey_version": "8.1.1"}, ("valkey", (8, 1, 1), 11)),
    ],
)
def test_a_dialect_follows_vendor_and_version(info, expected):
    assert rdb.dialect_of(info) == rdb.Dialect(*expected)


@pytest.mark.parametrize("info", [{}, {"redis_version": "6.2.14"}])
def test_an_old_or_unnamed_server_is_refused(info):
    with pytest.raises(rdb.RdbError, match="not supported"):
        rdb.dialect_of(info)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"<html>not found", "not an RDB"),
        (rdb_file(b"\x63\x03k\n\x1b"), r"key b'k\\n\\x1b', type 99: unknown type"),
        (rdb_file(b"\x19\x01k", magic=b"VALKEY080"), "key b'k', type 25: unknown type"),
        (rdb_file(b"\xf1"), "unknown opcode 241"),
        (rdb_file(b"\x00\x01k\x81" + b"\x7f" * 8), "key b'k', type string: .* over the limit"),
        (rdb_file(b"\x02\x01k\x81" + b"\x7f" * 8), "key b'k', type set: .* elements"),
        (rdb_file(b"\x00\x01k\xc3\x01\x80\x20\x00\x00\x00x"), "key b'k', type string: .* cannot hold"),
        (b"REDIS0010\x04\x01k\x02\x01a", "key b'k', type hash: .*cut short"),
        (b"REDIS0010\xff12345678", "checksum is wrong"),
    ],
)
def test_bad_input_is_named(data, message):
    with pytest.raises(rdb.RdbError, match=message):
        list(read(data))


def test_a_payload_with_a_bad_checksum_is_not_restamped():
    payload = rdb.payload_of(rdb.string_body(b"value"), 12).replace(b"value", b"valve")
    with pytest.raises(rdb.RdbError, match=r"key b'k': .*checksum is wrong"):
        rdb.restore_commands(b"k", payload, REDIS_7_0)


@pytest.fixture(params=["redis-7.0", "redis-8.6", "valkey-9.1"])
def sample(request):
    """A small RDB of every type. It is stored, because no server writes the same bytes twice."""
    return (Path(__file__).parent / "rdb_samples" / f"{request.param}.rdb").read_bytes()


def test_a_file_reads_the_same_byte_by_byte(sample):
    assert outcome(sample, 1) == outcome(sample)
    assert outcome(sample)[1][-1] == msgspec.msgpack.encode(rdb.End(checked=True))


def test_a_file_cut_anywhere_is_refused(sample):
    for size in range(len(sample)):
        with pytest.raises(rdb.RdbError, match="cut short"):
            list(read(sample[:size]))


def edited(data, chance):
    for _ in range(chance.randint(1, 3)):
        position = chance.randint(0, len(data))
        added = bytes(
            chance.choice([chance.randrange(256), chance.choice(TELLING_BYTES)])
            for _ in range(chance.randint(0, 3))
        )
        data = data[:position] + added + data[position + chance.randint(0, 2) :]
    return data


def test_a_damaged_file_is_refused_the_same_however_it_is_fed(sample):
    chance = random.Random(1)
    for _ in range(150):
        data = edited(sample, chance)
        keys, seen = outcome(data)
        assert (keys, seen) == outcome(data, chance.choice([1, 7, 100]))
        assert data.startswith(sample) or isinstance(seen[-1], str)


@pytest.mark.parametrize("kind", [b"\x02", b"\x40\x02", b"\x80\x00\x00\x00\x02", b"\xc0"])
def test_the_kind_of_a_list_node_is_read_as_a_length(kind):
    data = rdb_file(b"\x12\x01k\x01" + kind + listpack(b"a"), b"\x00\x01l\x01v")
    assert outcome(data) == outcome(data, 1)
    assert [key for _, key, _, _ in outcome(data)[0]] == ([] if kind == b"\xc0" else [b"k", b"l"])


def test_damage_late_in_a_big_key_is_refused_the_same_however_it_is_fed():
    data = rdb_file(b"\x02\x01k\x04" + encode_string(bytes(300_000)) * 3 + b"\x90")
    assert outcome(data) == outcome(data, 1000)


def test_a_damaged_payload_raises_nothing_but_a_one_line_error(sample):
    (keys,) = (event for event in read(sample) if isinstance(event, rdb.Keys))
    bodies = [(body, keys.rdb_version) for _, body, _ in keys.bodies]
    bodies += [(rdb.string_body(value), keys.rdb_version) for _, value, _ in keys.strings]
    bodies += EXPIRING_HASHES + [(body, 9) for body in LEGACY_BODIES.values()]

    def rebuild(payload):
        return rdb.restore_commands(b"k", payload, replace(REDIS_7_0, rdb_version=0))

    chance = random.Random(1)
    for body, rdb_version in bodies * 20:
        type_byte = chance.choice([body[0], chance.randint(0, 33)])
        payload = rdb.payload_of(edited(bytes([type_byte]) + body[1:], chance), rdb_version)
        for function in (rdb.payload_type, rdb.payload_digest, rdb.list_elements, rdb.zset_members, rebuild):
            try:
                function(payload)
            except rdb.RdbError as error:
                assert "\n" not in str(error)


def test_a_stream_with_idempotent_producers_arrives(source, target, save):
    if not dialect(source).loads(13):
        pytest.skip("needs Redis 8.6")
    for number in range(3):
        source.execute_command(
            "XADD", "stream", "IDMP", f"producer{number % 2}", number, "*", "field", number
        )
    assert copy(save(), target) == digests_of(source) == digests_of(target)
    assert contents(target) == contents(source)
