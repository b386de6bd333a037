"""The kernels compile and fit under the oldest Triton that we support.

It reads less Python than the installed one, and lays out shared memory in other ways.
"""

import json
import os
import subprocess
import sys

import pytest
from harness import installs
from harness.served_cases import SERVED, four_bit_readers_that_run_alone

OLDEST = "3.6.0"
COMPILE = """
import json, sys, triton
from glm5_sm120_patch.cli.check import compile_only

print(json.dumps([triton.__version__, [compile_only._compile_case(120, n) for n in sys.argv[1:]]]))
"""
# Each variant of attention parses all of its steps.
QUICK = ["attention: bfloat16, 4-bit cache, 16 heads, large batch", "4-bit cache writer: bfloat16"]


@pytest.mark.parametrize(
    "names", [QUICK, pytest.param(SERVED, marks=pytest.mark.slow)], ids=["4-bit", "served"]
)
def test_it_compiles_and_fits_on_sm120(names):
    environment = {name: value for name, value in os.environ.items() if "TRITON" not in name}
    environment["PYTHONPATH"] = installs.package("triton", OLDEST)
    command = [sys.executable, "-c", COMPILE, *names]
    output = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout
    version, results = json.loads(output)
    assert (version, len(results)) == (OLDEST, len(names))
    assert [result for result in results if not result["ok"]] == []
    assert four_bit_readers_that_run_alone(results) == []
