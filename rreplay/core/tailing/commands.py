"""The command table: every write that Redis and Valkey stream, and its normal form in a frame.

A row turns one command of the stream into commands of `effects.EFFECTS`. Conditions are dropped
wherever being in the stream proves that they held.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from rreplay.core.effects import NO_KEY, OWN_PREFIX
from rreplay.core.frames import Command

Rewrite = Callable[[Command], Iterable[Command]]

OWN_FUNCTION = b"fUNCTIOn"
"""FUNCTION cannot run inside a script, so the agent's own calls are told apart by this spelling."""

UNJUDGED = b"@unjudged"
"""A lone DEL or an HDEL, which may be a client's, an expiry or an eviction. Never leaves the origin."""

IN_DATABASE = b"@in"
"""`@in db command` writes to another database than the selected one. Never leaves the origin."""

PAIR = b"@pair"
"""Stands for a number that ties the two halves of a move together."""


class KeySpec(NamedTuple):
    """Where a command has its keys, as COMMAND reports it."""

    first: int
    last: int
    step: int


def _named(name: bytes) -> Rewrite:
    return lambda c: ([name, *c[1:]],)


def _wrapped(name: bytes) -> Rewrite:
    return lambda c: ([name, c[1], c],)


def _nothing(_: Command) -> Iterable[Command]:
    return ()


def _options(arguments: Iterable[bytes]) -> list[bytes]:
    return [argument.upper() for argument in arguments]


def _assign(key: bytes, value: bytes, options: list[bytes]) -> Command:
    words = iter(options)
    for word in map(bytes.upper, words):
        if word == b"KEEPTTL":
            return [b"@keep", key, value]
        if word == b"PXAT":
            return [b"set", key, value, b"PXAT", next(words)]
        if word == b"EXAT":  # MSETEX keeps it
            return [b"set", key, value, b"PXAT", next(words) + b"000"]
        if word.startswith(b"IF"):
            next(words)
    return [b"set", key, value]


def _set(c: Command) -> Iterable[Command]:
    return (_assign(c[1], c[2], c[3:]),)


def _mset(c: Command) -> Iterable[Command]:
    return [[b"set", key, value] for key, value in zip(c[1::2], c[2::2], strict=True)]


def _msetex(c: Command) -> Iterable[Command]:
    end = 2 + 2 * int(c[1])
    return [_assign(c[i], c[i + 1], c[end:]) for i in range(2, end, 2)]


def _delete(c: Command) -> Iterable[Command]:
    return ([UNJUDGED, c[1]],) if len(c) == 2 else [[b"del", key] for key in c[1:]]


def _restore(c: Command) -> Iterable[Command]:
    return ([b"@restore", c[1], c[3], c[2] if int(c[2]) else b"-1"],)


def _fields(c: Command, width: int) -> tuple[list[bytes], list[bytes]]:
    """The options and the fields of a hash command. Redis 8 takes options on either side of FIELDS."""
    at = next(index for index in range(2, len(c)) if c[index].upper() == b"FIELDS")
    end = at + 2 + width * int(c[at + 1])
    return _options(c[2:at] + c[end:]), c[at + 2 : end]


def _field_deadlines(key: bytes, deadline: bytes, fields: list[bytes]) -> list[Command]:
    return [[b"@hexpire", key, field, deadline] for field in fields]


def _hdel(c: Command) -> Iterable[Command]:
    # Redis spells its own in upper case.
    return ([UNJUDGED, c[1], b"fields", c[2:]] if c[0] == b"HDEL" else [b"hdel", *c[1:]],)


def is_of_fields(unjudged: Command) -> bool:
    return len(unjudged) == 4


def _hpexpireat(c: Command) -> Iterable[Command]:
    options, fields = _fields(c, 1)
    deadline = next(word for word in options if not word.isalpha())
    # Valkey also names the fields that the condition refused.
    if len(fields) > 1 and len(options) > 1:
        return ([b"@run", c[1], c],)
    return _field_deadlines(c[1], deadline, fields)


