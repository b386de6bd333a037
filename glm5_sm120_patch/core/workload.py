"""The largest calls that a worker's kernels can get, and the budgets that bound their scratch.

Each operation says beside its launcher what a workload needs. Doctor may have no torch, and so asks
here: for the budgets that those launchers obey.
"""

from typing import NamedTuple

from glm5_sm120_patch.core.cache_formats import INDEXER_ROW_BYTES, LATENT, ROPE, CacheFormat

MOST_TOPK, MOST_INDEXER_HEADS = 8192, 128
# The most logits that the top-k holds at once.
PREFILL_LOGITS_BYTES, DECODE_LOGITS_BYTES = 512 << 20, 224 << 20
_SELECTION_BYTES = 288 << 20  # covers the rest of what it takes, on any card that we serve
INDEXER_ROWS_AT_ONCE = 4096  # of a prefill, which bounds what ranks exchange
STAGING_BUFFERS = 2  # of absent experts: one is filled while a layer reads the other
RESULT_BYTES = 2 * LATENT + 4
"""Attention's result and log-sum-exp, for one head of one token."""


class Workload(NamedTuple):
    tokens: int
    heads: int
    """The attention heads: with DCP, those of the whole group."""
    index_count: int
    cache: CacheFormat
    ranks: int
    decode_rows: int
    has_drafts: bool
    indexer_heads: int
    topk: int
    prefill_keys: int
    """The most keys that a rank gathers. Here and in `topk`, a pool counts as one key."""
    decode_keys: int


def most_gathered_keys(max_model_len: int) -> int:
    """Return the most indexer keys that a prefill gathers: a longest context and its drafts."""
    return max(max_model_len + 1024, 1 << 18)


def indexer_budget(pool: int, ranks: int) -> tuple[int, int]:
    """Bound the indexer's scratch: fixed bytes, and bytes for each token of the longest context."""
    fixed = PREFILL_LOGITS_BYTES + DECODE_LOGITS_BYTES + _SELECTION_BYTES
    return fixed, -(-(INDEXER_ROW_BYTES // pool) // ranks)


def exchange_bytes(tokens: int, heads: int, beside_query: int = 0) -> int:
    """Bound what a DCP rank holds: the group's queries, and three results or `beside_query`."""
    rows = tokens * heads
    return rows * 2 * (LATENT + ROPE) + max(3 * rows * RESULT_BYTES, beside_query)
