"""Weights per card, the longest context and a ceiling on speed. All of it is calculated."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from glm5_sm120_patch.cli.doctor.launch import PARTITION, Launch
from glm5_sm120_patch.cli.doctor.model import Model
from glm5_sm120_patch.cli.doctor.report import Ceiling, Finding, Fit
from glm5_sm120_patch.core import cache_formats, vllm_traits
from glm5_sm120_patch.core.errors import Refusal
from glm5_sm120_patch.core.host import SPARK_SM
from glm5_sm120_patch.core.workload import STAGING_BUFFERS, exchange_bytes, indexer_budget
from glm5_sm120_patch.models import tensors
from glm5_sm120_patch.models.spec import ModelSpec
from glm5_sm120_patch.planning import cache_format, four_bit, nvfp4, offload

GIB = 1 << 30
# Allowances for CUDA graphs and communication buffers, and for a usual step's activations.
RESERVE_GIB, STEP_GIB, STEP_TOKENS = 2, 2, 8192
SMALL_STEP = 2048
# Allowances for a node's system and vLLM's front end, and for each of its workers.
_HOST_GIB, _HOST_WORKER_GIB = 4, 6
# GB/s: the memory of each architecture's fastest card, and the copy engine over its PCIe link.
_BANDWIDTHS = {80: (2039, 26), 86: (1008, 26), 89: (1008, 26), 120: (1792, 53), 121: (273, 273)}
# For each token of --max-model-len, stock vLLM's indexer holds this many keys and decode logits.
_STOCK_KEYS, _STOCK_LOGITS = 40, 1024
# Where weights outside the layers go.
FIRST_STAGE, LAST_STAGE = -1, -2
EMBEDDING = -3  # on the first stage, and again beside a draft on another
TOWER = -4  # vLLM builds it on every stage


class WeightBytes(NamedTuple):
    """A model's bytes by layer, or by a place outside the layers."""

    source: str
    split: Counter[int]
    """Bytes that tensor parallelism divides."""
    whole: Counter[int]
    experts: Counter[int]
    """The routed experts' part of `split`."""

    @property
    def total(self) -> int:
        return self.split.total() + self.whole.total()

    def experts_per_card(self, layers: Iterable[int], tp: int) -> float:
        return sum(self.experts[layer] for layer in layers) / tp

    def per_card(self, places: Iterable[int], tp: int) -> float:
        return sum(self.split[place] / tp + self.whole[place] for place in places)


class FileCheck(NamedTuple):
    """What a model's files hold and lack, for one tensor-parallel size."""

    weights: WeightBytes | None
    """None if their size is unknown, or a GGUF file cannot be served."""
    findings: list[Finding]
    flags: list[str]
    """What `vllm serve` needs for these files."""


class Layout(NamedTuple):
    launch: Launch
    fit: Fit
    tokens: int
    """The longest context in any of the cache formats."""
    state_blocks: int | None
    """The blocks of the line's cache, if linear attention keeps its states there."""
    room_gib: float
    """What the tightest card has left for a cache. It is negative if the weights do not fit."""
    experts_gib: float
    """The routed experts of the stage that has most."""

    def holds(self, tokens: int) -> bool:
        """Return whether its cache has this context, and a block for each sequence's state."""
        blocks = self.state_blocks
        return self.tokens >= tokens and (not blocks or blocks >= (self.launch.sequences or 0))


