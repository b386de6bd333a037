import functools

import pytest
from harness.agreement import Judge
from harness.models import checkpoint


@pytest.fixture(scope="session")
def write(tmp_path_factory):
    """Writes each model once."""
    return functools.cache(lambda spec: checkpoint.write(spec, tmp_path_factory.mktemp("model")))


@pytest.fixture(scope="session")
def judges():
    """For a checkpoint: transformers as it should be, and with sparsity off."""
    return functools.cache(lambda model: (Judge(model), Judge(model, sparse=False)))
