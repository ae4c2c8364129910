"""Commands that read other keys, clashes of types, flushes, functions, filters and publishing."""

import pytest
from sites_kit import PATIENCE, conflicts, partition, raw, run, settled, values

from rreplay.lab import dump, wait_until

SETS = "SADD x 1 2; SADD y 2 3"
ZSETS = "ZADD x 1 p; ZADD y 2 p"


@pytest.mark.parametrize(
    ("before", "meanwhile", "derive", "result"),
    [
        (SETS, "SADD x 9", "SUNIONSTORE out x y", {"1", "2", "3"}),
        (SETS, "SREM y 2", "SINTERSTORE out x y", {"2"}),
        (SETS, "DEL x", "SDIFFSTORE out x y", {"1"}),
        (SETS, "SREM x 1", "SMOVE x out 1", {"1"}),
        (SETS, "SADD x 0", "SORT x STORE out", ["1", "2"]),
        (SETS + "; MSET w1 9 w2 5", "SET w1 0", "SORT x BY w* STORE out", ["2", "1"]),
        (ZSETS, "ZINCRBY x 10 p", "ZUNIONSTORE out 2 x y", {"p": 3}),
        (ZSETS, "ZADD x 0 q", "ZRANGESTORE out x 0 0", {"p": 1}),
        ("MSET x a y b", "SET y z", "BITOP OR out x y", "c"),
        ("SET x old", "SET x new", "COPY x out", "old"),
        ("SET x old", "SET x new", "RENAME x out", "old"),
        ("SET x old", "DEL x", "RENAME x out", "old"),
        ("SET x old", "SET out taken", "RENAMENX x out", "old"),
        ("RPUSH x 1 2", "LPUSH x 0", "LMOVE x out LEFT LEFT", ["1"]),
    ],
)
def test_a_derived_key_gets_the_value_that_its_origin_worked_out(pair, before, meanwhile, derive, result):
    a, b = pair
    run(a, before)
    with partition(pair):
        run(b, meanwhile)
        run(a, derive)
    assert settled(pair)["out"] == result


def test_a_write_after_a_rename_elsewhere_keeps_both_keys(pair):
    a, b = pair
    run(a, "SET x old")
    with partition(pair):
        run(a, "RENAME x y")
        run(b, "SET x new")
    assert settled(pair) == {"x": "new", "y": "old"}


def test_renaming_a_key_that_does_not_replicate_brings_its_value(new_pair):
    a, b = group = new_pair(settings={"filter": {"exclude": ["tmp:*"]}})
    run(b, "SADD tmp:x other; RPUSH tmp:list other")
    run(a, "SADD tmp:x 1; SUNIONSTORE union tmp:x; RENAME tmp:x renamed; SET gone 1; RENAME gone tmp:gone")
    run(a, "RPUSH tmp:list job; LMOVE tmp:list moved LEFT LEFT")
    expected = {"union": {"1"}, "renamed": {"1"}, "moved": ["job"], "tmp:x": {"other"}, "tmp:list": ["other"]}
    wait_until(lambda: values(dump(b)).keys() >= expected.keys(), PATIENCE, "the derived keys")
    group.barrier()
    wait_until(lambda: values(dump(b)) == expected, PATIENCE, f"b to hold {expected}")


def test_keys_of_different_types_converge_and_the_loser_is_logged(pair):
    a, b = pair
    makers = {
        "string": "SET {} v",
        "counter": "INCR {}",
        "hash": "HSET {} f v",
        "set": "SADD {} m",
        "zset": "ZADD {} 1 m",
        "list": "RPUSH {} e",
        "stream": "XADD {} 1-1 f v",
    }
    clashes = [(x, y) for x in makers for y in makers if x != y and {x, y} != {"string", "counter"}]
    with partition(pair):
        run(a, ";".join(makers[x].format(f"{x}:{y}") for x, y in clashes))
        run(b, ";".join(makers[y].format(f"{x}:{y}") for x, y in clashes))
    data = settled(pair)
    assert data.keys() == {f"{x}:{y}" for x, y in clashes}
    assert {data[f"{x}:{y}"] for x, y in clashes if y == "string"} == {"v"}
    assert data.keys() <= {record["key"] for record in conflicts(a, b)}


