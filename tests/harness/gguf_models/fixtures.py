"""A small GGUF file that tests can change."""

import pytest

from harness.gguf_models import convert, files
from harness.gguf_models.spec import GgufSpec

SMALL = GgufSpec(layers="FS", heads=2, hidden=256, vocabulary=64, experts=2, mtp=True)


@pytest.fixture(scope="session")
def small():
    return SMALL


@pytest.fixture(scope="session")
def small_tensors():
    return convert.tensors_of(files.weights_of(SMALL), SMALL)


@pytest.fixture
def write(small_tensors, tmp_path):
    """Writes SMALL and returns its shards. In `tensors` and `metadata`, None removes an entry."""

    def changed(entries, changes):
        return {key: value for key, value in (entries | changes).items() if value is not None}

    def write(tensors=(), metadata=(), name="model.gguf", **options):
        metadata = changed(convert.metadata_of(SMALL.config()), dict(metadata))
        tensors = changed(small_tensors, dict(tensors))
        return convert.write(tmp_path / name, metadata, tensors, **options)

    return write
