"""Overlapping faults on real servers, with the clients' history held against the promises. Linux only."""

import argparse
import json
import re
import secrets
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

from rreplay.lab import Lab
from tests.soak.faults import FAULTS
from tests.soak.runner import Soak

_SHOWN_OF_A_KIND = 4

parser = argparse.ArgumentParser("python -m tests.soak", description=__doc__)
parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6))
parser.add_argument("--seconds", type=float, default=300)
parser.add_argument("--faults", default=",".join(FAULTS), help=f"any of {', '.join(FAULTS)}, with commas")
parser.add_argument("--rate", type=float, default=100, help="the most operations a second at each site")
parser.add_argument("--without", choices=["renewals", "mends"], help="remove a rule, to see the checker fail")
options = parser.parse_args()
kinds = options.faults.split(",")
if unknown := set(kinds) - set(FAULTS):
    parser.error(f"no such faults: {', '.join(sorted(unknown))}")

directory = Path(tempfile.mkdtemp(prefix="rreplay-soak-"))
print(f"seed {options.seed}; logs, rings and history stay in {directory} unless the run passes", flush=True)
with Lab(directory) as lab:
    result = Soak(lab, options.seed, kinds, options.rate, without=options.without).run(options.seconds)
kinds_found = Counter()
for finding in result.findings:
    kinds_found[kind := re.sub(r"(?s)(: [a-z -]*).*", r"\1", finding)] += 1
    if kinds_found[kind] <= _SHOWN_OF_A_KIND:
        print(finding)
print(json.dumps(vars(result) | {"findings": kinds_found}))
if result.findings:
    sys.exit(1)
shutil.rmtree(directory)
