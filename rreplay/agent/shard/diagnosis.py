"""What a new term must recover from. The answer is stored with its first seal, so a crash cannot lose it."""

from rreplay.agent.shard.resume import Start
from rreplay.core.frames import site_of
from rreplay.core.seals import Seal
from rreplay.core.tailing import partial

RECOVERY = partial.RECOVERY_FACT  # the fact that says what is unfinished; one of the following
NEW = "new"  # it has met no other site, and was empty
JOIN = "join"  # it holds data that no frame tells of
REFILL = "refill"  # it lost its data
RESUME = "resume"  # its data is as of some seal, with unknown writes on top
GAP = partial.GAP  # it lacks frames that no ring holds
BROKE_AT = "broke_at"  # with RESUME: the timestamp of that seal, or 0 if writes may be missing too
COPIED_FROM = "copied_from"  # with JOIN and NEW: as JSON, the position of the first image of each donor shard
GROUPS = "groups"  # those whose data is here, this shard's own first


def diagnose(start: Start, in_redis: Seal | None, facts: dict[str, str]) -> dict[str, str]:
    """Facts to add to those of the last known seal. `in_redis` is the one that Redis held."""
    unfinished = facts.get(RECOVERY)
    if start.history == "unbroken":
        return {}
    if start.history == "first" or unfinished in (NEW, JOIN):
        return {RECOVERY: JOIN if start.has_data else NEW}
    if in_redis is None or unfinished == REFILL:
        return {RECOVERY: REFILL}
    trusted = site_of(in_redis.origin) == site_of(start.origin) and unfinished != GAP
    return {RECOVERY: RESUME, BROKE_AT: facts.get(BROKE_AT, str(in_redis.timestamp)) if trusted else "0"}
