"""`make soak` begins by showing that its checker can fail: each run here lacks one rule of the product."""

import sys

import pytest

from tests.soak.runner import Soak

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the soak reads /proc and sets limits")


@pytest.mark.parametrize(
    ("rule", "finding"),
    [("renewals", "a renewed session is gone"), ("losers", "lost and is in no conflict log")],
)
def test_the_checker_notices_a_missing_rule(lab, rule, finding):
    result = Soak(lab, seed=1, kinds=["cut"], settle_s=30, without=rule).run(faults=6)
    assert any(finding in each for each in result.findings), result.findings
