"""A layer of routed experts whose weights are quantised."""

import torch

from glm5_sm120_patch.kernels.common.arguments import expect, launching_on
from glm5_sm120_patch.kernels.quantised import sorted_experts, tiling, unsorted_experts
from glm5_sm120_patch.kernels.quantised.weight import DTYPES, Weight, aligned, expect_weight

_MOST_SCRATCH_BYTES = (1 << 29) - sorted_experts.MOST_RESULT_BYTES
_MOST_ROUTES = 1 << 16  # every expert's program reads them all, to sort them


def gguf_experts(
    x: torch.Tensor,
    gate: Weight,
    up: Weight,
    down: Weight,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    limit: float | None = None,
) -> torch.Tensor:
    """Return the sum over each token's routes of `weight * down(silu(gate(x)) * up(x))`.

    `x` is bf16 or fp16 `[tokens, hidden]`, `topk_weights` fp32 `[tokens, k]` and `topk_ids` int32
    `[tokens, k]`. A route whose id names no expert, such as -1, adds nothing. With a `limit`,
    gate is clamped from above and up from both sides, before the activation.
    """
    expect_weight("gate", gate, "experts", "width", "hidden")
    experts, width, hidden = gate.shape
    expect_weight("up", up, experts, width, hidden)
    expect_weight("down", down, experts, hidden, width)
    expect("x", x, DTYPES, "tokens", hidden)
    expect("topk_ids", topk_ids, torch.int32, len(x), "k")
    expect("topk_weights", topk_weights, torch.float32, *topk_ids.shape)
    if limit is not None:
        if isinstance(limit, bool) or not isinstance(limit, int | float) or not limit > 0:
            raise ValueError(f"limit must be None or a number above 0, not {limit!r}")
        limit = float(limit)
    top_k, weights = topk_ids.shape[1], {"gate": gate.data, "up": up.data, "down": down.data}
    with launching_on(x=x, **weights, topk_weights=topk_weights, topk_ids=topk_ids):
        if not topk_ids.numel() or not experts:
            return x.new_zeros(x.shape)
        out, step = x.new_empty(x.shape), _tokens_at_once(top_k, gate)
        for first in range(0, len(x), step):
            part = slice(first, first + step)
            routes = topk_weights[part].contiguous(), topk_ids[part].contiguous()
            is_few = routes[1].numel() <= tiling.MOST_UNSORTED_ROUTES
            run = unsorted_experts.run if is_few else sorted_experts.run
            run(aligned(x[part]), gate, up, down, *routes, limit, out[part])
    return out


def _tokens_at_once(top_k: int, gate: Weight) -> int:
    route_bytes = 2 * gate.shape[1] + 8  # its activation, and its place in the order
    return max(min(_MOST_SCRATCH_BYTES // route_bytes, _MOST_ROUTES) // top_k, 1)


def warm_up(
    gate: Weight,
    up: Weight,
    down: Weight,
    dtype: torch.dtype,
    top_k: int,
    most_tokens: int,
    limit: float | None = None,
) -> None:
    """Launch each variant that up to this many tokens can need. No route is live."""
    experts, width, hidden = gate.shape

    def variant(routes: int) -> object:
        if routes <= tiling.MOST_UNSORTED_ROUTES:
            return tiling.expert_slices(routes, hidden, width)
        return tiling.expert_tiles(routes, experts, hidden, width)

    most = min(most_tokens, _tokens_at_once(top_k, gate))
    fewest = {variant(tokens * top_k): tokens for tokens in range(most, 0, -1)}
    for tokens in fewest.values():
        ids = gate.data.new_full((tokens, top_k), -1, dtype=torch.int32)
        x = ids.new_zeros(tokens, hidden, dtype=dtype)
        gguf_experts(x, gate, up, down, ids.float(), ids, limit)
