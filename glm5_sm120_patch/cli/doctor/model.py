"""A model's config, however it was saved."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from glm5_sm120_patch.checkpoint import files as model_files
from glm5_sm120_patch.checkpoint import flash_config, sharing
from glm5_sm120_patch.checkpoint.files import CONFIG, Files
from glm5_sm120_patch.checkpoint.gguf.locate import ask_for_one
from glm5_sm120_patch.checkpoint.locate import locate
from glm5_sm120_patch.checkpoint.quantization import Quantization
from glm5_sm120_patch.cli.doctor.finding import PROBLEM, WARNING, Finding
from glm5_sm120_patch.core.errors import Refusal
from glm5_sm120_patch.planning import decide, flash

if TYPE_CHECKING:
    from glm5_sm120_patch.checkpoint.gguf.header import Header

_SIZES = (
    *("vocab_size", "hidden_size", "intermediate_size", "max_position_embeddings"),
    *("num_hidden_layers", "num_attention_heads", "q_lora_rank", "kv_lora_rank"),
    *("qk_nope_head_dim", "v_head_dim", "index_n_heads", "index_head_dim", "index_topk"),
    "moe_intermediate_size",
)
_COUNTS = ("qk_rope_head_dim", "first_k_dense_replace", "n_routed_experts", "n_shared_experts")
_OPTIONAL = {
    "num_nextn_predict_layers": (int,),
    "moe_layer_freq": (int,),
    "index_topk_freq": (int,),
    "index_skip_topk_offset": (int,),
    "index_topk_pattern": (str, list),
    "indexer_types": (list,),
    "quantization_config": (dict,),
}
_OLD_QUANTIZATION_FILE = "hf_quant_config.json"


class NotServed(Exception):
    """The model is readable, and not one of ours."""


@dataclass
class Model:
    files: Files
    architecture: str
    config: SimpleNamespace
    dtype: str
    quantization: Quantization
    findings: list[Finding] = field(default_factory=list)
    gguf: Header | None = None
    gguf_name: str | None = None

    @property
    def location(self) -> str:
        """What `vllm serve` takes."""
        return self.gguf_name or self.files.location

    @property
    def shared_layers(self) -> set[int]:
        return sharing.shared_layers(self.config) & set(range(self.config.num_hidden_layers))


def load(name: str) -> Model:
    files, config_name = locate(name)
    has_weights = model_files.has_weights(files)
    if not has_weights and not os.path.isfile(os.path.expanduser(name)):
        ask_for_one(files, name)
    if config_name not in files.sizes:
        raise Refusal(f"{files.location} has no {CONFIG}. Give the folder that holds it.")
    outer, encoding = model_files.read_json(files, config_name)
    inner = outer.get("text_config")
    layers = (outer, inner if isinstance(inner, dict) else {})
    fields = {key: value for layer in layers for key, value in layer.items() if value is not None}
    where = os.path.join(files.location, config_name)
    architecture = _architecture(outer.get("architectures") or fields.get("architectures"), where)
    if architecture in flash.ARCHITECTURES:
        fields = flash_config.completed(fields, where)
        _check_fields(fields, where, flash_config.SIZES)
    else:
        _check_fields(fields, where)

    if "quantization_config" not in fields and _OLD_QUANTIZATION_FILE in files.sizes:
        declared = model_files.read_json(files, _OLD_QUANTIZATION_FILE)[0]
    else:
        declared = fields.get("quantization_config", {})
    # vLLM runs a float32 checkpoint in bfloat16 on these GPUs.
    is_half = fields.get("dtype", fields.get("torch_dtype")) == "float16"
    config, dtype = SimpleNamespace(**fields), "float16" if is_half else "bfloat16"
    model = Model(files, architecture, config, dtype, Quantization.declared_by(declared, where))
    if encoding != "utf-8":
        saved = "with a byte-order mark" if encoding == "utf-8-sig" else f"as {encoding.upper()}"
        message = f"{where} is saved {saved}, which vLLM cannot read. Save it as plain UTF-8."
        model.findings.append(Finding(PROBLEM if has_weights else WARNING, "encoding", message))
    is_empty = not any(file.endswith((".safetensors", ".bin", ".pt")) for file in files.sizes)
    if is_empty and not os.path.isfile(os.path.expanduser(name)):
        message = f"{files.location} holds no weights. Download them, or give its {CONFIG} alone."
        model.findings.append(Finding(PROBLEM, "shards", message))
    return model


def _architecture(listed: Any, where: str) -> str:
    if not (isinstance(listed, list) and listed and isinstance(listed[0], str)):
        raise Refusal(f'{where} has no list of "architectures". Give the model\'s own {CONFIG}.')
    if listed[0] in decide.ARCHITECTURES:
        return listed[0]
    what = f"{listed[0]} is not served (only {', '.join(decide.ARCHITECTURES)} are)"
    raise NotServed(f"{what}. It is left to stock vLLM, so doctor cannot say that it runs.")


def _check_fields(fields: dict[str, Any], where: str, more_sizes: tuple[str, ...] = ()) -> None:
    fix = "Correct it, or download the model's own file again."
    for name in (*_SIZES, *more_sizes, *_COUNTS):
        if name not in fields:
            raise Refusal(f'{where} lacks "{name}". {fix}')
        least = int(name not in _COUNTS)
        if type(fields[name]) is not int or fields[name] < least:
            raise Refusal(
                f'"{name}" in {where} is {fields[name]!r}, not an integer from {least} up. {fix}'
            )
    for name, types in _OPTIONAL.items():
        if name in fields and type(fields[name]) not in types:
            wanted = " or ".join(kind.__name__ for kind in types)
            raise Refusal(f'"{name}" in {where} is {fields[name]!r}, not of type {wanted}. {fix}')
