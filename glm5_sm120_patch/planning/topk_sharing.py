"""Layers that reuse an earlier layer's top-k, as most of GLM-5.2's do.

Where vLLM gets the sharing wrong it gives wrong tokens and no error, so we refuse.
"""

from __future__ import annotations

import itertools
import json
from typing import Any

from glm5_sm120_patch.checkpoint.sharing import shared_by_pattern, shared_layers
from glm5_sm120_patch.core import host, vllm_traits
from glm5_sm120_patch.core.errors import Refusal


def check(vllm_config: Any) -> None:
    config = vllm_config.model_config.hf_text_config
    shared = shared_layers(config)
    module = _model_module(vllm_config.model_config)
    if 0 in shared:
        raise Refusal(
            "layer 0 is marked as reusing an earlier layer's top-k, and has none before it. "
            "Correct indexer_types or index_topk_pattern in the model's config.json."
        )
    # Before 0.24 a sharing layer still gets an indexer, for which no checkpoint has weights.
    if shared and not vllm_traits.SHARES_TOPK(module):
        raise Refusal(
            f"this model's layers share their top-k, which vLLM {host.vllm_version()} does not "
            "implement. Upgrade to vLLM 0.24 or newer."
        )
    if shared and getattr(vllm_config.parallel_config, "use_ubatching", False):
        raise Refusal(
            "this model's layers share their top-k, and vLLM keeps one buffer for it, which "
            "microbatches would overwrite for each other. Remove --enable-dbo and --ubatch-size."
        )
    if not vllm_traits.READS_INDEXER_TYPES(module):
        _check_pattern_agrees(config, shared)
    if not vllm_traits.SENDS_TOPK_BETWEEN_STAGES(module):
        stages = vllm_config.parallel_config.pipeline_parallel_size
        _check_pipeline_split(config.num_hidden_layers, stages, shared)


def _model_module(model_config: Any) -> str:
    """Where the class that vLLM will build is. An unknown one is taken for the legacy class."""
    registered = model_config.registry.models.get(model_config.architecture)
    parts = getattr(registered, "module_name", "").split(".")
    is_new_class = parts[:2] == ["vllm", "models"]
    return ".".join(parts[:3]) if is_new_class else vllm_traits.LEGACY_MODEL


def _check_pattern_agrees(config: Any, shared: set[int]) -> None:
    if shared_by_pattern(config) != shared:
        pattern = "".join("S" if n in shared else "F" for n in range(config.num_hidden_layers))
        raise Refusal(
            f"vLLM {host.vllm_version()}'s class for this model ignores indexer_types, and the "
            "config's index_topk_freq or index_topk_pattern names other layers. "
            f"Pass --hf-overrides '{json.dumps({'index_topk_pattern': pattern})}'."
        )


def _check_pipeline_split(layers: int, stages: int, shared: set[int]) -> None:
    from vllm.distributed.utils import get_pp_indices

    starts = [get_pp_indices(layers, stage, stages)[0] for stage in range(stages)]
    if broken := [start for start in starts if start in shared]:
        sizes = _nearest_split(starts, layers, shared)
        fix = (
            f"Set VLLM_PP_LAYER_PARTITION={','.join(map(str, sizes))}."
            if sizes
            else "Lower --pipeline-parallel-size: too few layers have an indexer."
        )
        raise Refusal(
            f"a pipeline stage would start on layer {broken[0]}, which reuses an earlier layer's "
            f"top-k, and vLLM {host.vllm_version()} does not send that between stages. {fix}"
        )


def _nearest_split(starts: list[int], layers: int, shared: set[int]) -> list[int] | None:
    """Stage sizes with each start moved to the closest free layer that has an indexer."""
    free = [layer for layer in range(layers) if layer not in shared]
    if len(free) < len(starts):
        return None
    moved = []
    for start in starts:
        moved.append(min((abs(layer - start), layer) for layer in free)[1])
        free.remove(moved[-1])
    return [end - start for start, end in itertools.pairwise([*sorted(moved), layers])]
