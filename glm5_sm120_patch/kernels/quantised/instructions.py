"""Single PTX instructions that Triton has no word for, with equivalents for its interpreter.

Triton gives a `tl.load` a layout of its own, and moves the result through shared memory to where
it is needed. It takes inline assembly for an elementwise operation, so a load written that way
lands in the registers of the thread that will hand its result to the tensor cores.
"""

import triton
import triton.language as tl

from glm5_sm120_patch.kernels.common import card
from glm5_sm120_patch.kernels.common.formats import narrow

_INTERPRETED = tl.constexpr(card.INTERPRETED)


@triton.constexpr_function
def _load_text(width, is_constant):
    words = max(width // 4, 1)
    results = ", ".join(f"${n}" for n in range(words))
    what = f"u{8 * width} $0" if words == 1 else f"v{words}.u32 {{{results}}}"
    return (
        f"{{ .reg .u64 at; .reg .pred live; mad.wide.u32 at, ${words + 1}, {width}, ${words}; "
        f"setp.ne.u32 live, ${words + 2}, 0; "
        f"@live ld.global{'.nc' if is_constant else ''}.{what}, [at]; }}"
    )


@triton.jit
def load(start, index, WIDTH: tl.constexpr, is_live=True, CONSTANT: tl.constexpr = True):
    """Read elements of WIDTH aligned bytes, as uint32. A wide one gives a row of 2 or 4 words.

    One that is not live is not read, and may have any value.
    """
    if _INTERPRETED:
        index = index.to(tl.uint32).to(tl.int64)
        if WIDTH == 1:
            words = tl.load(start.to(tl.pointer_type(tl.uint8)) + index, is_live, 0xFF)
        elif WIDTH == 2:
            words = tl.load(start.to(tl.pointer_type(tl.uint16)) + index, is_live, 0xFFFF)
        else:
            first = start.to(tl.pointer_type(tl.uint32)) + index * (WIDTH // 4)
            words = tl.load(first + tl.arange(0, WIDTH // 4), is_live, 0xFFFFFFFF)
        return words.to(tl.uint32)
    else:
        TEXT: tl.constexpr = _load_text(WIDTH, CONSTANT)
        operands = [start, index, tl.cast(is_live, tl.uint32)]
        if WIDTH == 16:
            a, b, c, d = tl.inline_asm_elementwise(
                TEXT, "=r,=r,=r,=r,l,r,r", operands, (tl.uint32,) * 4, True, 1
            )
            return tl.interleave(tl.interleave(a, c), tl.interleave(b, d))
        elif WIDTH == 8:
            a, b = tl.inline_asm_elementwise(
                TEXT, "=r,=r,l,r,r", operands, (tl.uint32,) * 2, True, 1
            )
            return tl.interleave(a, b)
        else:
            return tl.inline_asm_elementwise(TEXT, "=r,l,r,r", operands, tl.uint32, True, 1)


@triton.jit
def in_register(VALUE: tl.constexpr):
    """Return a constant that the assembler cannot see through.

    It would otherwise load the constant anew for each use.
    """
    value = tl.full((), VALUE, tl.uint32)
    if not _INTERPRETED:
        zero = tl.inline_asm_elementwise(
            "mov.u32 $0, %lanemask_lt; shr.u32 $0, $0, 31;", "=r", [], tl.uint32, True, 1
        )
        value += zero
    return value


@triton.jit
def permute(low, high, selectors):
    """Select four of the 8 bytes in `low` and `high`.

    Byte `i` of the result is the one that nibble `i` of `selectors` names, from 0 to 7. With 8
    added, it is that byte's top bit eight times.
    """
    if _INTERPRETED:
        source = tl.cast(high, tl.uint64) << 32 | tl.cast(low, tl.uint64)
        result = tl.zeros(selectors.shape, tl.uint64)
        for i in tl.static_range(4):
            byte = source >> ((selectors >> 4 * i & 7) * 8) & 255
            result |= tl.where(selectors & 8 << 4 * i == 0, byte, (byte >> 7) * 255) << 8 * i
        return result.to(tl.uint32)
    else:
        operands = [tl.cast(low, tl.uint32), tl.cast(high, tl.uint32), selectors]
        return tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", operands, tl.uint32, True, 1
        )


@triton.jit
def plus_byte(start, words, BYTE: tl.constexpr):
    """Add one byte of each word to `start`, as a dot product, which spares the logic unit."""
    if _INTERPRETED:
        return start + (words >> 8 * BYTE & 255)
    else:
        operands = [words, tl.full((), 1 << 8 * BYTE, tl.uint32), start]
        return tl.inline_asm_elementwise(
            "dp4a.u32.u32 $0, $1, $2, $3;", "=r,r,r,r", operands, tl.uint32, True, 1
        )


@triton.jit
def halves(words):
    """Return each word's two fp16 values, as fp32."""
    if _INTERPRETED:
        both = tl.interleave(words, words >> 16).to(tl.uint16)
        return both.to(tl.float16, bitcast=True).to(tl.float32)
    else:
        TEXT: tl.constexpr = (
            "{ .reg .f16 a, b; mov.b32 {a, b}, $2; cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; }"
        )
        low, high = tl.inline_asm_elementwise(TEXT, "=f,=f,r", [words], (tl.float32,) * 2, True, 1)
        return tl.interleave(low, high)


@triton.jit
def fma(a, b, c):
    if _INTERPRETED:  # it would round the product
        return (a.to(tl.float64) * b.to(tl.float64) + c.to(tl.float64)).to(tl.float32)
    else:
        return tl.fma(a, b, c)


@triton.jit
def as_pairs(words):
    """Return each word's two bf16 values."""
    return tl.interleave(words.to(tl.uint16), (words >> 16).to(tl.uint16)).to(
        tl.bfloat16, bitcast=True
    )


@triton.jit
def fma_pairs(a, b, c):
    """Return `a * b + c` for words of two bf16. Subnormals keep their values."""
    if _INTERPRETED:
        low = narrow(_upper(a << 16) * _upper(b << 16) + _upper(c << 16), tl.bfloat16)
        high = narrow(_upper(a) * _upper(b) + _upper(c), tl.bfloat16)
        return high.to(tl.uint16, bitcast=True).to(tl.uint32) << 16 | low.to(
            tl.uint16, bitcast=True
        )
    else:
        TEXT: tl.constexpr = "fma.rn.bf16x2 $0, $1, $2, $3;"
        return tl.inline_asm_elementwise(TEXT, "=r,r,r,r", [a, b, c], tl.uint32, True, 1)


@triton.jit
def _upper(words):
    return (words >> 16 << 16).to(tl.float32, bitcast=True)


@triton.jit
def after_earlier_kernels(pointer, USE_PDL: tl.constexpr):
    """Wait for the kernel before, and return a pointer whose `load`s cannot move above the wait."""
    if USE_PDL:
        zero = tl.inline_asm_elementwise(
            "griddepcontrol.wait; mov.u32 $0, 0;", "=r", [], tl.int32, False, 1
        )
        pointer += tl.multiple_of(zero, 16)
    return pointer


@triton.jit
def widen(values):
    """Convert 16-bit floats to fp32."""
    if _INTERPRETED and values.dtype.is_bf16():  # it would mangle subnormals
        bits = values.to(tl.uint16, bitcast=True).to(tl.uint32) << 16
        return bits.to(tl.float32, bitcast=True)
    else:
        return values.to(tl.float32)


@triton.jit
def dot(a, b, total):
    if _INTERPRETED:  # it has no bf16 arithmetic
        return tl.dot(widen(a), widen(b), total)
    else:
        return tl.dot(a, b, total)
