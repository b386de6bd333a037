"""Which of vLLM's layers keep the file's quantised blocks. All other weights are dequantised."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from glm5_sm120_patch.checkpoint.gguf.header import Header, Tensor
from glm5_sm120_patch.checkpoint.gguf.layout import Weight

PLAIN = ("F32", "F16", "BF16")
# Those that the plugin has kernels for.
QUANTISED = (
    *("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"),
    *("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_NL", "IQ4_XS"),
)
# The largest block, and the most of a row that a step of those kernels uses.
COLUMN_STEP = 256
# Not kv_b_proj, which MLA absorbs, nor wk and weights_proj, which vLLM fuses in 16 bits.
_LAYER_OF = {
    "q_a_proj": "fused_qkv_a_proj",
    "kv_a_proj_with_mqa": "fused_qkv_a_proj",
    "gate_proj": "gate_up_proj",
    "up_proj": "gate_up_proj",
    **{name: name for name in ("q_b_proj", "o_proj", "wq_b", "down_proj")},
}
_SPLIT_BY_COLUMN = ("o_proj", "down_proj")


def is_experts(layer: str) -> bool:
    return layer.endswith(".experts")


def layers(header: Header, weights: Iterable[Weight], tp: int) -> dict[str, list[Tensor]]:
    """By vLLM's prefix for the layer: its tensors, in the order of its outputs."""
    parts, misaligned = defaultdict(list), set()
    for weight in weights:
        owner, _, leaf = weight.module.rpartition(".")
        if leaf in _LAYER_OF:
            (tensor,) = (header.tensors[name] for name in weight.tensors)
            layer = owner if is_experts(owner) else f"{owner}.{_LAYER_OF[leaf]}"
            parts[layer].append(tensor)
            if tensor.shape[-1] % (COLUMN_STEP * (tp if leaf in _SPLIT_BY_COLUMN else 1)):
                misaligned.add(layer)
    # Misaligned experts are refused instead: in 16 bits they would never fit.
    return {
        layer: tensors
        for layer, tensors in parts.items()
        if all(tensor.kind.name in QUANTISED for tensor in tensors)
        and (is_experts(layer) or layer not in misaligned)
    }
