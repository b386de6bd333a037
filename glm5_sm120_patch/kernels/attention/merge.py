"""Joins the attention results of several runs of keys into one."""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from glm5_sm120_patch.core import cache_formats
from glm5_sm120_patch.kernels.common.card import Card
from glm5_sm120_patch.kernels.common.rounding import narrow

MOST_RUNS = 64
_LATENT = tl.constexpr(cache_formats.LATENT)


@triton.jit(do_not_specialize=["runs"])
def _merge_kernel(
    run_out, run_lse, out, lse, runs, RUNS: tl.constexpr, DIMS: tl.constexpr, EARLY: tl.constexpr
):
    if EARLY:
        gdc_wait()
    row = tl.program_id(0).to(tl.int64)
    dims = tl.program_id(1) * DIMS + tl.arange(0, DIMS)
    is_run = tl.arange(0, RUNS) < runs
    results = row * runs + tl.arange(0, RUNS)
    lses = tl.load(run_lse + results, mask=is_run, other=-float("inf"))
    means = tl.load(run_out + results[:, None] * _LATENT + dims, mask=is_run[:, None], other=0.0)

    peak = tl.maximum(tl.max(lses), -3e38)  # finite even if no run had a key
    weights = tl.exp(lses - peak)
    mass = tl.sum(weights)
    divisor = tl.where(mass == 0, 1.0, mass)
    mean = tl.sum(means * weights[:, None], 0) / divisor
    tl.store(out + row * _LATENT + dims, narrow(mean, out.dtype.element_ty))
    if tl.program_id(1) == 0:
        tl.store(lse + row, tl.where(mass == 0, -float("inf"), peak + tl.log(divisor)))


def padded(runs: int) -> int:
    """Each of these sizes is one compiled variant."""
    return max(4, triton.next_power_of_2(runs))


def merge_runs(
    run_out: torch.Tensor,  # [tokens, heads, runs, 512]
    run_lse: torch.Tensor,  # [tokens, heads, runs]
    out: torch.Tensor,  # [tokens, heads, 512]
    lse: torch.Tensor,  # [tokens, heads]
    card: Card,
) -> None:
    runs = run_lse.shape[2]
    padded_runs = padded(runs)
    dims = 1024 // padded_runs  # one warp's worth, so that no sum needs a barrier
    _merge_kernel[lse.numel(), cache_formats.LATENT // dims](
        run_out,
        run_lse,
        out,
        lse,
        runs,
        RUNS=padded_runs,
        DIMS=dims,
        num_warps=1,
        **card.early_launch,
    )
