# mypy: allow-untyped-defs, disable-error-code="assignment, var-annotated"
"""The attention kernel's steps on one tile of heads and keys.

A row is gathered once and serves as both key and value. It is held as chunks of 64 16-bit words, so
that each thread fetches several pieces of few rows and computes few addresses. With fp8 a chunk is
one scale group, whose even and odd dimensions are the two bytes of its words. 4-bit rows are
decoded to eight bf16 chunks, each of every fourth dimension. In any case the 512 dimensions of a
query or a result are a tuple of eight [heads, 64] parts. BITS is the size of a stored latent.
"""

import triton
import triton.language as tl

from glm5_sm120_patch.core import cache_formats
from glm5_sm120_patch.kernels.attention import nvfp4_rows
from glm5_sm120_patch.kernels.common import card
from glm5_sm120_patch.kernels.common.e4m3 import widen
from glm5_sm120_patch.kernels.common.rounding import narrow

ONCE = tl.constexpr("evict_first")  # keeps L2 for the rows, which neighbouring tokens share
_INTERPRETED = tl.constexpr(card.INTERPRETED)
_CHUNK = tl.constexpr(64)
_PARTS = tl.constexpr(cache_formats.LATENT // 64)
_FP8_SCALES = tl.constexpr(cache_formats.LATENT // 2)
_FP8_ROPE = tl.constexpr(cache_formats.FP8_ROPE_START // 2)
_NVFP4_ROPE = tl.constexpr(cache_formats.NVFP4_ROPE_START // 2)
# `widen` gives 2^-120 of a value. The other operand and the product each make up half of that.
_HALF_GAIN = tl.constexpr(2.0**60)


@triton.jit
def _dot(heads, chunk, total, FLIP: tl.constexpr, BYTE: tl.constexpr = None):
    """Return total + heads @ chunk, or @ one e4m3 BYTE of each of its words.

    The hardware's product is 16 by 8. FLIP puts the heads on its short side.
    """
    if FLIP:
        chunk = chunk.T
    if BYTE is not None:  # after any transpose, or Triton stops prefetching the chunk
        chunk = widen(chunk, BYTE, True)
    if _INTERPRETED:  # it multiplies bf16's bits as integers
        heads, chunk = heads.to(tl.float32), chunk.to(tl.float32)
    return tl.dot(chunk, heads.T, total.T).T if FLIP else tl.dot(heads, chunk, total)


@triton.jit
def _gather(starts, live, FLIP: tl.constexpr, WORDS: tl.constexpr = _CHUNK):
    """Load [keys, WORDS] words of the live rows.

    Triton prefetches the tile only if it is loaded as the value product reads it.
    """
    words = tl.arange(0, WORDS)
    if FLIP:
        return tl.load(starts[None, :] + words[:, None], mask=live[None, :], other=0).T
    else:
        return tl.load(starts[:, None] + words[None, :], mask=live[:, None], other=0)


@triton.jit
def _even_and_odd(columns):
    return tl.split(tl.reshape(columns, (columns.shape[0], columns.shape[1] // 2, 2)))


@triton.jit
def load_query(starts, is_head, BITS: tl.constexpr):
    WIDTH: tl.constexpr = _CHUNK * 16 // BITS
    starts += tl.arange(0, WIDTH)[None, :]
    parts = ()
    for chunk in tl.static_range(_PARTS * _CHUNK // WIDTH):
        query = tl.load(starts + chunk * WIDTH, is_head, 0.0, eviction_policy=ONCE)
        if BITS == 4:
            even, odd = _even_and_odd(narrow(query.to(tl.float32), tl.bfloat16))
            first, third = _even_and_odd(even)
            second, fourth = _even_and_odd(odd)
            parts += (first, second, third, fourth)
        elif BITS == 8:
            even, odd = _even_and_odd(narrow(query.to(tl.float32) * _HALF_GAIN, tl.bfloat16))
            parts += (even, odd)
        else:
            parts += (query,)
    return parts


@triton.jit
def load_rope_query(starts, is_head, BITS: tl.constexpr):
    query = tl.load(starts + tl.arange(0, _CHUNK)[None, :], is_head, 0.0, eviction_policy=ONCE)
    if BITS == 4:
        return _even_and_odd(narrow(query.to(tl.float32) * _HALF_GAIN, tl.bfloat16))
    else:
        return narrow(query.to(tl.float32), tl.bfloat16) if BITS == 8 else query


@triton.jit
def zero_totals(HEADS: tl.constexpr):
    totals = ()
    for _ in tl.static_range(_PARTS):
        totals += (tl.zeros((HEADS, _CHUNK), tl.float32),)
    return totals


@triton.jit
def load_rows(rows, live, BITS: tl.constexpr, FLIP: tl.constexpr):
    """Load the latents' chunks, and with fp8 their scales."""
    chunks, scales = (), (1.0,)
    if BITS == 4:
        chunks = nvfp4_rows.load_latents(rows, live)
    else:
        for chunk in tl.static_range(_PARTS * BITS // 16):
            chunks += (_gather(rows + chunk * _CHUNK, live, FLIP),)
    if BITS == 8:
        scales = _load_scales((rows + _FP8_SCALES).to(tl.pointer_type(tl.float32)), live, FLIP)
    return chunks, scales


@triton.jit
def _load_scales(starts, live, FLIP: tl.constexpr):
    """Load the fp8 rows' scales, as four [1, keys] tensors.

    One load for all visits each row once. But that was timed as slower for flipped products.
    """
    if FLIP:
        scales = ()
        for group in tl.static_range(4):
            scales += (tl.load(starts + group, live, 0.0)[None, :] * _HALF_GAIN,)
        return scales
    else:
        four = tl.load(starts[:, None] + tl.arange(0, 4)[None, :], live[:, None], 0.0)
        even, odd = _even_and_odd(four * _HALF_GAIN)
        first, third = tl.split(even)
        second, fourth = tl.split(odd)
        return first[None, :], second[None, :], third[None, :], fourth[None, :]


@triton.jit
def add_rope_scores(scores, query, rows, live, BITS: tl.constexpr, FLIP: tl.constexpr):
    if BITS == 4:
        rope = _gather(rows + _NVFP4_ROPE, live, FLIP, _CHUNK // 2).T
        return _dot(query[1], rope, _dot(query[0], rope, scores, FLIP, 0), FLIP, 1) * _HALF_GAIN
    else:
        rope = _gather(rows + (_FP8_ROPE if BITS == 8 else _PARTS * _CHUNK), live, FLIP)
        return _dot(query, rope.to(query.dtype, bitcast=True).T, scores, FLIP)


@triton.jit
def add_latent_scores(scores, query, chunks, scales, gain, BITS: tl.constexpr, FLIP: tl.constexpr):
    if BITS == 4:
        # Two sums, so that a product need not wait for the one before it.
        even, odd = tl.zeros_like(scores), tl.zeros_like(scores)
        for i in tl.static_range(0, _PARTS, 2):
            even = _dot(query[i], chunks[i].T, even, FLIP)
            odd = _dot(query[i + 1], chunks[i + 1].T, odd, FLIP)
        scores += even * gain + odd * gain
    elif BITS == 8:
        for i in tl.static_range(_PARTS // 2):
            keys = chunks[i].T
            even = _dot(query[2 * i], keys, tl.zeros_like(scores), FLIP, 0)
            scores += _dot(query[2 * i + 1], keys, even, FLIP, 1) * scales[i]
    else:
        for i in tl.static_range(_PARTS):
            scores = _dot(query[i], chunks[i].T, scores, FLIP)
    return scores


@triton.jit
def add_values(totals, decay, weights, chunks, scales, BITS: tl.constexpr, FLIP: tl.constexpr):
    """Return totals * decay + weights @ values."""
    updated = ()
    if BITS == 8:
        scaled = ()  # all before any product, so that they cross warps behind one barrier
        for i in tl.static_range(_PARTS // 2):
            scaled += (narrow(weights * scales[i], tl.bfloat16),)
        for i in tl.static_range(_PARTS):
            updated += (_dot(scaled[i // 2], chunks[i // 2], totals[i] * decay, FLIP, i % 2),)
    else:
        weights = narrow(weights, chunks[0].dtype)
        for i in tl.static_range(_PARTS):
            updated += (_dot(weights, chunks[i], totals[i] * decay, FLIP),)
    return updated


@triton.jit
def store_means(starts, totals, inverse, is_head, BITS: tl.constexpr, EVICTION: tl.constexpr):
    WIDTH: tl.constexpr = _CHUNK * 16 // BITS
    for chunk in tl.static_range(_PARTS * _CHUNK // WIDTH):
        if BITS == 4:
            even = tl.interleave(totals[4 * chunk] * inverse, totals[4 * chunk + 2] * inverse)
            odd = tl.interleave(totals[4 * chunk + 1] * inverse, totals[4 * chunk + 3] * inverse)
            mean = tl.interleave(even, odd)
        elif BITS == 8:
            gain = inverse * _HALF_GAIN
            mean = tl.interleave(totals[2 * chunk] * gain, totals[2 * chunk + 1] * gain)
        else:
            mean = totals[chunk] * inverse
        elements = starts + chunk * WIDTH + tl.arange(0, WIDTH)[None, :]
        tl.store(elements, narrow(mean, starts.dtype.element_ty), is_head, eviction_policy=EVICTION)
