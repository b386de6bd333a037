"""The fields of a GLM-5.3-Flash config that may be left out, or written in an older way."""

from __future__ import annotations

from typing import Any

from glm5_sm120_patch.core.errors import Refusal

SIZES = ("index_kpool", "linear_num_heads", "linear_head_dim", "linear_conv_kernel_dim", "hc_mult")
_DEFAULTS = {
    "qk_rope_head_dim": 0,
    "first_k_dense_replace": 3,
    "index_kpool": 4,
    "linear_num_heads": 64,
    "linear_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "hc_mult": 4,
    "mhc": True,
}
_OLDER_NAMES = {
    "num_heads": "linear_num_heads",
    "head_dim": "linear_head_dim",
    "short_conv_kernel_size": "linear_conv_kernel_dim",
}


def completed(fields: dict[str, Any], where: str) -> dict[str, Any]:
    older = fields.get("linear_attn_config")
    older = older if isinstance(older, dict) else {}
    fields = (
        _DEFAULTS | fields | {new: older[old] for old, new in _OLDER_NAMES.items() if old in older}
    )
    layers = fields.get("num_hidden_layers")
    if type(layers) is not int:
        return fields  # the common checks name it
    every_fourth = ["linear_attention" if n % 4 < 3 else "indexed_attention" for n in range(layers)]
    fields.setdefault("layer_types", every_fourth)
    for name in ("layer_types", "mlp_layer_types"):
        if name in fields and not (isinstance(fields[name], list) and len(fields[name]) >= layers):
            raise Refusal(
                f'"{name}" in {where} does not list {layers} layers. '
                "Correct it, or download the model's own file again."
            )
    return fields
