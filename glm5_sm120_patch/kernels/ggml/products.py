"""The two main loops, which multiply activations with one weight or with gate and up together.

Weights go from memory to registers to the tensor cores, and never through shared memory. In a
product of 128 columns, a thread holds 4 neighbouring columns of every 16. The order of a sum is
free, so both operands are permuted to make those 32 columns one group.
"""

import triton
import triton.language as tl

from glm5_sm120_patch.kernels.common.rounding import narrow
from glm5_sm120_patch.kernels.ggml.decode import decode, read
from glm5_sm120_patch.kernels.ggml.instructions import after_earlier_kernels, dot, load
from glm5_sm120_patch.kernels.ggml.weight import Weight


def formats_of(*weights: Weight) -> str:
    """The FORMATS of a product. Triton 3.6 cannot pass a tuple of strings."""
    return "+".join(weight.format for weight in weights)


@triton.constexpr_function
def _how_many(formats):
    return len(formats.split("+"))


@triton.constexpr_function
def _nth(formats, place):
    return formats.split("+")[place]


@triton.jit
def _each(values, COUNT: tl.constexpr):
    """Each value COUNT times in a row, as a column."""
    flat = tl.reshape(values, (values.numel, 1))
    return tl.reshape(tl.broadcast_to(flat, (values.numel, COUNT)), (values.numel * COUNT, 1))


@triton.jit
def _in_thread_order(values, ROWS: tl.constexpr):
    by_thread = tl.permute(tl.reshape(values, (ROWS, 4, 8, 4)), (0, 2, 1, 3))
    return tl.reshape(by_thread, (ROWS, 128))


@triton.jit
def _read_all(weights, groups, row, group, row_groups, FORMATS: tl.constexpr):
    planes = ()
    for i in tl.static_range(_how_many(FORMATS)):
        planes += (read(weights[i], groups, row, group, row_groups, _nth(FORMATS, i)),)
    return planes


@triton.jit
def _tile(data, planes, group, row_groups, DTYPE: tl.constexpr, FORMAT: tl.constexpr):
    """`[rows, 128]` weights, with zeros past the end of a row."""
    values = decode(data, planes, group, group < row_groups, FORMAT)
    return _in_thread_order(narrow(values, DTYPE), group.shape[0] // 4)


@triton.jit
def sliced_product(
    x,
    x_offsets,  # [slices, tokens]: where each token's row starts
    weights,  # a tuple of Weight.data
    rows,  # [slices, rows]
    first_steps,  # [slices]
    groups,
    row_groups,
    STRIDE: tl.constexpr,  # a slice takes every STRIDE-th step
    FORMATS: tl.constexpr,
    WAIT: tl.constexpr,  # for the kernel that writes x, once the first weights are on their way
):
    """For a few tokens: each warp works alone on a slice. Returns `[slices, rows, tokens]` each."""
    SLICES: tl.constexpr = rows.shape[0]
    ROWS: tl.constexpr = rows.shape[1]
    TOKENS: tl.constexpr = x_offsets.shape[1]
    DTYPE: tl.constexpr = x.dtype.element_ty
    row = _each(rows, 4)
    group = _each(first_steps * 4, ROWS * 4) + tl.arange(0, SLICES * ROWS * 4)[:, None] % 4
    piece = tl.arange(0, SLICES * TOKENS * 16)[:, None] % 16  # of 8 columns
    x_group = _each(first_steps * 4, TOKENS * 16) + piece // 4
    x_offset = _each(x_offsets, 16) + piece % 4 * 8

    totals = ()
    for _ in tl.static_range(_how_many(FORMATS)):
        totals += (tl.zeros((SLICES, ROWS, TOKENS), tl.float32),)
    planes = _read_all(weights, groups, row, group, row_groups, FORMATS)
    x = after_earlier_kernels(x, WAIT)
    for at in range(0, row_groups, 4 * STRIDE):
        next_planes = _read_all(weights, groups, row, group + at + 4 * STRIDE, row_groups, FORMATS)
        words = load(x + x_offset, tl.minimum(x_group + at, row_groups - 1) * 4, 16, CONSTANT=False)
        halves = tl.join(words.to(tl.uint16), (words >> 16).to(tl.uint16))
        inputs = _in_thread_order(halves.to(DTYPE, bitcast=True), SLICES * TOKENS)
        inputs = tl.permute(tl.reshape(inputs, (SLICES, TOKENS, 128)), (0, 2, 1))
        sums = ()
        for i in tl.static_range(_how_many(FORMATS)):
            tile = _tile(weights[i], planes[i], group + at, row_groups, DTYPE, _nth(FORMATS, i))
            sums += (dot(tl.reshape(tile, (SLICES, ROWS, 128)), inputs, totals[i]),)
        totals, planes = sums, next_planes
    return totals


@triton.jit
def sum_of_slices(sums):
    """Add `[slices, rows, tokens]` up across the warps. `tl.sum` would have each warp add all."""
    SHAPE: tl.constexpr = (sums.shape[1], sums.shape[2], sums.shape[0] // 2, 2)
    even, odd = tl.split(tl.reshape(tl.permute(sums, (1, 2, 0)), SHAPE))
    return tl.sum(even + odd, 2)


@triton.jit
def tiled_product(
    x,
    x_offsets,  # [tokens]
    is_token,  # the others are not read: copies of one row would queue for its cache lines
    weights,
    rows,  # [rows]
    groups,
    row_groups,
    FORMATS: tl.constexpr,
    FLIPPED: tl.constexpr,  # the weights are the left operand, which decides how warps share them
):
    """For many tokens: the warps share them through shared memory. Returns `[tokens, rows]` each."""
    ROWS: tl.constexpr = rows.shape[0]
    TOKENS: tl.constexpr = x_offsets.shape[0]
    row, group = _each(rows, 4), tl.arange(0, ROWS * 4)[:, None] % 4
    # Triton does not swizzle this tile. As [octet, token, group's octet] it has no bank conflicts.
    place = tl.arange(0, 32)[None, None, :]
    columns = tl.arange(0, 4)[:, None, None] * 8 + place // 8 * 32 + place % 8
    columns = tl.max_contiguous(tl.multiple_of(columns, (1, 1, 8)), (1, 1, 8))
    x, is_token = x + x_offsets[None, :, None], is_token[None, :, None]
    totals = ()
    for _ in tl.static_range(_how_many(FORMATS)):
        totals += (tl.zeros((ROWS, TOKENS) if FLIPPED else (TOKENS, ROWS), tl.float32),)
    planes = _read_all(weights, groups, row, group, row_groups, FORMATS)
    for at in range(0, row_groups, 4):
        next_planes = _read_all(weights, groups, row, group + at + 4, row_groups, FORMATS)
        column = at * 32 + columns
        inputs = tl.load(x + column, is_token & (column < row_groups * 32), 0.0)
        inputs = tl.permute(tl.reshape(inputs, (4, TOKENS, 4, 2, 4)), (1, 0, 3, 2, 4))
        inputs = tl.reshape(inputs, (TOKENS, 128))
        sums = ()
        for i in tl.static_range(_how_many(FORMATS)):
            tile = _tile(weights[i], planes[i], group + at, row_groups, inputs.dtype, _nth(FORMATS, i))
            if FLIPPED:
                sums += (dot(tile, tl.trans(inputs), totals[i]),)
            else:
                sums += (dot(inputs, tl.trans(tile), totals[i]),)
        totals, planes = sums, next_planes
    if FLIPPED:
        sums = ()
        for i in tl.static_range(_how_many(FORMATS)):
            sums += (tl.trans(totals[i]),)
        return sums
    else:
        return totals
