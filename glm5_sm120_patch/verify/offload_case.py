"""Experts that move between the card and host memory, against those that stay."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from glm5_sm120_patch import kernels
from glm5_sm120_patch.kernels.offload.cache import ExpertCache
from glm5_sm120_patch.kernels.offload.staging import Staging
from glm5_sm120_patch.kernels.quantised import tiling
from glm5_sm120_patch.kernels.quantised.weight import Weight
from glm5_sm120_patch.verify import accuracy, quantised
from glm5_sm120_patch.verify.samples import Sampler

_EXPERTS, _HELD, _WIDTH, _TOP_K = 6, 3, 256, 2


def part_of(stack: quantised.Quantised, experts: slice | torch.Tensor) -> Weight:
    return type(stack)(stack.type_name, stack.choices[experts], stack.scale[experts]).weight


def split(layers: list[list[quantised.Quantised]], held: int) -> tuple[Staging, list[ExpertCache]]:
    """Leave each layer's first experts where they are, and pin the others if that is a GPU."""
    device = layers[0][0].choices.device

    def on_host(weight: Weight) -> Weight:
        data = weight.data.cpu().pin_memory() if device.type == "cuda" else weight.data
        return Weight(data, weight.type_name, weight.shape)

    near = [[part_of(each, slice(held)) for each in layer] for layer in layers]
    far = [[on_host(part_of(each, slice(held, None))) for each in layer] for layer in layers]
    staging = Staging(max(sum(each.nbytes for each in layer) for layer in far), device)
    return staging, list(map(staging.add_layer, near, far))


class OffloadCase(NamedTuple):
    tokens: int
    type_names: tuple[str, ...] = ("NVFP4",) * 3
    form: type[quantised.Quantised] = quantised.FourBit

    def launch_on(self, device: torch.device | str) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the result and the reference's."""
        sampler = Sampler(device)
        # Unsorted routes take a real layer's variants only with long rows.
        hidden = 1024 if self.tokens * _TOP_K <= tiling.MOST_UNSORTED_ROUTES else 256
        layer = quantised.experts(sampler, self.type_names, _EXPERTS, hidden, _WIDTH, self.form)
        x = sampler.normal(self.tokens, hidden).bfloat16()
        shares, ids = quantised.routes(sampler, self.tokens, _EXPERTS - 1, _TOP_K)
        ids += 1  # the idle one makes way for the busiest of those that are absent
        staging, (cache,) = split([layer], _HELD)
        with staging.serving(cache, ids) as places:
            gate, up, down = cache.weights
            found = kernels.gguf_experts(x, gate, up, down, shares, places)
        return found, quantised.gguf_experts(x, layer[0], layer[1], layer[2], shares, ids)

    def error_on(self, device: torch.device | str) -> accuracy.Error:
        return accuracy.experts_error(*self.launch_on(device))


def all_cases() -> Iterator[tuple[str, bool, OffloadCase]]:
    for tokens in (3, 10, 70):
        yield f"offloaded experts: {tokens} tokens", tokens == 3, OffloadCase(tokens)
