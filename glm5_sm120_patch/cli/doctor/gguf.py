"""A model in a GGUF file, from its headers alone."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from types import SimpleNamespace
from typing import NamedTuple

from glm5_sm120_patch.checkpoint.gguf import faults, layout, metadata, packing, tokenizer
from glm5_sm120_patch.checkpoint.gguf.config import config_json
from glm5_sm120_patch.checkpoint.gguf.header import Header
from glm5_sm120_patch.checkpoint.gguf.locate import Found
from glm5_sm120_patch.checkpoint.quantization import Quantization
from glm5_sm120_patch.cli.doctor.finding import NOTE, PROBLEM, WARNING, Finding, refused
from glm5_sm120_patch.cli.doctor.model import Model, NotServed
from glm5_sm120_patch.cli.doctor.shards import Tensor, Weights
from glm5_sm120_patch.core import host
from glm5_sm120_patch.core.errors import Refusal
from glm5_sm120_patch.core.ggml_types import packed_bytes
from glm5_sm120_patch.planning import gguf as gguf_plan

_OPENINGS = ("the ", "there ", "a ", "tensors ", "shards ", "cannot ")
_ORIGINAL = "ORIGINAL"  # in a serve line: the model that the file was made from


class Examined(NamedTuple):
    weights: Weights | None
    """With their sizes once loaded. None if the file cannot be served."""
    findings: list[Finding]
    flags: list[str]
    """What `vllm serve` needs for this file."""
    features: list[str]
    """Those whose patches are to be probed."""


def load(found: Found) -> Model:
    try:
        header = found.header()
        config = metadata.config_of(header)
    except Refusal as refusal:
        raise NotServed(_sentence(refusal.args[0])) from refusal
    with contextlib.suppress(Refusal):  # `examine` reports it
        config = SimpleNamespace(**config_json(header))  # the one that the plan will see
    quantization = Quantization(gguf_plan.FEATURE, bits=None)
    architecture = "GlmMoeDsaForCausalLM"
    return Model(
        found.files, architecture, config, "bfloat16", quantization, [], header, found.name
    )


def examine(header: Header, config: SimpleNamespace, tp: int | None) -> Examined:
    found, flags = [], []
    problems = list(faults.of_target(header, config, tp))
    expert_parallel = bool(problems) and not any(faults.of_target(header, config, tp, True))
    if expert_parallel:
        message = f"--tp {tp} would cut the experts' blocks, so each card must hold whole experts."
        found.append(Finding(NOTE, "gguf", f"{message} Serve with --enable-expert-parallel."))
        problems, flags = [], ["--enable-expert-parallel"]
    found += [Finding(PROBLEM, "gguf", _sentence(problem)) for problem in problems]
    if not problems and config.num_nextn_predict_layers:
        drafts = faults.of_draft(header, config, tp, expert_parallel)
        found += [Finding(WARNING, "mtp weights", _sentence(fault)) for fault in drafts]
    for finding, needed in _not_in_the_file(header):
        found.append(finding)
        flags += needed
    weights = None if problems else _once_loaded(header, config, tp or 1, expert_parallel)
    unsupported = list(_of_release())
    return Examined(weights, found + unsupported, flags, [] if unsupported else [gguf_plan.FEATURE])


def _not_in_the_file(header: Header) -> Iterator[tuple[Finding, list[str]]]:
    """What must come from elsewhere, each with the flag that brings it."""
    try:
        config_json(header)
    except Refusal as refusal:
        yield Finding(WARNING, "config", refusal.args[0]), ["--hf-config-path", _ORIGINAL]
    try:
        tokenizer.checked_parts(header)
    except Refusal as refusal:
        yield Finding(WARNING, "tokenizer", refusal.args[0]), ["--tokenizer", _ORIGINAL]
        return
    if not tokenizer.chat_template(header):
        message = "The file has no chat template. For chat requests, give --chat-template."
        yield Finding(WARNING, "tokenizer", message), []


def _of_release() -> Iterator[Finding]:
    try:
        if host.vllm_version():  # a missing vLLM is reported anyway
            gguf_plan.check_release()
    except Refusal as refusal:
        yield refused(refusal)


def _once_loaded(
    header: Header, config: SimpleNamespace, tp: int, expert_parallel: bool
) -> Weights:
    weights = layout.target(config)
    layers = packing.layers(header, weights, tp, expert_parallel)
    packed = {tensor.name for tensors in layers.values() for tensor in tensors}
    loaded: Weights = {weight.module: {} for weight in weights}
    for weight in weights:
        for tensor in map(header.tensors.__getitem__, weight.tensors):
            kind = tensor.kind.name
            size = packed_bytes(kind, tensor.shape) if tensor.name in packed else 2 * tensor.values
            loaded[weight.module][tensor.name] = Tensor(kind, "", 0, size)
    return loaded


def _sentence(text: str) -> str:
    """Others begin with a name, which keeps its case."""
    return text[0].upper() + text[1:] if text.startswith(_OPENINGS) else text
