"""Will this model run here? Reads its config and tensor headers, and loads no weights."""

from __future__ import annotations

import argparse
import importlib.metadata
import re
import shlex
from collections import Counter
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from glm5_sm120_patch.checkpoint.files import has_weights
from glm5_sm120_patch.checkpoint.gguf import locate
from glm5_sm120_patch.cli.doctor import environment, faults, fit, global_scales, gpus, shards
from glm5_sm120_patch.cli.doctor import model as models
from glm5_sm120_patch.cli.doctor.finding import LEVELS, NOTE, PROBLEM, UNCHECKED, WARNING, Finding
from glm5_sm120_patch.cli.doctor.text import render
from glm5_sm120_patch.core import cache_formats, host, settings
from glm5_sm120_patch.core.version import VERSION
from glm5_sm120_patch.planning import cache_format

if TYPE_CHECKING:
    from glm5_sm120_patch.checkpoint.gguf.header import Header

__all__ = ["add_arguments", "render", "run"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        nargs="?",
        metavar="MODEL",
        help="a hub name (with :QUANT for GGUF), a folder, a config.json or a .gguf",
    )
    parser.add_argument(
        "--tp", type=_count, metavar="N", help="tensor-parallel size (default: the cards here)"
    )
    parser.add_argument(
        "--dcp", type=_count, default=1, metavar="N", help="decode-context-parallel size"
    )
    parser.add_argument(
        "--sm", type=_architecture, help="answer for a card that is not here, such as 120"
    )
    parser.add_argument(
        "--gpu-memory", type=_gibibytes, metavar="GIB", help="memory a card (default: as found)"
    )


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of cards, such as 8")
    return int(text)


def _architecture(text: str) -> int:
    digits = re.sub(r"^sm_?|\.", "", text.strip().lower())
    if not re.fullmatch(r"([5-9]|1[0-2])\d", digits):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a compute capability, such as 120 or 8.9"
        )
    return int(digits)


def _gibibytes(text: str) -> float:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:gib)?", text.strip().lower())
    if not match or not 0 < float(match[1]) < 4096:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size in GiB, such as 96")
    return float(match[1])


def run(options: argparse.Namespace) -> dict[str, Any]:
    # It needs wrapt, which the other commands do not.
    from glm5_sm120_patch.cli.doctor import start_up

    settings.mode()
    findings: list[Finding] = []
    model, weights = _read_model(options.model, findings)
    cards = [] if options.sm else _find_cards(findings)
    sm = options.sm or (cards[0].sm if cards else None)
    tp = _tensor_parallel_size(options.tp, cards, model, findings)
    stock = environment.stock_on(sm, model) if sm else None
    left_to_stock = environment.why_left_to_stock(sm) if sm else None
    if stock and left_to_stock:
        level = NOTE if stock.serves else PROBLEM
        message = f"Our kernels would stay out: {left_to_stock}. Stock vLLM {stock.detail}."
        findings.append(Finding(level, "stock", message))
    if sm:
        findings += environment.check_settings(sm, tp, model.quantization.name if model else None)
    features: list[str] = []
    flags: list[str] = []
    if model and model.gguf:
        from glm5_sm120_patch.cli.doctor import gguf

        weights, found, flags, features = gguf.examine(model.gguf, model.config, tp)
        findings += found
    elif model and weights is not None:
        findings += [*faults.find(model, weights, sm), *global_scales.find(model, weights)]

    calculated, serve = None, None
    if model and sm and (weights or not model.gguf):
        formats = start_up.cache_formats(model, sm)
        if left_to_stock and cache_format.is_fp8_in_stock(sm):
            formats = {cache_formats.FP8.name: "fp8"}
        if tp:
            memory = options.gpu_memory or min((c.memory_gib or 0 for c in cards), default=0)
            calculated, found = fit.calculate(
                model, weights, tp, options.dcp, memory or None, list(formats)
            )
            findings += found
        else:
            findings.append(Finding(UNCHECKED, "fit", "Pass --tp to see whether the model fits."))
        serve = _serve_line(model, tp, options.dcp, formats, calculated, flags)

    status, found = start_up.examine(
        sm, tp, options.dcp, model, features, is_here=bool(cards), is_ours=not left_to_stock
    )
    findings = sorted(dict.fromkeys(findings + found), key=lambda f: LEVELS.index(f.level))
    ok = all(finding.level != PROBLEM for finding in findings)
    return {
        "ok": ok,
        **status,
        "software": _describe_software(),
        "sm": sm,
        "gpus": [card._asdict() for card in cards],
        "stock": stock._asdict() if stock else None,
        "model": _describe_model(model) if model else None,
        "fit": asdict(calculated) if calculated else None,
        "findings": [finding._asdict() for finding in findings],
        "serve": serve if ok else None,
    }


