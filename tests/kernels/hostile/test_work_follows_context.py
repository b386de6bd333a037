"""One context costs the same under max_model_len 32K and 1M. Work is counted, never timed."""

import pytest
import torch
from harness.kernel_checks import interpreter_only
from harness.memcheck import checked_addresses, memcheck

from glm5_sm120_patch import kernels
from glm5_sm120_patch.verify.samples import SCALE, Sampler

LIMITS = (1 << 15, 1 << 20)


def widened(table, limit):
    return torch.nn.functional.pad(table, (0, limit // 64 - table.shape[1]))


def decode_work(device, context, limit):
    sampler = Sampler(device)
    *operands, table, _ = sampler.paged([context], 1, 8, limit)
    lookup = {"block_table": widened(table, limit), "requests": sampler.integers(1, 1)}
    cache, indices = sampler.cache(table.numel(), torch.uint8), sampler.integers(context, 1, 40)
    with checked_addresses() as work:
        kernels.paged_indexer_logits(*operands, lookup["block_table"], limit)
        kernels.sparse_mla(sampler.query(1, 8), cache, indices, SCALE, **lookup)
    return work


@interpreter_only
@pytest.mark.parametrize("context", [300, pytest.param(28_000, marks=pytest.mark.slow)])
def test_decode_launches_loads_and_stores_as_much_under_either_limit(device, context):
    small, large = (decode_work(device, context, limit) for limit in LIMITS)
    assert small == large
    assert small["load bytes"] > context * 132


def test_nothing_fills_the_logits_past_the_context(sampler):
    *operands, table, _ = sampler.paged([100], 1, 8, LIMITS[1])
    with memcheck():
        (logits,) = kernels.paged_indexer_logits(*operands, widened(table, LIMITS[1]), LIMITS[1])
    assert logits[:100].isfinite().all()
    assert logits[100:].isnan().all()  # as they were allocated


@interpreter_only
def test_prefill_reads_no_keys_for_other_requests_in_its_chunk(sampler):
    q, k, k_scale, weights, starts, ends = sampler.prefill(2, 2048, 2)
    with checked_addresses() as work:
        kernels.indexer_logits(q, k, k_scale, weights, starts + 1900, ends)
    assert 148 * 132 < work["load bytes"] < k.numel() / 4
