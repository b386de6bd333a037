"""Sleep at both levels and reloads, with a stand-in for the allocator."""

import re
from dataclasses import replace

import pytest
from engines.sleep_checks import wakes_as_it_was
from harness.engine.scenario import Scenario, mtp, parallel
from harness.gguf_models.spec import GgufSpec
from harness.models.spec import ModelSpec
from harness.releases import LEGACY_MODEL_CODE

from glm5_sm120_patch.core.host import TESTED_RELEASES

pytestmark = pytest.mark.slow

SIZES = {"hidden": 256, "vocabulary": 64, "heads": 2, "experts": 2, "top_k": 8}
PLAIN = Scenario(ModelSpec(**SIZES), faults=("sleep_on_cpu",))
GGUF = replace(PLAIN, model=GgufSpec(**SIZES, mix="i-quants", mtp=True), engine_args=mtp(1))
BY_EXPERT = parallel(tensor=2) | {"enable_expert_parallel": True}


def offloading(scenario, **form):
    return replace(
        scenario,
        model=replace(scenario.model, experts=4, active_experts=1, **form),
        engine_args=scenario.engine_args | {"cpu_offload_gb": 0.00023, "moe_backend": "auto"},
        faults=(*scenario.faults, "offload_from_cpu"),
    )


SCENARIOS = {
    "safetensors": replace(PLAIN, engine_args={"kv_cache_dtype": "nvfp4"}),
    "four-bit-weights": replace(
        PLAIN,
        model=ModelSpec(**SIZES, quantization="nvfp4-own-scales"),
        environment={"GLM5_SM120_4BIT_KERNELS": "ours"},
    ),
    "gguf": GGUF,
    # These wake with other experts on the card than they started with.
    "gguf-offloaded": offloading(GGUF, mix="i-quants"),
    "four-bit-offloaded": offloading(PLAIN, quantization="nvfp4-own-scales"),
    "gguf-legacy": replace(GGUF, release=LEGACY_MODEL_CODE),
    "gguf-by-expert": replace(GGUF, engine_args=BY_EXPERT, release=TESTED_RELEASES[-1]),
}


@pytest.mark.parametrize("name", SCENARIOS)
def test_an_engine_wakes_as_it_was_and_a_damaged_reload_stops_it(tmp_path, name):
    outcome = wakes_as_it_was(SCENARIOS[name], tmp_path, prompt_length=12)
    lost = sorted(map(int, re.findall(r"sleep discarded (\d+) bytes", outcome.log)))
    assert lost[0] == 0 < lost[-1]
