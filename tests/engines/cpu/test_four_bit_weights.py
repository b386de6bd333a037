"""NVFP4, int4 and MXFP4 safetensors on our kernels, against transformers on the decoded weights."""

from dataclasses import replace

from engines import checks
from engines.cpu.published_flash import MODEL
from engines.flag_checks import PREFETCH
from harness.agreement import DRAFT_REGRET_LIMIT, ROUNDING_LIMIT, SHARE_OF_DENSE_LIMIT
from harness.engine.marks import Suite
from harness.engine.scenario import Batch, Scenario, mtp, parallel, random_prompts
from harness.models.spec import ModelSpec

from glm5_sm120_patch.core.host import TESTED_RELEASES

OURS = {"GLM5_SM120_4BIT_KERNELS": "ours"}
GLM = ModelSpec(layers="FS", mtp=True)
DRAFTS = {"speculative_config": mtp(1)["speculative_config"] | {"moe_backend": "triton"}}
MXFP8_DRAFT = {"speculative_config": mtp(1)["speculative_config"] | {"moe_backend": "marlin"}}
TWO_RANKS = parallel(tensor=2)
BY_EXPERT = TWO_RANKS | {"enable_expert_parallel": True}
# Without a named backend, the plan chooses.
UNNAMED = {"moe_backend": "auto"}


def serving(form, arguments=(), model=GLM, **changes):
    text_only = {"language_model_only": True} if model.vision else {}
    scenario = Scenario(
        replace(model, quantization=form),
        {"scored": Batch(random_prompts(model, 6, 56), new_tokens=6)},
        engine_args={"kv_cache_dtype": "bfloat16"} | DRAFTS | text_only | dict(arguments),
        environment=OURS,
    )
    return replace(scenario, **changes)


WITH_FP8_DRAFT = {"model": MODEL, "faults": ("dequantise_in_torch",)}
SERVING = {
    "nvfp4-chosen": serving("nvfp4-own-scales", UNNAMED, environment={}, self_tests=True),
    "nvfp4-tp2": serving("nvfp4-own-scales", TWO_RANKS, release=TESTED_RELEASES[-1]),
    "int4-tp2": serving("int4", TWO_RANKS, self_tests=True),
    "int4-by-64-ep2": serving("int4-by-64", BY_EXPERT, sm=80),
    "int4-fp16": serving("int4", {"dtype": "float16", "kv_cache_dtype": "float16"}, sm=86),
    "int4-prefetched": serving("int4", UNNAMED | PREFETCH, environment={}),
    "mxfp4": serving("mxfp4", self_tests=True),
    "flash-by-layer": serving(
        "flash-by-layer", UNNAMED | MXFP8_DRAFT, environment={}, **WITH_FP8_DRAFT
    ),
    "flash-nvfp4-fp8": serving("flash-nvfp4-fp8", **WITH_FP8_DRAFT),
    "flash-linear-attention-tp2": serving("flash-linear-attention", TWO_RANKS, MODEL),
}
OTHERS = {
    "offload": serving(
        "int4",
        {"cpu_offload_gb": 0.0005},
        faults=("offload_from_cpu",),
        release=TESTED_RELEASES[-1],
    ),
    "left-to-vllm": serving(
        "nvfp4-own-scales",
        {"moe_backend": "emulation"},
        environment={"GLM5_SM120_4BIT_KERNELS": "vllm"},
    ),
    "lacks-a-scale": serving("int4", model=replace(GLM, lacks="expert-scale")),
}
SUITE = Suite(SERVING | OTHERS)


def on_engines(*names):
    return SUITE.each(names, "four-bit-{}".format)


@on_engines(*SERVING)
def test_the_target_and_its_draft_agree_with_transformers(engine, record_property):
    scored = engine.batch("scored")
    ours, dense = engine.judge.distances(scored), engine.dense_judge.distances(scored)
    record_property("distances", repr((ours, dense)))
    assert ours.within_top_k < ROUNDING_LIMIT["bfloat16"]
    assert ours.past_top_k < SHARE_OF_DENSE_LIMIT * dense.past_top_k
    assert engine.judge.draft_quality(scored[:1]).regret < DRAFT_REGRET_LIMIT


@on_engines(*SERVING)
def test_our_kernels_serve_it_and_the_warm_up_missed_no_variant(engine):
    for worker in engine.outcome.succeeded().workers:
        checks.pins(worker, engine.scenario.release, engine.scenario.sm)
        assert "quantised.unsorted_experts" in worker.launches
        assert worker.variants_missed_by_our_warm_up == []
    assert "Our kernels multiply the 4-bit weights, since " in engine.outcome.log


@on_engines("nvfp4-chosen", "flash-by-layer")
def test_unequal_global_scales_choose_our_kernels(engine):
    assert "one global scale" in engine.worker.status["plan"]["four_bit_reason"]


@on_engines("nvfp4-chosen", "int4-tp2", "mxfp4")
def test_the_self_test_covers_the_types(engine):
    for worker in engine.outcome.succeeded().workers:
        steps = " ".join(worker.status["self_test"]["errors"])
        assert "the 4-bit experts in" in steps
        assert all(product.split()[1] in steps for product in worker.profiled_tokens)


@on_engines("offload")
def test_routed_experts_are_offloaded_first(engine):
    assert any(name.endswith("host_gate_blocks") for name in engine.worker.offloaded)
    assert all(".experts." in name for name in engine.worker.offloaded)


@on_engines("left-to-vllm")
def test_on_vllms_kernels_unequal_global_scales_stop_the_load(engine):
    assert "GLM5_SM120_4BIT_KERNELS=ours keeps each" in engine.outcome.error


@on_engines("lacks-a-scale")
def test_one_experts_lost_scale_stops_the_load(engine):
    assert "model.layers.1.mlp.experts.2.up_proj.weight_scale" in engine.outcome.error
