"""The command table, against what the server under test has and streams."""

import shlex

import pytest
from sites_kit import PATIENCE, conflicts, knows, raw, require, run, settled

from rreplay.core.tailing.commands import TABLE
from rreplay.lab import dump, wait_until

# Writes that never appear in the stream under their own name, and a row that they appear as.
STREAMED_AS = {
    name: row
    for row, names in {
        b"set": "setex psetex incrbyfloat increx",
        b"pexpireat": "expire pexpire expireat getex",
        b"del": "migrate",
        b"hset": "hincrbyfloat",
        b"hpexpireat": "hexpire hpexpire hexpireat hgetex",
        b"srem": "spop",
        b"zadd": "geoadd",
        b"zpopmin": "bzpopmin bzpopmax zmpop bzmpop",
        b"lpop": "blpop brpop lmpop blmpop",
        b"lmove": "blmove brpoplpush",
        b"lmovem": "blmovem",
        b"xclaim": "xreadgroup xautoclaim",
    }.items()
    for name in names.encode().split()
}
FAR_S = 4_000_000_000
LIBRARY = "\"#!lua name=l\nredis.register_function('f', function() end)\""

# Each line runs on its own keys, which are the words that start with %.
EXAMPLES = """
SET %a 1; SET %a 2 XX GET; SET %b 1 NX EX 900; SET %b 2 KEEPTTL; SET %c 1 GET EXAT {s}; set %d 1 nx pxat {ms}
SET %a PXAT; SET %b KEEPTTL PX 900000; SET %c 1; SET %c 2 PXAT 1
SETEX %a 900 1; PSETEX %b 900000 1; SETNX %c 1; GETSET %a 2; MSET %d 1 %e 2; MSETNX %f 1 %g 2
MSET %a 1 %b 1 %c 1 %d 1; GETDEL %a; GETEX %b EX 900; GETEX %c EXAT {s}; GETEX %c PERSIST; GETEX %d PXAT 1
INCR %a; DECR %b; INCRBY %c 9007199254740993; DECRBY %d -4; SET %e 1 EX 900; INCRBYFLOAT %e 0.1
APPEND %a x; SETRANGE %a 4 y; SETBIT %b 9 1; BITFIELD %c SET u8 0 255 OVERFLOW SAT INCRBY u8 0 9 GET u4 0
MSET %a ab %b c; BITOP XOR %c %a %b; BITOP NOT %d %a; SET %e 1; BITOP OR %e %none
MSET %a 1 %b 1 %c 1 %d 1 %e 1; DEL %a; DEL %b %none; UNLINK %c %d; EXPIRE %e 0
MSET %a 1 %b 1 %c 1; EXPIRE %a 900 NX; PEXPIRE %a 990000 GT; EXPIREAT %b {s}; PEXPIREAT %c {ms}; PERSIST %c
SET %a 1 EX 900; RENAME %a %b; RENAMENX %b %c; COPY %c %d; COPY %c %d REPLACE; COPY %c %e DB 3; MOVE %c 4
RESTORE %a 0 {dump}; RESTORE %b 900000 {dump}; RESTORE %a {ms} {dump} REPLACE ABSTTL IDLETIME 5
RESTORE-ASKING %a 900000 {dump}; SET %b 1; RESTORE %b 1 {dump} REPLACE ABSTTL
MSET %a 1 %b 1 %c 1; MIGRATE 127.0.0.1 {port} %a 0 9000; MIGRATE 127.0.0.1 {port} "" 0 9000 KEYS %b %c
HSET %a f 1 g 2; HMSET %a h 3; HSETNX %a i 4; HINCRBY %a f 2; HINCRBYFLOAT %a g 0.5; HDEL %a h none
SADD %a 1 2 3 4 5 6; SREM %a 1; SPOP %a; SPOP %a 2; SADD %b 1 2; SMOVE %b %c 1; SPOP %b 9
SADD %a 1 2; SADD %b 2 3; SUNIONSTORE %c %a %b; SINTERSTORE %d %a %b; SDIFFSTORE %a %a %b
ZADD %a 1 p 2 q; ZADD %a NX 5 p 3 r; ZADD %a GT CH 0 p 9 q; ZADD %a XX INCR 2 p; ZADD %a -inf s
ZINCRBY %a 2 p; ZINCRBY %a 0.1 p; ZADD %a NX 1 q; ZADD %a LT 0 q; ZADD %a 1 r; ZREM %a r
ZADD %a 1 p 2 q 3 r 4 s 5 t 6 u 7 v; ZPOPMIN %a; ZPOPMAX %a 2; BZPOPMIN %none %a 1; BZPOPMAX %a 1
ZADD %a 1 p 2 q 3 r 4 s; ZMPOP 2 %none %a MAX COUNT 2; BZMPOP 1 1 %a MIN
ZADD %a 0 p 0 q 0 r 1 s; ZREMRANGEBYSCORE %a (0 +inf; ZREMRANGEBYLEX %a [p [p; ZREMRANGEBYRANK %a -1 -1
ZADD %a 1 p 2 q; ZADD %b 5 p; ZUNIONSTORE %c 2 %a %b WEIGHTS 2 3; ZINTERSTORE %d 2 %a %b AGGREGATE MAX
ZADD %a 1 p 2 q; ZADD %b 5 p; ZDIFFSTORE %c 2 %a %b; ZRANGESTORE %d %a 9 0 BYSCORE REV LIMIT 0 1
GEOADD %a 13.3 38.1 p 15 37.5 q; GEOADD %a NX CH 1 1 r; GEOSEARCHSTORE %b %a FROMMEMBER p BYRADIUS 900 km
GEOADD %a 13.3 38.1 STORE; GEORADIUS %a 13 38 900 km STORE %b; GEORADIUSBYMEMBER %a STORE 9 km STOREDIST %c
RPUSH %a 1 2; LPUSH %a 0; LPUSHX %a 9; RPUSHX %a 2; LINSERT %a AFTER 1 5; LSET %a 0 8; LREM %a -1 2
RPUSH %a 1 2 3 4 5 6 7 8 9; LPOP %a; RPOP %a 2; BLPOP %none %a 1; BRPOP %a 1; LTRIM %a 1 -1
RPUSH %a 1 2 3 4 5; LMPOP 2 %none %a RIGHT COUNT 2; BLMPOP 1 1 %a LEFT
RPUSH %a 1 2 3 4 5; LMOVE %a %b left right; RPOPLPUSH %a %b; BLMOVE %a %a RIGHT LEFT 1; BRPOPLPUSH %a %b 1
RPUSH %a 2 1; SORT %a LIMIT 0 5 DESC STORE %b; MSET %w1 x %w2 y; SORT %a GET %w* STORE %c
PFADD %a 1 2; PFADD %b; PFADD %c 3; PFCOUNT %a; PFMERGE %b %a %c; PFMERGE %a %a %c; PFDEBUG TODENSE %c
XADD %a 1-* f 1; XADD %a * f 2; XADD %a NOMKSTREAM MAXLEN 2 * f 3; XADD %a MINID ~ 1 LIMIT 5 * f 4
XADD %a 1 f 1; XADD %a 2 f 2; XADD %a 3 f 3; XDEL %a 2; XTRIM %a MINID 2; XSETID %a 9 ENTRIESADDED 7
XADD %a 1 f 1; XTRIM %a MAXLEN ~ 0 LIMIT 100; XADD %b MAXLEN 0 1 f 1
XADD %a 1 f 1; XGROUP CREATE %a g $; XGROUP CREATE %a h 0; XGROUP SETID %a g 0; XGROUP DESTROY %a h
XGROUP CREATE %a g $ MKSTREAM; XGROUP CREATECONSUMER %a g c; XGROUP DELCONSUMER %a g c
XADD %a 1 f 1; XADD %a 2 f 2; XGROUP CREATE %a g 0; XREADGROUP GROUP g c STREAMS %a >; XACK %a g 1
XADD %a 1 f 1; XGROUP CREATE %a g 0; XREADGROUP GROUP g c NOACK STREAMS %a >
XADD %a 1 f 1; XGROUP CREATE %a g 0; XCLAIM %a g c 0 1 FORCE; XAUTOCLAIM %a g d 0 0
XADD %a 1 f 1; XGROUP CREATE %a g 0; XREADGROUP GROUP g c STREAMS %a >; XDEL %a 1; XAUTOCLAIM %a g d 0 0
SET %a 1; DELEX %a IFEQ 1; SET %b 1; SET %b 2 IFNE KEEPTTL; SET %b 3 IFEQ 2 PXAT {ms}
SET %a 1; DELIFEQ %a 1; SET %b KEEPTTL EX 900; SET %b 2 IFEQ KEEPTTL
MSETEX 2 %a 1 %b 2 NX EX 900; MSETEX 1 %a 3 KEEPTTL; MSETEX 1 %c 1 EXAT {s}; MSETEX 1 %d 1 PXAT {ms}
HSETEX %a FNX FIELDS 2 f 1 g 2; HSETEX %a FXX KEEPTTL FIELDS 1 f 3; HGETDEL %a FIELDS 2 g none
XADD %a 1 f 1; XADD %a 2 f 2; XDELEX %a IDS 1 1; XDELEX %a KEEPREF IDS 1 2; XADD %a KEEPREF MAXLEN 0 3 f 3
"""

