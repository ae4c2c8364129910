"""Random writes of every kind over a few keys, for the simulator and for real agents."""

from rreplay.rdb import payload_of

# {k} is any key and {K} one of the command's own type, {v} a value, {f} a field or member, {n} a small
# number, {i} an index, {t} a deadline soon, {T} one far away, and {x} a stream id near the present, {p} a
# payload of the command's own type, {l} a library's name and {c} its code.
TEMPLATES = {
    "string": """
        SET {K} {v} | SET {K} {n} | SET {K} {v} NX | SET {K} {v} XX GET | SET {K} {n} KEEPTTL
        | SETNX {K} {v} | SET {K} {n} PXAT {t} | SET {K} {v} PXAT {T} | GETSET {K} {v} | GETDEL {K}
        | GETEX {K} PERSIST | GETEX {K} PXAT {t} | MSET {K} {v} {K} {n} | MSETNX {K} {v} {K} {v} | INCR {K}
        | DECR {K} | INCRBY {K} {n} | DECRBY {K} {n} | INCRBYFLOAT {K} 0.5 | APPEND {K} {n}
        | SETRANGE {K} {n} {v} | SETBIT {K} {n} 1 | SETBIT {K} {n} 0 | BITFIELD {K} INCRBY u4 {n} 3
        | BITOP XOR {K} {K} {K}
    """,
    "sketch": "PFADD {K} {v} | PFADD {K} {f} {v} | PFMERGE {K} {K} | PFCOUNT {K}",
    "hash": """
        HSET {K} {f} {v} | HSET {K} {f} {n} {f} {n} | HMSET {K} {f} {v} | HSETNX {K} {f} {v} | HDEL {K} {f}
        | HDEL {K} {f} {f} | HINCRBY {K} {f} {n} | HINCRBYFLOAT {K} {f} 0.25
    """,
    "set": """
        SADD {K} {f} | SADD {K} {f} {f} | SREM {K} {f} | SMOVE {K} {K} {f} | SUNIONSTORE {K} {K} {K}
        | SINTERSTORE {K} {K} {K} | SDIFFSTORE {K} {K} {K}
    """,
    "zset": """
        ZADD {K} {n} {f} | ZADD {K} {n} {f} {n} {f} | ZADD {K} GT {n} {f} | ZADD {K} NX {n} {f} {n} {f}
        | ZADD {K} XX CH {n} {f} | ZADD {K} INCR {n} {f} | ZINCRBY {K} {n} {f} | ZINCRBY {K} 0.1 {f}
        | ZREM {K} {f} | ZPOPMIN {K} | ZPOPMAX {K} 2 | ZMPOP 1 {K} MIN | ZREMRANGEBYRANK {K} 0 0
        | ZREMRANGEBYSCORE {K} 0 {n} | ZREMRANGEBYLEX {K} - [a | ZUNIONSTORE {K} 2 {K} {K}
        | ZINTERSTORE {K} 2 {K} {K} | ZDIFFSTORE {K} 2 {K} {K} | ZRANGESTORE {K} {K} 0 1
        | GEOADD {K} {n} {n} {f} | GEOSEARCHSTORE {K} {K} FROMLONLAT 1 1 BYRADIUS 900 km
        | GEORADIUS {K} 1 1 900 km STORE {K}
    """,
    "list": """
        RPUSH {K} {v} | RPUSH {K} {v} {f} | LPUSH {K} {v} | LPUSH {K} {f} {v} | LPUSHX {K} {v}
        | RPUSHX {K} {v} | LPOP {K} | RPOP {K} | LPOP {K} 2 | LMPOP 1 {K} RIGHT COUNT 2
        | LMOVE {K} {K} LEFT RIGHT | RPOPLPUSH {K} {K} | LTRIM {K} 1 -1 | LTRIM {K} 0 {n} | LREM {K} 1 {f}
        | LSET {K} {i} {v} | LINSERT {K} BEFORE {f} {v} | SORT {K} ALPHA STORE {K}
        | SORT {K} BY nosort GET # STORE {K}
    """,
    "stream": """
        XADD {K} {x}-* {f} {v} | XADD {K} {x}-* {f} {v} | XADD {K} MAXLEN 3 {x}-* {f} {v}
        | XADD {K} MAXLEN ~ 2 LIMIT 5 {x}-* {f} {v} | XTRIM {K} MAXLEN {n} | XTRIM {K} MINID {x}
        | XDEL {K} {x}-0 | XGROUP CREATE {K} {f} 0 MKSTREAM | XGROUP CREATE {K} {f} $
        | XGROUP DESTROY {K} {f} | XGROUP SETID {K} {f} 0 | XGROUP CREATECONSUMER {K} {f} {f}
        | XGROUP DELCONSUMER {K} {f} {f} | XREADGROUP GROUP {f} {f} COUNT 2 STREAMS {K} >
        | XREADGROUP GROUP {f} {f} NOACK STREAMS {K} > | XACK {K} {f} {x}-0 | XAUTOCLAIM {K} {f} {f} 0 0
        | XSETID {K} {x}-9 | XCLAIM {K} {f} {f} 0 {x}-0 {x}-1 | XCLAIM {K} {f} {f} 0 {x}-0 FORCE JUSTID
    """,
}
ANY_TYPE = """
    DEL {K} | UNLINK {K} | DEL {K} {k} | PEXPIREAT {K} {t} | PEXPIREAT {K} {T} | PEXPIREAT {K} {T} NX
    | PERSIST {K} | RENAME {K} {K} | RENAMENX {K} {k} | COPY {K} {K} REPLACE | COPY {K} {K} DB {d}
    | MOVE {K} {d} | RESTORE {K} 0 {p} | RESTORE {K} 0 {p} REPLACE | RESTORE {K} {t} {p} REPLACE ABSTTL
"""
SWEEPS = "FLUSHDB | SWAPDB 0 1"
FUNCTIONS = "FUNCTION LOAD {c} | FUNCTION LOAD REPLACE {c} | FUNCTION DELETE {l}"
# In the plain encodings, which every server loads: a type, and then strings after their lengths.
_BODIES = {
    "string": b"\0\x017",
    "sketch": b"\0\x12HYLL\1\0\0\0\0\0\0\0\0\0\0\x80\x7f\xff",
    "list": b"\1\2\1a\1r",
    "set": b"\2\2\1a\1r",
    "zset": b"\3\2\1a\x011\1r\x012",
    "hash": b"\4\2\1a\x011\1r\1v",
    "stream": b"\x0f\0\0\0\0\0",
}


