"""Mixed types, strided inputs, padding and large batches, on the plugin's kernels."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from harness import loopback
from harness.gguf_models import installs

TESTS = Path(__file__).parents[1]
# Last on the path: the other folders in tests/ would hide real packages.
PROGRAM = (
    f"import runpy, sys; sys.path.append({str(TESTS)!r});"
    "runpy.run_module('backend.gguf_layer_errors', run_name='__main__')"
)


@pytest.mark.parametrize(
    ("device", "compiled", "limit"),
    [
        pytest.param("cpu", "0", 0.02, marks=pytest.mark.slow),
        # The compiled kernels round activations to 8 bits. Types with an offset magnify that,
        # to 0.09 in the worst of 8,192 rows.
        pytest.param("cuda", "1", 0.12, marks=pytest.mark.gpu),
        pytest.param("cuda", "0", 0.03, marks=pytest.mark.gpu),
    ],
)
def test_packed_layers_agree_with_dequantised_ones(device, compiled, limit, tmp_path):
    path = os.pathsep.join(filter(None, [installs.plugin(), os.environ.get("PYTHONPATH")]))
    settings = loopback.ENVIRONMENT | {"PYTHONPATH": path, "VLLM_GGUF_USE_CUDA": compiled}
    command = [sys.executable, "-c", PROGRAM, device, tmp_path]
    subprocess.run(command, env=os.environ | settings, check=True)
    report = json.loads((tmp_path / "errors.json").read_text())
    if compiled == "1" and not report["is_compiled"]:
        pytest.skip(installs.NO_COMPILED_KERNELS)
    errors = report["errors"]
    assert errors
    assert {case: error for case, error in errors.items() if not error < limit} == {}
