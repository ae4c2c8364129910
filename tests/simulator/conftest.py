import pytest

from rreplay.lab import Lab
from tests.simulator.runner import Runner


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    with Lab() as lab:
        yield Runner(lab, tmp_path_factory.mktemp("simulator"))
