"""Outlives a lab to clean up after it, also when the lab's process was killed.

Standard input has a line for each process group started (its id) or ended (its id, negated). At the end of
input the groups that remain are killed, and the directories named as arguments removed.
"""

import contextlib
import os
import shutil
import signal
import sys

if __name__ == "__main__":
    groups: set[int] = set()
    for group in map(int, sys.stdin):
        if group > 0:
            groups.add(group)
        else:
            groups.discard(-group)
    for group in groups:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(group, signal.SIGKILL)
    for directory in sys.argv[1:]:
        shutil.rmtree(directory, ignore_errors=True)
