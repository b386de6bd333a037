"""Decodes the 4-bit types whose scales fit a bf16, two weights to an instruction.

Only int4 rounds, and only once, so the values are those that fp32 would give.
"""

import triton
import triton.language as tl

from glm5_sm120_patch.kernels.quantised.instructions import (
    as_pairs,
    fma_pairs,
    in_register,
    permute,
)
from glm5_sm120_patch.kernels.quantised.planes import PER_STEP
from glm5_sm120_patch.kernels.quantised.widening import repeated, shifted

_BOTH = tl.constexpr(0x10001)


@triton.jit
def _both(BITS: tl.constexpr):
    return tl.full((), BITS * _BOTH, tl.uint32)


@triton.jit
def _times(pairs, factors):
    return fma_pairs(pairs, factors, _both(0x8000))  # SM80 has no plain product of pairs


@triton.jit
def _each_half(word, is_live, COUNT: tl.constexpr):
    """Return 16 factors from the bf16 in a word's first COUNT halves, each as a pair."""
    word = tl.where(is_live, word, 0)
    factors = permute(word, 0, tl.full((), 0x1010, tl.uint32))
    if COUNT == 2:
        factors = tl.interleave(factors, permute(word, 0, tl.full((), 0x3232, tl.uint32)))
    return repeated(factors, 16)


@triton.jit
def _tiny_e2m1(words):
    """Move the codes of an `e2m1_plane` into bf16's bits, where they are 2^126 times too small."""
    FIELDS: tl.constexpr = 0x81C0 * _BOTH
    last = words << 1 & _both(0x8000) | words >> 5 & _both(0x100) | words >> 4 & _both(0xC0)
    even = tl.interleave(words & FIELDS, words << 6 & FIELDS)
    return tl.interleave(even, tl.interleave(words << 3 & FIELDS, last))


@triton.jit
def nvfp4(planes, is_live):
    """An e4m3 in bf16's bits is 2^120 times too small. The scales make up all but NVFP4_GAIN."""
    apart = permute(planes[1], 0, tl.full((), 0x4140, tl.uint32))
    tiny = apart << 4 & _both(0x7F0) | apart << 8 & _both(0x8000)
    scales = _times(_times(tiny, _both((127 + 120) << 7)), _both((127 + 112) << 7))
    return as_pairs(_times(_tiny_e2m1(planes[0]), _each_half(scales, is_live, 2)))


@triton.jit
def mxfp4(planes, is_live):
    """Multiply twice the codes by 2^(exponent - 128), which is subnormal below 2."""
    exponent = planes[1]
    scale = tl.where(exponent < 2, (exponent + 1) << 5, (exponent - 1) << 7)
    doubled = _times(_tiny_e2m1(planes[0]), _both((127 + 127) << 7))
    return as_pairs(_times(doubled, _each_half(scale, is_live, 1)))


@triton.jit
def int4(planes, group, is_live, NAME: tl.constexpr):
    """Put each code into the last bits of 128, and subtract 136."""
    scale = planes[1]
    if NAME == "INT4_128":  # a word holds the scales of two steps
        scale >>= (group // PER_STEP % 2 * 16).to(tl.uint32)
    raised = shifted(planes[0], 4, 4) & _both(15) | in_register(0x4300 * _BOTH)
    levels = fma_pairs(raised, _both(0x3F80), _both(0xC308))
    return as_pairs(_times(levels, _each_half(scale, is_live, 1)))