# Not every server has these, and no older command does the same.
FIELD_DEADLINES = """
HSET %a f 1 g 2 h 3; HEXPIRE %a 900 FIELDS 1 f; HPEXPIRE %a 990000 NX FIELDS 2 f g; HPEXPIRE %a 0 FIELDS 1 h
HSET %a f 1 g 2; HEXPIREAT %a {s} FIELDS 1 f; HPEXPIREAT %a {ms} NX FIELDS 1 g; HPERSIST %a FIELDS 2 f none
HSETEX %a EX 900 FIELDS 2 f 1 FIELDS 2; HSETEX %a EXAT {s} FIELDS 1 g 1; HSETEX %a PXAT 1 FIELDS 1 f 1
HSETEX %a PXAT {ms} FIELDS 3 f 1 g 1 h 1; HINCRBYFLOAT %a f 0.5; HINCRBY %a g 1; HSET %a h 2
HSET %a f 1 g 2; HGETEX %a EX 900 FIELDS 3 f g none; HGETEX %a PERSIST FIELDS 1 f
"""
NEWER = """
XADD %a 1 f 1; XGROUP CREATE %a g 0; XREADGROUP GROUP g c STREAMS %a >; XDELEX %a DELREF IDS 1 1
XADD %a 1 f 1; XADD %a 2 f 2; XGROUP CREATE %a g 0; XCLAIM %a g c 0 1 FORCE; XACKDEL %a g IDS 2 1 2
XADD %a IDMP p i * f 1; XADD %a IDMPAUTO p * f 2; XCFGSET %a IDMP-DURATION 50
XADD %a 1 f 1; XIDMPRECORD %a p i 1-0
"""


