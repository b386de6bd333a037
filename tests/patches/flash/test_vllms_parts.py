"""The parts of GLM-5.3-Flash that stay vLLM's, each in a process of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from harness import loopback

from glm5_sm120_patch.core.host import TARGET_SMS
from glm5_sm120_patch.kernels.common.card import Card

pytestmark = pytest.mark.slow


def run(module, *arguments, folder):
    inherited = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run(
        [sys.executable, "-m", f"patches.flash.{module}", *arguments],
        cwd=folder,
        env=inherited | loopback.ENVIRONMENT | {"PYTHONPATH": str(Path(__file__).parents[2])},
        stdout=subprocess.PIPE,
        check=True,
    )
    return json.loads(done.stdout.splitlines()[-1])


def test_pools_that_span_chunks_are_right_only_with_our_patch(tmp_path):
    assert run("pool_in_chunks", folder=tmp_path) == {"stock": 2, "ours": 0}


@pytest.mark.parametrize("sm", TARGET_SMS)
def test_mhc_and_linear_attention_compile_and_fit(sm, tmp_path, record_property):
    shared = run("compile_other_layers", str(sm), folder=tmp_path)
    record_property("shared", shared)
    for part in ("mhc_pre", "mhc_post", "mhc_fused", "hc_prenorm", "chunk", "fused_recurrent"):
        assert any(part in name for name in shared), part
    assert max(shared.values()) <= Card(sm, 0, 0).shared_bytes
