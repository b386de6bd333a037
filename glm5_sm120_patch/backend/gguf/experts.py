"""Routed experts that keep a file's quantised blocks, for the plugin's kernels."""

from __future__ import annotations

from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm_gguf_plugin import ops
from vllm_gguf_plugin.quantization import fused_moe_gguf

from glm5_sm120_patch.backend.gguf import shares
from glm5_sm120_patch.checkpoint.gguf.header import Tensor

# The kernels put each token's experts along an axis of CUDA's grid that ends here.
_MOST_ROUTES = 65_535


class PackedExperts(FusedMoEMethodBase):
    def __init__(self, moe: Any, tensors: list[Tensor]) -> None:
        super().__init__(moe)
        self.tensors = tensors

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        *gate_and_up, down = self.tensors
        assert num_experts == down.shape[0], "the plan refuses expert parallelism"
        inner, place = intermediate_size_per_partition, (self.moe.tp_rank, self.moe.tp_size)
        first = [shares.of(tensor, inner, hidden_size, *place) for tensor in gate_and_up]
        self.stores = [
            *shares.allocate(layer, "gate_up_blocks", first),
            *shares.allocate(layer, "down_blocks", [shares.of(down, hidden_size, inner, *place)]),
        ]

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def apply(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: Any,  # vLLM runs them itself
        shared_experts_input: Any,
    ) -> torch.Tensor:
        # vLLM routes padding to expert -1, which the kernels would look for before their weights.
        experts = topk_ids.clamp(min=0).to(torch.int32)
        step = _MOST_ROUTES // experts.shape[1]
        inputs = (tensor.contiguous().split(step) for tensor in (x, topk_weights, experts))
        parts = [self._run(layer, *chunk) for chunk in zip(*inputs, strict=True)]
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def _run(
        self, layer: Any, x: torch.Tensor, weights: torch.Tensor, experts: torch.Tensor
    ) -> torch.Tensor:
        *first, down = ((getattr(layer, store.name), store.kind) for store in self.stores)
        # The plugin's whole layer needs gate and up in one type, and sorts the routes only once.
        sorted_alike = {ops.ggml_moe_get_block_size(kind) for _, kind in (*first, down)}
        if len(first) == len(sorted_alike) == 1:
            ((gate_up, kind),) = first
            return fused_moe_gguf(x, gate_up, down[0], weights, experts, kind, down[1], "silu")
        gate, up = torch.cat([_project(x, experts, *part) for part in first], -1).chunk(2, -1)
        out = _project(torch.nn.functional.silu(gate) * up, experts.view(-1, 1), *down)
        return (out.unflatten(0, experts.shape) * weights[..., None]).sum(1).to(x.dtype)


def _project(
    x: torch.Tensor, experts: torch.Tensor, blocks: torch.Tensor, kind: int
) -> torch.Tensor:
    """A row for each of each token's experts."""
    return ops.ggml_moe_a8_vec(x, blocks, experts, experts.shape[1], kind, blocks.shape[1], len(x))
