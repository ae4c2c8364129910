"""Overlapping faults on real servers, with the clients' history held against the promises. Linux only."""

import argparse
import math
import secrets
import shutil
import sys
import tempfile
from pathlib import Path

from rreplay.lab import Lab
from tests.soak.faults import FAULTS, RECOVERIES
from tests.soak.figures import samples, table
from tests.soak.runner import Soak

parser = argparse.ArgumentParser("python -m tests.soak", description=__doc__)
parser.add_argument("--seed", type=int, nargs="+", default=[secrets.randbelow(10**6)], help="a run for each")
parser.add_argument("--seconds", type=float, help="of each run (300, unless --count is given)")
parser.add_argument("--count", type=int, help="end each run after this many faults")
parser.add_argument(
    "--faults",
    default=",".join(kind for kind in FAULTS if kind not in RECOVERIES),
    help=f"all, or any of {', '.join(FAULTS)}, with commas (default: all but {', '.join(RECOVERIES)})",
)
parser.add_argument("--rate", type=float, default=100, help="the most operations a second at each site")
parser.add_argument("--settle", type=float, default=60, help="seconds that the sites get to converge")
parser.add_argument(
    "--without", choices=["renewals", "mends", "losers"], help="remove a rule, to see the checker fail"
)
options = parser.parse_args()
kinds = list(FAULTS) if options.faults == "all" else options.faults.split(",")
if unknown := set(kinds) - set(FAULTS):
    parser.error(f"no such faults: {', '.join(sorted(unknown))}")

results = []
for seed in options.seed:
    directory = Path(tempfile.mkdtemp(prefix="rreplay-soak-"))
    print(f"seed {seed}; logs, rings and history stay in {directory} unless the run passes", flush=True)
    with Lab(directory) as lab:
        soak = Soak(lab, seed, kinds, rate=options.rate, settle_s=options.settle, without=options.without)
        results.append(
            soak.run(options.seconds or (math.inf if options.count else 300), options.count or math.inf)
        )
    if results[-1].findings:
        print(*samples(results[-1].findings), sep="\n")
        break
    shutil.rmtree(directory)
print(table(results))
if left_out := [kind for kind in FAULTS if kind not in kinds]:
    print(f"Not run: {', '.join(left_out)}")
sys.exit(bool(results[-1].findings))
