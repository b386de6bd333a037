"""A compiler pass that fails by chance does not stop a launch."""

import importlib
import pkgutil
from unittest import mock

import pytest

from glm5_sm120_patch import kernels
from glm5_sm120_patch.kernels.common import compiling

MODULES = pkgutil.walk_packages(kernels.__path__, f"{kernels.__name__}.")
KERNELS = {
    name: kernel
    for module in MODULES
    for name, kernel in vars(importlib.import_module(module.name)).items()
    if name.endswith("_kernel")
}
BY_CHANCE = RuntimeError("PassManager::run failed")


def launch(kernel, *outcomes):
    """Return what the launch gave or raised, and Triton's own `run` as a mock."""
    with mock.patch.object(type(kernel), "run", side_effect=outcomes) as run:
        try:
            return kernel[(3,)](1, SIZE=2), run
        except RuntimeError as failure:
            return failure, run


@pytest.mark.parametrize("name", KERNELS)
def test_every_kernel_is_compiled_again_with_the_same_arguments(name):
    kernel = KERNELS[name]
    result, run = launch(kernel, BY_CHANCE, BY_CHANCE, "launched", "launched twice")
    assert result == "launched"
    assert run.call_args_list == [mock.call(kernel, 1, grid=(3,), warmup=False, SIZE=2)] * 3


def test_a_pass_that_always_fails_is_reported():
    result, run = launch(KERNELS["_attention_kernel"], *[BY_CHANCE] * 100)
    assert (result, run.call_count) == (BY_CHANCE, compiling.ATTEMPTS)


def test_any_other_failure_is_reported_at_once():
    failure = RuntimeError("Triton Error [CUDA]: an illegal memory access was encountered")
    assert launch(KERNELS["_attention_kernel"], failure, "launched")[0] is failure
