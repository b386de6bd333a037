"""A linear layer whose weight is quantised."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents

from glm5_sm120_patch.core.ggml_types import BAND, GROUP
from glm5_sm120_patch.kernels.common import compiling
from glm5_sm120_patch.kernels.common.arguments import expect, launching_on
from glm5_sm120_patch.kernels.common.card import INTERPRETED, card_for
from glm5_sm120_patch.kernels.common.formats import narrow
from glm5_sm120_patch.kernels.quantised import tiling
from glm5_sm120_patch.kernels.quantised.decode import decode, rounded
from glm5_sm120_patch.kernels.quantised.instructions import after_earlier_kernels, widen
from glm5_sm120_patch.kernels.quantised.planes import read, row_factors
from glm5_sm120_patch.kernels.quantised.products import sliced_product
from glm5_sm120_patch.kernels.quantised.weight import DTYPES, Weight, aligned, expect_weight
from glm5_sm120_patch.kernels.quantised.widening import repeated

MOST_WEIGHTS = 3
_MOST_DECODED_VALUES = 1 << 25
_DECODED_TILE = (128, 32) if INTERPRETED else (BAND, 16)  # rows and groups


@triton.jit
def _sum_of_slices(sums):
    """Add `[slices, rows, tokens]` up across the warps. `tl.sum` would have each warp add all."""
    SHAPE: tl.constexpr = (sums.shape[1], sums.shape[2], sums.shape[0] // 2, 2)
    even, odd = tl.split(tl.reshape(tl.permute(sums, (1, 2, 0)), SHAPE))
    return tl.sum(even + odd, 2)


@triton.jit
def _tile_of_product(
    x, x_stride, tokens, row_groups, data, rows, first_row, end_row, out, out_stride,
    LAYOUT: tl.constexpr, TOKENS: tl.constexpr, ROWS: tl.constexpr, SLICES: tl.constexpr,
    USE_PDL: tl.constexpr,
):  # fmt: skip
    groups = rows * row_groups
    data = after_earlier_kernels(data, USE_PDL)
    row = first_row + tl.arange(0, ROWS)
    token = (tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)
    sums = sliced_product(
        x,
        tl.broadcast_to(tl.minimum(token, tokens - 1)[None, :] * x_stride, (SLICES, TOKENS)),
        (data,),
        tl.broadcast_to(tl.minimum(row, end_row - 1)[None, :], (SLICES, ROWS)),
        tl.arange(0, SLICES),
        groups,
        None,
        row_groups,
        SLICES,
        LAYOUT,
        None,
        WAIT=False,
    )
    if USE_PDL:
        gdc_launch_dependents()
    result = narrow(_sum_of_slices(sums), out.dtype.element_ty)
    is_result = (row < end_row)[:, None] & (token < tokens)[None, :]
    tl.store(out + token[None, :] * out_stride + row[:, None], result, is_result)


@compiling.retried
@triton.jit(
    do_not_specialize=[
        *("x_stride", "tokens", "row_groups"),
        *(f"{size}_{n}" for size in ("rows", "step", "stride") for n in range(MOST_WEIGHTS)),
    ]
)
def _linear_kernel(
    x, x_stride, tokens, row_groups,
    data_0, rows_0, step_0, out_0, stride_0, LAYOUT_0: tl.constexpr,
    data_1, rows_1, step_1, out_1, stride_1, LAYOUT_1: tl.constexpr,
    data_2, rows_2, step_2, out_2, stride_2, LAYOUT_2: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, SLICES: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Multiply by `step` rows of one of up to three weights."""
    weights, counts = (data_0, data_1, data_2), (rows_0, rows_1, rows_2)
    steps, outs = (step_0, step_1, step_2), (out_0, out_1, out_2)
    strides = stride_0, stride_1, stride_2
    LAYOUTS: tl.constexpr = (LAYOUT_0, LAYOUT_1, LAYOUT_2)
    tile = tl.program_id(0)
    for i in tl.static_range(3):
        if LAYOUTS[i] is not None:
            first = tile * steps[i]
            if (first >= 0) & (first < counts[i]):
                _tile_of_product(
                    x, x_stride, tokens, row_groups, weights[i], counts[i],
                    first, tl.minimum(first + steps[i], counts[i]), outs[i], strides[i],
                    LAYOUTS[i], TOKENS, ROWS, SLICES, USE_PDL,
                )  # fmt: skip
            tile -= tl.cdiv(counts[i], steps[i])


