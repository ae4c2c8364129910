"""How many processes an agent runs, and which of them serves each shard."""

import functools
import math
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Set
from contextlib import suppress
from pathlib import Path

from rreplay.config import Config

_CORES_PER_PROCESS = 2  # Redis may share the host, and takes more for a write than the agent does
_SHARDS_PER_PROCESS = 2  # a process outruns one shard
_BYTES_PER_PROCESS = 512 * 1024**2
_MOST_BY_DEFAULT = 8  # every frame passes through the main process, once for each of the others


def process_count(config: Config, shards: int) -> int:
    return max(1, min(config.processes, shards) if config.processes else default_count(shards, *_resources()))


def default_count(shards: int, cores: float, memory_bytes: float) -> int:
    bounds = cores / _CORES_PER_PROCESS, shards / _SHARDS_PER_PROCESS, memory_bytes / _BYTES_PER_PROCESS
    return max(1, int(min(_MOST_BY_DEFAULT, *bounds)))


def place(
    shards: Set[str], placed: Mapping[str, int], former: Mapping[str, int], count: int
) -> dict[str, int]:
    """A shard that is placed stays. Another goes back to its former process, unless that has its share."""
    places = dict(placed)
    loads, share = Counter(places.values()), math.ceil(len(shards) / count)
    for shard in sorted(shards - places.keys(), key=lambda shard: (shard not in former, shard)):
        number = former.get(shard, count)
        if number >= count or loads[number] >= share:
            number = min(reversed(range(count)), key=loads.__getitem__)  # the main one also has the links
        places[shard] = number
        loads[number] += 1
    return places


@functools.cache
def _resources() -> tuple[float, float]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota, memory_bytes = cgroup_limits(Path("/"))
    return min(cores, quota), min(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), memory_bytes)


def cgroup_limits(root: Path) -> tuple[float, float]:
    """The cores and bytes that this process's control groups allow, in either version of them."""
    cores = memory_bytes = math.inf
    for group in _groups(root):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            if numbers := _limit(group, files):
                cores = min(cores, numbers[0] / numbers[1])
        for file in ("memory.max", "memory.limit_in_bytes"):
            memory_bytes = min([memory_bytes, *_limit(group, [file])])
    return cores, memory_bytes


def _groups(root: Path) -> Iterator[Path]:
    """With those above them, whose limits hold too. In a container only the topmost may be there."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            own = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / group for group in (own, *own.parents))


def _limit(group: Path, files: list[str]) -> list[int]:
    """No numbers if there is no limit, which is written as "max" or -1."""
    with suppress(OSError):
        words = [word for file in files for word in (group / file).read_text().split()]
        if all(map(str.isdigit, words)):
            return list(map(int, words))
    return []
