"""Pipeline stages for GLM-5.3-Flash, and the ones that cannot work."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from glm5_sm120_patch.core import host, vllm_traits
from glm5_sm120_patch.core.errors import Refusal
from glm5_sm120_patch.planning import flags, flash

FEATURE = f"{flash.FEATURE} in pipeline stages"


def is_used(vllm_config: Any) -> bool:
    return flash.is_used(vllm_config) and vllm_config.parallel_config.pipeline_parallel_size > 1


def check(vllm_config: Any) -> None:
    from vllm.distributed.utils import get_pp_indices

    parallel, config = vllm_config.parallel_config, vllm_config.model_config.hf_text_config
    if parallel.use_sequence_parallel_moe:
        raise Refusal(
            f"with data, tensor and expert parallelism together, each rank holds only some of "
            f"{flash.FEATURE}'s tokens, and the next pipeline stage expects them all. "
            "Remove --enable-expert-parallel or --pipeline-parallel-size."
        )
    layers, count = config.num_hidden_layers, parallel.pipeline_parallel_size
    stages = [range(*get_pp_indices(layers, stage, count)) for stage in range(count)]
    draft = getattr(vllm_config.speculative_config, "method", None)
    caches_prefixes = vllm_config.cache_config.enable_prefix_caching is not False
    check_stages(config.layer_types, stages, draft, caches_prefixes)


def check_runner(vllm_config: Any) -> None:
    """Refuse vLLM's older model runner.

    Workers ask, since vLLM chooses its model runner after the plan is made.
    """
    if not getattr(vllm_config, "use_v2_model_runner", True):
        raise Refusal(
            f"{FEATURE} needs vLLM's V2 model runner. Unset VLLM_USE_V2_MODEL_RUNNER, or remove "
            "the option for which vLLM's log says that it chose the older one."
        )


def check_stages(
    layer_types: Sequence[str],
    stages: Sequence[range],
    draft: str | None,
    caches_prefixes: bool = True,
) -> None:
    """Apply the rules that need no engine, so that doctor can ask about each layout."""
    if not all(stages):
        raise Refusal(
            f"a pipeline stage would hold none of {flash.FEATURE}'s layers. "
            "Lower --pipeline-parallel-size, or correct VLLM_PP_LAYER_PARTITION."
        )
    if draft and not flags.is_mtp(draft):
        raise Refusal(
            f"across pipeline stages {flash.FEATURE} can draft only with its own MTP layer, and "
            f"not with {draft}. Use the method mtp, or tensor parallelism alone."
        )
    sparse = [number for number, kind in enumerate(layer_types) if kind != "linear_attention"]
    bare = [stage for stage in stages if not set(stage).intersection(sparse)]
    if bare and vllm_traits.NEEDS_SPARSE_LAYER_ON_EACH_STAGE():
        raise Refusal(
            f"the pipeline stage that starts on layer {bare[0].start} would hold only linear "
            f"attention, and vLLM {host.vllm_version()} cannot lay out such a stage's cache. "
            f"{_other_stages(sparse, len(layer_types), len(stages))}."
        )
    # vLLM gives a linear stage another block size than the rest, and hangs on a sparse one.
    uniform = bare + [stage for stage in stages if set(stage) <= set(sparse)]
    if uniform and caches_prefixes:
        raise Refusal(
            f"the pipeline stage that starts on layer {uniform[0].start} would hold only one kind "
            "of attention, and vLLM's prefix cache needs linear and sparse layers on each. Choose "
            "other stages with --pipeline-parallel-size or VLLM_PP_LAYER_PARTITION, or pass "
            "--no-enable-prefix-caching."
        )


def _other_stages(sparse: list[int], layers: int, count: int) -> str:
    """Suggest stages that share the sparse layers evenly, each ending on one but for the last."""
    if len(sparse) < count:
        return f"Lower --pipeline-parallel-size to {max(len(sparse), 1)}"
    ends = [sparse[len(sparse) * stage // count - 1] + 1 for stage in range(1, count)]
    sizes = (end - start for start, end in zip([0, *ends], [*ends, layers], strict=True))
    return f"Set VLLM_PP_LAYER_PARTITION={','.join(map(str, sizes))}"
