"""Faults of a checkpoint that show in its tensors' names and types."""

from __future__ import annotations

from collections.abc import Iterator

from glm5_sm120_patch.checkpoint import layout
from glm5_sm120_patch.cli.doctor.finding import PROBLEM, WARNING, Finding
from glm5_sm120_patch.cli.doctor.model import Model
from glm5_sm120_patch.cli.doctor.shards import Tensor, Weights
from glm5_sm120_patch.core import host, vllm_traits
from glm5_sm120_patch.core.errors import some_of

_PLAIN = ("BF16", "F16", "F32")
_VALUES = ("weight", "weight_packed", "qweight")
_SCALES = ("weight_scale", "weight_scale_inv", "scales")
_REPLACE = "Use a complete checkpoint."
_NO_DRAFT = "Serve without --speculative-config"


def find(model: Model, weights: Weights, sm: int | None) -> Iterator[Finding]:
    target = list(layout.target(model.config, model.shared_layers))
    missing = _missing(model, target, weights)
    if indexer := [name for name in missing if ".indexer." in name]:
        cause = "Indexer weights are missing, so long prompts would get wrong tokens"
        yield Finding(PROBLEM, "indexer weights", f"{cause}: {some_of(indexer)}. {_REPLACE}")
    if others := [name for name in missing if ".indexer." not in name]:
        yield Finding(PROBLEM, "weights", f"Weights are missing: {some_of(others)}. {_REPLACE}")
    yield from _quantised_indexer(target, weights)
    yield from _spare_indexers(model, weights)
    yield from _input_scales(model, target, weights, sm)
    yield from _draft(model, weights)


def _values(tensors: dict[str, Tensor]) -> Tensor | None:
    return next((tensors[leaf] for leaf in _VALUES if leaf in tensors), None)


def _dtype(weights: Weights, module: str) -> str | None:
    values = _values(weights.get(module, {}))
    return values.dtype if values else None


def _is_nvfp4(model: Model, weights: Weights, module: str) -> bool:
    return model.quantization.name == "NVFP4" and _dtype(weights, module) == "U8"


def _missing(model: Model, modules: list[layout.Module], weights: Weights) -> list[str]:
    missing = []
    for name, _, _ in modules:
        tensors, dtype = weights.get(name, {}), _dtype(weights, name)
        # Each entry is the names that one tensor has in different formats.
        wanted: list[tuple[str, ...]] = [_VALUES]
        if dtype and dtype not in _PLAIN:
            wanted.append(_SCALES)
        if _is_nvfp4(model, weights, name):
            wanted.append(("weight_scale_2", "weight_global_scale"))
        if name.endswith(".k_norm"):
            wanted.append(("bias",))
        if name.endswith(".gate") and getattr(model.config, "topk_method", "") == "noaux_tc":
            wanted.append(("e_score_correction_bias",))
        missing += [f"{name}.{names[0]}" for names in wanted if tensors.keys().isdisjoint(names)]
    for number in sorted({n for m in modules if (n := layout.layer_of(m.name)) is not None}):
        for name in layout.bare_tensors(model.config, number):
            module, _, leaf = name.rpartition(".")
            missing += [] if leaf in weights.get(module, {}) else [name]
    return missing


def _quantised_indexer(modules: list[layout.Module], weights: Weights) -> Iterator[Finding]:
    rules = [("weights_proj", {*_PLAIN}, "unquantised")]
    # Until vLLM fused the two, wk was a linear layer like any other.
    if not host.source_of(vllm_traits.LEGACY_MODEL) or vllm_traits.FUSES_INDEXER_PROJECTIONS():
        rules.append(("wk", {*_PLAIN, "F8_E4M3"}, "16-bit or block FP8"))
    for part, loadable, formats in rules:
        names = [name for name, _, _ in modules if name.endswith(f".indexer.{part}")]
        if wrong := [name for name in names if _dtype(weights, name) not in (None, *loadable)]:
            yield Finding(
                PROBLEM,
                "indexer format",
                f"The indexer's {part} must be {formats}, and is not in {some_of(wrong)}. "
                "Use a checkpoint that leaves the indexer unquantised.",
            )


def _spare_indexers(model: Model, weights: Weights) -> Iterator[Finding]:
    layers = {layout.layer_of(name) for name in weights if ".indexer." in name}
    spare = [str(layer) for layer in sorted(model.shared_layers) if layer in layers]
    has_vllm = bool(host.source_of(vllm_traits.LEGACY_MODEL))
    # The older model class skips them.
    if spare and (not has_vllm or vllm_traits.NEW_MODEL_SERVES()):
        yield Finding(
            PROBLEM if has_vllm else WARNING,
            "spare indexers",
            f"Layers that reuse another's top-k have indexer weights too ({some_of(spare)}), on "
            "which vLLM 0.29 and later stop with a KeyError. Remove those tensors, or correct "
            "indexer_types in config.json.",
        )


def _input_scales(
    model: Model, modules: list[layout.Module], weights: Weights, sm: int | None
) -> Iterator[Finding]:
    if not (leaf := model.quantization.input_scale):
        return
    quantised = [name for name, _, _ in modules if _is_nvfp4(model, weights, name)]
    if lacking := [name for name in quantised if leaf not in weights[name]]:
        # Before Blackwell, Marlin serves NVFP4 and leaves the inputs unquantised.
        yield Finding(
            WARNING if sm and sm < 100 else PROBLEM,
            "input scales",
            f"NVFP4 layers lack {leaf}, which is reported to damage the output on Blackwell "
            f"without an error: {some_of(lacking)}. Use a calibrated checkpoint.",
        )


def _draft(model: Model, weights: Weights) -> Iterator[Finding]:
    modules = list(layout.draft(model.config))
    if missing := _missing(model, modules, weights):
        cause = f"The config declares an MTP layer, and weights are missing: {some_of(missing)}"
        yield Finding(WARNING, "mtp weights", f"{cause}. {_NO_DRAFT}.")
    for finding in _quantised_indexer(modules, weights):
        yield Finding(WARNING, "mtp format", f"{finding.message} Or: {_NO_DRAFT.lower()}.")
    if model.quantization.bits is None:
        return  # an unknown format has its own way of leaving layers out
    plain = [m.name for m in modules if m.is_quantisable and _dtype(weights, m.name) in _PLAIN]
    if unlisted := [name for name in plain if model.quantization.covers(name)]:
        yield Finding(
            WARNING,
            "mtp format",
            "MTP weights are stored unquantised, but quantization_config does not ignore them: "
            f"{some_of(unlisted)}. {_NO_DRAFT}, or add them to its ignore list.",
        )
