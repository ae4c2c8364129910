"""Long runs and replays: `python -m tests.simulator [SCENARIO] [--seeds N] [--first N] [--trace]`."""

import argparse
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

from rreplay.lab import Lab
from tests.simulator.runner import Runner
from tests.simulator.scenarios import SCENARIOS

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("scenario", nargs="?", default="", help="a part of its name")
parser.add_argument("--seeds", type=int, default=200)
parser.add_argument("--first", type=int, default=0)
parser.add_argument("--sites", type=int)
parser.add_argument("--trace", action="store_true", help="print every step of the first seed")
options = parser.parse_args()

broken = False
with Lab() as lab, tempfile.TemporaryDirectory() as directory:
    runner = Runner(lab, Path(directory))
    for scenario in (s for s in SCENARIOS if options.scenario in s.__name__):
        totals, faults = Counter(), defaultdict(list)
        for seed in range(options.first, options.first + (1 if options.trace else options.seeds)):
            try:
                totals += runner.run(scenario, seed, options.sites, options.trace)
            except Exception as error:
                if options.trace:
                    raise
                faults[repr(error).partition("\\n")[0][:100]].append(seed)
        print(scenario.__name__, dict(totals), "faults:", dict(faults) or "none", flush=True)
        broken = broken or bool(faults)
sys.exit(broken)
