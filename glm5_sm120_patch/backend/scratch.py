"""Upper bounds on the memory that one layer's calls take, and then give back."""

from __future__ import annotations

from glm5_sm120_patch.backend.indexer.dcp import ROWS_AN_EXCHANGE
from glm5_sm120_patch.backend.workload import Workload
from glm5_sm120_patch.core import settings
from glm5_sm120_patch.core.cache_formats import LATENT, ROPE
from glm5_sm120_patch.kernels.indexer import paged_logits, prefill_logits


def attention_bytes(workload: Workload) -> int:
    return max(
        _bytes_for(workload, tokens, tiling.runs) for tokens, tiling in workload.tilings().items()
    )


def _bytes_for(workload: Workload, tokens: int, runs: int) -> int:
    rows, indices = tokens * workload.heads, tokens * workload.picks * 4
    result = rows * (2 * LATENT + 4)
    size = result + indices
    if runs > 1:
        size += rows * runs * (4 * LATENT + 4)
    if settings.is_batch_invariant():
        size += 3 * indices  # sorted, and torch's int64 order
    if workload.ranks == 1:
        return size
    # The profile also skips DCP's exchanges: vLLM's of queries and results, and ours of picks.
    query = rows * 2 * (LATENT + ROPE)
    nominees = min(tokens, ROWS_AN_EXCHANGE) * 2 * workload.picks * 4 * (workload.ranks + 1)
    return max(2 * query, query + size + indices, query + 3 * result, nominees)


def decode_logits_bytes(workload: Workload, width: int) -> int:
    return workload.decode_rows * paged_logits.row_stride(width) * 4


def prefill_logits_bytes(budget: int) -> int:
    return prefill_logits.rounded_size(budget // 4) * 4
