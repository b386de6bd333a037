"""Whether a checkpoint filled every weight, judged by names."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable

# Not an expert's w13_bias or w2_bias: GPTQ creates those whether or not the model has any.
VALUES = re.compile(
    r"([._]q?weight|[._]weight_packed|\.bias|correction_bias"
    r"|\.A_log|\.dt_bias|\.hc_(attn|ffn)_\w+|\.index_kpool_\w+)$"
)
SCALES = re.compile(r"[._](weight_scale(_inv|_2)?|weight_global_scale|scales)$")
_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.")
# One parameter filled from several tensors counts as loaded after the first of them.
_FUSED_PARTS = {
    "wk_weights_proj": ("wk", "weights_proj"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "in_proj_qkvbfg_a": ("q_proj", "k_proj", "v_proj", "b_proj", "f_a_proj", "g_a_proj"),
    "conv1d": ("q_conv1d", "k_conv1d", "v_conv1d"),
}


def missing_weights(required: Iterable[str], loaded: set[str], offered: set[str]) -> list[str]:
    """Name, as a checkpoint would, the required parameters that it did not fill."""
    missing, offered = [], set(map(_as_in_checkpoint, offered))
    for name in required:
        owner, module, leaf = _as_in_checkpoint(name).rsplit(".", 2)
        parts = [f"{owner}.{part}.{leaf}" for part in _FUSED_PARTS.get(module, ())]
        absent = [part for part in parts if part not in offered]
        if name not in loaded:
            missing += absent or [f"{owner}.{module}.{leaf}"]
        elif len(absent) < len(parts):  # with none present, the checkpoint names them otherwise
            missing += absent
    return missing


def missing_experts(required: Iterable[str], offered: set[str], experts: int) -> list[str]:
    """All of a layer's experts fill one parameter, so a lost shard can hide behind the others."""
    layers = {_as_in_checkpoint(name).partition(".experts.")[0] + ".experts" for name in required}
    found = defaultdict(set)
    for name in map(_as_in_checkpoint, offered):
        if (match := _EXPERT.match(name)) and match[1] in layers and VALUES.search(name):
            found[match[1]].add((int(match[2]), match[3]))
    return [
        f"{layer}.{expert}.{projection}_proj"
        for layer, present in sorted(found.items())
        for expert in range(experts)
        for projection in ("gate", "up", "down")
        if (expert, projection) not in present
    ]


def _as_in_checkpoint(parameter: str) -> str:
    """A multimodal model and its checkpoint put `language_model` in different places."""
    return parameter.replace(".mtp_block.", ".").replace("language_model.", "")