@dataclass(frozen=True)
class ModelOnCards:
    model: Model
    files_at: Callable[[int | None], FileCheck]
    sm: int
    memories: list[float]
    """Each card's GiB, in the order in which ranks take them, or 0 where it is unknown."""
    host_gib: float | None
    """Each node's RAM, if it is known."""
    formats: dict[str, str]
    is_ours: bool
    """Whether our kernels would serve it."""

    def memory_for(self, launch: Launch) -> float:
        return min(self.memories[: launch.cards and launch.cards_per_node], default=0)

    def wanted(self, launch: Launch, tokens: int) -> int:
        """Give the context that the user asked for, or else `tokens` if the model has so many."""
        return min(launch.asked_context or tokens, self.model.spec.max_position_embeddings)

    def step_of(self, launch: Launch) -> int:
        """Give the tokens in a step. vLLM's default is less on small cards, A100s and Sparks."""
        is_small = 0 < self.memory_for(launch) < 70 or self.sm in (80, SPARK_SM)
        usual = SMALL_STEP if is_small else STEP_TOKENS
        is_raised = launch.offload_gib and self.moves_experts
        return launch.step_tokens or (offload.step_tokens(usual) if is_raised else usual)

    @functools.cached_property
    def moves_experts(self) -> bool:
        """Whether offloaded experts would follow the traffic, as on our kernels alone."""
        return self.is_ours and bool(self.model.gguf or four_bit.can_take(self.model.quantization))

    def most_offload(self, launch: Launch) -> float | None:
        """Give the GiB that the host can hold for each rank, if its memory is known."""
        if self.host_gib is None:
            return None
        spare = self.host_gib - host_gib_for(replace(launch, offload_gib=0))
        return spare / launch.cards_per_node

    def lay_out(self, launch: Launch) -> Layout | None:
        """Calculate a launch's fit. None if it is impossible, or the weights' size is unknown."""
        if not launch.tp or why_impossible(self.model, launch):
            return None
        weights = self.files_at(launch.tp).weights
        return _calculate(self, weights, launch, launch.tp) if weights else None


def host_gib_for(launch: Launch) -> float:
    """Give the RAM that each node needs."""
    workers = launch.cards_per_node * (_HOST_WORKER_GIB + launch.offload_gib)
    return _HOST_GIB + workers + launch.kv_offload_gib / launch.nodes


def formats_for(model: Model, sm: int, requested: str | None, is_ours: bool) -> dict[str, str]:
    """List the formats that the plan allows, the more exact first, with their --kv-cache-dtype."""
    why_no_fp8 = model.spec.why_no_fp8_cache()
    if requested in cache_formats.NVFP4.spellings:
        nvfp4.check_model(model.spec)
    if requested:
        return {cache_format.choose(requested, model.spec.dtype, sm, why_no_fp8): requested}
    if not is_ours and cache_format.is_fp8_in_stock(sm):
        return {cache_formats.FP8.name: "fp8"}
    # Only bfloat16 is a name that every release knows, and only there can "auto" mean fp8.
    formats = {model.spec.dtype: "bfloat16" if model.spec.dtype == "bfloat16" else "auto"}
    with contextlib.suppress(Refusal):
        formats[cache_format.choose("fp8", model.spec.dtype, sm, why_no_fp8)] = "fp8"
    return formats


def weigh(model: Model, sizes: dict[str, int] | None, has_tower: bool) -> WeightBytes | None:
    """Sum each module's bytes, or else estimate them. None if the config does not tell."""
    if not sizes and model.quantization.bits is None:
        return None
    weights = WeightBytes("headers" if sizes else "config", Counter(), Counter(), Counter())
    for module, size in sizes.items() if sizes else _estimated(model):
        if (place := _place_of(module)) is not None and (place != TOWER or has_tower):
            (weights.split if tensors.is_split(module) else weights.whole)[place] += size
            weights.experts[place] += size if tensors.is_routed(module) else 0
    return weights


def _place_of(module: str) -> int | None:
    if (layer := tensors.layer_of(f"{module}.")) is not None:
        is_borrowed = module.endswith(("embed_tokens", "shared_head.head"))  # by a draft
        return None if is_borrowed else layer
    if module.startswith(tensors.TOWER):
        return TOWER
    if module.endswith("embed_tokens"):
        return EMBEDDING
    return LAST_STAGE if module in ("lm_head", "model.norm") else FIRST_STAGE


