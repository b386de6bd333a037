# mypy: allow-untyped-defs
"""fp32 to e4m3 bytes, with integer arithmetic."""

import triton
import triton.language as tl

from glm5_sm120_patch.kernels.common import formats

LARGEST = tl.constexpr(formats.E4M3_MAX)
FLOOR = tl.constexpr(1e-4)
"""Keeps the scale of an all-zero vector above zero."""


@triton.jit
def to_e4m3(values):
    """As newer GPUs convert: to the nearest, ties to even, saturating, and keeping NaN."""
    size = tl.minimum(tl.abs(values), LARGEST)
    bits = size.to(tl.int32, bitcast=True)
    # Drop 20 of the 23 mantissa bits, and move the exponent's bias from 127 to 7.
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    # Floats near 2^14 are 2^-9 apart, as e4m3's subnormals are, so the addition rounds.
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF
    sign = (values.to(tl.int32, bitcast=True) >> 24) & 0x80
    byte = tl.where(size < 0.015625, subnormal, normal) | sign
    return tl.where(values == values, byte, 0x7F).to(tl.uint8)


@triton.jit
def with_power_of_two(values, least_scale):
    """Bytes and their scale, which is `least_scale` rounded up to a power of two."""
    exponent = tl.ceil(tl.log2(least_scale))
    return to_e4m3(values * tl.exp2(-exponent)), tl.exp2(exponent)


@triton.jit
def indexer_vectors(values):
    """[rows, 128] fp32 become bytes, and [rows, 1] scales."""
    peak = tl.max(tl.abs(values), 1, keep_dims=True)
    return with_power_of_two(values, tl.div_rn(tl.maximum(peak, FLOOR), LARGEST))


@triton.jit
def flash_vectors(values):
    """Likewise, with GLM-5.3-Flash's arithmetic, in which a GPU turns NaN into -448."""
    peak = tl.maximum(tl.max(tl.abs(values), 1, keep_dims=True), FLOOR)
    scales = tl.exp2(tl.ceil(tl.log2(peak * (1.0 / LARGEST))))
    return to_e4m3(tl.maximum(values / scales, -LARGEST)), scales


@triton.jit
def latent_groups(values, POWER_OF_TWO: tl.constexpr):
    """[groups, 128] fp32 become bytes, and [groups, 1] scales."""
    scales = tl.max(tl.abs(values), 1, keep_dims=True) * (1.0 / LARGEST)
    if POWER_OF_TWO:
        return with_power_of_two(values, tl.maximum(scales, FLOOR))
    else:
        scales = tl.maximum(scales, 2.0**-126)
        return to_e4m3(values / scales), scales
