"""Turns a GGUF file's blocks into a weight's planes, without changing a value.

Each type's function takes uint8 `[blocks, bytes]` and returns its type's planes in order, each with
a row for every block.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from glm5_sm120_patch.core.ggml_types import GROUP, TYPES, packed_bytes
from glm5_sm120_patch.kernels.common.arguments import expect
from glm5_sm120_patch.kernels.quantised.bit_fields import (
    bytes_of,
    code_planes,
    e2m1_plane,
    fields_of,
)
from glm5_sm120_patch.kernels.quantised.weight import MOST_VALUES, Weight


def gguf_weight(blocks: Tensor, type_name: str, scale: Tensor | None = None) -> Weight:
    """Copy a GGUF tensor into the layout that `gguf_linear` and `gguf_experts` read.

    `blocks` is uint8 `[rows, bytes]` or `[experts, rows, bytes]`, as in the file. NVFP4 may have a
    `scale` that multiplies the weights: fp32 on the same device, with a value for each matrix.
    """
    if not isinstance(type_name, str) or type_name not in TYPES:
        raise ValueError(f"type_name must be one of {', '.join(TYPES)}, not {type_name!r}")
    experts = ("experts",) if isinstance(blocks, Tensor) and blocks.ndim > 2 else ()
    expect("blocks", blocks, torch.uint8, *experts, "rows", "bytes")
    kind, (*rows, row_bytes) = TYPES[type_name], blocks.shape
    if row_bytes % kind.block_bytes or not row_bytes:
        raise ValueError(
            f"a row of {type_name} must be one or more blocks of {kind.block_bytes} bytes, "
            f"not {row_bytes} bytes"
        )
    shape = (*rows, row_bytes // kind.block_bytes * kind.block_values)
    if math.prod(shape) > MOST_VALUES:
        raise ValueError(f"blocks must hold at most {MOST_VALUES:,} values, not {list(shape)}")
    weight = Weight(blocks.new_empty(packed_bytes(type_name, shape)), type_name, shape)
    if kind.has_global_scale:
        weight.global_scales()[:] = 1 if scale is None else _checked(scale, blocks)
    elif scale is not None:
        raise ValueError(f"scale must be None for {type_name}: only NVFP4 has one")
    fill(weight, blocks)
    return weight


def _checked(scale: Tensor, blocks: Tensor) -> Tensor:
    """Return the scale with a row for each matrix, or raise ValueError."""
    stack = blocks.shape[:-2]
    is_tensor = isinstance(scale, Tensor)
    expect("scale", scale.reshape(-1) if is_tensor else scale, torch.float32, stack.numel())
    if scale.device != blocks.device:
        raise ValueError(f"scale must be on {blocks.device}, as blocks is, not on {scale.device}")
    return scale.reshape(*stack, 1)


def fill(weight: Weight, blocks: Tensor, first_expert: int = 0) -> None:
    """Store a matrix, or some whole experts, from blocks on any device."""
    size, planes_of = TYPES[weight.type_name].block_bytes, _PLANES_OF[weight.type_name]
    weight.fill(
        lambda rows: planes_of(rows.reshape(-1, size)), blocks, first_expert * weight.shape[-2]
    )


def _pairs(first: Tensor, second: Tensor) -> Tensor:
    return torch.stack([first, second], -1).flatten(1)


def _numbers(data: Tensor, width: int) -> Tensor:
    """Read little-endian numbers of `width` bytes."""
    shifts = torch.arange(0, 8 * width, 8, device=data.device)
    return (data.reshape(len(data), -1, width).long() << shifts).sum(-1)


def _digits(numbers: Tensor, bits: int, count: int) -> Tensor:
    shifts = torch.arange(0, bits * count, bits, device=numbers.device)
    return (numbers[..., None] >> shifts & (1 << bits) - 1).to(torch.uint8).flatten(1)


def _q4(blocks: Tensor) -> list[Tensor]:
    return [*code_planes(fields_of(blocks[:, -16:], 4, run=16), 4), blocks[:, :-16]]


def _q5(blocks: Tensor) -> list[Tensor]:
    codes = fields_of(blocks[:, -16:], 4, run=16) | fields_of(blocks[:, -20:-16], 1) << 4
    return [*code_planes(codes, 4, 1), blocks[:, :-20]]


def _q8_0(blocks: Tensor) -> list[Tensor]:
    words = (blocks[:, 2:] ^ 128).view(-1, 4, 2, 4)
    return [words[:, :, 0], words[:, :, 1], blocks[:, :2]]


def _q2_k(blocks: Tensor) -> list[Tensor]:
    scales, codes, factors = blocks.split([16, 64, 4], 1)
    return [*code_planes(fields_of(codes, 2, run=32), 2), scales, factors]


def _q3_k(blocks: Tensor) -> list[Tensor]:
    high, low, low_scales, high_scales, factor = blocks.split([32, 64, 8, 4, 2], 1)
    codes = fields_of(low, 2, run=32) | fields_of(high, 1, run=32) << 2
    scales = fields_of(low_scales, 4, run=8) | fields_of(high_scales, 2, run=4) << 4
    return [*code_planes(codes, 2, 1), scales + (128 - 32), factor]


def _scales_and_minima(data: Tensor) -> Tensor:
    """Unpack sixteen 6-bit numbers from twelve bytes to a byte each."""
    scales, minima, late = data.split(4, 1)
    return _pairs(
        torch.cat([scales & 63, late & 15 | scales >> 6 << 4], 1),
        torch.cat([minima & 63, late >> 4 | minima >> 6 << 4], 1),
    )


def _q4_k(blocks: Tensor) -> list[Tensor]:
    factors, scales, codes = blocks.split([4, 12, 128], 1)
    return [*code_planes(fields_of(codes, 4, run=32), 4), _scales_and_minima(scales), factors]


def _q5_k(blocks: Tensor) -> list[Tensor]:
    factors, scales, high, low = blocks.split([4, 12, 32, 128], 1)
    codes = fields_of(low, 4, run=32) | fields_of(high, 1, run=32) << 4
    return [*code_planes(codes, 4, 1), _scales_and_minima(scales), factors]


def _q6_k(blocks: Tensor) -> list[Tensor]:
    low, high, scales, factor = blocks.split([128, 64, 16, 2], 1)
    codes = fields_of(low, 4, run=64) | fields_of(high, 2, run=32) << 4
    return [*code_planes(codes, 4, 2), scales ^ 128, factor]


def _tq2_0(blocks: Tensor) -> list[Tensor]:
    return [*code_planes(fields_of(blocks[:, :64], 2, run=32), 2), blocks[:, 64:]]


def _tq1_0(blocks: Tensor) -> list[Tensor]:
    """Return TQ1_0's planes.

    A group's first 20 trits become one 32-bit number, and its last 12 a 20-bit one.
    """
    powers = 3 ** torch.arange(20, device=blocks.device)
    # In a file, a byte is a fraction of 256 whose base-3 digits are the trits.
    runs = zip(blocks[:, :52].split([32, 16, 4], 1), (5, 5, 4), strict=True)
    fractions = [(run[:, None] * powers[:count, None] & 255).flatten(1) for run, count in runs]
    trits = (torch.cat(fractions, 1) * 3 >> 8).view(len(blocks), -1, GROUP)
    first, last = ((part * powers[: part.shape[-1]]).sum(-1) for part in trits.split(20, -1))
    top = bytes_of((last >> 16).to(torch.uint8), 4)
    return [_digits(first, 8, 4), _digits(last, 8, 2), top, blocks[:, 52:]]


def _table_codes(codes: Tensor) -> Tensor:
    """Put nibbles in the weights' order, as the byte-permute instruction takes them."""
    return bytes_of(fields_of(codes, 4, run=16), 4)