def write_commands(server):
    with server.client(single_connection_client=True) as client:
        client.response_callbacks.clear()
        rows = [row for top in client.execute_command("COMMAND") for row in (top, *top[9])]
    return {row[0].lower() for row in rows if b"write" in row[2]}


def run_examples(site, examples, port=0):
    """Runs the lines whose commands the server has, and returns those commands."""
    client, ran = raw(site), set()
    payload = client.execute_command(
        "EVAL", "redis.call('rpush', KEYS[1], 'x') return redis.call('dump', KEYS[1])", 1, "dumped"
    )
    for number, line in enumerate(examples.strip().splitlines()):
        line = line.replace("%", f"{number}:").format(s=FAR_S, ms=FAR_S * 1000 + 1, port=port, dump="{dump}")
        commands = [shlex.split(command) for command in line.split(";")]
        if all(knows(site, command[0]) for command in commands):
            for command in commands:
                client.execute_command(*(payload if word == "{dump}" else word for word in command))
                ran.add(command[0].lower().encode())
    return ran


def test_every_write_of_the_server_has_a_row(lab):
    names = {name.partition(b"|")[0] for name in write_commands(lab.redis())}
    assert len(names) > 90
    assert names - TABLE.keys() - STREAMED_AS.keys() == set()
    assert set(STREAMED_AS.values()) <= TABLE.keys()


