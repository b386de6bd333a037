"""Finds the layouts that fit the cards, and puts the best first."""

import bisect
from collections.abc import Iterator
from dataclasses import replace

from glm5_sm120_patch.cli.doctor import fit as fits
from glm5_sm120_patch.cli.doctor.fit import SMALL_STEP, Layout, ModelOnCards
from glm5_sm120_patch.cli.doctor.launch import Launch
from glm5_sm120_patch.core import host, vllm_traits
from glm5_sm120_patch.core.errors import Refusal
from glm5_sm120_patch.core.host import SPARK_SM
from glm5_sm120_patch.planning import without_engine

# A layout is tightened to reach the first of these contexts, and is left out below the second.
USEFUL_TOKENS, LEAST_TOKENS = 65_536, 8_192
# A DGX Spark is a node with one card. Owners find 101 to 102 GiB of its memory free.
SPARK_GIB, SPARK_UTILIZATION = 121.7, 0.82
_HIGHER_UTILIZATIONS = 0.95, 0.98
_SPARE_GIB = 1.5  # outside vLLM's part, for the driver and the CUDA context
_OFFLOADED_UNSEEN = 0.25  # the most of a card's weights, where the host's memory is unknown


def search(setup: ModelOnCards, cards: int, given: Launch) -> list[Layout]:
    """List the layouts that fit, the best first. They keep `given`'s memory flags and draft."""

    def fitted(launch: Launch) -> Layout | None:
        layout = tightened(setup, launch)
        if layout and layout.holds(setup.wanted(launch, LEAST_TOKENS)):
            return layout
        return _offloaded(setup, launch) if launch.dcp == given.dcp else None

    def preference(layout: Layout) -> tuple[float, ...]:
        launch, ceiling = layout.launch, layout.fit["ceiling"]
        # Offload costs more than all else, and ranks that fetch side by side pay less for it.
        seconds = 1 / ceiling["tokens_per_second"] if ceiling else launch.offload_gib
        shortfall = -min(layout.tokens, setup.wanted(launch, USEFUL_TOKENS))
        tightness = -layout.fit["max_num_batched_tokens"], launch.memory_fraction
        return seconds if launch.offload_gib else 0, shortfall, *tightness, launch.pp, launch.dcp

    return sorted(filter(None, map(fitted, _splits(setup, cards, given))), key=preference)


def on_nodes(launch: Launch, sm: int | None) -> Launch:
    return replace(launch, nodes=launch.cards or 1) if sm == SPARK_SM else launch


def _splits(setup: ModelOnCards, cards: int, given: Launch) -> Iterator[Launch]:
    """Yield each split that uses every card, and the widest without stages."""
    valid = [tp for tp in fits.valid_sizes(setup.model) if tp <= cards]
    sizes = {(valid[-1], 1), *((tp, cards // tp) for tp in valid if cards % tp == 0)}
    for tp, pp in sorted(sizes, reverse=True):
        for dcp in (dcp for dcp in valid if tp % dcp == 0):
            if is_offered(setup, launch := replace(given, tp=tp, pp=pp, dcp=dcp)):
                yield on_nodes(launch, setup.sm)


def is_offered(setup: ModelOnCards, launch: Launch) -> bool:
    if not setup.is_ours:
        return launch.pp == launch.dcp == 1
    # Across stages, only the MTP layer of vLLM's newer model class is known to draft.
    is_recent = not host.vllm_version() or vllm_traits.NEW_MODEL_SERVES()
    if launch.pp > 1 and launch.speculation and not (launch.has_mtp and is_recent):
        return False
    spec = setup.model.spec
    try:
        without_engine.check_split(spec, launch.stages(spec.num_hidden_layers) or [], launch.dcp)
    except Refusal:
        return False
    return True


def tightened(setup: ModelOnCards, launch: Launch) -> Layout | None:
    """Give vLLM more of the memory, and last a smaller step, as far as a useful context needs."""
    tries = _with_each_utilization(setup, launch)
    if not launch.step_tokens and setup.step_of(launch) > SMALL_STEP:
        tries.append(replace(tries[-1], step_tokens=SMALL_STEP))
    for each in tries:
        layout = setup.lay_out(each)
        if layout is None or layout.holds(setup.wanted(launch, USEFUL_TOKENS)):
            break
    return layout


def _with_each_utilization(setup: ModelOnCards, launch: Launch) -> list[Launch]:
    if launch.utilization:
        return [launch]
    memory = setup.memory_for(launch)
    higher = (each for each in _HIGHER_UTILIZATIONS if memory * (1 - each) >= _SPARE_GIB)
    return [launch, *(replace(launch, utilization=each) for each in higher)]


def _offloaded(setup: ModelOnCards, launch: Launch) -> Layout | None:
    """Offload the fewest GiB of experts that leave a useful context."""
    launch = _with_each_utilization(setup, launch)[:2][-1]
    can_offload = setup.moves_experts and setup.sm != SPARK_SM
    if launch.offload_gib or not (can_offload and (whole := setup.lay_out(launch))):
        return None

    def tokens_with(gib: int) -> int:
        lighter = setup.lay_out(replace(launch, offload_gib=gib))
        return lighter.tokens if lighter and lighter.holds(0) else 0

    most = setup.most_offload(launch)
    most = whole.fit["weights_gib"] * _OFFLOADED_UNSEEN if most is None else most
    sizes = range(int(max(min(most, whole.experts_gib), 0)) + 1)
    reached = min(tokens_with(sizes[-1]), setup.wanted(launch, USEFUL_TOKENS))
    if reached < setup.wanted(launch, USEFUL_TOKENS) and not launch.step_tokens:
        return _offloaded(setup, replace(launch, step_tokens=SMALL_STEP))
    if reached < setup.wanted(launch, LEAST_TOKENS):
        return None
    gib = bisect.bisect_left(sizes, reached, key=tokens_with)
    return setup.lay_out(replace(launch, offload_gib=gib))