def test_concurrent_additions_to_a_sketch_and_different_bits_all_count(pair):
    a, b = pair
    run(a, "PFADD visitors 0; SETBIT flags 1 1")
    with partition(pair):
        run(a, "PFADD visitors 1 2 3; SETBIT flags 3 1; SETBIT flags 1 0; SETBIT flags 900 1; PFADD new x")
        run(b, "PFADD visitors 3 4; SETBIT flags 4 1; PFADD new y")
    settled(pair)
    for site in pair:
        client = site.client()
        assert [bit for bit in range(1000) if client.getbit("flags", bit)] == [3, 4, 900]
        assert (client.pfcount("visitors"), client.pfcount("new")) == (5, 2)


def test_counting_a_sketch_loses_no_concurrent_addition(pair):
    a, b = pair
    run(a, "PFADD visitors 0; PFADD more 7")
    with partition(pair):
        run(a, "PFADD visitors 1; PFCOUNT visitors; PFADD visitors 2; PFCOUNT visitors more")
        run(b, "PFADD visitors 3; PFCOUNT visitors; PFMERGE visitors more")
    settled(pair)
    assert [site.client().pfcount("visitors") for site in pair] == [5, 5]


def test_concurrent_edits_of_one_string_converge(pair):
    a, b = pair
    run(a, "MSET log : float 1 reset 5; ZADD scores 0 m")
    with partition(pair):
        run(a, "APPEND log a; INCRBYFLOAT float 0.5; ZINCRBY scores 0.25 m; SET reset 100")
        run(b, "APPEND log b; INCRBYFLOAT float 2; ZINCRBY scores 0.5 m; INCR reset")
    data = settled(pair)
    assert data.pop("log") in (":ab", ":ba")
    assert data == {"float": "3", "scores": {"m": 0.75}, "reset": "101"}


def test_move_and_copy_cross_databases(pair):
    a, b = pair
    run(a, "HSET moved f 1; EXPIRE moved 9000; SET copied 1; SET raced old")
    with partition(pair):
        run(b, "SET raced new")
        run(a, "MOVE moved 1; COPY copied there DB 1; MOVE raced 1")
    assert settled(pair) == {"copied": "1"}
    assert settled(pair, 1) == {"moved": {"f": "1"}, "there": "1", "raced": "old"}
    assert b.client(1).ttl("moved") > 8000


@pytest.mark.parametrize("first", [0, 2])
def test_swapdb_swaps_at_both_sites_and_keeps_later_writes(pair, first):
    a, b = pair
    run(a, "SET x 1; RPUSH both first", first)
    run(a, "SET y 2; SET both second", 1)
    with partition(pair):
        run(a, f"SWAPDB {first} 1; INCR x", 1)
        run(b, "SET later 3", first)
    assert settled(pair, first) == {"y": "2", "both": "second", "later": "3"}
    assert settled(pair, 1) == {"x": "2", "both": ["first"]}


def test_flushdb_deletes_earlier_writes_of_one_database_and_keeps_later_ones(pair):
    a, b = pair
    run(a, "MSET old 1 again 1")
    run(a, "SET other 1", 1)
    with partition(pair):
        run(b, "SET earlier 1")
        run(a, "FLUSHDB; SET own 1")
        run(b, "MSET later 1 again 2")
    assert settled(pair) == {"own": "1", "later": "1", "again": "2"}
    assert settled(pair, 1) == {"other": "1"}


def test_flushall_replicates_when_the_setting_says_all(new_pair):
    a, b = group = new_pair(settings={"flush": "all"})
    for db in (0, 7):
        run(b, "SET key 1", db)
    group.wait_equal()
    run(a, "FLUSHALL")
    assert group.wait_equal() == {}