def _estimated(model: Model) -> Iterator[tuple[str, int]]:
    spec = model.spec
    drafts = (weight for n in spec.draft_layers for weight in tensors.draft(spec, n))
    for weight in (*tensors.target(spec), *drafts, *spec.tower_tensors()):
        # vLLM gives a layer's experts one format.
        bits = model.quantization.bits_of(next(weight.modules())) if weight.is_quantisable else 16
        yield weight.module, round(weight.values * bits / 8)


def valid_sizes(model: Model) -> list[int]:
    heads = model.spec.num_attention_heads
    return [tp for tp in range(1, heads + 1) if heads % tp == 0]


def why_impossible(model: Model, launch: Launch) -> str | None:
    """Give the cause and the fix, if no amount of memory would make this launch work."""
    tp, layers = launch.tp or 1, model.spec.num_hidden_layers
    if tp not in (valid := valid_sizes(model)):
        cause = f"{valid[-1]} attention heads cannot be split over {tp} cards"
        return f"{cause}. Use one of {valid} for --tp."
    if tp % launch.dcp:
        cause = f"--dcp {launch.dcp} does not divide --tp {tp}"
        return f"{cause}: its groups are made of the same cards. Use a size that does."
    if tp * launch.pp % launch.nodes:
        cause = f"{tp * launch.pp} cards cannot be spread evenly over {launch.nodes} nodes"
        return f"{cause}. Make -tp times -pp a multiple of --nnodes."
    if launch.pp > layers:
        return f"{layers} layers cannot make {launch.pp} pipeline stages. Lower -pp."
    if launch.stages(layers) is None:
        return f"{PARTITION} must give {launch.pp} sizes that add up to {layers}. Or unset it."
    return None


