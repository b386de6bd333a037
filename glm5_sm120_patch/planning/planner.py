"""Makes an engine's whole plan, and writes it into vLLM's config. Doctor makes it here too."""

from typing import Any

from glm5_sm120_patch import models
from glm5_sm120_patch.core import cache_formats, settings
from glm5_sm120_patch.planning import (
    cache_format,
    dcp,
    driver,
    four_bit,
    fusion,
    limits,
    lora,
    nvcc,
    nvfp4,
    offload,
    speculation,
    topk_sharing,
)
from glm5_sm120_patch.planning.gguf import launch as launches
from glm5_sm120_patch.planning.gguf import plan as gguf
from glm5_sm120_patch.shim.plan import Plan, store_plan

# Each has a FEATURE, `is_used(vllm_config)`, and a `check(vllm_config)` for when it is.
_FEATURES = (dcp, gguf, lora, nvfp4)


def make_plan(vllm_config: Any, sm: int) -> Plan:
    """Return the engine's plan, and change nothing.

    Raises Refusal if we cannot serve this engine correctly.
    """
    spec = models.spec_of(vllm_config.model_config)
    limits.check_gpu(sm)
    limits.check_model(spec)
    limits.check_features(vllm_config)
    offload.check_gpu(sm, offload.asked_gib(vllm_config))
    of_family = spec.check_engine(vllm_config)
    features = [feature for feature in _FEATURES if feature.is_used(vllm_config)]
    for feature in features:
        feature.check(vllm_config)
    if spec.has_mhc:
        nvcc.check_mhc(sm)
    if reason := four_bit.why_ours(spec, vllm_config, sm):
        features.append(four_bit)
    driver.check_marlin(spec, vllm_config, sm, beside_ours=bool(reason))
    pattern = topk_sharing.choose_pattern(spec, vllm_config)
    speculation.check(vllm_config)
    speculation.check_driver(vllm_config.speculative_config, sm)
    requested = vllm_config.cache_config.cache_dtype
    cache = cache_format.choose(requested, spec.dtype, sm, spec.why_no_fp8_cache())
    launch = launches.current.get()
    if (launch or reason) and offload.is_used(vllm_config):
        features.append(offload)
    return Plan(
        sm=sm,
        kv_cache_dtype=cache,
        features=(*of_family, *(feature.FEATURE for feature in features)),
        splits_indexer=_splits_indexer(vllm_config.parallel_config) or None,
        fuses_layers=fusion.why_not(vllm_config) is None or None,
        topk_pattern=pattern,
        gguf=launch.header.digest if launch else None,
        gguf_bytes=sum(each.size for each in launch.header.tensors.values()) if launch else None,
        gguf_on_hub=(launch.name, launch.revision) if launch and launch.is_on_hub else None,
        gguf_draft=launch.draft.name if launch and launch.draft else None,
        four_bit_reason=reason,
        skips_self_test=not settings.is_on(settings.SELF_TEST) or None,
        draft_kv_cache_dtype=speculation.choose_draft_cache(vllm_config, cache),
    )


def _splits_indexer(parallel: Any) -> bool:
    have_same_keys = parallel.tensor_parallel_size > parallel.decode_context_parallel_size
    return settings.is_on(settings.SPLIT) and bool(have_same_keys)


def apply(plan: Plan | None, vllm_config: Any) -> None:
    """Write a plan into the config. None removes one that a reused config still carries."""
    if plan:
        vllm_config.cache_config.cache_dtype = cache_formats.named(plan.kv_cache_dtype).name
        if plan.draft_kv_cache_dtype:
            speculation.apply_draft_cache(plan.draft_kv_cache_dtype, vllm_config.speculative_config)
        speculation.free_draft_backend(vllm_config)
        speculation.keep_draft_context_whole(vllm_config)
        driver.choose_tower_backend(vllm_config.model_config, plan.sm)
        if offload.FEATURE in plan.features:
            offload.raise_step(vllm_config)
        if plan.topk_pattern:
            topk_sharing.apply(plan.topk_pattern, vllm_config.model_config.hf_text_config)
        models.spec_of(vllm_config.model_config).configure(vllm_config)
    store_plan(vllm_config, plan)
