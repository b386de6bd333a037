"""The indexer's top-k across the ranks of a decode-context-parallel group."""

from __future__ import annotations

import torch
from vllm.distributed import get_dcp_group

from glm5_sm120_patch.kernels.dcp import topk as dcp_topk
from glm5_sm120_patch.kernels.dcp.positions import Shard

ROWS_AN_EXCHANGE = 1024  # bounds the gathered copy, which for a whole prefill step is a gigabyte


def merge_topk(
    logits: torch.Tensor, picks: torch.Tensor, starts: torch.Tensor | None, shard: Shard
) -> None:
    """Overwrite this rank's own picks with the whole context's. Every rank must call it."""
    for first in range(0, len(picks), ROWS_AN_EXCHANGE):
        rows = slice(first, first + ROWS_AN_EXCHANGE)
        row_starts = None if starts is None else starts[rows]
        own = dcp_topk.nominate(logits[rows], picks[rows], row_starts, shard)
        gathered = get_dcp_group().all_gather(own, dim=0)
        dcp_topk.elect(gathered.view(shard.ranks, *own.shape), picks[rows])
