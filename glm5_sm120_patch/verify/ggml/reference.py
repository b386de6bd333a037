"""The GGUF products in float64, from weights rounded to 16 bits as the kernels round them."""

from __future__ import annotations

import torch

from glm5_sm120_patch.verify.ggml.samples import Quantised


def gguf_linear(x: torch.Tensor, weight: Quantised, *expert: int) -> torch.Tensor:
    return x.double() @ weight.values(*expert).to(x.dtype).double().T


def gguf_experts(
    x: torch.Tensor,
    gate: Quantised,
    up: Quantised,
    down: Quantised,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
) -> torch.Tensor:
    out = torch.zeros_like(x, dtype=torch.float64)
    for expert in set(topk_ids.flatten().tolist()) & set(range(len(gate.choices))):
        tokens, choices = torch.where(topk_ids == expert)
        gated, linear = (gguf_linear(x[tokens], weight, expert) for weight in (gate, up))
        activated = (torch.nn.functional.silu(gated) * linear).to(x.dtype)
        weighted = gguf_linear(activated, down, expert) * topk_weights[tokens, choices, None]
        out.index_add_(0, tokens, weighted)
    return out
