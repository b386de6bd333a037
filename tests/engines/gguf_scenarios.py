"""The engines that serve a GGUF file."""

from dataclasses import replace

from harness import gpu
from harness.engine.marks import Suite
from harness.engine.scenario import Batch, Scenario, mtp, parallel, random_prompts
from harness.gguf_models import vocabulary
from harness.gguf_models.engines import FOLDER, ON_HUB, ORIGINAL, PLUGIN, GgufPool
from harness.gguf_models.spec import GgufSpec
from harness.releases import LEGACY_MODEL_CODE, NEW_MODEL_CODE

from glm5_sm120_patch.core.host import TESTED_RELEASES

BF16, FP8 = {"kv_cache_dtype": "bfloat16"}, {"kv_cache_dtype": "fp8"}
EXPERT_PARALLEL = {"enable_expert_parallel": True}
FIRST_SERVED = TESTED_RELEASES.index("0.24.0")

# A dense layer, experts with gate and up in one type, and experts with them in two.
MIXED = GgufSpec(layers="FSS", tensors_a_shard=30, spare_indexers=True)
GLM5 = GgufSpec()
GLM52 = GgufSpec(layers="FS", mtp=True, tensors_a_shard=30)
WIDE = replace(GLM52, expert_width=512)  # a block for each of two ranks
# The converter gives both kinds of attention as many heads.
FLASH = GgufSpec(family="flash", layers="LF", heads=2, mtp=True, mix="flash", tensors_a_shard=30)
DEEPSEEK = GgufSpec(family="deepseek", yarn=True, mtp=True, mix="q4-k-experts")
NVFP4 = replace(GLM52, mix="nvfp4")

MESSAGES = [{"role": "user", "content": "hello"}]
ORDINARY_TOKEN = 1


def chats(spec):
    """A request for each end-of-turn id, and one for an ordinary token, that must yield it."""
    return {
        str(token): {
            "messages": MESSAGES,
            "max_tokens": 2,
            "logit_bias": {token: 100},
            "return_token_ids": True,
        }
        for token in (*vocabulary.end_ids(spec.vocabulary), ORDINARY_TOKEN)
    }


SCORED = {"scored": Batch(random_prompts(MIXED, 56), new_tokens=2)}
# The first sequence stays within the top-k to its end.
DRAFTED = {"scored": Batch(random_prompts(GLM52, 6, 56), new_tokens=8)}
PLAIN = Scenario(GLM5, SCORED, engine_args=BF16)
DRAFTING = Scenario(GLM52, DRAFTED, engine_args=BF16 | mtp(1))
_TWO_RANKS = replace(DRAFTING, model=WIDE, engine_args=BF16 | mtp(1) | parallel(tensor=2))
# Its experts are one block wide, so two ranks can only take whole ones.
_BY_EXPERT = replace(DRAFTING, engine_args=_TWO_RANKS.engine_args | EXPERT_PARALLEL)
_OFFLOADING = replace(PLAIN, model=MIXED, faults=("offload_from_cpu",))

