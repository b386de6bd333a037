"""The GGUF layers that are timed: one rank's slice of GLM-5's under `-tp 8`.

Their peers multiply the same weights held in bf16, which take two to eight times the memory.
"""

import functools
from typing import cast

import torch

from glm5_sm120_patch import kernels
from glm5_sm120_patch.cli.bench import peers
from glm5_sm120_patch.cli.bench.measure import Draw, Shape
from glm5_sm120_patch.core.ggml_types import TYPES, packed_bytes
from glm5_sm120_patch.kernels.offload.cache import ExpertCache
from glm5_sm120_patch.kernels.offload.staging import Staging
from glm5_sm120_patch.verify import accuracy, offload_case, quantised
from glm5_sm120_patch.verify.samples import Sampler

TOP_K = 8
GLM5_TP8 = 256, 6144, 256
"""A rank's experts, and their two sides."""
EXPERT_TOKENS, LINEAR_TOKENS = (1, 4, 32, 256, 4096), (1, 4, 32, 4096)
MATRICES = (("Q8_0", 2624, 6144), ("Q4_K", 6144, 2048))
_CHECKED = slice(-4, None)  # of the tokens


def linear(type_name: str, rows: int, columns: int, tokens: int) -> Shape:
    def draw(sampler: Sampler) -> Draw:
        weight = quantised.Quantised.random(sampler, type_name, rows, columns)
        x = sampler.normal(tokens, columns).bfloat16()

        def error(out: torch.Tensor) -> float:
            return accuracy.dissimilarity(out[_CHECKED], quantised.gguf_linear(x[_CHECKED], weight))

        return Draw((x, weight), lambda: kernels.gguf_linear(x, weight.weight), error)

    name = f"GGUF {type_name} {rows:,} x {columns:,}, {tokens:,}"
    moved = 2 * tokens * (rows + columns) + packed_bytes(type_name, (rows, columns))
    return Shape(name, moved, draw, {"bf16 weights": _linear_in_bf16})


def experts(type_name: str, tokens: int, sizes: tuple[int, int, int] = GLM5_TP8) -> Shape:
    count, hidden, width = sizes

    def draw(sampler: Sampler) -> Draw:
        x = sampler.normal(tokens, hidden).bfloat16()
        weights, ids = quantised.routes(sampler, tokens, count, TOP_K)
        gate, up, down = _layer(type_name, sampler.device, sizes)

        def ours() -> torch.Tensor:
            return kernels.gguf_experts(x, gate.weight, up.weight, down.weight, weights, ids)

        def error(out: torch.Tensor) -> float:
            own = weights[_CHECKED], ids[_CHECKED]
            expected = quantised.gguf_experts(x[_CHECKED], gate, up, down, *own)
            return accuracy.dissimilarity(out[_CHECKED], expected)

        return Draw((x, gate, up, down, weights, ids), ours, error)

    used = round(count * (1 - (1 - TOP_K / count) ** tokens))
    moved = 3 * packed_bytes(type_name, (used, width, hidden)) + 4 * tokens * hidden
    name = f"GGUF {type_name} experts, {tokens:,}"
    return Shape(name, moved, draw, {"bf16 weights": _experts_in_bf16})


def offloaded(type_name: str, tokens: int, sizes: tuple[int, int, int] = GLM5_TP8) -> Shape:
    """With one expert on the card, nearly every route's crosses the link."""
    whole = experts(type_name, tokens, sizes)

    def draw(sampler: Sampler) -> Draw:
        drawn = whole.draw(sampler)
        x, *_, weights, ids = cast(tuple[torch.Tensor, ...], drawn.inputs)
        staging, cache = _split(type_name, sampler, sizes)
        gate, up, down = cache.weights

        def ours() -> torch.Tensor:
            with staging.serving(cache, ids) as places:
                return kernels.gguf_experts(x, gate, up, down, weights, places)

        return drawn._replace(ours=ours)

    return Shape(f"{whole.name}, offloaded", whole.bytes_moved, draw, {})


@functools.lru_cache(maxsize=1)
def _split(
    type_name: str, sampler: Sampler, sizes: tuple[int, int, int]
) -> tuple[Staging, ExpertCache]:
    staging, (cache,) = offload_case.split([_layer(type_name, sampler.device, sizes)], held=1)
    return staging, cache


@functools.lru_cache(maxsize=1)
def _layer(
    type_name: str, device: torch.device, sizes: tuple[int, int, int]
) -> list[quantised.Quantised]:
    form = quantised.Quantised if type_name in TYPES else quantised.FourBit
    return quantised.experts(Sampler(device), [type_name] * 3, *sizes, form)


@functools.lru_cache(maxsize=1)
def _layer_in_bf16(*layer: quantised.Quantised) -> tuple[torch.Tensor, torch.Tensor]:
    gate, up, down = (
        torch.stack([weight.values(expert).bfloat16() for expert in range(len(weight.choices))])
        for weight in layer
    )
    return torch.cat([gate, up], 1), down


def _linear_in_bf16(x: torch.Tensor, weight: quantised.Quantised) -> peers.Call:
    return functools.partial(torch.nn.functional.linear, x, weight.values().bfloat16())


def _experts_in_bf16(x: torch.Tensor, *layer_and_routes: object) -> peers.Call:
    from vllm.model_executor.layers.fused_moe import fused_experts

    *layer, weights, chosen = layer_and_routes
    return functools.partial(fused_experts, x, *_layer_in_bf16(*layer), weights, chosen)


ALL = [
    *(experts(name, tokens) for name in ("Q4_K", "IQ2_XS", "NVFP4") for tokens in EXPERT_TOKENS),
    offloaded("NVFP4", 1),
    *(linear(*matrix, tokens) for matrix in MATRICES for tokens in LINEAR_TOKENS),
]
