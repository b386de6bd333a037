"""Says why a layout is as it is, what is wrong with it, and what would do better."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace

from glm5_sm120_patch.cli.doctor import fit as fits
from glm5_sm120_patch.cli.doctor import layouts, line
from glm5_sm120_patch.cli.doctor.fit import GIB, Layout, ModelOnCards
from glm5_sm120_patch.cli.doctor.launch import FIRST_NODE, USUAL_UTILIZATION, Launch
from glm5_sm120_patch.cli.doctor.layouts import SPARK_UTILIZATION, USEFUL_TOKENS
from glm5_sm120_patch.cli.doctor.report import NOTE, PROBLEM, UNCHECKED, WARNING, Finding
from glm5_sm120_patch.core import host, vllm_traits
from glm5_sm120_patch.core.cache_formats import NVFP4
from glm5_sm120_patch.core.errors import Refusal
from glm5_sm120_patch.core.host import SPARK_SM

_MOST_CARDS = 64
_WORTH_DCP = 1.2  # times the context
_ON_THE_GPU = 1.04  # the most that repacking adds to a file's weights
# These change what a card holds, or which files are read. The first kind can make it less.
_SAVING = {
    "--config",
    "--data-parallel-size",
    "-dp",
    "--offload-group-size",
    "--quantization",
    "-q",
}
_UNCOUNTED = _SAVING | {
    *("--speculative-config", "-sc", "--hf-overrides", "--revision", "--enable-lora"),
    *("--kv-cache-memory-bytes", "--cpu-offload-params", "--kv-transfer-config"),
}


def recommend(setup: ModelOnCards, best: Layout, given: Launch) -> Finding:
    """Name the best layout, and say why it is as it is."""
    launch, wanted = best.launch, setup.wanted(given, USEFUL_TOKENS)
    useful = f"{wanted:,} tokens"
    tighter = f"would need more of each card, or leave less than {useful}"
    reasons = {
        f"fewer stages {tighter}": launch.pp > given.pp,
        f"a whole cache on each card {tighter}": launch.dcp > given.dcp,
        f"{USUAL_UTILIZATION} of the memory would leave less than {useful}": (
            launch.memory_fraction > given.memory_fraction and not launch.offload_gib
        ),
        "smaller steps leave more for the cache, though they slow prompts": (
            launch.step_tokens != given.step_tokens
        ),
        "the cards lack room, though weights in host memory slow every step": (
            launch.offload_gib > given.offload_gib
        ),
        f"it is the best that fits, though it holds only {best.tokens:,} tokens": (
            best.tokens < wanted
        ),
    }
    why = "; and ".join(reason for reason, holds in reasons.items() if holds)
    why = why or f"it is the plainest that holds {useful} or more"
    return Finding(NOTE, "layout", f"Use {_flags_of(launch)}: {why}.")


def on_fit(setup: ModelOnCards, launch: Launch, others: list[Layout]) -> Iterator[Finding]:
    model, layout = setup.model, setup.lay_out(launch)
    instead = f"On these cards, {_flags_of(others[0].launch)} fits." if others else ""
    if launch.has_other_draft:
        message = "The draft's own files were not read, and its weights and cache are not counted."
        yield Finding(UNCHECKED, "draft", message)
    if uncounted := sorted(line.flags_in(launch.others) & _UNCOUNTED):
        yield Finding(UNCHECKED, "flags", f"The fit does not count {', '.join(uncounted)}.")
    if not launch.tp:
        yield Finding(UNCHECKED, "fit", "Pass --tp or --cards to see whether the model fits.")
    elif cause := fits.why_impossible(model, launch):
        yield Finding(PROBLEM, "fit", f"{cause} {instead}".rstrip())
    elif layout is None:
        message = f"The size of {model.quantization.name} weights does not follow from the config."
        yield Finding(UNCHECKED, "fit", f"{message} Give the whole checkpoint.")
    elif not setup.memory_for(launch):
        message = "The card's memory is unknown. Pass --gpu-memory to see whether the model fits."
        yield Finding(UNCHECKED, "fit", message)
    elif not layout.tokens:
        part = f"{launch.utilization:g} of " if launch.utilization else ""
        cause = (
            f"As calculated, {layout.fit['weights_gib']:.1f} GiB of weights per card leave no room "
            f"for a cache in {part}{setup.memory_for(launch):.1f} GiB."
        )
        ways = () if others and not others[0].launch.offload_gib else _ways_to_fit(setup, layout)
        level = UNCHECKED if _SAVING.intersection(uncounted) else PROBLEM
        yield Finding(level, "fit", " ".join(filter(None, [cause, instead, *ways])))
    elif layout.tokens < setup.wanted(launch, 1):
        cause = f"As calculated, the cache holds {layout.tokens:,} tokens"
        yield Finding(PROBLEM, "fit", f"{cause}. Lower --max-model-len. {instead}".rstrip())
    elif (blocks := layout.state_blocks) and blocks < (launch.sequences or 0):
        cause = f"As calculated, the cache has blocks for the states of {blocks:,} sequences"
        level = NOTE if "--enforce-eager" in launch.others else PROBLEM
        yield Finding(level, "fit", f"{cause}. Lower --max-num-seqs to that.")
    elif not launch.context:
        yield from _on_dcp(setup, layout)


def _on_dcp(setup: ModelOnCards, layout: Layout) -> Iterator[Finding]:
    """Name the DCP that holds most, if that is much more. Its buffers can outweigh its gain."""
    sizes = fits.valid_sizes(setup.model)
    launches = (replace(layout.launch, dcp=dcp) for dcp in sizes if dcp > layout.launch.dcp)
    divided = (setup.lay_out(each) for each in launches if layouts.is_offered(setup, each))
    best = max([layout, *filter(None, divided)], key=lambda each: each.tokens)
    if best.tokens > _WORTH_DCP * layout.tokens:
        message = (
            f"With --dcp {best.launch.dcp} the cards divide the cache, and the longest context is "
            f"{best.tokens:,} tokens. That adds traffic between them in every layer."
        )
        yield Finding(NOTE, "fit", message)


def _ways_to_fit(setup: ModelOnCards, layout: Layout) -> Iterator[str]:
    """Say what these cards would hold, and what else would hold this model."""
    offload_gib, cards = layout.launch.offload_gib, layout.launch.cards or 1
    launch = replace(layout.launch, offload_gib=0)
    weights = setup.files_at(launch.tp).weights
    cache = min(layout.fit["bytes_per_token"].values()) * setup.wanted(launch, USEFUL_TOKENS)
    room = (layout.room_gib - offload_gib) * GIB - cache

    def in_gb(more_gib: float) -> int:
        fitting = (weights.total if weights else 0) + cards * (room + more_gib * GIB)
        return int(fitting / _ON_THE_GPU / 1e9)

    if in_gb(0) > 0:
        yield f"These cards alone hold a checkpoint of up to about {in_gb(0)} GB."
    most = setup.most_offload(launch) or 0
    if setup.sm != SPARK_SM and most > 0 and in_gb(most) > 0:
        yield f"With offload to this host's RAM, a GGUF or 4-bit one may have {in_gb(most)} GB."
    roomy = layouts.search(replace(setup, host_gib=math.inf), cards, launch)
    if roomy and (best := roomy[0].launch).offload_gib:
        ram = f"{math.ceil(fits.host_gib_for(best))} GiB of RAM (--host-memory)"
        yield f"Offloading {best.offload_gib:g} GiB a card of this one takes {ram}."
    alike = replace(setup, memories=[setup.memory_for(launch)], host_gib=0)
    counts = range(cards + 1, _MOST_CARDS + 1)
    enough = next((n for n in counts if layouts.search(alike, n, replace(launch, nodes=1))), None)
    yield f"Holding all of it takes {f'{enough} such' if enough else 'larger'} cards (--cards)."


def on_four_bits(setup: ModelOnCards, layout: Layout) -> Iterator[Finding]:
    """Say what the 4-bit cache would hold, where the others fall short. Doctor never chooses it."""
    wanted = setup.wanted(layout.launch, setup.model.spec.max_position_embeddings)
    if not (setup.is_ours and 0 < layout.tokens < wanted):
        return
    with contextlib.suppress(Refusal):
        formats = fits.formats_for(setup.model, setup.sm, NVFP4.name, is_ours=True)
        if smaller := replace(setup, formats=formats).lay_out(layout.launch):
            message = (
                f"With --kv-cache-dtype {NVFP4.name} the longest context is {smaller.tokens:,} "
                "tokens. It rounds more: measure that with the quality command."
            )
            yield Finding(NOTE, "4-bit cache", message)


def on_hosts(setup: ModelOnCards, launch: Launch) -> Iterator[Finding]:
    """Check the nodes' memory, and say how the ranks reach each other."""
    if setup.sm == SPARK_SM and launch.memory_fraction > SPARK_UTILIZATION:
        message = (
            "Owners of Sparks report about 102 GiB free, and hangs near 109. If start-up fails, "
            f"lower --gpu-memory-utilization to {SPARK_UTILIZATION}."
        )
        yield Finding(WARNING, "host memory", message)
    if setup.sm == SPARK_SM and launch.kv_offload_gib:
        message = "A Spark has one memory, which its cache fills. Remove --kv-offloading-size."
        yield Finding(PROBLEM, "host memory", message)
    # On a Spark the plan refuses offloaded weights.
    offloads = setup.sm != SPARK_SM and (launch.offload_gib or launch.kv_offload_gib)
    if offloads and (whole := setup.lay_out(replace(launch, offload_gib=0))):
        held = replace(launch, offload_gib=min(launch.offload_gib, whole.fit["weights_gib"]))
        needed = f"Offload needs about {fits.host_gib_for(held):.0f} GiB of RAM"
        if setup.host_gib is None:
            yield Finding(UNCHECKED, "host memory", f"{needed}. Pass --host-memory to check that.")
        elif fits.host_gib_for(held) > setup.host_gib:
            fix = "Lower --kv-offloading-size, or --cpu-offload-gb, which counts for each card."
            message = f"{needed}, and the host has {setup.host_gib:.0f}. {fix}"
            yield Finding(PROBLEM, "host memory", message)
    if launch.nodes > 1:
        message = (
            "Install this package and the model on each node. Set its VLLM_HOST_IP, "
            "NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME for the fastest link."
        )
        is_named = launch.first_node or launch.uses_ray
        address = "" if is_named else f" {FIRST_NODE} is the first node's address there."
        yield Finding(NOTE, "nodes", message + address)
    is_on_pcie = setup.sm in host.TARGET_SMS and launch.cards_per_node > 2
    fits_a_node = launch.tp in (2, 4, 8) and launch.cards_per_node % (launch.tp or 1) == 0
    if is_on_pcie and fits_a_node and vllm_traits.HAS_PCIE_ALL_REDUCE():
        message = (
            f"Without NVLink, {vllm_traits.PCIE_ALL_REDUCE}=1 can be faster, or far slower where "
            "peer-to-peer transfers fail. Compare `vllm bench serve` with and without it."
        )
        yield Finding(NOTE, "all-reduce", message)


def _flags_of(launch: Launch) -> str:
    return " ".join(line.layout_flags(launch))
