"""Compare every key of the sites after a run, in flat memory."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from rreplay.lab import Deployment
from rreplay.lab.contents import pipelined, scan

_MARKER = b"marker:"
_DEADLINES = """
local deadlines = {}
for i, key in ipairs(ARGV) do deadlines[i] = redis.call('PEXPIRETIME', key) end
return deadlines
"""


class Digest(NamedTuple):
    """Sums over keys, so that neither their order nor their shards matter."""

    keys: int
    values: int
    deadlines: int


def digest(site: Deployment, with_deadlines: bool, ignored: bytes = _MARKER) -> Digest:
    count = values = deadlines = 0
    for master in site.masters():
        for db, connection, keys in scan(master):
            if not (keys := [key for key in keys if not key.startswith((_MARKER, ignored))]):
                continue
            count += len(keys)
            [digests] = pipelined(connection, [("DEBUG", "DIGEST-VALUE", *keys)])
            values += sum(xxh3_64_intdigest(key + each, db) for key, each in zip(keys, digests, strict=True))
            if with_deadlines:
                [times] = pipelined(connection, [("EVAL", _DEADLINES, 0, *keys)])
                deadlines += sum(
                    xxh3_64_intdigest(k, at) for k, at in zip(keys, times, strict=True) if at > 0
                )
    return Digest(count, values, deadlines)


def require_equal(sites: list[Deployment], with_deadlines: bool, withheld: bytes = b"") -> Digest:
    """Reads every site once and at once, so a run that stopped its clock early gets no time to catch up.

    The last site must have all but the keys that start with `withheld`, if that is given.
    """
    if withheld:
        *sites, last = sites
        if digest(last, with_deadlines) != digest(sites[0], with_deadlines, withheld):
            raise AssertionError(f"the last site differs from the first less its {withheld!r} keys")
    with ThreadPoolExecutor(len(sites)) as pool:
        digests = list(pool.map(lambda site: digest(site, with_deadlines), sites))
    if len(set(digests)) > 1:
        raise AssertionError(f"the sites differ; they hold {[each.keys for each in digests]} keys")
    return digests[0]
