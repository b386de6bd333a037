"""Widens a thread's values without changing its layout.

Decoding widens by `tl.interleave` and never by broadcasting. A broadcast leaves one value with two
layouts, and Triton then decodes in a layout of its own, many times over.
"""

import triton
import triton.language as tl


@triton.jit
def shifted(words, BITS: tl.constexpr, COUNT: tl.constexpr):
    """Repeat each word COUNT times, moved right by BITS more each time."""
    for level in tl.static_range(1, 6):
        if COUNT >> level > 0:
            words = tl.interleave(words, words >> BITS * (COUNT >> level))
    return words


@triton.jit
def repeated(values, WIDTH: tl.constexpr):
    """Repeat each value as often as makes a row WIDTH long."""
    for _ in tl.static_range(5):
        if values.shape[1] < WIDTH:
            values = tl.interleave(values, values)
    return values