def _calculate(setup: ModelOnCards, weights: WeightBytes, launch: Launch, tp: int) -> Layout:
    spec, memory, dcp = setup.model.spec, setup.memory_for(launch), launch.dcp
    page, key = cache_formats.INDEXER_PAGE, cache_formats.INDEXER_ROW_BYTES // spec.pool
    stages = [set(layers) for layers in launch.stages(spec.num_hidden_layers) or ()]
    drafts = set(spec.draft_layers)
    stages[-1].update(drafts if launch.has_mtp else ())
    scratch, scratch_per_token = indexer_budget(spec.pool, dcp)
    if not setup.is_ours:
        scratch, scratch_per_token = 0, _STOCK_KEYS * key + _STOCK_LOGITS * 4 // spec.pool
    step = setup.step_of(launch)
    exchange = exchange_bytes(step, spec.num_attention_heads // tp * dcp) if dcp > 1 else 0
    reserve = RESERVE_GIB + STEP_GIB * step / STEP_TOKENS
    usable = (memory * launch.memory_fraction - reserve) * GIB - scratch - exchange
    rows = {name: _row_bytes(spec, name) for name in setup.formats}
    states = {
        name: spec.linear_states(stages, row, tp, launch.draft_tokens) for name, row in rows.items()
    }

    heaviest, costs = 0.0, dict.fromkeys(setup.formats, 0)
    held_tokens: dict[str, int] = {}
    blocks: dict[str, int] = {}
    for number, layers in enumerate(stages):
        # vLLM offloads none of a draft.
        offloaded = min(launch.offload_gib * GIB, weights.per_card(layers - drafts, tp))
        held = weights.per_card(layers | _beside_the_layers(number, launch), tp) - offloaded
        if setup.moves_experts:  # each buffer on the card stages one layer's absent experts
            routed = [layer for layer in layers - drafts if weights.experts[layer]]
            absent = min(offloaded, weights.experts_per_card(routed, tp))
            held += STAGING_BUFFERS * absent / max(len(routed), 1)
        heaviest, free = max(heaviest, held), max(usable - held, 0)
        sparse = layers - spec.linear_layers
        keys = len(sparse - spec.shared_layers) * key
        for name, (state_tokens, least_bytes, block) in states.items():
            cached = max(len(sparse) * rows[name] + keys, least_bytes[number])
            cost = -(-cached // dcp) + scratch_per_token
            costs[name] = max(costs[name], cost)
            tokens = max(int((free - state_tokens * cached) / cost), 0) // page * page
            held_tokens[name] = min(held_tokens.get(name, tokens), tokens)
            if block:
                count = int(free / cost) // block
                blocks[name] = min(blocks.get(name, count), count)
    whole = spec.max_position_embeddings
    longest = {name: min(tokens, whole) for name, tokens in held_tokens.items()}
    # The most exact cache that holds the context, or else the smallest.
    holding = (name for name in longest if longest[name] >= setup.wanted(launch, whole))
    cache = next(holding, list(longest)[-1])
    of_target = [layers - drafts for layers in stages]
    fit = Fit(
        tp=tp,
        pp=launch.pp,
        dcp=dcp,
        nnodes=launch.nodes,
        gpu_memory_utilization=launch.memory_fraction,
        cpu_offload_gb=launch.offload_gib,
        max_num_batched_tokens=step,
        weights_from=weights.source,
        weights_gib=heaviest / GIB,
        memory_gib=memory or None,
        cache=cache,
        bytes_per_token=costs,
        longest_context=longest if memory else None,
        cache_tokens=held_tokens if memory else None,
        ceiling=_ceiling(setup, weights, of_target, launch.offload_gib * GIB, tp),
        calculated=True,
    )
    experts = max(weights.experts_per_card(layers, tp) for layers in of_target)
    room = usable - heaviest
    return Layout(launch, fit, max(longest.values()), blocks.get(cache), room / GIB, experts / GIB)


def _ceiling(
    setup: ModelOnCards, weights: WeightBytes, stages: list[set[int]], on_host: float, tp: int
) -> Ceiling | None:
    """Bound one request's speed by the time to read a token's weights, one stage after another."""
    spec = setup.model.spec
    if setup.sm not in _BANDWIDTHS or not 0 < spec.num_experts_per_tok <= spec.n_routed_experts:
        return None
    on_card, over_link = _BANDWIDTHS[setup.sm]
    routed = spec.num_experts_per_tok / spec.n_routed_experts
    read, fetched = weights.per_card([LAST_STAGE], tp), 0.0
    for layers in stages:
        experts = weights.experts_per_card(layers, tp)
        others = weights.per_card(layers, tp) - experts
        read += others + routed * experts
        absent = min(on_host, experts)
        # GLM-5.2's recorded routes miss so much less often than even ones would.
        misses = 0.2 + 0.5 * absent / experts if setup.moves_experts and experts else 1
        fetched += routed * absent * misses + min(on_host - absent, others)
    seconds = ((read - fetched) / on_card + fetched / over_link) / 1e9
    if not seconds:  # the files hold none of the layers
        return None
    return Ceiling(
        tokens_per_second=1 / seconds,
        memory_gb_s=on_card,
        link_gb_s=over_link if fetched else None,
    )


def _beside_the_layers(stage: int, launch: Launch) -> set[int]:
    places = {TOWER, EMBEDDING, FIRST_STAGE} if stage == 0 else {TOWER}
    if stage == launch.pp - 1:
        places |= {LAST_STAGE, EMBEDDING} if launch.has_mtp else {LAST_STAGE}
    return places


def _row_bytes(spec: ModelSpec, format_name: str) -> int:
    stored = cache_formats.named(format_name)
    # Unless vLLM asks, an fp8 row has room for rope in any model.
    has_spare_room = stored is cache_formats.FP8 and not vllm_traits.ASKS_FOR_ROW_BYTES()
    return stored.row_bytes(has_rope=spec.qk_rope_head_dim > 0 or has_spare_room)
