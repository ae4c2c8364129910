"""Whether memory, disk and handles are flat."""

WARM_S = 300  # by then the caches are full, the rings have turned, and origins are being retired

_LASTING_ROUNDS = 3  # one round with a long outage may need more
# Each shard has a sum and one epoch from before any moment, and each site up to three that wait for a fourth.
_MOST_OLD_ORIGINS = 5 * 2 + 3 * 3
_ABOVE_FIRST_ROUND = {
    "memory_mb": 96,
    "peak_memory_mb": 128,
    "handles": 64,
    "rings_kb": 256 * 1024,
    "other_files_kb": 128 * 1024,
}
_ABOVE_WARM = {"memory_mb": 16, "objects": 150_000, "handles": 16, "rings_kb": 16 * 1024}


def growth(usage):
    """`usage` has the figures after each round so far."""
    first, last = usage[0], usage[-1]
    for name, allowed in _ABOVE_FIRST_ROUND.items():
        if last[name] > first[name] + allowed:
            yield f"{name} grew from {first[name]} to {last[name]}"
    warming = [first, *(each for each in usage if each["seconds"] <= WARM_S)]
    latest = usage[-_LASTING_ROUNDS:]
    for name, allowed in _ABOVE_WARM.items():
        warm = max(each[name] for each in warming)
        if min(each[name] for each in latest) > warm + allowed:
            yield f"{name} was at most {warm} in the first {WARM_S} s, and has gone on rising to {last[name]}"
    if min(each["old_origins"] for each in latest) > _MOST_OLD_ORIGINS:
        yield f"a seal still names {last['old_origins']} old origins"
