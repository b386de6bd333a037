"""Random quantised tensors, and their products in float64.

The products take the weights rounded to 16 bits, as the kernels round them. A global scale
multiplies the sums, so such weights stay exact.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from glm5_sm120_patch import kernels
from glm5_sm120_patch.core.ggml_types import kind_of, packed_bytes
from glm5_sm120_patch.kernels import four_bit
from glm5_sm120_patch.kernels.quantised.weight import Weight, scale_dtype
from glm5_sm120_patch.verify.samples import Sampler

_CANDIDATE_VALUES = 1 << 21
_GLOBAL_SCALE = 4e-5
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


@dataclass(eq=False)
class Quantised:
    """A GGUF tensor of blocks from a small pool, which the gguf library has decoded."""

    type_name: str
    choices: torch.Tensor
    """Each block's place in the pool, as int32 `[..., rows, blocks]`."""
    scale: torch.Tensor
    """Each matrix's global scale, which is 1 unless the type has one."""

    @classmethod
    def random(cls, sampler: Sampler, type_name: str, *shape: int) -> Quantised:
        blocks, _ = cls._pool(type_name, sampler.device)
        kind = kind_of(type_name)
        choices = sampler.integers(len(blocks), *shape[:-1], shape[-1] // kind.block_values)
        scale = torch.ones(shape[:-2], device=sampler.device)
        if kind.has_global_scale:
            scale *= _GLOBAL_SCALE * (1 + sampler.integers(64, scale.numel()) / 50).view_as(scale)
        return cls(type_name, choices, scale)

    @staticmethod
    def _pool(type_name: str, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        return _gguf_pool(type_name, device)

    def blocks(self) -> torch.Tensor:
        return self._pool(self.type_name, self.choices.device)[0][self.choices].flatten(-2)

    def values(self, *expert: int) -> torch.Tensor:
        """Return the fp32 values of the whole tensor, or of one expert's matrix."""
        values = self._pool(self.type_name, self.choices.device)[1][self.choices[expert]]
        return values.flatten(-2) * self.scale[expert][..., None, None]

    def weight_on(self, device: torch.device) -> Weight:
        scale = self.scale.to(device) if kind_of(self.type_name).has_global_scale else None
        return kernels.gguf_weight(self.blocks().to(device), self.type_name, scale)

    @functools.cached_property
    def weight(self) -> Weight:
        return self.weight_on(self.choices.device)


class FourBit(Quantised):
    """A safetensors checkpoint's tensor, decoded without the gguf library.

    A block of the pool is some codes, and then their scales.
    """

    @staticmethod
    def _pool(type_name: str, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        return _four_bit_pool(type_name, device)

    def weight_on(self, device: torch.device) -> Weight:
        kind, blocks = kind_of(self.type_name), self.blocks().to(device)
        blocks, half = blocks.unflatten(-1, (-1, kind.block_bytes)), kind.block_values // 2
        codes, scales = blocks[..., :half].flatten(-2), blocks[..., half:].flatten(-2).contiguous()
        shape = *codes.shape[:-1], 2 * codes.shape[-1]
        weight = Weight(
            blocks.new_empty(packed_bytes(self.type_name, shape)), self.type_name, shape
        )
        four_bit.fill_codes(weight, codes)
        four_bit.fill_scales(weight, scales.view(scale_dtype(self.type_name)))
        if kind.has_global_scale:
            weight.global_scales()[:] = self.scale[..., None]
        return weight


def four_bit_values(type_name: str, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Decode bytes of two codes, and their scales, to float64."""
    levels = torch.arange(-8, 8, device=codes.device)
    if type_name.endswith("FP4"):
        levels = torch.tensor([*_E2M1, *(-value for value in _E2M1)], device=codes.device)
    values = levels.double()[torch.stack([codes & 15, codes >> 4], -1).long()]
    return (values.view(*scales.shape, -1) * scales.double()[..., None]).flatten(-2)


@functools.cache
def _gguf_pool(type_name: str, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    import gguf
    import numpy

    blocks = _any_blocks(type_name)
    with numpy.errstate(all="ignore"):
        values = gguf.dequantize(blocks.numpy(), gguf.GGMLQuantizationType[type_name])
    return _likely(type_name, blocks.to(device), torch.tensor(values, device=device))


@functools.cache
def _four_bit_pool(type_name: str, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    blocks, half = _any_blocks(type_name), kind_of(type_name).block_values // 2
    scales = blocks[:, half:].contiguous().view(scale_dtype(type_name))
    values = four_bit_values(type_name, blocks[:, :half], scales).float()
    return _likely(type_name, blocks.to(device), values.to(device))


def _any_blocks(type_name: str) -> torch.Tensor:
    kind = kind_of(type_name)
    shape = _CANDIDATE_VALUES // kind.block_values, kind.block_bytes
    seeded = torch.Generator().manual_seed(0)
    return torch.randint(256, shape, generator=seeded, dtype=torch.uint8, device="cpu")


def _likely(
    type_name: str, blocks: torch.Tensor, values: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Keep the blocks that happen to decode to a trained model's sizes, and their values."""
    largest = values.abs().amax(1) * (_GLOBAL_SCALE if kind_of(type_name).has_global_scale else 1)
    kept = (largest > 0.01) & (largest < 0.15)
    return blocks[kept], values[kept]


def experts(
    sampler: Sampler,
    type_names: Sequence[str],
    count: int,
    hidden: int,
    width: int,
    form: type[Quantised] = Quantised,
) -> list[Quantised]:
    """Draw the experts' gate, up and down weights."""
    shapes = (width, hidden), (width, hidden), (hidden, width)
    named = zip(type_names, shapes, strict=True)
    return [form.random(sampler, name, count, *shape) for name, shape in named]


def routes(sampler: Sampler, tokens: int, count: int, top_k: int) -> tuple[torch.Tensor, ...]:
    """Draw `topk_weights` and `topk_ids`, spread evenly over `count` experts."""
    scores, ids = sampler.normal(tokens, count).topk(top_k)
    return scores.softmax(1), ids.int()


def gguf_linear(x: torch.Tensor, weight: Quantised, *expert: int) -> torch.Tensor:
    dtype = torch.float32 if kind_of(weight.type_name).has_global_scale else x.dtype
    return x.double() @ weight.values(*expert).to(dtype).double().T


def gguf_experts(
    x: torch.Tensor,
    gate: Quantised,
    up: Quantised,
    down: Quantised,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    limit: float | None = None,
) -> torch.Tensor:
    out = torch.zeros_like(x, dtype=torch.float64)
    for expert in set(topk_ids.flatten().tolist()) & set(range(len(gate.choices))):
        tokens, choices = torch.where(topk_ids == expert)
        gated, linear = (gguf_linear(x[tokens], weight, expert) for weight in (gate, up))
        if limit is not None:
            gated, linear = gated.clamp(max=limit), linear.clamp(-limit, limit)
        activated = (torch.nn.functional.silu(gated) * linear).to(x.dtype)
        weighted = gguf_linear(activated, down, expert) * topk_weights[tokens, choices, None]
        out.index_add_(0, tokens, weighted)
    return out
