"""Short soaks that `make soak` begins with. No two runs are alike, so `make test` leaves them out."""

import sys

import pytest

from tests.soak.runner import Soak

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the soak reads /proc and sets limits")


def test_the_promises_hold_under_overlapping_faults(lab):
    result = Soak(lab, seed=1, kinds=["cut", "one_way", "silent", "kill_agent", "stop_agent"]).run(12)
    assert result.findings == []
    assert result.clean_faults > 1
    assert result.operations["kept"] > 100


def test_the_checker_notices_when_renewals_no_longer_beat_expiries(lab):
    result = Soak(lab, seed=1, kinds=["cut"], settle_s=15, without="renewals").run(6)
    assert any("a renewed session is gone" in finding for finding in result.findings)