@compiling.retried
@triton.jit(do_not_specialize=["first_row", "rows", "groups", "row_groups"])
def _decode_kernel(
    data,
    out,
    first_row,
    rows,
    groups,
    row_groups,
    LAYOUT: tl.constexpr,
    ROWS: tl.constexpr,
    GROUPS: tl.constexpr,
):
    place = tl.arange(0, ROWS * GROUPS)[:, None]
    row = tl.program_id(0) * ROWS + place // GROUPS
    group = tl.program_id(1) * GROUPS + place % GROUPS
    is_live = (row < rows) & (group < row_groups)
    row, group = tl.minimum(row, rows - 1), tl.minimum(group, row_groups - 1)
    planes = read(data, groups, first_row + row, group, row_groups, LAYOUT)
    values = decode(data, planes, group, is_live, LAYOUT)
    if LAYOUT.has_global_scale:
        values = widen(values) * repeated(row_factors(data, groups, first_row + row, LAYOUT), 32)
    values = rounded(values, out.dtype.element_ty)
    tl.store(out + (row * row_groups + group).to(tl.int64) * 32 + tl.arange(0, 32), values, is_live)


def gguf_linear(x: torch.Tensor, weight: Weight) -> torch.Tensor:
    """Return `x @ weight.T` in the dtype of `x`, which is bf16 or fp16 `[tokens, columns]`."""
    expect_weight("weight", weight, "rows", "columns")
    rows, columns = weight.shape
    expect("x", x, DTYPES, "tokens", columns)
    with launching_on(x=x, weight=weight.data):
        out = x.new_empty(len(x), rows)
        if out.numel() and len(x) <= tiling.MOST_SLICED_TOKENS:
            _in_slices(x, [weight], [out])
        elif out.numel():
            _decoded_first(x, weight, out)
    return out


def side_by_side(x: torch.Tensor, layers: Sequence[Sequence[Weight]]) -> list[torch.Tensor]:
    """Return each layer's product with a few tokens, from one launch.

    A layer's weights lie one below the other, and all layers have MOST_WEIGHTS between them.
    """
    expect("x", x, DTYPES, "tokens", "columns")
    weights = [weight for layer in layers for weight in layer]
    for weight in weights:
        expect_weight("weight", weight, "rows", x.shape[1])
    with launching_on(x=x, **{f"weight {n}": each.data for n, each in enumerate(weights)}):
        counts = [[weight.shape[0] for weight in layer] for layer in layers]
        outs = [x.new_empty(len(x), sum(each)) for each in counts]
        parts = [
            part for out, each in zip(outs, counts, strict=True) for part in out.split(each, 1)
        ]
        _in_slices(x, weights, parts)
    return outs


def _in_slices(x: torch.Tensor, weights: list[Weight], outs: list[torch.Tensor]) -> None:
    x, (tokens, columns) = aligned(x), x.shape
    slices = tiling.linear_slices(tokens, sum(each.shape[0] for each in weights), columns)
    slots, tiles = list[object](), 0
    for weight, out in zip(weights, outs, strict=True):
        # Beside quantised rows, a whole tile of 16-bit ones would finish last.
        step = slices.rows // 2 if weight.is_plain and not weights[0].is_plain else slices.rows
        slots += weight.data, weight.shape[0], step, out, out.stride(0), weight.layout
        tiles += triton.cdiv(weight.shape[0], step)
    slots += (None, 0, 0, None, 0, None) * (MOST_WEIGHTS - len(weights))
    _linear_kernel[tiles, triton.cdiv(tokens, slices.tokens)](
        x, x.stride(0), tokens, columns // GROUP, *slots,
        TOKENS=slices.tokens, ROWS=slices.rows, SLICES=slices.warps,
        num_warps=slices.warps, maxnreg=slices.registers, **card_for(x.device).pdl_keywords,
    )  # fmt: skip


def _decoded_first(x: torch.Tensor, weight: Weight, out: torch.Tensor) -> None:
    """Decode each weight once, into scratch, and multiply with `torch.mm`.

    With many tokens the decoding costs little beside the product.
    """
    (rows, columns), (tile_rows, tile_groups) = weight.shape, _DECODED_TILE
    buffer, row_groups = x.new_empty(_rows_at_once(weight), columns), columns // GROUP
    for first in range(0, rows, len(buffer)):
        count = min(len(buffer), rows - first)
        _decode_kernel[triton.cdiv(count, tile_rows), triton.cdiv(row_groups, tile_groups)](
            weight.data,
            buffer,
            first,
            count,
            weight.groups,
            row_groups,
            LAYOUT=weight.layout,
            ROWS=tile_rows,
            GROUPS=tile_groups,
        )
        torch.mm(x, buffer[:count].T, out=out[:, first : first + count])


def _rows_at_once(weight: Weight) -> int:
    rows, columns = weight.shape
    return min(rows, max(_MOST_DECODED_VALUES // columns // 256 * 256, BAND))


def warm_up(weight: Weight, dtype: torch.dtype, most_tokens: int) -> None:
    """Launch each variant that up to this many tokens can need."""
    counts = range(min(most_tokens, tiling.MOST_SLICED_TOKENS), 0, -1)
    fewest = {tiling.linear_slices(tokens, *weight.shape): tokens for tokens in counts}
    for tokens in (*fewest.values(), min(most_tokens, tiling.MOST_SLICED_TOKENS + 1)):
        gguf_linear(weight.data.new_zeros(tokens, weight.shape[1], dtype=dtype), weight)
