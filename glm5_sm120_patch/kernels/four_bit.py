"""Turns a safetensors checkpoint's 4-bit matrices into a weight's planes, changing no value.

ModelOpt and compressed-tensors store a row's codes in order, from each byte's low half. The scales
are another tensor, which may come long before or after.
"""

import torch
from torch import Tensor

from glm5_sm120_patch.kernels.quantised.bit_fields import (
    code_planes,
    e2m1_plane,
    fields_of,
    pair_plane,
)
from glm5_sm120_patch.kernels.quantised.weight import Weight, scale_dtype

VALUES_PER_SCALE = {"NVFP4": 16, "MXFP4": 32, "INT4_32": 32, "INT4_128": 128, "Q4_0": 32}


def fill_codes(weight: Weight, codes: Tensor, first_row: int = 0) -> None:
    def plane_of(rows: Tensor) -> Tensor:
        nibbles = fields_of(rows, 4)
        if weight.type_name == "Q4_0":
            return code_planes(nibbles, 4)[0]
        return (e2m1_plane if weight.type_name.endswith("FP4") else pair_plane)(nibbles)

    weight.fill(lambda rows: [plane_of(rows), None], codes.view(torch.uint8), first_row)


def fill_scales(weight: Weight, scales: Tensor, first_row: int = 0) -> None:
    """Store a scale for every VALUES_PER_SCALE weights. An integer type's take its own dtype."""
    if scales.element_size() > 1:
        scales = scales.to(scale_dtype(weight.type_name))
    weight.fill(lambda rows: [None, rows], scales.contiguous().view(torch.uint8), first_row)
