# mypy: allow-untyped-defs, disable-error-code="assignment, var-annotated"
"""Gathers the latents of 4-bit rows, and decodes them to bf16 with their groups' scales.

That is exact: an e2m1 value has two significant bits, an e4m3 scale has four, and bf16 holds eight.
"""

import triton
import triton.language as tl

from glm5_sm120_patch.core import cache_formats
from glm5_sm120_patch.kernels.common import card
from glm5_sm120_patch.kernels.common.e4m3 import from_e4m3

GAIN = tl.constexpr(256.0)
"""What decoded latents are still to be multiplied by, beside the layer's scale."""
_INTERPRETED = tl.constexpr(card.INTERPRETED)
_SCALES = tl.constexpr(cache_formats.NVFP4_SCALES_START // 4)
# A nibble in a bf16's bits is 2^-126 of its value. A scale has room to make up 2^118 of that.
_SCALE_GAIN = tl.constexpr(2.0**118)
# A bf16's sign, its last two exponent bits and its first fraction bit, which take a nibble.
_FIELDS = tl.constexpr(0x81C0)
_FIRST_WHERE_MASKED = 0xE4  # lop3's table for c ? a : b


@triton.jit
def load_latents(rows, live):
    """Decode each half of the latents as four [keys, 64] tiles. Tile n has every fourth, from n on.

    Nothing here joins tensors, or Triton 3.6 would keep keys and values apart in shared memory.
    """
    KEYS: tl.constexpr = rows.shape[0]
    starts = rows[:, None] + tl.arange(0, 64)[None, :]
    halves = tl.load(starts, live[:, None], 0), tl.load(starts + 64, live[:, None], 0)
    scale_starts = rows.to(tl.pointer_type(tl.uint32))[:, None] + _SCALES
    packed = tl.load(scale_starts + tl.arange(0, 8)[None, :], live[:, None], 0)
    by_half = tl.split(tl.reshape(packed, (KEYS, 4, 2)))
    quarters = ()
    for half in tl.static_range(2):
        # Byte b of word n scales the half's group 4 b + n.
        codes = by_half[half][:, None, :] >> (8 * tl.arange(0, 4))[None, :, None] & 0x7F
        scales = from_e4m3(codes, _SCALE_GAIN).to(tl.bfloat16)
        scales = tl.reshape(tl.broadcast_to(scales[:, :, :, None], (KEYS, 4, 4, 4)), (KEYS, 64))
        for nibble in tl.static_range(4):
            quarters += (_decode(halves[half], scales, nibble),)
    return quarters


@triton.constexpr_function
def decoding_ptx(nibble):
    """Return the code that `_decode` runs on two words at once.

    It first spreads a byte's two nibbles, so that each sign is six bits further from its magnitude.
    The assembler does that once for both. SM80 has no plain product of bf16 pairs, and its fused
    one keeps subnormals, as 0.5 is here.
    """
    both = 0x10001
    for_signs, for_rest = ("shl.b32 s, $1, 8", "shl.b32 t, $1, 2")
    if nibble >= 2:
        for_signs, for_rest = ("mov.b32 s, $1", "shr.u32 t, $1, 6")
    return (
        f"{{ .reg .b32 s, t, z; {for_signs}; {for_rest}; "
        f"lop3.b32 t, s, t, {both * 0x8800}, {_FIRST_WHERE_MASKED}; "
        f"shl.b32 t, t, {0 if nibble % 2 else 4}; and.b32 t, t, {both * _FIELDS.value}; "
        f"mov.b32 z, {both * 0x8000}; fma.rn.bf16x2 $0, t, $2, z; }}"
    )


@triton.jit
def _decode(words, scales, NIBBLE: tl.constexpr):
    """Multiply one nibble of each 16-bit word, taken as a bf16, by its scale."""
    if _INTERPRETED:  # in fp32, because it cannot multiply bf16
        nibbles = words.to(tl.int32) >> 4 * NIBBLE & 15
        bits = (nibbles << 12 | nibbles << 6) & _FIELDS
        values = (bits << 16).to(tl.float32, bitcast=True)
        return (values * scales.to(tl.float32)).to(tl.bfloat16)
    else:
        CODE: tl.constexpr = decoding_ptx(NIBBLE)
        return tl.inline_asm_elementwise(CODE, "=r,r,r", [words, scales], tl.bfloat16, True, 2)
