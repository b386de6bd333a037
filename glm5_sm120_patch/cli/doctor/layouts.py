"""Finds the layouts of a model that fit the cards, and puts them in order of preference."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from glm5_sm120_patch.cli.doctor import fit as fits
from glm5_sm120_patch.cli.doctor.fit import Fit
from glm5_sm120_patch.cli.doctor.launch import USUAL_SHARE, Launch
from glm5_sm120_patch.cli.doctor.model import Model
from glm5_sm120_patch.cli.doctor.weights import Weights
from glm5_sm120_patch.core import host, vllm_traits
from glm5_sm120_patch.core.errors import Refusal
from glm5_sm120_patch.planning import flash, flash_stages

# A layout is tightened to reach the first of these contexts, and is left out below the second.
USEFUL_TOKENS, LEAST_TOKENS = 65_536, 8_192
_HIGHER_SHARES = 0.95, 0.98
_SPARE_GIB = 1.5  # outside vLLM's share, for the driver and the CUDA context
_SHARES_HOST_MEMORY = 121
_MOST_OFFLOADED = 0.25  # of a card's weights


class Layout(NamedTuple):
    launch: Launch
    fit: Fit


@dataclass(frozen=True)
class Box:
    """A model and the cards that are to hold it."""

    model: Model
    sm: int
    weights_at: Callable[[int], Weights | None]
    """The weights by tensor-parallel size. None if they are unknown, or cannot be split so."""
    memory_of: Callable[[int], float | None]
    """The GiB per card, among so many cards."""
    formats: tuple[str, ...]
    is_ours: bool

    def fit(self, launch: Launch) -> Fit | None:
        if fits.why_impossible(self.model, launch) or not launch.tp:
            return None
        if (weights := self.weights_at(launch.tp)) is None:
            return None
        memory = self.memory_of(launch.tp * launch.pp)
        return fits.calculate(self.model, weights, launch, memory, self.formats, self.is_ours)

    def capped(self, tokens: int) -> int:
        return int(min(tokens, self.model.config.max_position_embeddings))


def fixed_share(sm: int | None) -> float | None:
    """Return the share that a line must name, lest vLLM take all of the host's memory."""
    return USUAL_SHARE if sm == _SHARES_HOST_MEMORY else None


def search(box: Box, cards: int, given: Launch) -> list[Layout]:
    """List the layouts that fit, the best first. They keep `given`'s memory flags and draft."""
    launches = (replace(given, tp=tp, pp=pp, dcp=dcp) for tp, pp, dcp in _splits(box, cards))
    served = (launch for launch in launches if _is_served(box, launch))
    found = (tightened(box, launch) or _offloaded(box, launch) for launch in served)

    def preference(layout: Layout) -> tuple[float, ...]:
        launch, shortfall = layout.launch, -min(layout.fit.tokens, USEFUL_TOKENS)
        return launch.offload_gib, shortfall, launch.share, launch.pp, launch.dcp

    return sorted(filter(None, found), key=preference)


def tightened(box: Box, launch: Launch) -> Layout | None:
    """Give vLLM as little more of the memory as leaves a useful context."""
    layout = None
    for each in _with_each_share(box, launch):
        if (fit := box.fit(each)) is None:
            return None
        layout = Layout(each, fit)
        if fit.tokens >= box.capped(USEFUL_TOKENS):
            break
    return layout if layout and layout.fit.tokens >= box.capped(LEAST_TOKENS) else None


def reasons(box: Box, layout: Layout, given: Launch) -> str:
    """Say why the best layout is as it is."""
    launch, useful = layout.launch, f"{box.capped(USEFUL_TOKENS):,} tokens"
    found = {
        f"fewer stages would need more of each card, or leave less than {useful}": (
            launch.pp > given.pp
        ),
        f"a whole cache on each card would need more of it, or hold less than {useful}": (
            launch.dcp > given.dcp
        ),
        f"{USUAL_SHARE} of the memory would leave less than {useful}": launch.share > given.share,
        "the cards cannot hold all the weights, and those in host memory slow every step": (
            launch.offload_gib > given.offload_gib
        ),
    }
    true = [reason for reason, holds in found.items() if holds]
    if layout.fit.tokens < box.capped(USEFUL_TOKENS):
        return f"it is the best that fits, though it holds only {layout.fit.tokens:,} tokens"
    return "; and ".join(true) or f"it is the plainest that holds {useful} or more"


def _splits(box: Box, cards: int) -> Iterator[tuple[int, int, int]]:
    """Yield each (tp, pp, dcp) that uses every card, and the widest without stages."""
    valid = [tp for tp in fits.valid_sizes(box.model) if tp <= cards]
    sizes = {(valid[-1], 1), *((tp, cards // tp) for tp in valid if cards % tp == 0)}
    for tp, pp in sorted(sizes, reverse=True):
        yield from ((tp, pp, dcp) for dcp in valid if tp % dcp == 0)


def _is_served(box: Box, launch: Launch) -> bool:
    """Return whether to offer the launch, leaving out what start-up would refuse.

    Without a vLLM here, a recent one is assumed.
    """
    model, is_known = box.model, bool(host.vllm_version())
    if not box.is_ours:
        return launch.pp == launch.dcp == 1
    if flash.is_model(model):
        return _plan_takes_flash(model, launch)
    if is_known and launch.dcp > 1 and not vllm_traits.INDEXER_HAS_DCP():
        return False
    if launch.pp == 1:
        return True
    stages_can_draft = launch.has_mtp and (not is_known or vllm_traits.NEW_MODEL_SERVES())
    if launch.speculation and not stages_can_draft:
        return False
    starts = {stage.start for stage in launch.stages(model.config.num_hidden_layers) or ()}
    sends_topk = not is_known or vllm_traits.SENDS_TOPK_BETWEEN_STAGES()
    return sends_topk or not starts & model.shared_layers


def _plan_takes_flash(model: Model, launch: Launch) -> bool:
    config = model.config
    draft = str(launch.speculation.get("method")) if launch.speculation else None
    try:
        flash.check_context_parallel(launch.dcp)
        if launch.pp > 1 and (stages := launch.stages(config.num_hidden_layers)):
            flash_stages.check_stages(config.layer_types, stages, draft)
    except Refusal:
        return False
    return True


def _with_each_share(box: Box, launch: Launch) -> list[Launch]:
    if launch.utilization:
        return [launch]
    memory = box.memory_of(launch.cards or 1) or 0
    higher = (share for share in _HIGHER_SHARES if memory * (1 - share) >= _SPARE_GIB)
    return [launch, *(replace(launch, utilization=share) for share in higher)]


def _offloaded(box: Box, launch: Launch) -> Layout | None:
    """Return the layout that offloads the fewest GiB for a useful context, or None.

    Only a GGUF file's experts are known to run from host memory.
    """
    if launch.offload_gib or not box.model.gguf or box.sm == _SHARES_HOST_MEMORY:
        return None
    launch = _with_each_share(box, launch)[:2][-1]
    whole = box.fit(launch)
    for gib in range(1, 1 + int(whole.weights_gib * _MOST_OFFLOADED) if whole else 0):
        fit = box.fit(lighter := replace(launch, offload_gib=gib))
        if fit and fit.tokens >= box.capped(USEFUL_TOKENS):
            return Layout(lighter, fit)
    return None
