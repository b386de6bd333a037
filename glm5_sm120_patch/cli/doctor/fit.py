"""Weights per card and the longest context. All of it is calculated; nothing is measured."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass

from glm5_sm120_patch.checkpoint import layout
from glm5_sm120_patch.cli.doctor import linear_state
from glm5_sm120_patch.cli.doctor.launch import PARTITION, Launch
from glm5_sm120_patch.cli.doctor.model import Model
from glm5_sm120_patch.cli.doctor.weights import EMBEDDING, FIRST_STAGE, LAST_STAGE, TOWER, Weights
from glm5_sm120_patch.core import cache_formats, vllm_traits

GIB = 1 << 30
# An allowance for activations, CUDA graphs and communication buffers.
RESERVE_GIB = 4
# The most that backend/scratch.py holds for our indexer, beside the keys of the longest context.
_SCRATCH_BYTES = GIB
# For each token of --max-model-len, stock vLLM's indexer holds this many keys and decode logits.
_STOCK_KEYS, _STOCK_LOGITS = 40, 1024
# Under DCP a card holds a query and three results for each head of its group and token of a step.
_EXCHANGE_BYTES_PER_HEAD = 8192 * (cache_formats.SIXTEEN_BIT.row_bytes() + 3 * 1028)


@dataclass(frozen=True)
class Fit:
    """What a launch holds on each card, and its longest context.

    With pipeline stages, each figure is that of the stage where it is worst.
    """

    tp: int
    pp: int
    dcp: int
    gpu_memory_utilization: float
    cpu_offload_gb: float
    weights_from: str
    weights_gib: float
    memory_gib: float | None
    bytes_per_token: dict[str, int]
    longest_context: dict[str, int] | None
    state_blocks: dict[str, int]
    """The blocks of each format's cache, if linear attention keeps its states there."""
    calculated: bool = True

    @property
    def tokens(self) -> int:
        """The longest context in any of the cache formats."""
        return max((self.longest_context or {}).values(), default=0)

    def as_data(self) -> dict[str, object]:
        return {key: value for key, value in asdict(self).items() if key != "state_blocks"}


def valid_sizes(model: Model) -> list[int]:
    heads = model.config.num_attention_heads
    return [tp for tp in range(1, heads + 1) if heads % tp == 0]


def why_impossible(model: Model, launch: Launch) -> str | None:
    """Give the cause and the fix, if no amount of memory would make this launch work."""
    tp, layers = launch.tp or 1, model.config.num_hidden_layers
    if tp not in (valid := valid_sizes(model)):
        cause = f"{valid[-1]} attention heads cannot be split over {tp} cards"
        return f"{cause}. Use one of {valid} for --tp."
    if tp % launch.dcp:
        cause = f"--dcp {launch.dcp} does not divide --tp {tp}"
        return f"{cause}: its groups are made of the same cards. Use a size that does."
    if launch.pp > layers:
        return f"{layers} layers cannot make {launch.pp} pipeline stages. Lower -pp."
    if launch.stages(layers) is None:
        return f"{PARTITION} must give {launch.pp} sizes that add up to {layers}. Or unset it."
    return None


def calculate(
    model: Model,
    weights: Weights,
    launch: Launch,
    memory_gib: float | None,
    formats: Sequence[str],
    is_ours: bool,
) -> Fit:
    """Fit a launch that is possible. `is_ours` says whether our kernels would serve it."""
    config, tp, dcp = model.config, launch.tp or 1, launch.dcp
    stages = [list(layers) for layers in launch.stages(config.num_hidden_layers) or ()]
    stages[-1] += layout.draft_layers(config) if launch.has_mtp else ()
    scratch, scratch_per_token = indexer_scratch(_pool(model), dcp, is_ours)
    exchange = config.num_attention_heads // tp * dcp * _EXCHANGE_BYTES_PER_HEAD if dcp > 1 else 0
    usable = ((memory_gib or 0) * launch.share - RESERVE_GIB) * GIB - scratch - exchange
    page, shared = cache_formats.INDEXER_PAGE, model.shared_layers

    heaviest, costs = 0.0, dict.fromkeys(formats, 0)
    longest = dict.fromkeys(formats, config.max_position_embeddings)
    blocks: dict[str, int] = {}
    for number, layers in enumerate(stages):
        held = max(weights.per_card(layers, tp) - launch.offload_gib * GIB, 0)
        held += weights.per_card(_beside_the_layers(number, launch), tp)
        heaviest, free = max(heaviest, held), max(usable - held, 0)
        for name in formats:
            states = linear_state.of(config, launch, stages, _row_bytes(model, name))
            cached = max(_cached_bytes(model, layers, shared, name), states.least_bytes[number])
            cost = -(-cached // dcp) + scratch_per_token
            costs[name] = max(costs[name], cost)
            tokens = max(int((free - states.tokens * cached) / cost), 0)
            longest[name] = min(longest[name], tokens // page * page)
            if states.block and memory_gib:
                count = int(free / cost) // states.block
                blocks[name] = min(blocks.get(name, count), count)
    return Fit(
        *(tp, launch.pp, dcp, launch.share, launch.offload_gib),
        *(weights.source, heaviest / GIB, memory_gib, costs, longest if memory_gib else None),
        blocks,
    )


def indexer_scratch(pool: int, dcp: int, is_ours: bool) -> tuple[int, int]:
    """Give the indexer's working memory: fixed bytes, and bytes per token of the context."""
    key = cache_formats.INDEXER_ROW_BYTES // pool
    if is_ours:
        return _SCRATCH_BYTES, -(-key // dcp)
    return 0, _STOCK_KEYS * key + _STOCK_LOGITS * 4 // pool


def _beside_the_layers(stage: int, launch: Launch) -> set[int]:
    places = {TOWER, EMBEDDING, FIRST_STAGE} if stage == 0 else {TOWER}
    if stage == launch.pp - 1:
        places |= {LAST_STAGE, EMBEDDING} if launch.has_mtp else {LAST_STAGE}
    return places


def _pool(model: Model) -> int:
    """Return the number of tokens that share one indexer key."""
    return int(getattr(model.config, "index_kpool", 1))


def _cached_bytes(model: Model, layers: list[int], shared: set[int], cache_format: str) -> int:
    """Return the bytes of one token's rows and indexer keys, in these layers."""
    config = model.config
    sparse = {number for number in layers if not layout.is_linear(config, number)}
    key = cache_formats.INDEXER_ROW_BYTES // _pool(model)
    return len(sparse) * _row_bytes(model, cache_format) + len(sparse - shared) * key


def _row_bytes(model: Model, cache_format: str) -> int:
    stored = cache_formats.named(cache_format)
    # Unless vLLM asks, an fp8 row has room for rope in any model.
    has_spare_room = stored is cache_formats.FP8 and not vllm_traits.ASKS_FOR_ROW_BYTES()
    return stored.row_bytes(has_rope=model.config.qk_rope_head_dim > 0 or has_spare_room)