class RandomCommands:
    def __init__(self, random, families=tuple(TEMPLATES), keys_per_family=2, more=""):
        self._random, self._families, self._more = random, families, more
        self._keys = {family: [f"{family}{n}" for n in range(keys_per_family)] for family in families}
        self.keys = [key for keys in self._keys.values() for key in keys]
        self._serial = 0

    def next(self, now_ms, soon_ms):
        """A database and a command."""
        choose, family = self._random, self._random.choice(self._families)
        roll = choose.random()
        templates = SWEEPS if roll < 0.004 else ANY_TYPE if roll < 0.2 else TEMPLATES[family]
        templates = self._more if self._more and roll > 0.9 else templates
        self._serial += 1
        makers = {
            "{k}": lambda: choose.choice(self.keys),
            "{K}": lambda: choose.choice(self.keys if choose.random() < 0.03 else self._keys[family]),
            "{v}": lambda: f"v{self._serial}",
            "{f}": lambda: choose.choice("abc"),
            "{n}": lambda: choose.randrange(1, 9),
            "{i}": lambda: choose.randrange(-1, 2),
            "{d}": lambda: choose.randrange(2),
            "{t}": lambda: now_ms + choose.randrange(1, soon_ms),
            "{T}": lambda: now_ms + 10**9,
            "{x}": lambda: now_ms // soon_ms,
            "{l}": lambda: f"library_{choose.choice('ab')}",
            "{c}": lambda: self._library(choose.choice("ab")),
        }
        words = choose.choice(templates.split("|")).split()
        command = [f"{makers[word[:3]]()}{word[3:]}" if word[:3] in makers else word for word in words]
        command = [payload_of(_BODIES[family], 9) if word == "{p}" else word for word in command]
        return int(choose.random() < 0.1), command

    def _library(self, name):
        function = f"redis.register_function('{name}', function() return {self._serial} end)"
        return f"#!lua name=library_{name}\n{function}"
