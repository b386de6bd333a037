"""The two main loops, which multiply activations with one weight or with gate and up together.

Weights go from memory to registers to the tensor cores, and never through shared memory. Of a
product's 128 columns, a thread holds 32 in short runs. The order of a sum is free, so both operands
are permuted to make those 32 columns one group.
"""

import triton
import triton.language as tl

from glm5_sm120_patch.kernels.quantised.decode import decode, rounded
from glm5_sm120_patch.kernels.quantised.instructions import after_earlier_kernels, dot, load
from glm5_sm120_patch.kernels.quantised.planes import locate, read, row_factors
from glm5_sm120_patch.kernels.quantised.tiling import IS_BEFORE_TRITON_3_8

# The length of such a run, which Triton calls kWidth. With another number the results are the same,
# but the weights take several trips through shared memory.
_RUN = tl.constexpr(4 if IS_BEFORE_TRITON_3_8 else 2)


@triton.jit
def _each(values, COUNT: tl.constexpr):
    """Repeat each value COUNT times in a row, as a column."""
    flat = tl.reshape(values, (values.numel, 1))
    return tl.reshape(tl.broadcast_to(flat, (values.numel, COUNT)), (values.numel * COUNT, 1))


@triton.jit
def _as_operand(values):
    """Reorder `[rows, groups, octets, 8]` into `[rows, 128]`, where each thread holds one group.

    One instruction takes a pair from each of two runs. Those are neighbours, or a copy is needed.
    """
    ROWS: tl.constexpr = values.shape[0]
    pairs = tl.reshape(values, (ROWS, 4, 4, _RUN // 2, 8 // _RUN, 2))
    return tl.reshape(tl.permute(pairs, (0, 2, 4, 1, 3, 5)), (ROWS, 128))


@triton.jit
def _in_thread_order(values, SLICES: tl.constexpr):
    """Reorder the groups of whole rows, one after the other, into `[slices, rows, 128]`."""
    ROWS: tl.constexpr = values.numel // 128
    by_thread = _as_operand(tl.reshape(values, (ROWS, 4, 4, 8)))
    return tl.reshape(by_thread, (SLICES, ROWS // SLICES, 128))


@triton.jit
def _read_both(located, group, row_groups, FIRST: tl.constexpr, SECOND: tl.constexpr):
    weights, groups, row = located
    planes = (read(weights[0], groups, row, group, row_groups, FIRST),)
    if SECOND is not None:
        planes += (read(weights[1], groups, row, group, row_groups, SECOND),)
    return planes


@triton.jit
def _factors_of_both(located, FIRST: tl.constexpr, SECOND: tl.constexpr):
    """Return the factors of `[slices, rows]` as `[slices, rows, 1]`, the second's below."""
    weights, groups, rows = located
    factors = row_factors(weights[0], groups, rows, FIRST)
    if SECOND is not None:
        both = tl.permute(tl.join(factors, row_factors(weights[1], groups, rows, SECOND)), 0, 2, 1)
        factors = tl.reshape(both, (rows.shape[0], 2 * rows.shape[1]))
    return factors[:, :, None]


@triton.constexpr_function
def _has_factors(*layouts):
    return any(layout and layout.has_global_scale for layout in layouts)


@triton.jit
def _decode_both(
    weights,
    planes,
    group,
    row_groups,
    SLICES: tl.constexpr,
    DTYPE: tl.constexpr,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
):
    """Decode one or two weights' planes to `[slices, rows, 128]`.

    The second's rows lie below the first's, with zeros past their end.
    """
    values = decode(weights[0], planes[0], group, group < row_groups, FIRST)
    tile = _in_thread_order(rounded(values, DTYPE), SLICES)
    if SECOND is not None:
        values = decode(weights[1], planes[1], group, group < row_groups, SECOND)
        both = tl.permute(
            tl.join(tile, _in_thread_order(rounded(values, DTYPE), SLICES)), 0, 3, 1, 2
        )
        tile = tl.reshape(both, (SLICES, 2 * tile.shape[1], 128))
    return tile


@triton.jit
def swiglu(sums, limit):
    """Return `silu(gate) * up` from `[tokens, rows]`, where gate's rows come before up's."""
    pairs = tl.permute(tl.reshape(sums, (sums.shape[0], 2, sums.shape[1] // 2)), (0, 2, 1))
    gate, up = tl.split(pairs)
    if limit is not None:  # by comparisons, which keep NaN
        gate = tl.where(gate > limit, limit, gate)
        up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
    return gate * tl.sigmoid(gate) * up


@triton.jit
def sliced_product(
    x,
    x_offsets,  # [slices, tokens]: where each token's row starts
    weights,  # a tuple of one or two Weight.data
    rows,  # [slices, rows]
    first_steps,  # [slices]
    groups,
    staged,  # as `locate` takes it
    row_groups,
    STRIDE: tl.constexpr,  # a slice takes every STRIDE-th step
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,  # None for one weight
    WAIT: tl.constexpr,  # for the kernel that writes x, once the first weights are on their way
):
    """Multiply a few tokens by the weights, and return `[slices, rows, tokens]`.

    Each warp works alone on a slice.
    """
    SLICES: tl.constexpr = rows.shape[0]
    ROWS: tl.constexpr = rows.shape[1]
    TOKENS: tl.constexpr = x_offsets.shape[1]
    DTYPE: tl.constexpr = x.dtype.element_ty
    located = locate(weights, groups, staged, _each(rows, 4), row_groups)
    group = _each(first_steps * 4, ROWS * 4) + tl.arange(0, SLICES * ROWS * 4)[:, None] % 4
    octet = tl.arange(0, SLICES * TOKENS * 16)[:, None] % 16
    x_group = _each(first_steps * 4, TOKENS * 16) + octet // 4
    x_offset = _each(x_offsets, 16) + octet % 4 * 8

    total = tl.zeros((SLICES, ROWS if SECOND is None else 2 * ROWS, TOKENS), tl.float32)
    planes = _read_both(located, group, row_groups, FIRST, SECOND)
    x = after_earlier_kernels(x, WAIT)
    for at in range(0, row_groups, 4 * STRIDE):
        ahead = group + at + 4 * STRIDE
        next_planes = _read_both(located, ahead, row_groups, FIRST, SECOND)
        words = load(x + x_offset, tl.minimum(x_group + at, row_groups - 1) * 4, 16, CONSTANT=False)
        halves = tl.join(words.to(tl.uint16), (words >> 16).to(tl.uint16))
        inputs = _in_thread_order(halves.to(DTYPE, bitcast=True), SLICES)
        tile = _decode_both(weights, planes, group + at, row_groups, SLICES, DTYPE, FIRST, SECOND)
        total = dot(tile, tl.permute(inputs, (0, 2, 1)), total)
        planes = next_planes
    if _has_factors(FIRST, SECOND):
        total *= _factors_of_both(locate(weights, groups, staged, rows, row_groups), FIRST, SECOND)
    return total


@triton.jit
def tiled_product(
    x,
    x_offsets,  # a tuple of blocks, each [tokens]
    are_tokens,  # the others are not read: copies of one row would queue for its cache lines
    weights,
    rows,  # [rows]
    groups,
    staged,
    row_groups,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
):
    """Multiply blocks of tokens by the weights, and return each block's `[rows, tokens]`.

    The warps share the tokens through shared memory. Given more than 32 in one product, Triton
    would divide those between the warps, and each weight would be decoded twice.
    """
    ROWS: tl.constexpr = rows.shape[0] if SECOND is None else 2 * rows.shape[0]
    TOKENS: tl.constexpr = x_offsets[0].shape[0]
    DTYPE: tl.constexpr = x.dtype.element_ty
    located = locate(weights, groups, staged, _each(rows, 4), row_groups)
    group = tl.arange(0, rows.shape[0] * 4)[:, None] % 4
    # Triton does not swizzle this tile. As [octet, token, group] it has no bank conflicts.
    place = tl.arange(0, 32)[None, None, :]
    columns = tl.arange(0, 4)[:, None, None] * 8 + place // 8 * 32 + place % 8
    columns = tl.max_contiguous(tl.multiple_of(columns, (1, 1, 8)), (1, 1, 8))

    totals = ()
    for _ in tl.static_range(len(x_offsets)):
        totals += (tl.zeros((ROWS, TOKENS), tl.float32),)
    planes = _read_both(located, group, row_groups, FIRST, SECOND)
    for at in range(0, row_groups, 4):
        next_planes = _read_both(located, group + at + 4, row_groups, FIRST, SECOND)
        column, sums = at * 32 + columns, ()
        for i in tl.static_range(len(x_offsets)):
            # Triton 3.8 sends a tile with two uses through shared memory. This zero makes each
            # block's tile its own to Triton, and LLVM sees through it and decodes them once.
            zero = (tl.program_id(0) * 2 & 1) * i
            own = [[words + zero.to(tl.uint32) for words in each] for each in planes]
            tile = _decode_both(
                weights, own, group + at + zero, row_groups, 1, DTYPE, FIRST, SECOND
            )
            tile = tl.reshape(tile, (ROWS, 128))
            is_read = are_tokens[i][None, :, None] & (column < row_groups * 32)
            inputs = tl.load(x + x_offsets[i][None, :, None] + column, is_read, 0.0)
            inputs = tl.permute(tl.reshape(inputs, (4, TOKENS, 4, 8)), (1, 2, 0, 3))
            sums += (dot(tile, tl.trans(_as_operand(inputs)), totals[i]),)
        planes, totals = next_planes, sums
    if _has_factors(FIRST, SECOND):
        located = locate(weights, groups, staged, rows[None, :], row_groups)
        factors = tl.reshape(_factors_of_both(located, FIRST, SECOND), (ROWS, 1))
        totals = [total * factors for total in totals]
    return totals
