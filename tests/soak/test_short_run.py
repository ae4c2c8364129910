"""A few faults of links and agents. `make soak` has every fault and every workload."""

import sys

import pytest

from tests.soak import workloads
from tests.soak.runner import Soak


@pytest.mark.skipif(sys.platform != "linux", reason="the soak reads /proc and sets limits")
def test_the_promises_hold_under_overlapping_faults(lab):
    kinds = ["cut", "one_way", "silent", "kill_agent", "stop_agent"]
    data = [workloads.Counters, workloads.Registers, workloads.Sets, workloads.Transactions]
    result = Soak(lab, seed=1, kinds=kinds, workloads=data, rate=50).run(faults=10)
    assert result.findings == []
    assert result.clean_faults == 10
    assert result.operations["kept"] > 50
