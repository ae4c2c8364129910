"""Python imports this in every agent of the soak: a clock that jumps, a gauge, and a rule to remove."""

import mmap
import os
import subprocess
import sys
import threading
import time
from collections import deque

with open(os.environ["SOAK_CLOCK"], "r+b") as file:
    shared = memoryview(mmap.mmap(file.fileno(), 16)).cast("q")  # the clock's offset, and the gauge
real_time_ns = time.time_ns
time.time_ns = lambda: real_time_ns() + shared[0]
time.time = lambda: time.time_ns() / 1e9


def count_objects():
    """The fewest of the last half minute. Resident memory stays high after a burst, but this does not."""
    counts = deque(maxlen=30)
    while True:
        time.sleep(1)
        counts.append(sys.getallocatedblocks())
        shared[1] = min(counts)


threading.Thread(target=count_objects, daemon=True).start()

# The log is written by another process, so that it still tells of a crash while the agent's disk is full.
scribe = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=2)
os.dup2(scribe.stdin.fileno(), 2)

if rule := os.environ.get("SOAK_WITHOUT"):
    from rreplay.backlog.conflicts import ConflictLog
    from rreplay.core.keys import canonical, copies
    from rreplay.core.merging import contests

    for owner, name in {
        "renewals": [(canonical, "_renewed"), (copies, "kept")],
        "mends": [(contests.Contests, "_take")],
        "losers": [(ConflictLog, "add")],
    }[rule]:
        getattr(owner, name)  # a rule that has been renamed must not look removed
        setattr(owner, name, lambda *_: None)