def _hsetex(c: Command) -> Iterable[Command]:
    options, pairs = _fields(c, 2)
    if b"KEEPTTL" in options:
        return ([b"@hkeep", c[1], *pairs],)
    commands = [[b"hset", c[1], *pairs]]
    if b"PXAT" in options:
        commands += _field_deadlines(c[1], options[options.index(b"PXAT") + 1], pairs[::2])
    return commands


def _zincrby(c: Command) -> Iterable[Command]:
    # Fractions round differently in different orders.
    whole = re.fullmatch(rb"-?\d{1,15}(\.0*)?", c[2])
    return ([b"zincrby", *c[1:]] if whole else [b"@zrun", c[1], c, c[3]],)


def _zadd(c: Command) -> Iterable[Command]:
    start = 2
    while c[start].upper() in (b"NX", b"XX", b"GT", b"LT", b"CH", b"INCR"):
        start += 1
    flags, pairs = set(_options(c[2:start])), c[start:]
    if b"INCR" in flags:
        return _zincrby([b"zincrby", c[1], *pairs])
    # Of several members, some may have been refused, and the stream does not say which.
    if flags - {b"CH"} and (len(pairs) > 2 or flags & {b"GT", b"LT"}):
        each = zip(pairs[::2], pairs[1::2], strict=True)
        return [[b"@zrun", c[1], [*c[:start], score, member], member] for score, member in each]
    return ([b"zadd", c[1], *pairs],)


def _pop(end: bytes) -> Rewrite:
    # A count is only an upper bound, so it takes more where the list is longer.
    return lambda c: ([b"@pop", c[1], end, b"1"] if c[2:] in ([], [b"1"]) else [b"@ltake", c[1], c],)


def _lmove(c: Command) -> Iterable[Command]:
    source_end, end = (word[:1] for word in _options(c[3:5] or (b"R", b"L")))
    return [b"@move", c[1], source_end, PAIR], [b"@give", c[2], end, PAIR]


def _lmovem(c: Command) -> Iterable[Command]:
    # The stream says neither which elements moved nor, with COUNT, how many.
    pop = [c[3][:1].lower() + b"pop", c[1], *c[6:7]]
    return [*(TABLE[pop[0]](pop) if c[1] != c[2] else ()), [b"@fetch", c[2]]]


def _trim_end(c: Command, at: int) -> tuple[int, list[bytes]]:
    """Where the options of XADD or XTRIM end, and the trim among them without its LIMIT."""
    trim: list[bytes] = []
    while at < len(c) and c[at][:1].isalpha():
        word = c[at].upper()
        if word in (b"MAXLEN", b"MINID"):
            at += 3 if c[at + 1] in (b"=", b"~") else 2
            trim = [word, c[at - 1], *trim]
        elif word in (b"DELREF", b"ACKED"):  # KEEPREF is the default, and older servers lack the word
            trim.append(word)
            at += 1
        else:
            at += {b"LIMIT": 2, b"IDMPAUTO": 2, b"IDMP": 3}.get(word, 1)
    return at, trim if len(trim) > 1 else []


def _xtrim(c: Command) -> Iterable[Command]:
    trim = _trim_end(c, 2)[1]
    return [[b"@xtake", c[1], [b"xtrim", c[1], *trim]]] if trim else []


def _xadd(c: Command) -> Iterable[Command]:
    if c[2][:1].isdigit():
        return ([b"@xadd", *c[1:]],)
    return [[b"@xadd", c[1], *c[_trim_end(c, 2)[0] :]], *_xtrim(c)]


def _xdelex(c: Command) -> Iterable[Command]:
    words = _options(c[2:])
    if b"DELREF" in words or b"ACKED" in words:
        return ([b"@xtake", c[1], c],)
    at = 2 + words.index(b"IDS")
    return ([b"@xtake", c[1], [b"xdel", c[1], *c[at + 2 : at + 2 + int(c[at + 1])]]],)


