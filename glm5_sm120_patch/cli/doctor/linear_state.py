"""What GLM-5.3-Flash's linear attention takes from the cache.

vLLM makes a block long enough that one sparse layer's rows could hold one linear layer's state.
A request takes whole blocks for its states, from the pool that also holds its tokens.
"""

from __future__ import annotations

import math
from types import SimpleNamespace
from typing import NamedTuple

from glm5_sm120_patch.checkpoint import layout
from glm5_sm120_patch.cli.doctor.launch import Launch
from glm5_sm120_patch.core import cache_formats, vllm_traits

# For the prefix cache: the state in use, the one before it, and one saved during a prefill.
_STATES_PER_REQUEST = 3
# The indexer's tail, the block that vLLM keeps empty, and the unfilled end of the last one.
_OTHER_BLOCKS = 3


class States(NamedTuple):
    tokens: int
    """The part of the pool that one request's states take, counted in tokens."""
    least_bytes: list[int]
    """What a token's share of a block costs on each stage, however few its sparse layers."""
    block: int | None = None
    """The tokens in a block, if there are states."""


def of(config: SimpleNamespace, launch: Launch, stages: list[list[int]], row: int) -> States:
    """Work out what one request's linear-attention states take from the cache.

    `row` is the bytes that one token takes in one sparse layer, without its indexer key.
    """
    linear = [sum(layout.is_linear(config, number) for number in layers) for layers in stages]
    sparse = [len(layers) - count for layers, count in zip(stages, linear, strict=True)]
    if not (any(linear) and any(sparse)):
        return States(0, [0] * len(stages))
    state, step = _state_bytes(config, launch), cache_formats.INDEXER_PAGE * config.index_kpool
    block = math.ceil(state / row / step) * step
    # The linear layers form groups, and each group's states share one block.
    groups = math.ceil(sum(linear) / sum(sparse))
    if vllm_traits.KEEPS_STATES_IN_SPARSE_PAGES():
        fewest = groups = max(
            groups, *(math.ceil(a / b) for a, b in zip(linear, sparse, strict=True) if b)
        )
    else:  # the indexer's keys make room for more, and a stage's blocks may be widened
        room = sum(sparse) * block * (row + cache_formats.INDEXER_ROW_BYTES // config.index_kpool)
        fewest = math.ceil(sum(linear) / (room // state))
    blocks = groups * (_STATES_PER_REQUEST + launch.draft_tokens) + _OTHER_BLOCKS
    return States(blocks * block, [math.ceil(count / fewest) * row for count in linear], block)


def _state_bytes(config: SimpleNamespace, launch: Launch) -> int:
    """Return the bytes of one layer's state on one card.

    That is a float32 matrix per head, and its convolution's inputs.
    """
    width, remembered = config.linear_head_dim, config.linear_conv_kernel_dim - 1
    per_head = 4 * width * width + 2 * 3 * width * (remembered + launch.draft_tokens)
    return int(math.ceil(config.linear_num_heads / (launch.tp or 1)) * per_head)
