# mypy: allow-untyped-defs
"""The top-k of a sharded context, from the top-k of each shard.

A key in the whole context's top-k is also in its own rank's, so exchanging those is exact.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from glm5_sm120_patch.kernels.common.arguments import expect, launching_on
from glm5_sm120_patch.kernels.dcp.positions import Shard

_BLOCK = 1024
_NO_SCORE = tl.constexpr(-(2**31))  # below every real one
_SCORES_A_WARP = 2048


@triton.jit(
    do_not_specialize=[
        *("logits", "logits_stride", "width", "starts", "picks", "picks_stride", "count", "rank")
    ]
)
def _nominate_kernel(
    logits, logits_stride, width, starts, picks, picks_stride, out, count, rank,
    RANKS: tl.constexpr, INTERLEAVE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    slots = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    local = tl.load(picks + row * picks_stride + slots, mask=slots < count, other=-1)
    column = local if starts is None else local + tl.load(starts + row)
    is_pick = (local >= 0) & (column >= 0) & (column < width)
    logit = tl.load(logits + row * logits_stride + column, mask=is_pick, other=0.0)
    # With the magnitude of negative ones flipped, floats order as their bits do.
    bits = logit.to(tl.int32, bitcast=True)
    score = tl.maximum(bits ^ ((bits >> 31) & 0x7FFFFFFF), _NO_SCORE + 1)
    position = (local // INTERLEAVE * RANKS + rank) * INTERLEAVE + local % INTERLEAVE
    out += row * 2 * count + slots
    tl.store(out, tl.where(is_pick, score, _NO_SCORE), mask=slots < count)
    tl.store(out + count, tl.where(is_pick, position, -1), mask=slots < count)


def nominate(
    logits: torch.Tensor, picks: torch.Tensor, starts: torch.Tensor | None, shard: Shard
) -> torch.Tensor:
    """Return int32 [rows, 2, k]: each pick's score, and its position in the whole context.

    `picks` are this rank's own top-k, or -1. Row i's logits start at column starts[i].
    """
    expect("picks", picks, torch.int32, "rows", "k")
    rows, count = picks.shape
    expect("logits", logits, torch.float32, rows, "keys")
    if starts is not None:
        expect("starts", starts, torch.int32, rows)
    with launching_on(logits=logits, picks=picks, starts=starts):
        out = picks.new_empty(rows, 2, count)
        if out.numel():
            _nominate_kernel[rows, triton.cdiv(count, _BLOCK)](
                logits, logits.stride(0), logits.shape[1], starts, picks, picks.stride(0),
                out, count, shard.rank,
                RANKS=shard.ranks, INTERLEAVE=shard.interleave, BLOCK=_BLOCK,
            )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["rank_stride", "ranks", "out", "out_stride", "count"])
def _elect_kernel(
    nominees, rank_stride, ranks, out, out_stride, count, RANKS: tl.constexpr, COUNT: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    nominees += row * 2 * count
    slots = tl.arange(0, COUNT)
    rank = tl.arange(0, RANKS)[:, None]
    exists = (rank < ranks) & (slots < count)[None, :]
    scores = tl.load(nominees + rank.to(tl.int64) * rank_stride + slots, exists, _NO_SCORE)

    # The count-th best score, found bit by bit from the sign down.
    bar = tl.where(tl.sum((scores >= 0).to(tl.int32)) >= count, 0, _NO_SCORE)
    for step in range(31):
        higher = bar | (0x40000000 >> step)
        bar = tl.where(tl.sum((scores >= higher).to(tl.int32)) >= count, higher, bar)

    # Ties take the places that are left in the order of the nominees, which every rank shares.
    left_for_ties = count - tl.sum((scores > bar).to(tl.int32))
    out += row * out_stride
    for _ in range(ranks):
        score = tl.load(nominees + slots, mask=slots < count, other=_NO_SCORE)
        position = tl.load(nominees + count + slots, mask=slots < count, other=-1)
        is_tie = ((score == bar) & (slots < count)).to(tl.int32)
        wins = (score > bar) | ((is_tie > 0) & (tl.cumsum(is_tie) <= left_for_ties))
        tl.store(out + tl.cumsum(wins.to(tl.int32)) - 1, position, mask=wins)
        out += tl.sum(wins.to(tl.int32))
        left_for_ties -= tl.sum(is_tie)
        nominees += rank_stride


def elect(nominees: torch.Tensor, out: torch.Tensor) -> None:
    """Fill `out` with the positions of the best k of every rank's nominees, or -1."""
    expect("out", out, torch.int32, "rows", "k")
    rows, count = out.shape
    expect("nominees", nominees, torch.int32, "ranks", rows, 2, count)
    if not nominees.is_contiguous():
        raise ValueError(f"nominees must be contiguous, not strided {nominees.stride()}")
    ranks = len(nominees)
    padded = {"RANKS": triton.next_power_of_2(ranks), "COUNT": triton.next_power_of_2(count)}
    warps = min(max(padded["RANKS"] * padded["COUNT"] // _SCORES_A_WARP, 4), 32)
    with launching_on(nominees=nominees, out=out):
        if out.numel():
            _elect_kernel[(rows,)](
                nominees, rows * 2 * count, ranks, out, out.stride(0), count,
                **padded, num_warps=warps,
            )  # fmt: skip
