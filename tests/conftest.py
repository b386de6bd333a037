import os

import pytest
import torch

HAS_GPU = torch.cuda.is_available()

if not HAS_GPU:
    # Triton reads this as each kernel is defined, so it comes before any import of ours.
    os.environ["TRITON_INTERPRET"] = "1"
    from harness.cpu import interpreter_speed

    interpreter_speed.install()


@pytest.fixture(scope="session")
def device():
    """Kernel tests run on the GPU if there is one, and otherwise in Triton's interpreter."""
    return torch.device("cuda" if HAS_GPU else "cpu")


@pytest.fixture(scope="module", autouse=True)
def _give_gpu_memory_back():
    yield
    torch.cuda.empty_cache()  # later tests start engines on the same card


def pytest_itemcollected(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    if "device" in item.fixturenames and "device" not in parameters:
        item.add_marker("any_device")
