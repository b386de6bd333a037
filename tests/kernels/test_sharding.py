"""Decode context parallelism's kernels, with the ranks run in turn."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from glm5_sm120_patch.kernels.dcp import topk as dcp_topk
from glm5_sm120_patch.kernels.dcp.positions import Shard, own_positions
from glm5_sm120_patch.verify.dcp_case import ShardedCase, held_by, topk, topk_in_turn
from glm5_sm120_patch.verify.samples import Sampler


@pytest.mark.parametrize("cache_dtype", [torch.bfloat16, torch.uint8], ids=str)
@pytest.mark.parametrize(("ranks", "interleave"), [(2, 64), (4, 1), (8, 1)])
def test_the_merged_ranks_equal_one(device, ranks, interleave, cache_dtype):
    """The query holds every rank's heads, and in two rows some rank owns no selected key."""
    error = ShardedCase(ranks, interleave, 8 * ranks, cache_dtype).error_on(device)
    assert error.is_acceptable, error


@given(
    seed=st.integers(0, 999),
    ranks=st.sampled_from([2, 3, 8]),
    interleave=st.sampled_from([1, 4]),
    k=st.sampled_from([1, 5, 32]),
    length=st.integers(1, 200),
    step=st.sampled_from([1e-30, 1e-3, 1.0, 1e9]),  # the coarse ones make ties, and both zeros
)
def test_the_merged_top_k_is_exact(device, seed, ranks, interleave, k, length, step):
    logits = (Sampler(device, seed).normal(2, length) / step).round() * step
    logits[1] = -logits[1].abs()
    picks = topk_in_turn(logits, k, [Shard(rank, ranks, interleave) for rank in range(ranks)])
    for row, chosen, best in zip(logits, picks, topk(logits, k), strict=True):
        chosen, best = chosen[chosen >= 0], best[best >= 0]
        assert len(chosen.unique()) == len(best)
        assert torch.equal(row[chosen].sort().values, row[best].sort().values)


def test_rows_may_start_past_column_0_and_picks_may_be_a_view(sampler):
    logits, shard = sampler.normal(2, 50), Shard(1, 2)
    picks, starts = sampler.integers(20, 2, 16)[:, :8], 10 + sampler.integers(20, 2)
    shifted = logits.gather(1, starts[:, None] + torch.arange(20, device=sampler.device))
    nominees = dcp_topk.nominate(logits, picks, starts, shard)
    assert torch.equal(nominees, dcp_topk.nominate(shifted, picks.clone(), None, shard))

    buffer = torch.full((2, 16), -7, dtype=torch.int32, device=sampler.device)
    dcp_topk.elect(nominees[None], buffer[:, :8])
    assert torch.equal(buffer[:, :8], 2 * picks + 1)
    assert (buffer[:, 8:] == -7).all()


def test_stale_picks_past_the_logits_are_dropped(sampler):
    picks = sampler.integers(9, 1, 8)
    nominees = dcp_topk.nominate(sampler.normal(1, 0), picks, None, Shard(0, 2))
    assert (nominees[:, 1] == -1).all()


@pytest.mark.parametrize("shard", [Shard(0, 2), Shard(2, 3, 16)], ids=str)
def test_a_rank_numbers_its_positions_in_order(device, shard):
    positions = torch.arange(-40, 1500, dtype=torch.int32, device=device)[None]
    local = {position: number for number, position in enumerate(held_by(shard, 1500))}
    expected = [local.get(position, -1) for position in range(-40, 1500)]
    assert own_positions(positions, shard)[0].tolist() == expected
