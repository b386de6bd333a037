# mypy: allow-untyped-defs, disable-error-code="assignment, var-annotated"
"""The attention kernel's steps on one tile of heads and keys.

A row is gathered once and serves as both key and value. It is held as chunks of 64 16-bit words, so
that each thread fetches several pieces of few rows and computes few addresses. With fp8 a chunk is
one scale group, whose even and odd dimensions are the two bytes of its words. Either way the 512
dimensions of a query or a result are a tuple of eight [heads, 64] parts.
"""

import triton
import triton.language as tl

from glm5_sm120_patch.core import cache_formats
from glm5_sm120_patch.kernels.common import card
from glm5_sm120_patch.kernels.common.e4m3 import widen
from glm5_sm120_patch.kernels.common.rounding import narrow

ONCE = tl.constexpr("evict_first")  # keeps L2 for the rows, which neighbouring tokens share
_INTERPRETED = tl.constexpr(card.INTERPRETED)
_CHUNK = tl.constexpr(64)
_PARTS = tl.constexpr(cache_formats.LATENT // 64)
_FP8_SCALES = tl.constexpr(cache_formats.LATENT // 2)
_FP8_ROPE = tl.constexpr(cache_formats.FP8_ROPE_START // 2)
# `widen` gives 2^-120 of a value. The other operand and the product each make up half of that.
_HALF_GAIN = tl.constexpr(2.0**60)


@triton.jit
def _dot(heads, chunk, total, FLIP: tl.constexpr, BYTE: tl.constexpr = None):
    """total + heads @ chunk, or @ one e4m3 BYTE of each of its words.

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
def _gather(starts, live, FLIP: tl.constexpr):
    """[keys, 64]. Triton prefetches it only if it is loaded the way the value product reads it."""
    words = tl.arange(0, _CHUNK)
    if FLIP:
        return tl.load(starts[None, :] + words[:, None], mask=live[None, :], other=0).T
    else:
        return tl.load(starts[:, None] + words[None, :], mask=live[:, None], other=0)


@triton.jit
def load_query(starts, is_head, IS_FP8: tl.constexpr):
    WIDTH: tl.constexpr = 2 * _CHUNK if IS_FP8 else _CHUNK
    starts += tl.arange(0, WIDTH)[None, :]
    parts = ()
    for chunk in tl.static_range(_PARTS * _CHUNK // WIDTH):
        query = tl.load(starts + chunk * WIDTH, is_head, 0.0, eviction_policy=ONCE)
        if IS_FP8:
            query = narrow(query.to(tl.float32) * _HALF_GAIN, tl.bfloat16)
            even, odd = tl.split(tl.reshape(query, (query.shape[0], _CHUNK, 2)))
            parts += (even, odd)
        else:
            parts += (query,)
    return parts


@triton.jit
def load_rope_query(starts, is_head, IS_FP8: tl.constexpr):
    query = tl.load(starts + tl.arange(0, _CHUNK)[None, :], is_head, 0.0, eviction_policy=ONCE)
    return narrow(query.to(tl.float32), tl.bfloat16) if IS_FP8 else query


@triton.jit
def zero_totals(HEADS: tl.constexpr):
    totals = ()
    for _ in tl.static_range(_PARTS):
        totals += (tl.zeros((HEADS, _CHUNK), tl.float32),)
    return totals


@triton.jit
def load_rows(rows, live, IS_FP8: tl.constexpr, FLIP: tl.constexpr):
    """The latent's chunks, and with fp8 their scales."""
    chunks, scales = (), ()
    for chunk in tl.static_range(_PARTS // 2 if IS_FP8 else _PARTS):
        chunks += (_gather(rows + chunk * _CHUNK, live, FLIP),)
        if IS_FP8:
            scale = (rows + _FP8_SCALES).to(tl.pointer_type(tl.float32)) + chunk
            scales += (tl.load(scale, mask=live, other=0.0)[None, :] * _HALF_GAIN,)
        else:
            scales += (1.0,)
    return chunks, scales


@triton.jit
def add_rope_scores(scores, query, rows, live, IS_FP8: tl.constexpr, FLIP: tl.constexpr):
    rope = _gather(rows + (_FP8_ROPE if IS_FP8 else _PARTS * _CHUNK), live, FLIP)
    return _dot(query, rope.to(query.dtype, bitcast=True).T, scores, FLIP)


@triton.jit
def add_latent_scores(scores, query, chunks, scales, IS_FP8: tl.constexpr, FLIP: tl.constexpr):
    for i in tl.static_range(_PARTS // 2 if IS_FP8 else _PARTS):
        keys = chunks[i].T
        if IS_FP8:
            even = _dot(query[2 * i], keys, tl.zeros_like(scores), FLIP, 0)
            scores += _dot(query[2 * i + 1], keys, even, FLIP, 1) * scales[i]
        else:
            scores = _dot(query[i], keys, scores, FLIP)
    return scores


@triton.jit
def add_values(totals, decay, weights, chunks, scales, IS_FP8: tl.constexpr, FLIP: tl.constexpr):
    """totals * decay + weights @ values."""
    updated = ()
    if IS_FP8:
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
def store_means(starts, totals, inverse, is_head, IS_FP8: tl.constexpr, EVICTION: tl.constexpr):
    WIDTH: tl.constexpr = 2 * _CHUNK if IS_FP8 else _CHUNK
    for chunk in tl.static_range(_PARTS * _CHUNK // WIDTH):
        if IS_FP8:
            gain = inverse * _HALF_GAIN
            mean = tl.interleave(totals[2 * chunk] * gain, totals[2 * chunk + 1] * gain)
        else:
            mean = totals[chunk] * inverse
        elements = starts + chunk * WIDTH + tl.arange(0, WIDTH)[None, :]
        tl.store(elements, narrow(mean, starts.dtype.element_ty), is_head, eviction_policy=EVICTION)
