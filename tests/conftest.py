import compileall
import os

import pytest
from hypothesis import HealthCheck, settings

import rreplay
from rreplay.lab import Group, Lab, dump

# Every property test is seeded, and none can fail for the machine being slow.
settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=150, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

FAILED = pytest.StashKey[bool]()


def pytest_configure():
    """Under PYTHONDONTWRITEBYTECODE every agent would compile the package, which doubles its start."""
    compileall.compile_dir(rreplay.__path__[0], quiet=1)


@pytest.fixture
def lab():
    with Lab() as lab:
        yield lab


def start_pair(lab, a=(), b=(), **options):
    """RREPLAY_TEST_PEER_SERVER gives site b another version than site a."""
    servers = {"a": lab.redis(*a), "b": lab.redis(*b, binary=os.environ.get("RREPLAY_TEST_PEER_SERVER"))}
    return lab.sites("a", "b", redis=servers, **options)


@pytest.fixture
def new_pair(lab):
    """Starts sites a and b. `a=` and `b=` are their servers' arguments; the rest goes to `lab.sites`."""
    return lambda **options: start_pair(lab, **options)


@pytest.fixture(scope="module")
def running_pair():
    kept = {}
    yield kept
    for lab in kept:
        lab.__exit__()


@pytest.fixture
def pair(running_pair, request):
    """Two empty sites with default settings, reused within a module until a test fails."""
    if not running_pair:
        lab = Lab()
        try:
            running_pair[lab] = start_pair(lab)
        finally:
            if not running_pair:
                lab.__exit__()
    lab, group = running_pair.popitem()
    try:
        yield group
        if not request.node.stash.get(FAILED, False):
            group.heal()
            group.wait_equal()
            for db, key in dump(group["a"]):
                with group["a"].client(db) as client:
                    client.delete(key)
            assert group.wait_equal() == {}
            running_pair[lab] = group
    finally:
        if not running_pair:
            lab.__exit__()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Show the agents' logs under a failed test, whatever the scope of the lab's fixture."""
    report = yield
    if report.failed and report.when != "teardown":
        item.stash[FAILED] = True
        owners = [value for value in getattr(item, "funcargs", {}).values() if isinstance(value, Lab | Group)]
        if logs := {agent: agent.log_tail(60) for owner in owners for agent in owner.agents}:
            report.sections.append(("agent logs", "\n".join(logs.values())))
    return report
