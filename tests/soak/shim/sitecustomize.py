"""Python imports this in every agent of the soak: a clock that can jump, and a rule that can be removed."""

import mmap
import os
import subprocess
import time

with open(os.environ["SOAK_CLOCK"], "rb") as file:
    offset_ns = memoryview(mmap.mmap(file.fileno(), 8, access=mmap.ACCESS_READ)).cast("q")
real_time_ns = time.time_ns
time.time_ns = lambda: real_time_ns() + offset_ns[0]
time.time = lambda: time.time_ns() / 1e9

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
