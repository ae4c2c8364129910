import random

import fakeredis
import pytest

from rreplay.core.merging.coalesce import Fold, coalesce


def random_commands(choose, count):
    makers = [
        lambda key: [b"SET", key, b"%d" % choose.randrange(99)],
        lambda key: [b"set", key, b"7", b"PXAT", b"4000000000000"],
        lambda key: [b"INCR", key],
        lambda key: [b"incrby", key, b"%d" % choose.randrange(-9, 9)],
        lambda key: [b"del", choose.choice([key, b"list" + key])],
        lambda key: [b"rpush", b"list" + key, b"%d" % choose.randrange(99)],
        lambda key: [b"HSET", b"hash" + key, b"%d" % choose.randrange(3), b"%d" % choose.randrange(99)],
    ]
    makers, keys = choose.sample(makers, choose.randint(1, 4)), choose.choice([3, 30, 3000])
    return [choose.choice(makers)(b"%d" % choose.randrange(keys)) for _ in range(count)]


def result_of(commands):
    redis = fakeredis.FakeRedis(server=fakeredis.FakeServer())
    for name, *arguments in commands:
        redis.execute_command(name.decode(), *arguments)
    read = {b"string": redis.get, b"list": lambda key: redis.lrange(key, 0, -1), b"hash": redis.hgetall}
    return {key: (read[redis.type(key)](key), redis.pexpiretime(key)) for key in redis.scan_iter()}


@pytest.mark.parametrize("seed", range(40))
def test_coalesced_and_folded_commands_leave_the_same_data(seed):
    commands = random_commands(random.Random(seed), 120)
    fold = Fold()
    for at in range(0, len(commands), 7):
        fold.add(commands[at : at + 7])
    expected = result_of(commands)
    assert result_of(coalesce(commands, one_slot_only=False)) == expected
    assert result_of(fold.commands()) == expected


def test_overwritten_writes_are_dropped_and_increments_summed():
    commands = [[b"SET", b"a", b"%d" % n] for n in range(10)] + [[b"INCR", b"b"]] * 10
    assert coalesce(commands, one_slot_only=False) == [[b"mset", b"a", b"9"], [b"incrby", b"b", b"10"]]


def test_a_cluster_gets_no_mset():
    commands = [[b"SET", b"%d" % n, b"v"] for n in range(20)]
    assert coalesce(commands, one_slot_only=True) == commands
