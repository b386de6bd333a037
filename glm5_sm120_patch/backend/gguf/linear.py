"""A linear layer that keeps a file's quantised blocks, for the plugin's kernels."""

from __future__ import annotations

from typing import Any

import torch
from vllm.model_executor.layers.linear import LinearMethodBase
from vllm_gguf_plugin.quantization import fused_mul_mat_gguf

from glm5_sm120_patch.backend.gguf import shares
from glm5_sm120_patch.checkpoint.gguf.header import Tensor


class PackedLinear(LinearMethodBase):
    def __init__(self, tensors: list[Tensor]) -> None:
        self.tensors = tensors

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        *args: Any,
        **kwargs: Any,
    ) -> None:
        parts = [
            shares.of(tensor, rows, input_size_per_partition, layer.tp_rank, layer.tp_size)
            for tensor, rows in zip(self.tensors, output_partition_sizes, strict=True)
        ]
        self.stores = shares.allocate(layer, "blocks", parts)

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        rows = x.reshape(-1, x.shape[-1]).contiguous()  # the kernels take no strides
        parts = [fused_mul_mat_gguf(rows, getattr(layer, s.name), s.kind) for s in self.stores]
        out = torch.cat(parts, -1) if len(parts) > 1 else parts[0]
        out = out.view(*x.shape[:-1], out.shape[-1])
        return out if bias is None else out + bias
