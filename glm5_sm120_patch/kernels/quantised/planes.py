"""Finds a weight's rows in memory, and loads their words from each plane."""

import triton
import triton.language as tl

from glm5_sm120_patch.core.ggml_types import BAND, GROUP, STEP, SUPERBLOCK
from glm5_sm120_patch.kernels.quantised.instructions import load

_BAND = tl.constexpr(BAND)
PER_STEP = tl.constexpr(STEP // GROUP)
PER_SUPERBLOCK = tl.constexpr(SUPERBLOCK // GROUP)
NVFP4_GAIN = tl.constexpr(2.0**14)
"""NVFP4 decodes so much too small, which both 16-bit types hold exactly."""


@triton.jit
def locate(weights, groups, staged, row, row_groups):
    """Return the tensors that hold these rows, their groups, and the rows' numbers there.

    `staged` is None, or each weight's `staged` bytes and then their groups.
    """
    if staged is not None:
        held_rows = groups // row_groups
        is_staged, found = row >= held_rows, ()
        for i in tl.static_range(len(weights)):
            found += (tl.where(is_staged, staged[i], weights[i]),)
        groups = tl.where(is_staged, staged[len(weights)], groups)
        weights, row = found, tl.where(is_staged, row - held_rows, row)
    return weights, groups, row


@triton.jit
def read(data, groups, row, group, row_groups, LAYOUT: tl.constexpr):
    """Load each plane's words for `[n, 1]` groups. `row` counts through all of a stack's rows."""
    is_live = group < row_groups
    row, group = row.to(tl.uint32), group.to(tl.uint32)
    if LAYOUT.is_banded:
        band, within = row // _BAND * _BAND * row_groups, row % _BAND
        unit = band + (group // PER_STEP * _BAND + within) * PER_STEP + group % PER_STEP
        superblock = band // PER_SUPERBLOCK + group // PER_SUPERBLOCK * _BAND + within
    else:
        unit = row * row_groups + group
        superblock = unit // PER_SUPERBLOCK
    start, planes = data + LAYOUT.codebook_bytes, ()
    for i in tl.static_range(len(LAYOUT.group_planes)):
        planes += _pieces(start, unit, LAYOUT.group_planes[i], is_live)
        start += groups.to(tl.int64) * LAYOUT.group_planes[i]
    for i in tl.static_range(len(LAYOUT.superblock_planes)):
        planes += (load(start, superblock, LAYOUT.superblock_planes[i], is_live),)
        start += groups.to(tl.int64) // PER_SUPERBLOCK * LAYOUT.superblock_planes[i]
    return planes


@triton.jit
def _pieces(start, unit, WIDTH: tl.constexpr, is_live):
    """Load a unit, in pieces of the 16 bytes that one instruction reads."""
    COUNT: tl.constexpr = (WIDTH + 15) // 16
    pieces = ()
    for piece in tl.static_range(COUNT):
        pieces += (load(start, unit * COUNT + piece, WIDTH // COUNT, is_live),)
    return pieces


@triton.constexpr_function
def _group_bytes(layout):
    return sum(layout.group_planes)


@triton.jit
def row_factors(data, groups, row, LAYOUT: tl.constexpr):
    """Return what decoding leaves out of each row. It multiplies the row's sums, in fp32."""
    if LAYOUT.has_global_scale:
        start = data + groups.to(tl.int64) * _group_bytes(LAYOUT)
        bits = load(start, row // _BAND if LAYOUT.is_banded else row, 4)
        return bits.to(tl.float32, bitcast=True) * NVFP4_GAIN
    else:
        return tl.full(row.shape, 1.0, tl.float32)
