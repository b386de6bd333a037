"""The engines that serve a GGUF file."""

from dataclasses import replace

from harness import gpu
from harness.engine.marks import Suite
from harness.engine.scenario import Batch, Scenario, mtp, parallel, random_prompts
from harness.gguf_models.engines import GgufPool
from harness.gguf_models.spec import GgufSpec
from harness.releases import LEGACY_MODEL_CODE, NEW_MODEL_CODE

from glm5_sm120_patch.core.host import TESTED_RELEASES

BF16 = {"kv_cache_dtype": "bfloat16"}
FIRST_WITH_PLUGIN = TESTED_RELEASES.index("0.24.0")

# A dense layer, experts with gate and up in one type, and experts with them in two.
MIXED = GgufSpec(layers="FSS", tensors_a_shard=30, spare_indexers=True)
GLM5 = GgufSpec()
GLM52 = GgufSpec(layers="FS", mtp=True, tensors_a_shard=30)
WIDE = replace(GLM52, expert_width=512)  # a block for each of two ranks

SCORED = {"scored": Batch(random_prompts(MIXED, 56), new_tokens=2)}
# The first sequence stays within the top-k to its end.
DRAFTED = {"scored": Batch(random_prompts(GLM52, 6, 56), new_tokens=8)}
PLAIN = Scenario(GLM5, SCORED, engine_args=BF16)
DRAFTING = Scenario(GLM52, DRAFTED, engine_args=BF16 | mtp(1))
ATTEMPTS = {
    "another config": {"hf_overrides": {"routed_scaling_factor": 1.0}},
    "expert parallel": {"enable_expert_parallel": True},
}
_TWO_RANKS = replace(DRAFTING, model=WIDE, engine_args=BF16 | mtp(1) | parallel(tensor=2))

QUICK = "k-quants"
SCENARIOS = {
    QUICK: replace(PLAIN, model=MIXED, attempts=ATTEMPTS),
    "bf16": replace(PLAIN, model=replace(GLM5, mix="bf16")),
    "q8_0": replace(PLAIN, model=replace(GLM5, mix="q8_0"), sm=80, engine_args={}),
    # llama.cpp's own mix and shards, as a user would serve them.
    "served": replace(
        PLAIN,
        model=replace(GLM5, mix="f16", requantized="Q4_K_M", tensors_a_shard=20),
        engine_args={"kv_cache_dtype": "fp8"},
        over_http=True,
    ),
    "tp2": _TWO_RANKS,
    "tp2-legacy": replace(_TWO_RANKS, release=LEGACY_MODEL_CODE),
    "pp2": replace(PLAIN, engine_args=BF16 | parallel(pipeline=2)),
    "dcp2": replace(PLAIN, model=WIDE, engine_args=BF16 | parallel(tensor=2, decode_context=2)),
    **{
        release: replace(DRAFTING, release=release)
        for release in TESTED_RELEASES[FIRST_WITH_PLUGIN:]
        if release not in (LEGACY_MODEL_CODE, NEW_MODEL_CODE)
    },
}
BROKEN = {"loses-a-tensor": replace(PLAIN, faults=("lose_final_norm",))}
WITH_DRAFTS = [name for name, each in SCENARIOS.items() if "speculative_config" in each.engine_args]

_LARGER = replace(MIXED, top_k=2048, hidden=1024, vocabulary=4096, experts=8, mtp=True)
_ON_GPU = Scenario(
    _LARGER,
    # Both sides of 64 tokens a step, where the plugin changes its kernels for experts.
    {"scored": Batch(random_prompts(_LARGER, 10, 700, 3500), new_tokens=48)},
    device="cuda",
    sm=gpu.pose(),
    engine_args=BF16,
    faults=("forbid_deep_gemm",),
)
ON_GPU = {
    "k-quants": replace(_ON_GPU, over_http=True),
    "k-quants-mtp": replace(_ON_GPU, engine_args=BF16 | mtp(2)),
    "k-quants-triton": replace(_ON_GPU, environment={"VLLM_GGUF_USE_CUDA": "0"}),
    "k-quants-legacy": replace(_ON_GPU, release=LEGACY_MODEL_CODE),
    "q8_0": replace(_ON_GPU, model=replace(_LARGER, mix="q8_0", tensors_a_shard=0)),
    "bf16": replace(_ON_GPU, model=replace(_LARGER, mix="bf16", tensors_a_shard=0)),
}
SUITE = Suite(SCENARIOS | BROKEN, {QUICK}, GgufPool)


def on_engines(*names):
    """Run a test once for each name. Its `engine` fixture is a pool.Run."""
    return SUITE.each(names, "gguf-{}".format)
