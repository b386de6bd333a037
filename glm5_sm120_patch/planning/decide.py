"""Whether an engine is ours to serve, and its plan."""

from __future__ import annotations

from typing import Any

from glm5_sm120_patch.core import host, settings
from glm5_sm120_patch.core.version import VERSION
from glm5_sm120_patch.planning import cache_format, dcp, flash, limits, speculation, topk_sharing
from glm5_sm120_patch.shim import state
from glm5_sm120_patch.shim.plan import Plan

ARCHITECTURES = ("GlmMoeDsaForCausalLM", "DeepseekV32ForCausalLM", *flash.ARCHITECTURES)
BACKEND_PATH = "glm5_sm120_patch.backend.attention.backend.SparseMLABackend"


def is_served_model(vllm_config: Any) -> bool:
    model = vllm_config.model_config
    return model is not None and model.architecture in ARCHITECTURES


def names_our_backend(backend: Any) -> bool:
    """CUSTOM means ours unless another package took the name."""
    return bool(
        backend.name == "CUSTOM"
        and (not backend.is_overridden() or backend.get_path() == BACKEND_PATH)
    )


def is_ours(vllm_config: Any) -> bool:
    mode = settings.mode()
    if mode == "off" or not state.is_active or not is_served_model(vllm_config):
        return False
    sm = host.gpu_sm()
    if sm is None:
        return False
    attention = vllm_config.attention_config
    backend = getattr(attention, "backend_per_kind", {}).get("mla_attention", attention.backend)
    if backend is not None:
        return names_our_backend(backend)
    return mode == "force" or sm in host.TARGET_SMS


def make_plan(vllm_config: Any) -> Plan:
    """Raises Refusal if we cannot serve this engine correctly."""
    sm = host.gpu_sm()
    assert sm is not None
    limits.check_gpu(sm)
    limits.check_model(vllm_config.model_config)
    limits.check_features(vllm_config)
    dcp.check(vllm_config)
    if is_flash := flash.is_model(vllm_config.model_config):
        flash.check(vllm_config)
    else:
        topk_sharing.check(vllm_config)
    speculation.check(vllm_config)
    cache = cache_format.choose(
        vllm_config.cache_config.cache_dtype,
        limits.dtype_name(vllm_config.model_config),
        sm,
        flash.why_no_fp8_cache(vllm_config.model_config),
    )
    speculation.check_draft_cache(vllm_config, cache)
    features = [dcp.FEATURE] if dcp.is_used(vllm_config) else []
    features += [flash.FEATURE] if is_flash else []
    return Plan(version=VERSION, sm=sm, kv_cache_dtype=cache, features=features)
