"""Decodes groups of 32 weights from their planes, to exactly the `gguf` library's fp32 values.

One thread decodes a whole group, so it works out each scale once. Most types first become a byte
for each weight, four to a word, and then share the step from bytes to floats.
"""

import triton
import triton.language as tl

from glm5_sm120_patch.kernels.common.formats import narrow
from glm5_sm120_patch.kernels.quantised import codebooks, decode_pairs
from glm5_sm120_patch.kernels.quantised.instructions import (
    fma,
    halves,
    in_register,
    load,
    permute,
    plus_byte,
    widen,
)
from glm5_sm120_patch.kernels.quantised.planes import PER_SUPERBLOCK
from glm5_sm120_patch.kernels.quantised.widening import repeated, shifted

_BYTE_UNIT = tl.constexpr(2.0**24)
_WHOLE, _WHOLE_BITS = tl.constexpr(1.5 * 2**23), tl.constexpr(0x4B400000)
_LEVEL_OFFSET = tl.constexpr(codebooks.LEVEL_OFFSET)


@triton.jit
def _fields(words, BITS: tl.constexpr, COUNT: tl.constexpr):
    return shifted(words, BITS, COUNT) & 2**BITS - 1


@triton.jit
def _codes(plane):
    """Spread a plane's codes to a byte each. A plane of `k` words holds `k` bits of each weight."""
    BITS: tl.constexpr = plane.shape[1]
    return shifted(plane, BITS, 8 // BITS) & (2**BITS - 1) * 0x01010101


@triton.jit
def _half(words):
    return words.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _times(factor, steps, OFFSET: tl.constexpr = 0):
    """Return `factor * (steps - OFFSET)`, for small whole numbers."""
    exact = (steps | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + OFFSET)
    return repeated(factor, steps.shape[1]) * exact


@triton.jit
def _tiny_bytes(words):
    """Return each word's four bytes over _BYTE_UNIT, as fp32.

    A byte is a subnormal fp16 as it stands, and widening one of those is far quicker than
    converting an integer.
    """
    even, odd = words & 0x00FF00FF, permute(words, 0, tl.full((), 0x4341, tl.uint32))
    return tl.interleave(halves(even), halves(odd))


@triton.jit
def _scaled(codes, scale, minimum, is_live):
    """Return `scale * code - minimum` as `[n, 32]`, with one or two of each per group."""
    is_live = repeated(is_live, scale.shape[1])
    scale, minimum = tl.where(is_live, scale * _BYTE_UNIT, 0.0), tl.where(is_live, minimum, 0.0)
    return _tiny_bytes(codes) * repeated(scale, 32) - repeated(minimum, 32)


@triton.jit
def _centred(codes, CENTRE: tl.constexpr, scale, is_live):
    """Return `scale * (code - CENTRE)`, as `_scaled` does.

    Near _WHOLE an fp32's last bit is 1, and a scale is short enough to multiply _WHOLE exactly.
    """
    start = tl.full((), _WHOLE_BITS - CENTRE, tl.uint32)
    even = tl.interleave(plus_byte(start, codes, 0), plus_byte(start, codes, 2))
    odd = tl.interleave(plus_byte(start, codes, 1), plus_byte(start, codes, 3))
    raised = tl.interleave(even, odd).to(tl.float32, bitcast=True)
    scale = tl.where(repeated(is_live, scale.shape[1]), scale, 0.0)
    return fma(raised, repeated(scale, 32), repeated(scale * -_WHOLE, 32))


@triton.jit
def _uniform(planes, is_live, NAME: tl.constexpr):
    """Decode the types whose codes are evenly spaced."""
    codes = tl.interleave(planes[0], planes[1]) if NAME == "Q8_0" else _codes(planes[0])
    if (NAME == "Q5_0" or NAME == "Q5_1") or (NAME == "Q5_K" or NAME == "Q6_K"):
        codes |= _codes(planes[1]) << 4
    elif NAME == "Q3_K":
        codes |= _codes(planes[1]) << 2
    factors, scales = planes[len(planes) - 1], planes[len(planes) - 2]
    factor = _half(factors)
    if NAME == "Q4_1" or NAME == "Q5_1":
        values = _scaled(codes, factor, -_half(factors >> 16), is_live)
    elif NAME == "Q4_K" or NAME == "Q5_K":
        minimum = _times(_half(factors >> 16), scales >> 8)
        values = _scaled(codes, _times(factor, scales & 255), minimum, is_live)
    elif NAME == "Q2_K":
        both = _fields(scales, 8, 2)
        minimum = _times(_half(factors >> 16), both >> 4)
        values = _scaled(codes, _times(factor, both & 15), minimum, is_live)
    elif NAME == "Q3_K" or NAME == "Q6_K":
        scale = _times(factor, _fields(scales, 8, 2), 128)
        values = _centred(codes, 4 if NAME == "Q3_K" else 32, scale, is_live)
    elif NAME == "Q4_0" or NAME == "Q5_0":
        values = _centred(codes, 8 if NAME == "Q4_0" else 16, factor, is_live)
    else:
        values = _centred(codes, 128 if NAME == "Q8_0" else 1, factor, is_live)
    return values


@triton.jit
def _levels(selectors, upper, LAYOUT: tl.constexpr):
    """Look four weights up at once. Bit 2 of each nibble of `upper` chooses the later levels."""
    a, b = in_register(LAYOUT.levels[0]), in_register(LAYOUT.levels[1])
    if len(LAYOUT.levels) == 2:
        return permute(a, b, selectors | upper & 0x4444)
    else:
        later = permute(in_register(LAYOUT.levels[2]), in_register(LAYOUT.levels[3]), selectors)
        return permute(permute(a, b, selectors), later, 0x3210 | upper & 0x4444)


@triton.jit
def _four_bit_table(planes, is_live, LAYOUT: tl.constexpr):
    """Decode the types whose codes are places in a table of 16 levels, 8 of them negative.

    No magnitude has its top bit set, so a lookup among one sign's gives 0 for the other sign.
    """
    ZEROS: tl.constexpr = _LEVEL_OFFSET * 0x01010101
    below = in_register(ZEROS - LAYOUT.levels[0]), in_register(ZEROS - LAYOUT.levels[1])
    above = in_register(LAYOUT.levels[2] - ZEROS), in_register(LAYOUT.levels[3] - ZEROS)
    negative = permute(below[0], below[1], shifted(planes[0], 16, 2))
    positive = permute(above[0], above[1], shifted(planes[0] ^ 0x88888888, 16, 2))
    if LAYOUT.type_name == "IQ4_NL":
        scale = _half(planes[1])
    else:
        scale = _times(_half(planes[2]), planes[1], 32)
    return _centred(positive - negative + ZEROS, _LEVEL_OFFSET, scale, is_live)


@triton.jit
def _look_up(codebook, indices):
    """Return the selectors of a group's 8 quads, from 8 entries of four weights or 4 of eight."""
    entries = load(codebook, indices, 2)
    if indices.shape[1] == 4:
        entries = shifted(entries, 2, 2) & 0x3333
    return entries


@triton.jit
def _with_eighth_signs(word):
    """Fill in the eighth signs from the others' parity.

    Each 8 weights have an even number of negative ones.
    """
    signs = word & 0x0FFFFFFF
    parity = signs ^ signs << 16
    parity ^= parity << 8
    return signs | (parity ^ parity << 4) >> 28 << 28


@triton.jit
def _signed_codebook(codebook, planes, is_live, LAYOUT: tl.constexpr):
    """Decode the IQ2 and IQ3 types: a codebook of magnitudes, and a sign for each weight."""
    TYPE: tl.constexpr = LAYOUT.type_name
    indices, signs, factor = _fields(planes[0], 8, 4), planes[1], _half(planes[len(planes) - 1])
    if TYPE == "IQ2_XXS" or TYPE == "IQ3_XXS":
        steps, signs = signs >> 28, _with_eighth_signs(signs)
    elif TYPE == "IQ2_XS":
        indices |= _fields(signs >> 28, 1, 4) << 8
        steps, signs = _fields(planes[2], 4, 2), _with_eighth_signs(signs)
    elif TYPE == "IQ2_S":
        indices |= _fields(planes[2], 2, 4) << 8
        steps = _fields(planes[2] >> 8, 4, 2)
    else:
        indices |= _fields(planes[2], 1, 8) << 8
        steps = planes[2] >> 8
    UNIT: tl.constexpr = 1.0 if TYPE == "IQ3_S" else 0.25 if TYPE == "IQ3_XXS" else 0.125
    negative = shifted(shifted(signs, 1, 4), 16, 2) << 2
    codes = _levels(_look_up(codebook, indices), negative, LAYOUT)
    return _centred(codes, _LEVEL_OFFSET, _times(factor * UNIT, 2 * steps + 1), is_live)


@triton.jit
def _shifted_codebook(codebook, planes, is_live, LAYOUT: tl.constexpr):
    """Decode the IQ1 types: a codebook of trits, which move up or down by an eighth."""
    indices, rest = _fields(planes[0], 8, 4), planes[1]
    if LAYOUT.type_name == "IQ1_S":
        indices |= _fields(rest, 3, 4) << 8
        steps, is_down = rest >> 12 & 7, rest >> 15
    else:
        nibbles = _fields(rest, 4, 4)
        indices |= (nibbles & 7) << 8
        steps, is_down = _fields(planes[2], 3, 2), nibbles >> 3
    codes = _levels(_look_up(codebook, indices), repeated(is_down * 0x4444, 8), LAYOUT)
    scale = _times(_half(planes[len(planes) - 1]) * 0.125, 2 * steps + 1)
    return _centred(codes, _LEVEL_OFFSET, scale, is_live)


@triton.jit
def _base_three(codebook, planes, group, is_live, LAYOUT: tl.constexpr):
    """Decode TQ1_0: two numbers in base 81, whose digits are four trits each."""
    last = planes[1] | (planes[2] >> (group % PER_SUPERBLOCK * 4).to(tl.uint32) & 15) << 16
    first = planes[0]
    even = tl.interleave(
        tl.interleave(first, first // 81**4), tl.interleave(first // 81**2, last // 81)
    )
    odd = tl.interleave(
        tl.interleave(first // 81, last), tl.interleave(first // 81**3, last // 81**2)
    )
    numbers = tl.interleave(even, odd)
    codes = _levels(_look_up(codebook, numbers % 81), 0, LAYOUT)
    return _centred(codes, _LEVEL_OFFSET, _half(planes[3]), is_live)


@triton.jit
def _plain(pieces, is_live, NAME: tl.constexpr):
    """Put four pieces of eight 16-bit weights end to end."""
    words = tl.join(tl.join(pieces[0], pieces[2]), tl.join(pieces[1], pieces[3]))
    words = tl.reshape(tl.permute(words, (0, 2, 3, 1)), (words.shape[0], 16))
    words = tl.where(repeated(is_live, 16), words, 0)
    if NAME == "F16":
        return halves(words)
    else:
        return tl.interleave(words << 16, words >> 16 << 16).to(tl.float32, bitcast=True)


@triton.jit
def rounded(values, DTYPE: tl.constexpr):
    """Give what `decode` returned the type of the activations."""
    if values.dtype != DTYPE:
        values = narrow(widen(values), DTYPE)
    return values


@triton.jit
def decode(data, planes, group, is_live, LAYOUT: tl.constexpr):
    """Decode what `read` returned to `[n, 32]`, with zeros for a group that is not live.

    The result is fp32 or bf16, and lacks the `row_factors`.
    """
    TYPE: tl.constexpr = LAYOUT.type_name
    if TYPE == "BF16" or TYPE == "F16":
        values = _plain(planes, is_live, TYPE)
    elif TYPE == "NVFP4":
        values = decode_pairs.nvfp4(planes, is_live)
    elif TYPE == "MXFP4":
        values = decode_pairs.mxfp4(planes, is_live)
    elif TYPE == "INT4_32" or TYPE == "INT4_128":
        values = decode_pairs.int4(planes, group, is_live, TYPE)
    elif len(LAYOUT.levels) == 0:
        values = _uniform(planes, is_live, TYPE)
    elif LAYOUT.codebook_bytes == 0:
        values = _four_bit_table(planes, is_live, LAYOUT)
    elif TYPE == "TQ1_0":
        values = _base_three(data, planes, group, is_live, LAYOUT)
    elif TYPE == "IQ1_S" or TYPE == "IQ1_M":
        values = _shifted_codebook(data, planes, is_live, LAYOUT)
    else:
        values = _signed_codebook(data, planes, is_live, LAYOUT)
    return values
