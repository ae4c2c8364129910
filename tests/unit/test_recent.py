import random
from unittest import mock

import pytest

from rreplay.core.merging import recent
from rreplay.core.merging.recent import ANY, RecentKeys


@pytest.mark.parametrize("seed", range(5))
@mock.patch.multiple(recent, _GENERATION_KEYS=20, _HASHED_GENERATIONS=12, _MARK_MASK=63)
def test_every_clash_is_found_however_old_and_no_key_that_was_not_written(seed):
    choose, keys, frames = random.Random(seed), RecentKeys(0), []

    def written():
        return {each: {b"%d" % choose.randrange(900) for _ in range(4)} for each in (ANY, b"incr")}

    def clashes(ours, db, after):
        return {
            key
            for their_db, theirs in frames[after:]
            for a, b in ((ANY, ANY), (ANY, b"incr"), (b"incr", ANY))
            for key in ours[a] & theirs[b]
            if their_db == db
        }

    for seq in range(1, 300):
        frames.append((choose.randrange(2), written()))
        keys.add(seq, frames[-1:])
        if choose.random() < 0.02:
            keys.forget(choose.randrange(seq))
        ours, after = written(), choose.randint(keys.start, seq)
        assert (
            clashes(ours, 1, after)
            <= set(keys.clashing(1, ours, after))
            <= clashes(ours, 1, max(0, after - 4))
        )
    assert keys.start > 200