def _group(c: Command) -> Iterable[Command]:
    return ([b"@group", c[1], c, c[2]],)


def _xgroup(c: Command) -> Iterable[Command]:
    # `$` means the origin's last entry, so it depends on the order as a trim does.
    return ([b"@xtake", c[2], c] if b"$" in c[4:5] else [b"@group", c[2], c, c[3]],)


def _store(destination: int, sources: Callable[[Command], list[bytes]]) -> Rewrite:
    return lambda c: ([b"@derive", c[destination], sources(c), c],)


def _counted(c: Command) -> list[bytes]:
    return c[3 : 3 + int(c[2])]


def _rename(c: Command) -> Iterable[Command]:
    return [b"@derive", c[2], [c[1]], [b"rename", c[1], c[2]]], [b"del", c[1]]


def _copy(c: Command) -> Iterable[Command]:
    options = _options(c[3:])
    if b"DB" in options:
        return ([IN_DATABASE, options[options.index(b"DB") + 1], [b"@fetch", c[2]]],)
    return ([b"@derive", c[2], [c[1]], [b"copy", c[1], c[2], b"REPLACE"]],)


def _stored_by_option(c: Command) -> Iterable[Command]:
    """SORT and GEORADIUS name their destination after STORE; the last one counts."""
    destination, patterns = None, False
    start = {b"sort": 2, b"georadius": 6, b"georadiusbymember": 5}[c[0].lower()]
    words = iter(c[start:])
    for word in map(bytes.upper, words):
        if word in (b"STORE", b"STOREDIST"):
            destination = next(words)
        elif word in (b"BY", b"GET"):
            patterns = True
            next(words)
    if destination is None:
        return ()
    return ([b"@fetch", destination] if patterns else [b"@derive", destination, [c[1]], c],)


def _function(c: Command) -> Iterable[Command]:
    action = c[1].lower()
    if action == b"load":
        header = re.search(rb"""name=["']?(\w+)""", c[-1], re.IGNORECASE)
        library, arguments = header[1] if header else b"", [b"REPLACE", c[-1]]
    elif action == b"delete":
        library, arguments = c[2], [c[2]]
    else:
        library, arguments = b":" + action, [c[2], b"REPLACE"] if action == b"restore" else []
    return ([b"@function", OWN_PREFIX + b":function:" + library, action, *arguments],)


def _rows(names: str, rewrite: Rewrite) -> dict[bytes, Rewrite]:
    return dict.fromkeys(names.encode().split(), rewrite)


_AS_THEY_ARE = "incr incrby persist setbit pfadd hset hincrby sadd srem zrem lpush rpush"

