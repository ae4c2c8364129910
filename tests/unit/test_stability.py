from rreplay.core.frames import ALL_SLOTS
from rreplay.core.sites.reports import Report
from rreplay.core.sites.stability import Stability


def test_a_report_of_a_frame_that_never_left_its_agent_holds_up_no_later_epoch():
    stability, applied = Stability("a", "0"), {"a/0/1": 9, "b/0/1": 4, "b/0/2": 1}

    def stable(origin, seq, handled):
        reports = {
            (site, "0"): Report(site, "0", ALL_SLOTS, origin, seq, handled, handled, "", "") for site in "ab"
        }
        return stability.stable(reports, "ab", applied, applied)["a/0/1"]

    assert stable("b/0/1", 5, {"a/0/1": 3}) == 0
    assert stable("b/0/2", 1, {"a/0/1": 9}) == 9
