import pytest

from rreplay.lab import Lab


@pytest.fixture
def lab():
    with Lab() as lab:
        yield lab


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Show the agents' logs under a failed test, whatever the scope of the lab's fixture."""
    report = yield
    if report.failed and report.when != "teardown":
        labs = [value for value in getattr(item, "funcargs", {}).values() if isinstance(value, Lab)]
        if logs := [agent.log_tail(60) for lab in labs for agent in lab.agents]:
            report.sections.append(("agent logs", "\n".join(logs)))
    return report