def _read_model(
    name: str | None, findings: list[Finding]
) -> tuple[models.Model | None, shards.Weights | None]:
    if name is None:
        return None, None
    try:
        if in_gguf := locate.find(name):
            # It needs the gguf library, which is optional.
            from glm5_sm120_patch.cli.doctor import gguf

            return gguf.load(in_gguf), None
        model = models.load(name)
    except models.NotServed as reason:
        findings.append(Finding(PROBLEM, "model", str(reason)))
        return None, None
    weights, found = shards.read(model.files)
    findings += model.findings + found
    return model, weights


def _find_cards(findings: list[Finding]) -> list[gpus.Gpu]:
    try:
        cards = gpus.visible()
    except gpus.NoGpu as cause:
        message = f"No NVIDIA GPU was found: {cause}. To ask about one, pass --sm, as in --sm 120."
        findings.append(Finding(PROBLEM, "gpu", message))
        return []
    if len({card.sm for card in cards}) > 1:
        message = "The cards differ, and this report is for the first one's architecture."
        findings.append(Finding(WARNING, "gpu", f"{message} Set CUDA_VISIBLE_DEVICES."))
    return cards


def _tensor_parallel_size(
    asked: int | None, cards: list[gpus.Gpu], model: models.Model | None, findings: list[Finding]
) -> int | None:
    if asked and cards and asked > len(cards):
        message = f"--tp {asked} needs more than the {len(cards)} visible here: add other nodes."
        findings.append(Finding(WARNING, "gpu", message))
    if asked or not (cards and model):
        return asked
    return max(size for size in fit.valid_sizes(model) if size <= len(cards))


def _serve_line(
    model: models.Model,
    tp: int | None,
    dcp: int,
    formats: dict[str, str],
    calculated: fit.Fit | None,
    flags: list[str],
) -> str:
    """The most exact cache that holds the model's whole context, or else the smallest."""
    longest = (calculated and calculated.longest_context) or {}
    whole = model.config.max_position_embeddings
    chosen = next((name for name in formats if longest.get(name) == whole), list(formats)[-1])
    # A config alone is nothing that vLLM can serve.
    is_whole = model.gguf or has_weights(model.files)
    words = ["vllm", "serve", model.location if is_whole else "MODEL"]
    words += ["-tp", str(tp or "N"), "--kv-cache-dtype", formats[chosen], *flags]
    if dcp > 1:
        words += ["--decode-context-parallel-size", str(dcp)]
    if longest.get(chosen, whole) < whole:
        words += ["--max-model-len", str(longest[chosen])]
    return shlex.join(words)


def _describe_software() -> dict[str, str | None]:
    versions = {"glm5_sm120_patch": VERSION, "vllm": host.vllm_version()}
    for name in ("torch", "triton", "transformers"):
        try:
            versions[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            versions[name] = None
    return versions


def _describe_model(model: models.Model) -> dict[str, Any]:
    return {
        "location": model.location,
        "architecture": model.architecture,
        "layers": model.config.num_hidden_layers,
        "layers_sharing_topk": len(model.shared_layers),
        "quantization": model.quantization.name,
        "dtype": model.dtype,
        **({"gguf": _describe_gguf(model.gguf)} if model.gguf else {}),
    }


def _describe_gguf(header: Header) -> dict[str, Any]:
    counts, sizes = Counter[str](), Counter[str]()
    for tensor in header.tensors.values():
        counts[tensor.kind.name] += 1
        sizes[tensor.kind.name] += tensor.size
    return {
        "architecture": header.metadata["general.architecture"],
        "shards": [shard.name for shard in header.shards],
        "types": {kind: {"tensors": counts[kind], "bytes": n} for kind, n in sizes.most_common()},
    }
