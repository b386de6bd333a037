"""Multiplies by random blocks of a model's quantised types, against a plain decoding."""

from collections.abc import Iterator

import torch

from glm5_sm120_patch import kernels
from glm5_sm120_patch.backend.quantised.layers import Product, products_of
from glm5_sm120_patch.backend.self_test.measures import Step, relative_error
from glm5_sm120_patch.kernels.quantised import tiling
from glm5_sm120_patch.verify import quantised
from glm5_sm120_patch.verify.offload_case import OffloadCase
from glm5_sm120_patch.verify.samples import Sampler

# Whole blocks of every type, and long enough for the kernel variants that a real layer takes.
_MOST_COLUMNS, _LINEAR_ROWS = 1024, 32
_LIMIT = 0.05
_CLAMP = 0.5  # which these sums often pass, unlike a model's own


def samples_of(model: torch.nn.Module) -> dict[tuple[str, ...], Product]:
    """Pick a product for each type of linear layer, and for each mix of types in experts."""
    offloaded_last = sorted(products_of(model), key=lambda each: each.weights[0].staged_groups)
    return {tuple(w.type_name for w in each.weights): each for each in offloaded_last}


def measure(
    sample: Product, is_gguf: bool, device: torch.device, dtype: torch.dtype
) -> Iterator[tuple[Step, float]]:
    """Yield the errors of one token and of many, which take different kernels."""
    sampler, types = Sampler("cpu"), [weight.type_name for weight in sample.weights]
    columns, is_linear = min(sample.weights[0].shape[-1], _MOST_COLUMNS), len(types) == 1
    form, source = (quantised.Quantised, "GGUF") if is_gguf else (quantised.FourBit, "4-bit")
    if is_linear:
        drawn = [form.random(sampler, types[0], _LINEAR_ROWS, columns)]
        counts = [1, tiling.MOST_SLICED_TOKENS + 1]
    else:
        width = min(sample.weights[-1].shape[-1], _MOST_COLUMNS)
        drawn = quantised.experts(sampler, types, 1, columns, width, form)
        counts = [1, tiling.MOST_SPREAD_ROUTES + 1, tiling.MOST_UNSORTED_ROUTES + 1]
    weights = [each.weight_on(device) for each in drawn]
    kind, name = ("linear layer", "gguf_linear") if is_linear else ("experts", "gguf_experts")
    limit = {"limit": _CLAMP} if sample.limit else {}
    for tokens in counts:
        x = sampler.normal(tokens, columns).to(dtype)
        routes = () if is_linear else quantised.routes(sampler, tokens, 1, 1)
        on_device = x.to(device), *weights, *(each.to(device) for each in routes)
        found = getattr(kernels, name)(*on_device, **limit).cpu().double()
        error = relative_error(found, getattr(quantised, name)(x, *drawn, *routes, **limit))
        yield Step(f"the {source} {kind} in {', '.join(types)}", _LIMIT), error


def measure_moves(
    sample: Product, is_gguf: bool, device: torch.device
) -> Iterator[tuple[Step, float]]:
    """Yield the error of a step whose experts are swapped with host memory, or staged from it."""
    form = quantised.Quantised if is_gguf else quantised.FourBit
    case = OffloadCase(4, tuple(weight.type_name for weight in sample.weights), form)
    found, expected = case.launch_on(device)
    yield Step("the offloaded experts", _LIMIT), relative_error(found.double(), expected)
