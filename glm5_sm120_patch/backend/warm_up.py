"""Launches each kernel variant that an engine can need, on its real caches.

Every index is unused and every length 0, so no cache is read, and no rank waits for another.
"""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import torch

from glm5_sm120_patch import kernels
from glm5_sm120_patch.backend.workload import Workload, attention_layers
from glm5_sm120_patch.core import cache_formats
from glm5_sm120_patch.kernels.attention import merge
from glm5_sm120_patch.kernels.common import formats
from glm5_sm120_patch.kernels.dcp import topk as dcp_topk
from glm5_sm120_patch.kernels.dcp.positions import Shard


def launch_every_variant(vllm_config: Any) -> None:
    layers = attention_layers(vllm_config)
    if not layers:  # a pipeline stage can have none
        return
    workload = Workload.of(vllm_config)
    # The draft's cache can be laid out unlike the target's.
    for layer in {_cache(layer).stride(): layer for layer in layers}.values():
        _attend(layer, workload, vllm_config.model_config.dtype)
    config = vllm_config.model_config.hf_text_config
    # The pooled indexer pads its heads to 32.
    heads = (
        max(config.index_n_heads, 32) if hasattr(config, "index_kpool") else config.index_n_heads
    )
    for cache in _indexer_caches(vllm_config):
        _score(cache, heads, speculates=vllm_config.speculative_config is not None)
    if shard := layers[0].impl.shard:
        _merge_topk(shard, config.index_topk, workload.device)


def _cache(layer: Any) -> torch.Tensor:
    return layer.kv_cache[0] if isinstance(layer.kv_cache, list) else layer.kv_cache  # up to 0.18


def _indexer_caches(vllm_config: Any) -> list[torch.Tensor]:
    layers = vllm_config.compilation_config.static_forward_context.values()
    caches = [_cache(layer) for layer in layers if hasattr(layer, "kv_cache")]
    tensors = [cache for cache in caches if isinstance(cache, torch.Tensor)]
    return list(
        {c.stride(): c for c in tensors if c.shape[-1] == cache_formats.INDEXER_ROW_BYTES}.values()
    )


def _attend(layer: Any, workload: Workload, dtype: torch.dtype) -> None:
    fewest_tokens = {
        (tiling.tile, tiling.runs > 1 and merge.padded(tiling.runs)): tokens
        for tokens, tiling in reversed(workload.tilings().items())
    }
    picks = layer.impl.picks
    for tokens in fewest_tokens.values():
        q = picks.new_zeros(tokens, workload.heads, layer.impl.head_size, dtype=dtype)
        batch = SimpleNamespace(
            block_table=picks.new_zeros(1, 1), request_of_token=picks.new_zeros(tokens)
        )
        layer.impl.attend(q, _cache(layer), picks.new_full((tokens, workload.picks), -1), batch)


def _score(cache: torch.Tensor, heads: int, speculates: bool) -> None:
    def zeros(dtype: torch.dtype, *shape: int) -> torch.Tensor:
        return torch.zeros(shape, dtype=dtype, device=cache.device)

    q = zeros(torch.uint8, 2, heads, cache_formats.INDEXER_DIM).view(formats.E4M3)
    weights, lengths = zeros(torch.float32, 2, heads), zeros(torch.int32, 2)
    for width in (None, 1):  # releases differ in which they ask for
        kernels.indexer_logits(
            q, q.flatten(0, 1)[:1], weights[0, :1], weights, lengths, lengths, shifted_width=width
        )
    for rows in (1, 2) if speculates else (1,):
        kernels.paged_indexer_logits(
            q[None, :rows], cache, weights[:rows], lengths[None, :rows], lengths[None], 1
        )


def _merge_topk(shard: Shard, k: int, device: torch.device) -> None:
    picks = torch.full((1, k), -1, dtype=torch.int32, device=device)
    logits = torch.zeros(1, 1, dtype=torch.float32, device=device)
    for starts in (None, picks.new_zeros(1)):
        nominees = dcp_topk.nominate(logits, picks, starts, shard)
    dcp_topk.elect(torch.stack([nominees] * shard.ranks), picks)
