"""`python -m tests.soak.trace DIRECTORY KEY`: a key's operations and frames, from a run that failed."""

import os
import pickle
import sys
from pathlib import Path

from rreplay.backlog import BacklogReader
from rreplay.core.frames import unpack_part

directory, key = Path(sys.argv[1]), os.fsencode(sys.argv[2])
lines = {
    (op.start, repr(op)) for op in pickle.loads((directory / "history.pickle").read_bytes()) if op.key == key
}
for reader in map(BacklogReader, directory.glob("agent*/*/rings")):
    for frame in (entry.frame for origin in reader.origins() for entry in reader.scan(origin) if entry.frame):
        commands = [c for part in frame.parts for _, run in unpack_part(part) for c in run if c[1] == key]
        if commands:
            words = [[command[0], *command[2:]] for command in commands]
            seen = {origin.partition("/")[0][0] + origin[-4:]: seq for origin, seq in frame.seen.items()}
            lines.add((frame.timestamp / 1e6, f"  {frame.origin} {frame.seq} {words} after {seen}"))
for seconds, line in sorted(lines):
    print(f"{seconds // 60 % 60:02.0f}:{seconds % 60:06.3f} {line}")
