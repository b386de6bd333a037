import functools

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
