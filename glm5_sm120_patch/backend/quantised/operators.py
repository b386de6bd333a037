"""Our quantised products as operators, which torch.compile calls without looking inside.

An eager call goes straight to the kernel, since the dispatcher costs more than a small launch.
"""

import torch

from glm5_sm120_patch import kernels
from glm5_sm120_patch.kernels.quantised.weight import Weight


def linear(x: torch.Tensor, weight: Weight) -> torch.Tensor:
    if weight.is_plain:
        return torch.nn.functional.linear(x, weight.matrix())
    if torch.compiler.is_compiling():
        return _linear(x, weight.data, weight.type_name, weight.shape[0])
    return kernels.gguf_linear(x, weight)


def experts(
    x: torch.Tensor,
    weights: list[Weight],
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    limit: float | None,
) -> torch.Tensor:
    """Run the routed experts on `x`. `weights` are gate, up and down."""
    gate, up, down = weights
    if torch.compiler.is_compiling() and gate.staged is None:
        types = " ".join([weight.type_name for weight in weights])
        data = [weight.data for weight in weights]
        return _experts(x, data, types, list(gate.shape), topk_weights, topk_ids, limit)
    return kernels.gguf_experts(x, gate, up, down, topk_weights, topk_ids, limit)


@torch.library.custom_op("glm5_sm120_patch::gguf_linear", mutates_args=())
def _linear(x: torch.Tensor, data: torch.Tensor, type_name: str, rows: int) -> torch.Tensor:
    return kernels.gguf_linear(x, Weight(data, type_name, (rows, x.shape[1])))


@_linear.register_fake
def _linear_result(x: torch.Tensor, data: torch.Tensor, type_name: str, rows: int) -> torch.Tensor:
    return x.new_empty(x.shape[0], rows)


@torch.library.custom_op("glm5_sm120_patch::gguf_experts", mutates_args=())
def _experts(
    x: torch.Tensor,
    data: list[torch.Tensor],
    types: str,
    gate_shape: list[int],
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    limit: float | None,
) -> torch.Tensor:
    count, width, hidden = gate_shape
    shapes = (count, width, hidden), (count, width, hidden), (count, hidden, width)
    gate, up, down = map(Weight, data, types.split(), shapes)
    return kernels.gguf_experts(x, gate, up, down, topk_weights, topk_ids, limit)


@_experts.register_fake
def _experts_result(x: torch.Tensor, *others: object) -> torch.Tensor:
    return x.new_empty(x.shape)
