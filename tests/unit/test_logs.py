import logging

from rreplay.agent.console import logs


def test_a_warning_that_keeps_coming_is_logged_three_times_a_minute(monkeypatch, caplog):
    log, now = logging.getLogger("repeats"), 100.0
    monkeypatch.setattr(logs.time, "monotonic", lambda: now)
    monkeypatch.setattr(log, "filters", [logs._Repeats()])
    for _ in range(50):
        log.warning("cannot save %s", "100%")
    log.warning("another")
    now += 61
    log.warning("cannot save %s", "100%")
    last = "cannot save 100% (repeats are left out for up to a minute)"
    assert caplog.messages == [*["cannot save 100%"] * 2, last, "another", "cannot save 100%"]
