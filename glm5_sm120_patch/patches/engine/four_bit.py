"""Gives a safetensors checkpoint's 4-bit layers our kernels, if the plan says so."""

from types import ModuleType
from typing import Any

from glm5_sm120_patch import models
from glm5_sm120_patch.core import settings, vllm_traits
from glm5_sm120_patch.core.errors import Refusal
from glm5_sm120_patch.core.log import logger
from glm5_sm120_patch.models.spec import is_mtp
from glm5_sm120_patch.planning import four_bit
from glm5_sm120_patch.shim.patch import (
    Patch,
    Wrapper,
    expect_callable,
    expect_parameters,
    expect_text,
    shadowed,
)
from glm5_sm120_patch.shim.plan import plan_of

_HOOK = "BaseModelLoader.load_model"
_LAYERS = "vllm.model_executor.layers"
# What our formats and layers use of vLLM, by module. Importing those here would be too early.
_USED = {
    f"{_LAYERS}.quantization.modelopt": ('"modelopt_mixed"', "def _resolve_layer_field("),
    f"{_LAYERS}.quantization.compressed_tensors.compressed_tensors": (
        "def get_scheme_dict(",
        "def _add_fused_moe_to_target_scheme_map(",
        "self.transform_config",
    ),
    f"{_LAYERS}.fused_moe.routed_experts": ("def expert_map(", "self.swiglu_limit = "),
    "vllm.model_executor.model_loader.reload.layerwise": ("_skip_layerwise_reload",),
}


def _probe(module: ModuleType) -> dict[str, Wrapper]:
    expect_parameters(module, _HOOK, "self, vllm_config, model_config, prefix")
    for name, markers in _USED.items():
        expect_text(name, *markers)
    return {_HOOK: _load_model}


def _load_model(wrapped: Any, loader: Any, args: Any, kwargs: Any) -> Any:
    given = dict(zip(("vllm_config", "model_config"), args, strict=False)) | kwargs
    config, plan = given["vllm_config"], plan_of(given["vllm_config"])
    is_target = given["model_config"].architecture in models.BY_ARCHITECTURE
    is_ours = is_target or is_mtp(given["model_config"].hf_config.model_type)
    if not (plan and plan.four_bit_reason and config.quant_config and is_ours):
        return wrapped(*args, **kwargs)
    from glm5_sm120_patch.backend.four_bit.layers import method_for
    from glm5_sm120_patch.backend.quantised import layers, offload

    kind = type(config.quant_config)  # an MTP draft may make another of these
    theirs = kind.get_quant_method

    def get_quant_method(quant_config: Any, layer: Any, prefix: str) -> Any:
        return method_for(quant_config, layer, prefix) or theirs(quant_config, layer, prefix)

    if is_target:  # it comes first
        layers.MODELS.clear()
    with shadowed(kind, "get_quant_method", get_quant_method), offload.experts_first():
        model = wrapped(*args, **kwargs)
    layers.MODELS[model] = given["model_config"]
    count = len({layer for layer, _ in layers.stores_of(model).values()})
    logger.info("glm5_sm120_patch: our kernels take %d layers of %s.", count, type(model).__name__)
    return model


PATCH = Patch(
    name="four_bit_weights",
    target="vllm.model_executor.model_loader.base_loader",
    trait=vllm_traits.TAKES_OUR_FOUR_BIT_LAYERS,
    reason="Loads NVFP4, int4 and MXFP4 weights into layers that run on our kernels.",
    remove_when="vLLM's own kernels for them run on every card, and keep each global scale.",
    probe=_probe,
    feature=four_bit.FEATURE,
)


_SAVES = ("Worker.save_sharded_state", "Worker.save_tensorized_model")


def _refuse_to_save(wrapped: Any, worker: Any, args: Any, kwargs: Any) -> Any:
    if (plan := plan_of(worker.vllm_config)) and plan.four_bit_reason:
        raise Refusal(
            "no engine could load what this one would save, since our kernels hold its 4-bit "
            f"weights. Set {settings.FOUR_BIT}=vllm for the engine that saves."
        )
    return wrapped(*args, **kwargs)


def _probe_saves(module: ModuleType) -> dict[str, Wrapper]:
    return {path: _refuse_to_save for path in _SAVES if expect_callable(module, path)}


SAVES = Patch(
    name="four_bit_saves",
    target="vllm.v1.worker.gpu_worker",
    trait=vllm_traits.TAKES_OUR_FOUR_BIT_LAYERS,
    reason="Refuses to save an engine's state in our kernels' layout, which no loader reads.",
    remove_when="four_bit_weights goes.",
    probe=_probe_saves,
    feature=four_bit.FEATURE,
)
