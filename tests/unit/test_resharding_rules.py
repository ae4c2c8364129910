import random
from collections import Counter

import hiredis
import pytest

from rreplay.core.frames import covers, pack_part
from rreplay.core.seals import Checkpoint, Verdict
from rreplay.core.sites.holdings import Holding, arrange, still_needed
from rreplay.core.sites.routing import KeyRules
from rreplay.core.slots import ranges_of, slot_of, slots_in, united, without
from rreplay.core.tailing.capture import Capture
from rreplay.core.tailing.commands import UNJUDGED
from rreplay.core.tailing.imports import arrival, is_arrival
from rreplay.core.tailing.stretches import Chunk, Stretch, judge_by_events

ORIGINS = ("b/0/x", "c/0/y")


def test_ranges_unite_and_subtract():
    assert united(((0, 4), (9, 9)), ((5, 6),)) == ((0, 6), (9, 9))
    assert without(((0, 10),), ((0, 0), (4, 5), (10, 20))) == ((1, 3), (6, 9))


@pytest.mark.parametrize("seed", range(30))
def test_every_frame_runs_once_on_every_slot_however_slots_move(seed):
    chance = random.Random(seed)
    owner = [slot % 3 for slot in range(12)]
    ran = [dict.fromkeys(ORIGINS, 0) for _ in owner]

    def owned(shard):
        return ranges_of(slot for slot, at in enumerate(owner) if at == shard)

    held = [[Holding(owned(shard), {}, {})] for shard in range(3)]

    def step(shard):
        theirs = [holding for other in range(3) if other != shard for holding in held[other]]
        active, others, limit = arrange(held[shard], theirs, owned(shard), "a")
        goal = limit or {origin: active.applied.get(origin, 0) + chance.randrange(3) for origin in ORIGINS}
        assert covers(goal, active.applied)
        for slot in slots_in(active.slots):
            assert ran[slot] == dict.fromkeys(ORIGINS, 0) | active.applied
            ran[slot] |= goal
        held[shard] = [Holding(active.slots, goal, {}), *others]
        return limit

    for _ in range(60):
        owner[chance.randrange(12)] = chance.randrange(3)
        step(chance.randrange(3))
    for shard in range(3):
        while step(shard) is not None:
            pass
        assert held[shard][0].slots == owned(shard)
    adopted = [holdings[0] for holdings in held]
    assert [still_needed(holdings[1:], adopted, "a") for holdings in held] == [[], [], []]


def captured(*lines):
    capture = Capture(Checkpoint("id", 0, 0, "a/0/x", 0, 0), KeyRules(), {}, clustered=True)
    capture.feed(b"".join(hiredis.pack_command(tuple(line.split())) for line in lines))
    commands = [command for _, command in capture.unreleased(set(range(16384)))]
    return [("arrived" if is_arrival(c) else c[0].decode().lower(), c[1].decode()) for c in commands]


def test_a_restored_key_leaves_a_mark_and_no_write():
    assert captured("RESTORE-ASKING k 0 payload", "INCR k") == [("arrived", "k"), ("incr", "k")]


def test_a_redis_import_hides_its_own_slots_only():
    task = f"CLUSTER SYNCSLOTS CONF ASM-TASK 1:s:d:import:%s:{slot_of(b'k')}-{slot_of(b'k')}"
    stream = task % "connecting", "FUNCTION RESTORE x", "SET k 1", "SET other 1", task % "completed", "INCR k"
    assert captured(*stream) == [("set", "other"), ("incr", "k")]


@pytest.mark.parametrize(
    ("state", "after", "marks"), [("SUCCESS", (), [("arrived", "k")]), ("FAILED", ("DEL k",), [])]
)
def test_a_valkey_import_marks_the_keys_that_it_leaves(state, after, marks):
    begin = "CLUSTER SYNCSLOTS ESTABLISH SOURCE s NAME n SLOTSRANGE 0 16383"
    end = f"CLUSTER SYNCSLOTS FINISH STATE {state} NAME n"
    assert captured(begin, "SET k 1", "SET gone 1", "DEL gone", end, *after) == marks


def test_a_key_that_expires_just_after_it_arrived_was_not_deleted_by_a_client():
    part = pack_part([(0, [arrival(b"k", b"5"), [UNJUDGED, b"k"]])])
    stretch = Stretch(None, 0, [Chunk(0, 0, 0, 0, (part,), 2, set())], 0, [], {}, set())
    events = Counter({(0, b"k", Verdict.EXPIRED): 1})
    assert judge_by_events(stretch.lone_deletes(), events)[1] == Verdict.EXPIRED
