"""Routed experts for many tokens. Routes are sorted, so that a tile of them shares its weights."""

import torch
import triton
import triton.language as tl

from glm5_sm120_patch.core.ggml_types import GROUP
from glm5_sm120_patch.kernels.common import compiling
from glm5_sm120_patch.kernels.common.card import card_for
from glm5_sm120_patch.kernels.common.formats import narrow
from glm5_sm120_patch.kernels.quantised import routing, tiling
from glm5_sm120_patch.kernels.quantised.instructions import after_earlier_kernels, widen
from glm5_sm120_patch.kernels.quantised.products import swiglu, tiled_product
from glm5_sm120_patch.kernels.quantised.weight import Weight

MOST_RESULT_BYTES = 3 << 27
_SUM_COLUMNS = 1024


@compiling.retried
@triton.jit(
    do_not_specialize=[
        *("x_octets", "routes_per_row", "groups", "staged_groups", "row_groups"),
        *("expert_rows", "first_row", "row_octets", "row_tiles", "fewest", "most"),
    ]
)
def _expert_kernel(
    x, x_octets, routes_per_row,  # sizes come in eights, so that Triton knows them to be aligned
    first, second, groups, row_groups,  # the second is up, if the first is gate
    staged_first, staged_second, staged_groups,
    expert_rows, first_row, row_octets, row_tiles, order, tiles, fewest, most, out, limit,
    FIRST: tl.constexpr, SECOND: tl.constexpr,
    BLOCKS: tl.constexpr, ROUTES: tl.constexpr, ROWS: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Multiply one tile of an expert's routes by some of its rows from `first_row` on.

    It takes only the tiles from whose start on an expert has `fewest` to `most` routes.
    """
    tiles = after_earlier_kernels(tiles, USE_PDL)
    rows = row_octets * 8
    tile = tiles + 3 * (tl.program_id(0) // row_tiles)
    expert, start, end = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    if (end - start >= fewest) & (end - start <= most):
        routes, x_offsets, are_live = (), (), ()
        for block in tl.static_range(BLOCKS):
            place = start + block * ROUTES + tl.arange(0, ROUTES)
            route = tl.load(order + tl.minimum(place, end - 1))
            routes += (route.to(tl.int64),)
            x_offsets += ((route // routes_per_row).to(tl.int64) * x_octets * 8,)
            are_live += (place < end,)
        for at in range(tl.program_id(0) % row_tiles * ROWS, rows, row_tiles * ROWS):
            row = at + tl.arange(0, ROWS)
            totals = tiled_product(
                x, x_offsets, are_live, (first, second),
                expert * expert_rows + first_row + tl.minimum(row, rows - 1),
                groups,
                None if staged_first is None else (staged_first, staged_second, staged_groups),
                row_groups, FIRST, SECOND,
            )  # fmt: skip
            for i in tl.static_range(BLOCKS):
                result = tl.trans(totals[i])
                if SECOND is not None:
                    result = swiglu(result, limit)
                tl.store(
                    out + routes[i][:, None] * rows + row[None, :],
                    narrow(result, out.dtype.element_ty),
                    are_live[i][:, None] & (row < rows)[None, :],
                )


@compiling.retried
@triton.jit(
    do_not_specialize=["top_k", "experts"], do_not_specialize_on_alignment=["ids", "route_weights"]
)
def _sum_kernel(
    results,
    ids,
    route_weights,
    out,
    top_k,
    experts,
    hidden,
    out_stride,
    COLUMNS: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    results = after_earlier_kernels(results, USE_PDL)
    token, column = (
        tl.program_id(0).to(tl.int64),
        tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS),
    )
    total = tl.zeros((COLUMNS,), tl.float32)
    for choice in tl.range(top_k, loop_unroll_factor=4):
        route = token * top_k + choice
        expert = tl.load(ids + route)
        is_live = routing.is_expert(expert, experts)
        result = tl.load(results + route * hidden + column, is_live & (column < hidden), 0.0)
        total += widen(result) * tl.load(route_weights + route, is_live, 0.0)
    result = narrow(total, out.dtype.element_ty)
    tl.store(out + token * out_stride + column, result, column < hidden)


def run(
    x: torch.Tensor,
    gate: Weight,
    up: Weight,
    down: Weight,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    limit: float | None,
    out: torch.Tensor,
) -> None:
    (tokens, top_k), (experts, width, hidden) = topk_ids.shape, gate.shape
    first_tile, second_tile = tiling.expert_tiles(tokens * top_k, experts, hidden, width)
    order, tiles = routing.sort_routes(topk_ids, experts, first_tile.routes)
    activated = _project(x, (gate, up), range(width), order, tiles, first_tile, limit)
    # The routes' results are the largest scratch. Cut by columns, no weight is read twice.
    step = max(MOST_RESULT_BYTES // (2 * len(order) * second_tile.rows), 1) * second_tile.rows
    for first in range(0, hidden, step):
        rows = range(first, min(first + step, hidden))
        _sum_kernel[tokens, triton.cdiv(len(rows), _SUM_COLUMNS)](
            _project(activated, (down,), rows, order, tiles, second_tile),
            *(topk_ids, topk_weights, out[:, first:], top_k, experts, len(rows), out.stride(0)),
            COLUMNS=_SUM_COLUMNS,
            **card_for(x.device).pdl_keywords,
        )


def _project(
    x: torch.Tensor,
    weights: tuple[Weight, ...],
    rows: range,
    order: torch.Tensor,
    tiles: torch.Tensor,
    tile: tiling.Tile,
    limit: float | None = None,
) -> torch.Tensor:
    """Multiply each route's input by these rows of its expert's weights, as a row per route.

    `x` has a row per token or per route.
    """
    _, expert_rows, columns = weights[0].shape
    out = x.new_empty(len(order), len(rows))
    launches = [(tile, 1, len(order))]
    if short := tiling.tail_tile(tile, expert_rows, is_down=len(weights) == 1):
        launches = [(tile, short.routes + 1, len(order)), (short, 1, short.routes)]
    for each, fewest, most in launches:
        row_tiles = triton.cdiv(len(rows), each.rows * each.turns)
        _expert_kernel[(len(tiles) * row_tiles,)](
            *(x, x.stride(0) // 8, len(order) // len(x)),
            *(weights[0].data, weights[-1].data, weights[0].groups, columns // GROUP),
            *(weights[0].staged, weights[-1].staged, weights[0].staged_groups),
            *(expert_rows, rows.start, len(rows) // 8, row_tiles),
            *(order, tiles, fewest, most, out, limit),
            FIRST=weights[0].layout,
            SECOND=weights[1].layout if weights[1:] else None,
            BLOCKS=triton.cdiv(each.routes, tiling.BLOCK_ROUTES),
            ROUTES=min(each.routes, tiling.BLOCK_ROUTES),
            ROWS=each.rows,
            num_warps=each.warps,
            num_stages=each.stages,
            maxnreg=each.registers_for(*(weight.type_name for weight in weights)),
            **card_for(x.device).pdl_keywords,
        )
    return out