TABLE: dict[bytes, Rewrite] = {
    **{name: _named(name) for name in _AS_THEY_ARE.encode().split()},
    **_rows("set setnx getset", _set),
    **_rows("mset msetnx", _mset),
    b"msetex": _msetex,
    **_rows("del unlink", _delete),
    **_rows("getdel delex delifeq", lambda c: ([b"del", c[1]],)),
    b"decr": lambda c: ([b"incrby", c[1], b"-1"],),
    b"decrby": lambda c: ([b"incrby", c[1], b"%d" % -int(c[2])],),
    b"pexpireat": lambda c: ([b"@expire", c[1], c[2]],),
    **_rows("restore restore-asking", _restore),
    **_rows("append setrange bitfield pfcount", _wrapped(b"@run")),
    b"pfdebug": lambda c: ([b"@run", c[2], c],),
    **_rows("hmset hsetnx", _named(b"hset")),
    b"hgetdel": lambda c: ([b"hdel", c[1], *_fields(c, 1)[1]],),
    b"hpexpireat": _hpexpireat,
    b"hdel": _hdel,
    b"hpersist": lambda c: _field_deadlines(c[1], b"-1", _fields(c, 1)[1]),
    b"hsetex": _hsetex,
    b"smove": lambda c: ([b"srem", c[1], c[3]], [b"sadd", c[2], c[3]]),
    b"zadd": _zadd,
    b"zincrby": _zincrby,
    **_rows("zpopmin zpopmax zremrangebyrank zremrangebyscore zremrangebylex", _wrapped(b"@ztake")),
    b"lpushx": _named(b"lpush"),
    b"rpushx": _named(b"rpush"),
    b"linsert": _named(b"@insert"),
    b"lpop": _pop(b"L"),
    b"rpop": _pop(b"R"),
    **_rows("lmove rpoplpush", _lmove),
    b"lmovem": _lmovem,
    **_rows("ltrim lrem lset", _wrapped(b"@ltake")),
    b"xadd": _xadd,
    b"xtrim": _xtrim,
    **_rows("xdel xackdel xsetid xcfgset xidmprecord", _wrapped(b"@xtake")),
    b"xdelex": _xdelex,
    **_rows("xack xclaim xnack", _group),
    b"xgroup": _xgroup,
    **_rows("arset armset ardel ardelrange arinsert arring arseek", _wrapped(b"@run")),
    **_rows("vadd vrem vsetattr", _wrapped(b"@run")),
    **_rows("rename renamenx", _rename),
    b"copy": _copy,
    b"move": lambda c: ([IN_DATABASE, c[2], [b"@fetch", c[1]]], [b"del", c[1]]),
    **_rows("sunionstore sinterstore sdiffstore", _store(1, lambda c: c[2:])),
    **_rows("zunionstore zinterstore zdiffstore", _store(1, _counted)),
    **_rows("zrangestore geosearchstore", _store(1, lambda c: c[2:3])),
    b"bitop": _store(2, lambda c: c[3:]),
    b"pfmerge": lambda c: ([b"@merge", c[1], [key for key in c[2:] if key != c[1]], c],),
    **_rows("sort georadius georadiusbymember", _stored_by_option),
    b"flushdb": lambda _: ([b"@flush", NO_KEY, b"db"],),
    b"flushall": lambda _: ([b"@flush", NO_KEY, b"all"],),
    b"swapdb": lambda c: ([b"@swap", NO_KEY, c[1], c[2]],),
    b"function": _function,
    **_rows("publish spublish", lambda c: ([b"@publish", NO_KEY, c],)),
    **_rows("ping replconf script", _nothing),
    **_rows("cluster trimslots sflush", _nothing),  # which shard holds a slot is each site's own affair
}

_ALWAYS_NORMAL = frozenset(f"{_AS_THEY_ARE} {_AS_THEY_ARE.upper()}".encode().split())
_NORMAL_LENGTH = {b"set": 3, b"SET": 3, b"zadd": 4, b"ZADD": 4}


def not_normal(commands: list[Command], names: frozenset[bytes]) -> list[int]:
    """The places of the commands that their row would change. `names` has all of theirs."""
    length = _NORMAL_LENGTH.get
    lengths = set(map(length, names - _ALWAYS_NORMAL))
    if not lengths or (len(lengths) == 1 and lengths == set(map(len, commands))):
        return []
    return [
        place
        for place, c in enumerate(commands)
        if c[0] not in _ALWAYS_NORMAL
        and length(c[0]) != len(c)
        and not (len(c) == 5 and c[3] == b"PXAT" and c[0] == b"SET")
    ]


def normal_form(command: Command, key_specs: Mapping[bytes, KeySpec]) -> Iterable[Command]:
    if command[0] == OWN_FUNCTION:
        return ()
    name = command[0].lower()
    if name in TABLE:
        return TABLE[name](command)
    first, last, step = key_specs.get(name, KeySpec(1, 1, 1))
    keys = command[first : (last + 1) or None : step] if first else []
    if len(keys) > 1:
        return [[b"@fetch", key] for key in keys]
    return ([b"@run", keys[0] if keys else NO_KEY, command],)
