"""The installed Triton keeps GGUF weights in registers, from their load to the tensor cores.

If it did not, results would stay right and take several times as long.
"""

import json
import os
import subprocess
import sys

import pytest

COMPILE = """
import json, sys
from glm5_sm120_patch.cli.check import compile_only
from glm5_sm120_patch.kernels.common import arguments
from glm5_sm120_patch.verify import cases

compiled = compile_only.compile_instead_of_launching(int(sys.argv[1]))
with arguments.allowing_cpu_tensors():
    source = "safetensors" if sys.argv[2].startswith(("NV", "INT")) else "GGUF"
    for name in cases.ALL:
        if name.startswith(source) and f" {sys.argv[2]}," in name:
            cases.ALL[name].launch_on("cpu")
print(json.dumps([[kernel.asm["ttgir"], kernel.asm["ptx"]] for kernel in compiled]))
"""
OTHERS = [(120, "IQ2_XS"), (89, "IQ3_XXS"), (86, "Q8_0"), (80, "Q6_K"), (121, "MXFP4")]
OTHERS += [(120, "NVFP4"), (120, "INT4_128"), (80, "INT4_32")]


@pytest.mark.parametrize(
    ("sm", "type_name"),
    [(120, "Q4_K"), *(pytest.param(*each, marks=pytest.mark.slow) for each in OTHERS)],
)
def test_no_operand_changes_its_layout_on_the_way_to_a_product(sm, type_name):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-c", COMPILE, str(sm), type_name]
    output = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout
    products = [(code, ptx) for code, ptx in json.loads(output) if "tt.dot" in code]
    assert len(products) == 20
    for code, ptx in products:
        assert ptx.count("cvt.f32.f16") < 2 * 128, "a thread decodes its weights more than once"
        before = code[: code.rindex("tt.dot")]
        assert "convert_layout" not in before
        assert "local_alloc %" not in before  # as opposed to the activations' empty buffers
