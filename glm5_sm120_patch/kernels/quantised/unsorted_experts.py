"""Routed experts for a few tokens, in two launches. Each route reads its expert by itself."""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents

from glm5_sm120_patch.core.ggml_types import GROUP, STEP
from glm5_sm120_patch.kernels.common import compiling
from glm5_sm120_patch.kernels.common.card import card_for
from glm5_sm120_patch.kernels.common.formats import narrow
from glm5_sm120_patch.kernels.quantised import tiling
from glm5_sm120_patch.kernels.quantised.instructions import after_earlier_kernels
from glm5_sm120_patch.kernels.quantised.products import sliced_product, swiglu
from glm5_sm120_patch.kernels.quantised.routing import is_expert
from glm5_sm120_patch.kernels.quantised.weight import Weight

_SIZES = ["top_k", "experts", "rows", "groups", "staged_groups", "row_groups"]


@triton.jit
def _one_column(sums):
    """Reduce 8 equal columns to one.

    The tensor cores take 8 tokens, so a route's one token stands in all 8 columns.
    """
    return tl.max(sums, 2)


@compiling.retried
@triton.jit(do_not_specialize=[*_SIZES, "x_stride"], do_not_specialize_on_alignment=["ids"])
def _gate_up_kernel(
    x,
    gate,
    up,
    staged_gate,
    staged_up,
    ids,
    out,
    top_k,
    experts,
    rows,
    groups,
    staged_groups,
    row_groups,
    x_stride,
    limit,
    GATE: tl.constexpr,
    UP: tl.constexpr,
    ROWS: tl.constexpr,
    SLICES: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    ids = after_earlier_kernels(ids, USE_PDL)
    route, row = tl.program_id(1), tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    expert = tl.load(ids + route)
    if is_expert(expert, experts):
        sums = sliced_product(
            x + (route // top_k).to(tl.int64) * x_stride,
            tl.zeros((SLICES, 8), tl.int32),
            (gate, up),
            tl.broadcast_to(expert * rows + tl.minimum(row, rows - 1)[None, :], (SLICES, ROWS)),
            tl.arange(0, SLICES),
            groups,
            None if staged_gate is None else (staged_gate, staged_up, staged_groups),
            row_groups,
            SLICES,
            GATE,
            UP,
            USE_PDL,
        )
        if USE_PDL:
            gdc_launch_dependents()  # any earlier, and its programs keep the shared expert's out
        result = narrow(swiglu(tl.sum(_one_column(sums), 0)[None, :], limit), out.dtype.element_ty)
        tl.store(out + route * rows + row[None, :], result, row[None, :] < rows)


@compiling.retried
@triton.jit(do_not_specialize=_SIZES, do_not_specialize_on_alignment=["ids", "route_weights"])
def _down_kernel(
    x,
    down,
    staged,
    ids,
    route_weights,
    out,
    top_k,
    experts,
    rows,
    groups,
    staged_groups,
    row_groups,
    LAYOUT: tl.constexpr,
    ROWS: tl.constexpr,
    SLICES: tl.constexpr,
    SLICES_PER_ROUTE: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    token, row = tl.program_id(1), tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    total = tl.zeros((SLICES, ROWS, 8), tl.float32)
    for first in range(0, top_k, SLICES // SLICES_PER_ROUTE):
        choice = first + tl.arange(0, SLICES) // SLICES_PER_ROUTE
        route = token * top_k + tl.minimum(choice, top_k - 1)
        expert = tl.load(ids + route)
        is_live = (choice < top_k) & is_expert(expert, experts)
        if SLICES_PER_ROUTE == 1 or is_expert(tl.load(ids + token * top_k + first), experts):
            sums = sliced_product(
                x,
                tl.broadcast_to((route * row_groups * 32)[:, None], (SLICES, 8)),
                (down,),
                tl.where(is_live, expert, 0)[:, None] * rows + tl.minimum(row, rows - 1)[None, :],
                tl.arange(0, SLICES) % SLICES_PER_ROUTE,
                groups,
                None if staged is None else (staged, staged_groups),
                row_groups,
                SLICES_PER_ROUTE,
                LAYOUT,
                None,
                USE_PDL,
            )
            sums *= tl.load(route_weights + route)[:, None, None]
            total += tl.where(is_live[:, None, None], sums, 0.0)
    out = after_earlier_kernels(out, USE_PDL)  # even if no route was live
    result = narrow(tl.sum(_one_column(total), 0), out.dtype.element_ty)
    tl.store(out + token * rows + row, result, row < rows)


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
    activated, pdl = x.new_empty(tokens * top_k, width), card_for(x.device).pdl_keywords
    first, second = tiling.expert_slices(tokens * top_k, hidden, width)
    _gate_up_kernel[triton.cdiv(width, first.rows), tokens * top_k](
        *(x, gate.data, up.data, gate.staged, up.staged, topk_ids, activated),
        *(top_k, experts, width, gate.groups, gate.staged_groups, hidden // GROUP),
        *(x.stride(0), limit),
        GATE=gate.layout,
        UP=up.layout,
        ROWS=first.rows,
        SLICES=first.warps,
        num_warps=first.warps,
        maxnreg=first.registers,
        **pdl,
    )
    _down_kernel[triton.cdiv(hidden, second.rows), tokens](
        *(activated, down.data, down.staged, topk_ids, topk_weights, out),
        *(top_k, experts, hidden, down.groups, down.staged_groups, width // GROUP),
        LAYOUT=down.layout,
        ROWS=second.rows,
        SLICES=second.warps,
        # Wide experts are whole ones, under expert parallelism, where most routes are skipped.
        SLICES_PER_ROUTE=second.warps if width >= second.warps * STEP else 1,
        num_warps=second.warps,
        maxnreg=second.registers,
        **pdl,
    )
