import pytest
from engine.scenarios import SCENARIOS
from harness.engine.pool import Pool


@pytest.fixture(scope="session")
def cpu_engines(tmp_path_factory):
    return Pool(SCENARIOS, tmp_path_factory.mktemp("models"), tmp_path_factory.mktemp("engines"))


@pytest.fixture
def engine(request, cpu_engines):
    return cpu_engines.wait_for(request.param)
