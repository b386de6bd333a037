"""Writers for the quantised formats that GLM-5 is published in.

Each takes one fp32 matrix and returns the tensors to store and the values that they stand for.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

E4M3 = torch.float8_e4m3fn
E4M3_MAX = torch.finfo(E4M3).max
E2M1_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
INT4_GROUP = 128
NVFP4_GROUP = 16
MX_GROUP = 32
FP8_BLOCK = 128

MLP = ("gate_proj", "up_proj", "down_proj")
ATTENTION = ("q_a_proj", "kv_a_proj_with_mqa", "q_b_proj", "kv_b_proj", "o_proj")


def int4(weight, group=INT4_GROUP):
    groups = weight.unflatten(1, (-1, group))
    scales = (groups.abs().amax(-1) / 7).to(torch.bfloat16)
    levels = (groups / scales[..., None]).round().clamp(-8, 7)
    nibbles = (levels.flatten(1) + 8).to(torch.uint8)
    stored = {
        "weight_packed": _pack(nibbles).view(torch.int32),
        "weight_scale": scales,
        "weight_shape": torch.tensor(weight.shape),
    }
    return stored, (levels * scales[..., None]).flatten(1)


def nvfp4(weight, own_scale=False):
    """vLLM keeps one global scale for fused matrices, so by default it follows from the shape."""
    largest = 8 * weight.shape[1] ** -0.5  # hardly a weight is larger
    if own_scale:  # up to four times as much, by the last bits of a weight
        largest *= 1 + weight[0, 0].abs().item() * 1e6 % 3
    overall = torch.tensor(largest / (E2M1_VALUES[-1].item() * E4M3_MAX))
    groups = weight.unflatten(1, (-1, NVFP4_GROUP))
    scales = (groups.abs().amax(-1) / E2M1_VALUES[-1] / overall).clamp(max=E4M3_MAX).to(E4M3)
    packed, values = _e2m1(groups, scales.float() * overall)
    stored = {
        "weight": packed,
        "weight_scale": scales,
        "weight_scale_2": overall,
        "input_scale": torch.tensor(8 / (E2M1_VALUES[-1].item() * E4M3_MAX)),
    }
    return stored, values


def mxfp4(weight):
    groups = weight.unflatten(1, (-1, MX_GROUP))
    exponents = (groups.abs().amax(-1) / E2M1_VALUES[-1]).log2().ceil()
    packed, values = _e2m1(groups, exponents.exp2())
    return {"weight_packed": packed, "weight_scale": (exponents + 127).to(torch.uint8)}, values


def mxfp8(weight):
    groups = weight.unflatten(1, (-1, MX_GROUP))
    exponents = (groups.abs().amax(-1) / E4M3_MAX).log2().ceil()
    codes = (groups / exponents.exp2()[..., None]).to(E4M3)
    stored = {"weight": codes.flatten(1), "weight_scale": (exponents + 127).to(torch.uint8)}
    return stored, (codes.float() * exponents.exp2()[..., None]).flatten(1)


def _e2m1(groups, scales):
    steps = scales[..., None]
    codes = torch.bucketize((groups / steps).abs(), (E2M1_VALUES[1:] + E2M1_VALUES[:-1]) / 2)
    nibbles = (codes + 8 * (groups < 0)).flatten(1).to(torch.uint8)
    return _pack(nibbles), (E2M1_VALUES[codes] * groups.sign() * steps).flatten(1)


def block_fp8(weight):
    rows = len(weight)
    padded = torch.nn.functional.pad(weight, (0, 0, 0, -rows % FP8_BLOCK))
    blocks = padded.unflatten(1, (-1, FP8_BLOCK)).unflatten(0, (-1, FP8_BLOCK))
    # Powers of two, which kernels with exponent-only scales load without rounding again.
    scales = (blocks.abs().amax((1, 3), keepdim=True) / E4M3_MAX).log2().ceil().exp2()
    values = (blocks / scales).to(E4M3)
    stored = {"weight": values.view(padded.shape)[:rows], "weight_scale_inv": scales[:, 0, :, 0]}
    return stored, (values.float() * scales).view(padded.shape)[:rows]


def _pack(nibbles):
    return nibbles[:, 0::2] | nibbles[:, 1::2] << 4


@dataclass(frozen=True)
class Format:
    config: dict
    modules: tuple[str, ...] = ()
    write: Callable | None = None


_MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": NVFP4_GROUP}
_INT4_WEIGHTS = {
    "type": "int",
    "num_bits": 4,
    "symmetric": True,
    "strategy": "group",
    "group_size": INT4_GROUP,
}


def _compressed(form, weights, write):
    config = {
        "quant_method": "compressed-tensors",
        "format": form,
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": _INT4_WEIGHTS | weights}},
        "ignore": ["lm_head", r"re:.*\.gate$", r"re:.*self_attn\.(?!q_b_proj|o_proj).*"],
    }
    return Format(config, (*MLP, "q_b_proj", "o_proj"), write)


FORMATS = {
    "int4": _compressed("pack-quantized", {}, int4),
    "int4-by-64": _compressed("pack-quantized", {"group_size": 64}, partial(int4, group=64)),
    "mxfp4": _compressed("mxfp4-pack-quantized", {"type": "float", "group_size": MX_GROUP}, mxfp4),
    "nvfp4-own-scales": Format(
        {**_MODELOPT, "ignore": ["lm_head", "*.gate", "*.wk*", "*.weights_proj", "*head*"]},
        (*MLP, *ATTENTION, "wq_b"),
        partial(nvfp4, own_scale=True),
    ),
    "nvfp4": Format({**_MODELOPT, "ignore": ["lm_head", "*.gate", "*self_attn*"]}, MLP, nvfp4),
    "nvfp4-attention": Format(
        {**_MODELOPT, "ignore": ["lm_head", "*.gate", "*indexer*", "*_b_proj", "*o_proj"]},
        (*MLP, "q_a_proj", "kv_a_proj_with_mqa"),
        nvfp4,
    ),
    "fp8": Format(
        {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [FP8_BLOCK, FP8_BLOCK],
        },
        (*MLP, *ATTENTION, "wq_b", "wk"),
        block_fp8,
    ),
    # Takes vLLM's quantised loading path but needs no quantised GEMM, so it runs on CPU tensors.
    "all-layers-exempt": Format({**_MODELOPT, "ignore": ["*"]}),
}


def quantize(weights, form):
    """Returns the checkpoint's tensors, and its dequantised twin's."""
    stored, twin = {}, dict(weights)
    for name, tensor in weights.items():
        module = name.rpartition(".")[0]
        if module.rpartition(".")[2] in form.modules:
            parts, twin[name] = form.write(tensor.float())
            stored |= {f"{module}.{part}": value for part, value in parts.items()}
        else:
            stored[name] = tensor
    return stored, twin