@pytest.mark.parametrize(("setting", "command"), [(None, "FLUSHALL"), ("none", "FLUSHDB")])
def test_a_flush_that_does_not_replicate_is_refilled_and_empties_no_peer(new_pair, setting, command):
    a, _ = group = new_pair(settings={"flush": setting})
    run(a, "SET key 1; RPUSH list 1 2")
    group.wait_equal()
    a.redis.admin.execute_command(command)
    assert settled(group) == {"key": "1", "list": ["1", "2"]}


def test_filtered_keys_and_databases_stay_local_and_survive_a_peers_flush(new_pair):
    chosen = {"include": ["app:*", "barrier:*"], "exclude": ["app:tmp:*"], "exclude_databases": [2]}
    a, b = group = new_pair(settings={"filter": chosen})
    for site in group:
        run(site, f"MSET app:{site} 1 app:tmp:{site} 1 other {site}")
        run(site, f"SET app:{site} 1", 2)

    def keys(site):
        group.barrier()
        return {(db, key.decode()) for db, key in dump(site) if not key.startswith(b"barrier:")}

    local = {(0, "app:tmp:b"), (0, "other"), (2, "app:b")}
    assert keys(b) == local | {(0, "app:a"), (0, "app:b")}
    run(a, "FLUSHDB", 2)
    run(a, "FLUSHDB")
    assert keys(b) == local
    assert b.client().get("other") == b"b"


def library(name, result):
    return f"#!lua name={name}\nredis.register_function('{name}_get', function() return '{result}' end)"


def test_functions_replicate_and_the_later_version_wins(new_pair):
    a, b = group = new_pair(settings={"flush": "all"})

    def results(site):
        with raw(site) as client:
            names = [row[1].decode() for row in client.execute_command("FUNCTION", "LIST")]
            return {name: client.fcall(f"{name}_get", 0).decode() for name in names}

    def agreed():
        settled(group)
        assert results(a) == results(b)
        return results(a)

    run(a, f'FUNCTION LOAD "{library("one", 1)}"; FUNCTION LOAD "{library("two", 2)}"')
    assert agreed() == {"one": "1", "two": "2"}
    with partition(group):
        run(b, f'FUNCTION LOAD REPLACE "{library("one", "b")}"; FUNCTION DELETE two')
        run(a, f'FUNCTION LOAD REPLACE "{library("one", "a")}"', db=1)
    assert agreed() == {"one": "a"}
    payload = b.client().function_dump()
    run(b, "FUNCTION FLUSH")
    assert agreed() == {}
    b.client().function_restore(payload)
    assert agreed() == {"one": "a"}


@pytest.mark.parametrize(
    ("globs", "expected"), [(None, []), (["news:*"], ["news:1"]), (["*"], ["news:1", "private"])]
)
def test_only_chosen_channels_cross_sites_and_each_message_comes_once(new_pair, globs, expected):
    a, b = group = new_pair(settings={"publish": globs})
    channels = ["news:1", "private", "__sentinel__:hello"]
    listeners = {site: site.client().pubsub() for site in group}
    for listener in listeners.values():
        listener.subscribe(*channels, "end")
        assert all(listener.get_message(timeout=PATIENCE) for _ in range(4))
    for channel in channels:
        a.client().publish(channel, "hello")
    settled(group)

    def heard(site):
        site.client().publish("end", site.name)
        messages = iter(lambda: listeners[site].get_message(timeout=PATIENCE), None)
        return list(iter(lambda: next(messages)["channel"].decode(), "end"))

    assert heard(b) == expected
    assert heard(a) == channels


def test_a_library_whose_function_name_is_taken_is_logged_as_refused(new_pair):
    group = new_pair()
    with partition(group):
        for site in group:
            code = f"#!lua name=of_{site.name}\nredis.register_function('same', function() return 1 end)"
            site.client().function_load(code)
    for site, other in zip(group, "ba", strict=True):
        [record] = wait_until(lambda site=site: conflicts(site), PATIENCE)
        assert (record["reason"], record["loser"]["site"]) == ("refused", other)
        assert record["key"].endswith(f"of_{other}")
        assert "already exists" in record["error"]
