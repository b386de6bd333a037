"""Offload that a node cannot hold is refused with its numbers, before any weight is pinned."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from harness.doctor import GLM5_NVFP4
from harness.engine import runner
from harness.engine.scenario import Scenario
from harness.models import checkpoint
from harness.models.quantize import FORMATS
from harness.models.spec import ModelSpec
from harness.releases import NEW_MODEL_CODE

from glm5_sm120_patch import models
from glm5_sm120_patch.checkpoint import config
from glm5_sm120_patch.core import host_memory
from glm5_sm120_patch.core.errors import Refusal
from glm5_sm120_patch.planning import offload
from glm5_sm120_patch.shim.plan import Plan

GIB = 1 << 30
PLAN = Plan(120, "bfloat16")
GGUF = replace(PLAN, gguf_bytes=100 * GIB)


@pytest.mark.parametrize(
    ("plan", "asked", "ranks", "nodes", "said"),
    [
        (GGUF, 30, 2, 1, None),
        (GGUF, 32, 2, 1, "pin 64.0 GiB for this node's 2 ranks, and 64.0 GiB .* Lower it to 31,"),
        (GGUF, 50, 2, 2, None),
        (GGUF, 999, 4, 2, None),  # each rank has only 25 GiB to offload
        (GGUF, 999, 1, 1, "pin 100.0 GiB for this node's 1 rank,"),
        (PLAN, 999, 8, 8, None),
        (PLAN, 999, 4, 4, "pin 9[67]"),  # a quarter of 742 billion weights of 4.5 bits
    ],
)
def test_a_node_holds_its_own_ranks_offload(monkeypatch, plan, asked, ranks, nodes, said):
    monkeypatch.setattr(host_memory, "available_bytes", lambda: 64 * GIB)
    monkeypatch.setattr(models, "spec_of", lambda _: config.read(GLM5_NVFP4, "", False)[0])
    given = SimpleNamespace(cache_config=SimpleNamespace(cpu_offload_gb=asked), model_config=None)
    if said is None:
        assert offload.check_node(plan, given, ranks, nodes) is None
    else:
        with pytest.raises(Refusal, match=said):
            offload.check_node(plan, given, ranks, nodes)


def test_a_spark_cannot_offload(vllm):
    assert "has one memory" in vllm.start(sm=121, cpu_offload_gb=1)["error"]
    assert vllm.start(sm=120, cpu_offload_gb=1)["error"] is None


def test_a_step_repays_the_copy_of_offloaded_experts_unless_the_user_sized_it(sessions):
    def step(form="int4", **arguments):
        declared = {"quantization_config": FORMATS[form].config}
        seen = sessions(NEW_MODEL_CODE).start(config=declared, max_model_len=8192, **arguments)
        assert seen["error"] is None
        return seen["step"]

    assert step() == step("fp8", cpu_offload_gb=1) == 2048
    assert step(cpu_offload_gb=1) == 8192
    assert step(cpu_offload_gb=1, max_num_batched_tokens=512) == 512
    for on_vllms_kernels in ({"moe_backend": "marlin"}, {"enable_lora": True}):
        assert step(cpu_offload_gb=1, **on_vllms_kernels) == 2048
    assert offload.step_tokens(8192) == offload.step_tokens(16_384) == 16_384


@pytest.mark.parametrize(
    "flags",
    [
        "--cpu-offload-gb 1 --cpu-offload-params w2_weight_packed",
        "--offload-group-size 2 --offload-params w2_weight_packed",
    ],
)
def test_weights_that_are_offloaded_by_name_keep_their_names(sessions, flags):
    declared = {"quantization_config": FORMATS["int4"].config}
    seen = sessions(NEW_MODEL_CODE).start_from_flags(flags=flags.split(), config=declared)
    assert (seen["step"], seen["plan"].get("four_bit_reason")) == (2048, None)


@pytest.mark.slow
def test_a_real_worker_stops_before_it_builds_the_model(tmp_path):
    model = checkpoint.write(ModelSpec(), tmp_path / "model")
    scenario = Scenario(ModelSpec(), engine_args={"cpu_offload_gb": 1}, faults=("fill_the_host",))
    outcome = runner.run(scenario, model, tmp_path / "engine")
    assert "0.5 GiB are available" in outcome.error
    assert "Starting to load model" not in outcome.log