def test_the_server_streams_only_commands_that_have_a_row(lab):
    [site] = lab.sites("a", start=False)
    replica = lab.redis("--replicaof", "127.0.0.1", site.redis.port)
    replica.wait_following(site.redis)
    replica.admin.config_resetstat()
    ran = run_examples(site, EXAMPLES + FIELD_DEADLINES[1:] + NEWER[1:], lab.redis().port)
    run(site, f"FUNCTION LOAD {LIBRARY}; FUNCTION DELETE l; PUBLISH c m; SWAPDB 0 1; FLUSHDB; FLUSHALL")
    ran |= {b"function", b"swapdb", b"flushdb", b"flushall"}

    names = {name.partition(b"|")[0] for name in write_commands(site.redis)}
    untried = {name for name in names - ran if not name.startswith((b"v", b"ar"))}
    assert untried <= {b"cluster", b"trimslots", b"sflush"}, "add an example"
    stats = replica.admin.info("commandstats")
    streamed = {name.removeprefix("cmdstat_").partition("|")[0].encode() for name in stats}
    assert b"flushall" in streamed
    assert streamed - TABLE.keys() <= {b"select", b"multi", b"exec", b"config", b"info", b"client"}


@pytest.mark.parametrize("origin", ["a", "b"])
@pytest.mark.parametrize("examples", [EXAMPLES, FIELD_DEADLINES], ids=["common", "field deadlines"])
def test_every_write_has_the_same_effect_at_the_peer(lab, new_pair, examples, origin):
    group = new_pair()
    if examples is FIELD_DEADLINES:
        require("HPEXPIRE", *group)
    run_examples(group[origin], examples, lab.redis().port)
    written = dump(group[origin])
    settled(group)
    assert group.wait_equal(PATIENCE) == written
    assert [(record["key"], record.get("error")) for record in conflicts(*group)] == []


def test_newer_stream_commands_run_at_the_peer_or_are_refused_by_name(new_pair):
    a, b = group = new_pair()
    require("XACKDEL", a)
    run_examples(a, NEWER)
    written = dump(a)
    settled(group)
    assert group.wait_equal(PATIENCE) == written
    errors = " ".join(record["error"].lower() for record in conflicts(b))
    for name in ("xdelex", "xackdel"):
        assert (name in errors) != knows(b, name)


def test_a_field_deadline_that_the_peer_cannot_hold_is_refused_by_name(new_pair):
    a, b = group = new_pair()
    require("HSETEX", a)
    if knows(b, "HPEXPIREAT"):
        pytest.skip("needs an older server in RREPLAY_TEST_PEER_SERVER")
    run(a, "HSETEX h EX 900 FIELDS 1 f 1; SET other 1")
    record, *_ = wait_until(lambda: conflicts(b))
    assert "hpexpireat" in record["error"]
    group.barrier()
    assert (b.client().get("other"), b.client().hget("h", "f")) == (b"1", b"1")
    assert a.client().execute_command("HTTL", "h", "FIELDS", 1, "f")[0] > 0


def test_a_modules_commands_replicate_and_converge(new_pair):
    a, b = group = new_pair()
    require("VADD", a, b)
    run(a, "VADD v VALUES 2 1 0 p; VADD v VALUES 2 0 1 gone; VREM v gone; VSETATTR v p {}")
    group.barrier()
    group.cut(a, b)
    run(a, "VADD v VALUES 2 0 1 q")
    run(b, "VADD v VALUES 2 1 1 r")
    group.heal()

    def members(site):
        return sorted(raw(site).execute_command("VRANDMEMBER", "v", 9))

    wait_until(lambda: members(a) == members(b) == [b"p", b"q", b"r"], PATIENCE, "both sites' vectors")
    assert raw(b).execute_command("VGETATTR", "v", "p") == b"{}"
