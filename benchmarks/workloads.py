"""The commands that benchmarks send. Each workload is a function of a seed and a count, so runs repeat."""

from collections.abc import Callable, Iterator
from itertools import accumulate
from random import Random
from typing import Any

Command = tuple[Any, ...]
Workload = Callable[[Random, int], Iterator[Command]]


def value(rng: Random, size: int = 64) -> str:
    """Hex digits, which compress to half at best."""
    return rng.randbytes(size // 2).hex()


def _set(rng: Random, key: int) -> Command:
    return "SET", f"string:{key}", value(rng)


def _set_expiring(rng: Random, key: int) -> Command:
    return "SET", f"session:{key}", value(rng), "EX", 86400


def _incr(rng: Random, key: int) -> Command:
    return "INCR", f"counter:{key}"


def _hset(rng: Random, key: int) -> Command:
    return "HSET", f"hash:{key}", f"field:{rng.randrange(10)}", value(rng)


def _sadd(rng: Random, key: int) -> Command:
    return "SADD", f"set:{key}", f"member:{rng.randrange(1_000_000)}"


def _zadd(rng: Random, key: int) -> Command:
    return "ZADD", f"zset:{key}", rng.randrange(1_000_000), f"member:{rng.randrange(1_000_000)}"


def _rpush(rng: Random, key: int) -> Command:
    return "RPUSH", f"list:{key}", value(rng)


def _xadd(rng: Random, key: int) -> Command:
    return "XADD", f"stream:{key}", "*", "field", value(rng)


Kind = tuple[Callable[[Random, int], Command], int]

# A million of these commands leave about 680,000 keys.
_MIXED: list[Kind] = [
    (_set_expiring, 1_000_000),
    (_incr, 100_000),
    (_hset, 1_000_000),
    (_sadd, 1_000_000),
    (_zadd, 300_000),
    (_rpush, 10_000),
]


def _in_turn(*kinds: Kind) -> Workload:
    """Equal parts of each kind, on keys drawn evenly from that kind's number of keys."""

    def commands(rng: Random, count: int) -> Iterator[Command]:
        for number in range(count):
            command, keys = kinds[number % len(kinds)]
            yield command(rng, rng.randrange(keys))

    return commands


mixed = _in_turn(*_MIXED)
strings = _in_turn((_set, 1_000_000))
expiring = _in_turn((_set_expiring, 1_000_000))
counters = _in_turn((_incr, 100_000))
hashes = _in_turn((_hset, 100_000))
sets = _in_turn((_sadd, 100_000))
sorted_sets = _in_turn((_zadd, 100_000))
lists = _in_turn((_rpush, 10_000))
streams = _in_turn((_xadd, 10_000))


def distinct_keys(rng: Random, count: int) -> Iterator[Command]:
    """The mixed kinds, each command on a key of its own."""
    return (_MIXED[number % len(_MIXED)][0](rng, number) for number in range(count))


def skewed(rng: Random, count: int) -> Iterator[Command]:
    """SETs and INCRs on 100,000 keys, by Zipf's law with exponent 0.99."""
    weights = list(accumulate(rank**-0.99 for rank in range(1, 100_001)))
    for key in rng.choices(range(100_000), cum_weights=weights, k=count):
        yield (_incr if key % 2 else _set)(rng, key)


def sized(size: int, keys: int) -> Workload:
    return _in_turn((lambda rng, key: ("SET", f"string:{key}", value(rng, size)), keys))


def transactions(rng: Random, count: int) -> Iterator[Command]:
    """`count` writes, five to a MULTI."""
    for _ in range(count // 5):
        yield from [("MULTI",), *mixed(rng, 5), ("EXEC",)]


def scripts(rng: Random, count: int) -> Iterator[Command]:
    """`count` writes, two to a call of a rate limiter's script."""
    script = "redis.call('INCR', KEYS[1]) redis.call('EXPIRE', KEYS[1], 86400)"
    return (("EVAL", script, 1, f"limit:{rng.randrange(100_000)}") for _ in range(count // 2))


def jobs(rng: Random, count: int) -> Iterator[Command]:
    return (("RPUSH", "jobs", f"{number:010}{value(rng, 54)}") for number in range(count))


def contended(percent: int) -> Workload:
    """Mixed, for sites that write at once: `percent` of the writes go to keys that all write, in step."""

    def commands(rng: Random, count: int) -> Iterator[Command]:
        in_step, own = Random("shared by all sites"), value(rng, 4)
        for number in range(count):
            command, keys = _MIXED[number % len(_MIXED)]
            name, key, *arguments = command(rng, in_step.randrange(keys))
            if name == "HSET":
                arguments[0] = f"field:{in_step.randrange(10)}"
            elif name in ("SADD", "ZADD"):
                arguments[-1] = f"member:{in_step.randrange(1_000_000)}"
            yield name, key if in_step.randrange(100) < percent else f"{own}:{key}", *arguments

    return commands


def hot_key(rng: Random, count: int) -> Iterator[Command]:
    """APPENDs do not commute, so each that crosses another is a conflict."""
    return (("APPEND", "hot", value(rng, 2)) for _ in range(count))


def job_churn(rng: Random, count: int) -> Iterator[Command]:
    return (("LPOP", "jobs") if number % 2 else ("RPUSH", "jobs", value(rng)) for number in range(count))
