import os
import subprocess
import sys

import pytest
import torch

pytest_plugins = ["harness.gguf_models.fixtures", "harness.session.fixtures"]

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


@pytest.fixture
def sampler(device):
    from glm5_sm120_patch.verify.samples import Sampler

    return Sampler(device)


@pytest.fixture
def command(tmp_path):
    """Runs the command in an empty folder, with no GPU in sight."""

    def run(*arguments, **environment):
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("TRITON_")}
        return subprocess.run(
            [sys.executable, "-m", "glm5_sm120_patch", *arguments],
            env={**inherited, "CUDA_VISIBLE_DEVICES": "", **environment},
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )

    return run


@pytest.fixture(scope="module", autouse=True)
def _give_gpu_memory_back():
    yield
    torch.cuda.empty_cache()  # later tests start engines on the same card


def pytest_itemcollected(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    if "device" in item.fixturenames and "device" not in parameters:
        item.add_marker("any_device")
