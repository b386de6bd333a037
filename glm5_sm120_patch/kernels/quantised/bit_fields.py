"""Splits rows of bytes into fields, and packs them again, from a byte's lowest bits upwards."""

import torch
from torch import Tensor


def fields_of(data: Tensor, bits: int, run: int = 1) -> Tensor:
    """Split bytes into fields. Each `run` of bytes gives all its lowest fields, then the next."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=data.device)
    return (data.reshape(len(data), -1, 1, run) >> shifts[:, None] & (1 << bits) - 1).flatten(1)


def bytes_of(fields: Tensor, bits: int, run: int = 1) -> Tensor:
    """Pack fields into bytes, as the inverse of `fields_of`. Higher bits of a field are dropped."""
    parts = fields.reshape(len(fields), -1, 8 // bits, run) & (1 << bits) - 1
    packed = parts[:, :, 0].clone()
    for number in range(1, 8 // bits):
        packed |= parts[:, :, number] << number * bits
    return packed.flatten(1)


def code_planes(codes: Tensor, bits: int, high_bits: int = 0) -> list[Tensor]:
    """Pack codes into planes in which a word's shift and mask give four neighbouring codes."""
    high = [bytes_of(codes >> bits, high_bits, run=4)] if high_bits else []
    return [bytes_of(codes, bits, run=4), *high]


def pair_plane(codes: Tensor) -> Tensor:
    """Pack nibbles so that a word's shift and mask give two neighbours, one in each half."""
    return bytes_of(codes.reshape(len(codes), -1, 4, 2).transpose(2, 3), 4)


def e2m1_plane(codes: Tensor) -> Tensor:
    """Pack pairs as `pair_plane` does, with each sign as far from its magnitude as in a bf16.

    From its top bit, a half holds the signs (capitals) and magnitudes `AD dB dd C aaa bbb ccc`.
    """
    a, b, c, d = codes.reshape(len(codes), -1, 4, 2).unbind(2)
    low = c & 7 | (b & 7) << 3 | a << 6
    high = a >> 2 & 1 | (c & 8) >> 2 | (d & 3) << 2 | (b & 8) << 1 | (d & 12) << 3 | (a & 8) << 4
    return torch.stack([low, high], -1).flatten(1)
