# mypy: allow-untyped-defs
"""A context that is dealt out over several ranks, as in decode context parallelism.

Runs of `interleave` positions go to the ranks in turn, and each rank numbers its own from 0.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from glm5_sm120_patch.kernels.common import compiling
from glm5_sm120_patch.kernels.common.arguments import expect, launching_on

_BLOCK = 1024


class Shard(NamedTuple):
    rank: int
    ranks: int
    interleave: int = 1


@compiling.retried
@triton.jit(do_not_specialize=["positions", "stride", "count", "rank"])
def _own_positions_kernel(
    positions, stride, out, count, rank,
    RANKS: tl.constexpr, INTERLEAVE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    position = tl.load(positions + row * stride + columns, mask=columns < count, other=-1)
    run = position // INTERLEAVE
    local = run // RANKS * INTERLEAVE + position % INTERLEAVE
    is_own = (position >= 0) & (run % RANKS == rank)
    tl.store(out + row * count + columns, tl.where(is_own, local, -1), mask=columns < count)


def own_positions(positions: torch.Tensor, shard: Shard) -> torch.Tensor:
    """Map positions in the whole context to this rank's own, or -1 where another holds them."""
    expect("positions", positions, torch.int32, "tokens", "k")
    tokens, count = positions.shape
    with launching_on(positions=positions):
        out = positions.new_empty(tokens, count)
        if out.numel():
            _own_positions_kernel[tokens, triton.cdiv(count, _BLOCK)](
                positions, positions.stride(0), out, count, shard.rank,
                RANKS=shard.ranks, INTERLEAVE=shard.interleave, BLOCK=_BLOCK,
            )  # fmt: skip
    return out