def _iq4_nl(blocks: Tensor) -> list[Tensor]:
    return [_table_codes(blocks[:, -16:]), blocks[:, :-16]]


def _mxfp4(blocks: Tensor) -> list[Tensor]:
    return [e2m1_plane(fields_of(blocks[:, 1:], 4, run=16)), blocks[:, :1]]


def _nvfp4(blocks: Tensor) -> list[Tensor]:
    """Return NVFP4's planes. To ggml a scale has no sign, and e4m3's NaN is zero."""
    scales, codes = blocks.split([4, 32], 1)
    return [e2m1_plane(fields_of(codes, 4, run=8)), (scales & 0x7F) * (scales != 0x7F)]


def _iq4_xs(blocks: Tensor) -> list[Tensor]:
    factor, high, low, codes = blocks.split([2, 2, 4, 128], 1)
    return [_table_codes(codes), fields_of(low, 4) | fields_of(high, 2) << 4, factor]


def _sign_plane(signs: Tensor) -> Tensor:
    """Make the plane of signs from a byte per 8 weights.

    Bit `4 * i + j` of a word is bit `i` of its byte `j`.
    """
    return bytes_of(fields_of(signs, 1, run=4), 1)


def _seven_signs_and_scale(data: Tensor) -> Tensor:
    """Make the plane of signs from words that hold four times seven signs, and a scale.

    The eighth sign is the others' parity, so the scale's bits take its place.
    """
    words = _numbers(data, 4)
    return _sign_plane(_digits(words, 7, 4) | _digits(words >> 28, 1, 4) << 7)