DENSE_DRAFTS = ("eagle3", "dflash2", "dspark")
QUICK = "k-quants"
SCENARIOS = {
    QUICK: replace(PLAIN, model=MIXED),
    "bf16": replace(PLAIN, model=replace(GLM5, mix="bf16")),
    "i-quants": replace(
        PLAIN,
        model=replace(GLM5, mix="i-quants"),
        sm=80,
        named=FOLDER,
        engine_args={},
        self_tests=True,
    ),
    "four-bit-cache": replace(PLAIN, engine_args={"kv_cache_dtype": "nvfp4"}, self_tests=True),
    "mxfp4-sized": replace(PLAIN, model=replace(GLM5, mix="mxfp4"), sizes_its_cache=True),
    "sized-legacy": replace(PLAIN, sizes_its_cache=True, release=LEGACY_MODEL_CODE),
    # llama.cpp's own mix and shards, as a user would serve them.
    "served": replace(
        PLAIN,
        model=replace(GLM5, mix="f16", requantized="Q4_K_M", tensors_a_shard=20),
        chats=chats(GLM5),
        named=ON_HUB,
        engine_args=FP8,
        over_http=True,
    ),
    # With every flag that the plugin's users give.
    "beside-the-plugin": replace(
        DRAFTING,
        overlay=PLUGIN,
        engine_args=DRAFTING.engine_args
        | {"tokenizer": ORIGINAL}
        | dict.fromkeys(("quantization", "load_format", "config_format"), "gguf"),
    ),
    "nvfp4-tp2": replace(_TWO_RANKS, model=NVFP4, self_tests=True),
    "nvfp4-ep2": replace(_BY_EXPERT, model=NVFP4),
    "deepseek": replace(DRAFTING, model=DEEPSEEK, self_tests=True),
    "deepseek-legacy": replace(
        DRAFTING,
        model=DEEPSEEK,
        release=LEGACY_MODEL_CODE,
        engine_args=DRAFTING.engine_args | {"tokenizer": ORIGINAL},
    ),
    "mtp-file": replace(_TWO_RANKS, model=replace(WIDE, mtp_apart=True), named=FOLDER),
    **{
        method: replace(
            DRAFTING,
            model=GgufSpec(layers="FSFS", mix="q8_0"),
            engine_args={"speculative_config": {"method": method, "num_speculative_tokens": 3}},
        )
        for method in DENSE_DRAFTS
    },
    "flash": replace(DRAFTING, model=FLASH, self_tests=True),
    "flash-tp2": replace(_TWO_RANKS, model=FLASH),
    "flash-ep2": replace(_BY_EXPERT, model=FLASH, release=TESTED_RELEASES[-1]),
    "flash-pp2": replace(
        PLAIN,
        model=replace(FLASH, layers="LFLF"),
        engine_args=BF16 | parallel(pipeline=2) | {"tokenizer": ORIGINAL},
    ),
    # Less than the experts' bytes, and more.
    "offload": replace(_OFFLOADING, engine_args=BF16 | {"cpu_offload_gb": 0.0007}),
    "offload-legacy": replace(
        _OFFLOADING, release=LEGACY_MODEL_CODE, engine_args=BF16 | {"cpu_offload_gb": 0.005}
    ),
    "tp2": replace(_TWO_RANKS, faults=("forget_generated_folders",)),
    "tp2-legacy": replace(_TWO_RANKS, release=LEGACY_MODEL_CODE, self_tests=True),
    "ep2": replace(_BY_EXPERT, self_tests=True),
    "ep2-legacy": replace(_BY_EXPERT, release=LEGACY_MODEL_CODE),
    "pp2": replace(PLAIN, engine_args=BF16 | parallel(pipeline=2)),
    "dcp2": replace(PLAIN, model=WIDE, engine_args=BF16 | parallel(tensor=2, decode_context=2)),
    **{
        release: replace(DRAFTING, release=release)
        for release in TESTED_RELEASES[FIRST_SERVED:]
        if release not in (LEGACY_MODEL_CODE, NEW_MODEL_CODE)
    },
}
BROKEN = {
    "loses-a-tensor": replace(PLAIN, faults=("lose_final_norm",)),
    "misdecodes": replace(PLAIN, faults=("misdecode_gguf",), self_tests=True),
}
WITH_DRAFTS = [
    name
    for name, each in SCENARIOS.items()
    if each.model.mtp and "speculative_config" in each.engine_args
]

_LARGER = replace(MIXED, top_k=2048, hidden=1024, vocabulary=4096, experts=8, mtp=True)
_ON_GPU = Scenario(
    _LARGER,
    # Steps of a few tokens, of hundreds and of thousands, which take different kernels.
    {"scored": Batch(random_prompts(_LARGER, 10, 700, 3500), new_tokens=48)},
    device="cuda",
    sm=gpu.pose(),
    engine_args=BF16,
    faults=("forbid_deep_gemm",),
)
_I_QUANTS = replace(_LARGER, mix="i-quants", tensors_a_shard=0)
ON_GPU = {
    "k-quants-served": replace(_ON_GPU, chats=chats(_LARGER), named=FOLDER, over_http=True),
    "k-quants-mtp-fp8": replace(_ON_GPU, engine_args=FP8 | mtp(2)),
    "i-quants-sm80-offload": replace(
        _ON_GPU, model=_I_QUANTS, sm=80, engine_args={"cpu_offload_gb": 0.002}
    ),
    "four-types-cold": replace(
        _ON_GPU,
        model=replace(_LARGER, mix="four-types"),
        faults=(*_ON_GPU.faults, "empty_triton_cache"),
    ),
    # It is compiled by torch.compile.
    "legacy-mtp": replace(_ON_GPU, release=LEGACY_MODEL_CODE, engine_args=BF16 | mtp(1)),
}
SUITE = Suite(SCENARIOS | BROKEN, {QUICK}, GgufPool)


def on_engines(*names):
    """Run a test once for each name. Its `engine` fixture is a pool.Run."""
    return SUITE.each(names, "gguf-{}".format)
