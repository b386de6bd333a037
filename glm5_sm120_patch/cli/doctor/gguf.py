"""A model in a GGUF file, from its headers alone."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace

from glm5_sm120_patch.checkpoint.files import Folder
from glm5_sm120_patch.checkpoint.gguf import faults, header, layout, metadata, packing
from glm5_sm120_patch.checkpoint.quantization import Quantization
from glm5_sm120_patch.cli.doctor.finding import NOTE, PROBLEM, WARNING, Finding, refused
from glm5_sm120_patch.cli.doctor.model import Model, NotServed
from glm5_sm120_patch.cli.doctor.shards import Tensor, Weights
from glm5_sm120_patch.core import host
from glm5_sm120_patch.core.errors import Refusal
from glm5_sm120_patch.planning import gguf as gguf_plan

_PLUGIN = "gguf"  # its name in VLLM_PLUGINS
_OPENINGS = ("the ", "a ", "tensors ", "shards ", "cannot ")


def load(path: Path) -> Model:
    try:
        contents = header.read(path)
        config = metadata.config_of(contents)
    except Refusal as refusal:
        raise NotServed(_sentence(refusal.args[0])) from refusal
    files = Folder(path.parent, contents.shards[0].name)
    files.location = str(contents.shards[0])
    quantization = Quantization(gguf_plan.FEATURE, bits=None)
    return Model(files, "GlmMoeDsaForCausalLM", config, "bfloat16", quantization, gguf=contents)


def examine(
    contents: header.Header, config: SimpleNamespace, tp: int | None
) -> tuple[Weights | None, list[Finding]]:
    """The weights with their sizes once loaded, if the file has them all."""
    found = [Finding(PROBLEM, "gguf", _sentence(f)) for f in faults.of_target(contents, config, tp)]
    if not found and config.num_nextn_predict_layers:
        found += [
            Finding(WARNING, "mtp weights", _sentence(fault))
            for fault in faults.of_draft(contents, config, tp)
        ]
    message = (
        "For --tokenizer, name the model that the file was made from, such as zai-org/GLM-5. "
        "Start-up compares its config with the file's metadata."
    )
    found += [*_software(), Finding(NOTE, "tokenizer", message)]
    weights = layout.target(config)
    if any(name not in contents.tensors for weight in weights for name in weight.tensors):
        return None, found
    return _once_loaded(contents, weights, tp or 1), found


def features() -> list[str]:
    """Those whose patches can be probed here."""
    can_probe = gguf_plan.is_left_to_plugin() and importlib.util.find_spec("vllm_gguf_plugin")
    return [gguf_plan.FEATURE] if can_probe else []


def _software() -> Iterator[Finding]:
    if host.vllm_version() is None:
        return  # which is reported anyway
    try:
        gguf_plan.check_release()
    except Refusal as refusal:
        yield refused(refusal)
        return
    if not features():
        yield Finding(PROBLEM, "gguf plugin", gguf_plan.NEEDS_PLUGIN)
    elif _PLUGIN not in os.environ.get("VLLM_PLUGINS", _PLUGIN).split(","):
        message = f"VLLM_PLUGINS leaves vllm-gguf-plugin out. Add {_PLUGIN} to it."
        yield Finding(PROBLEM, "gguf plugin", message)


def _once_loaded(contents: header.Header, weights: list[layout.Weight], tp: int) -> Weights:
    packed = {t.name for tensors in packing.layers(contents, weights, tp).values() for t in tensors}
    loaded: Weights = {weight.module: {} for weight in weights}
    for weight in weights:
        for tensor in map(contents.tensors.__getitem__, weight.tensors):
            size = tensor.size if tensor.name in packed else 2 * tensor.values
            loaded[weight.module][tensor.name] = Tensor(tensor.kind.name, "", 0, size)
    return loaded


def _sentence(text: str) -> str:
    """Others begin with a name, which keeps its case."""
    return text[0].upper() + text[1:] if text.startswith(_OPENINGS) else text