def _iq2_xxs(blocks: Tensor) -> list[Tensor]:
    indices, rest = blocks[:, 2:].reshape(len(blocks), -1, 2, 4).unbind(2)
    return [indices, _seven_signs_and_scale(rest), blocks[:, :2]]


def _iq2_xs(blocks: Tensor) -> list[Tensor]:
    """Return IQ2_XS's planes. The ninth bit of each index takes the eighth sign's place."""
    factor, codes, scales = blocks.split([2, 64, 8], 1)
    indices, rest = codes[:, 0::2], codes[:, 1::2]
    return [indices, _sign_plane(rest >> 1 | rest << 7), scales, factor]


def _iq2_s(blocks: Tensor) -> list[Tensor]:
    factor, indices, signs, high, scales = blocks.split([2, 32, 32, 8, 8], 1)
    return [indices, _sign_plane(signs), _pairs(high, scales), factor]


def _iq3_xxs(blocks: Tensor) -> list[Tensor]:
    factor, indices, rest = blocks.split([2, 64, 32], 1)
    return [indices, _seven_signs_and_scale(rest), factor]


def _iq3_s(blocks: Tensor) -> list[Tensor]:
    factor, indices, high, signs, scales = blocks.split([2, 64, 8, 32, 4], 1)
    return [indices, _sign_plane(signs), _pairs(high, fields_of(scales, 4)), factor]


def _iq1_s(blocks: Tensor) -> list[Tensor]:
    factor, indices, rest = blocks.split([2, 32, 16], 1)
    return [indices, rest, factor]


def _iq1_m(blocks: Tensor) -> list[Tensor]:
    """Return IQ1_M's planes.

    The superblock's factor is spread over the top nibbles of its scales.
    """
    indices, rest, scales = blocks.split([32, 16, 8], 1)
    return [indices, rest, _digits(_numbers(scales, 2), 6, 2), bytes_of(scales[:, 1::2] >> 4, 4)]


_PLANES_OF: dict[str, Callable[[Tensor], list[Tensor]]] = {
    "Q4_0": _q4,
    "Q4_1": _q4,
    "Q5_0": _q5,
    "Q5_1": _q5,
    "Q8_0": _q8_0,
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
    "IQ1_S": _iq1_s,
    "IQ1_M": _iq1_m,
    "IQ2_XXS": _iq2_xxs,
    "IQ2_XS": _iq2_xs,
    "IQ2_S": _iq2_s,
    "IQ3_XXS": _iq3_xxs,
    "IQ3_S": _iq3_s,
    "IQ4_NL": _iq4_nl,
    "IQ4_XS": _iq4_xs,
    "MXFP4": _mxfp4,
    "NVFP4": _nvfp4,
    "TQ1_0": _tq1_0,
    "TQ2_0": _tq2_0,
}
