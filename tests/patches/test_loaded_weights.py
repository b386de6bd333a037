from types import SimpleNamespace

import pytest
import torch

from glm5_sm120_patch.checkpoint.completeness import missing_weights
from glm5_sm120_patch.core.errors import Refusal
from glm5_sm120_patch.patches.engine.loaded_weights import _checking_load, _is_required

INDEXER = "model.layers.0.self_attn.indexer"
FUSED = f"{INDEXER}.wk_weights_proj.weight"
WK, WEIGHTS_PROJ = f"{INDEXER}.wk.weight", f"{INDEXER}.weights_proj.weight"


@pytest.mark.parametrize(
    ("loaded", "offered", "missing"),
    [
        ({FUSED}, {WK, WEIGHTS_PROJ}, []),
        ({FUSED}, {FUSED}, []),
        ({FUSED}, {WK}, [WEIGHTS_PROJ]),
        (set(), set(), [WK, WEIGHTS_PROJ]),
        (set(), {WK, WEIGHTS_PROJ}, [FUSED]),
    ],
)
def test_a_fused_parameter_needs_each_of_its_parts(loaded, offered, missing):
    assert missing_weights([FUSED], loaded, offered) == missing


def test_a_drafts_weights_are_named_as_in_the_checkpoint():
    required = ["model.layers.78.mtp_block.input_layernorm.weight"]
    assert missing_weights(required, set(), set()) == ["model.layers.78.input_layernorm.weight"]


EXPERTS = "model.layers.3.mlp.experts"
GPTQ_CHECKPOINT = [
    f"{EXPERTS}.{expert}.{projection}_proj.{leaf}"
    for expert in range(2)
    for projection in ("gate", "up", "down")
    for leaf in ("qweight", "scales")
]
GPTQ_FILLED = {f"{EXPERTS}.{w}_{leaf}" for w in ("w13", "w2") for leaf in ("qweight", "scales")}
GPTQ_PARAMETERS = [*GPTQ_FILLED, f"{EXPERTS}.w13_bias", f"{EXPERTS}.w2_bias"]


def load(checkpoint, loaded, architecture="GlmMoeDsaForCausalLM", expert_parallel=False):
    model = SimpleNamespace(
        named_parameters=lambda: [(name, None) for name in GPTQ_PARAMETERS],
        get_submodule=lambda name: None,
        load_weights=lambda weights: list(weights) and loaded,
    )
    model_config = SimpleNamespace(
        architecture=architecture, hf_text_config=SimpleNamespace(n_routed_experts=2)
    )
    engine = SimpleNamespace(
        parallel_config=SimpleNamespace(enable_expert_parallel=expert_parallel)
    )
    return _checking_load(model, model_config, engine)((name, None) for name in checkpoint)


def test_gptq_experts_need_no_biases():
    assert load(GPTQ_CHECKPOINT, GPTQ_FILLED) == GPTQ_FILLED


def test_a_quantised_checkpoint_needs_its_scales():
    with pytest.raises(Refusal, match="w2_scales"):
        load(GPTQ_CHECKPOINT, GPTQ_FILLED - {f"{EXPERTS}.w2_scales"})


def test_one_lost_expert_stops_the_load_unless_other_ranks_may_hold_it():
    checkpoint = [name for name in GPTQ_CHECKPOINT if ".1.up_proj" not in name]
    with pytest.raises(Refusal, match=r"experts\.1\.up_proj\. Check"):
        load(checkpoint, GPTQ_FILLED)
    assert load(checkpoint, GPTQ_FILLED, expert_parallel=True) == GPTQ_FILLED


def test_a_draft_that_is_not_mtp_loads_as_in_stock():
    assert load(GPTQ_CHECKPOINT, None, architecture="Eagle3LlamaForCausalLM") is None


@pytest.mark.parametrize(("dtype", "needs"), [(torch.bfloat16, False), (torch.float8_e4m3fn, True)])
def test_a_layer_that_runs_in_16_bits_needs_a_scale_only_for_an_fp8_weight(dtype, needs):
    from vllm.model_executor.layers.quantization.dequant_linear import DequantLinearMethod

    layer = SimpleNamespace(
        quant_method=object.__new__(DequantLinearMethod), weight=torch.empty(1, dtype=dtype)
    )
    model = SimpleNamespace(get_submodule=lambda name: layer)
    assert _is_required(f"{INDEXER}.wk.weight_scale_inv", True, model) == needs
