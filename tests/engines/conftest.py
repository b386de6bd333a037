import functools
import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def pool_of(tmp_path_factory):
    """Gives the one pool of a marks.Suite."""
    folder = tmp_path_factory.mktemp
    return functools.cache(
        lambda suite: suite.pool(suite.scenarios, folder("models"), folder("engines"))
    )


@pytest.fixture
def engine(request, pool_of):
    suite, name = request.param
    return pool_of(suite).wait_for(name)


@pytest.fixture(scope="session")
def output_folder(tmp_path_factory):
    folder = Path(os.environ.get("GLM5_TEST_OUTPUT") or tmp_path_factory.mktemp("engines"))
    folder.mkdir(parents=True, exist_ok=True)
    return folder
