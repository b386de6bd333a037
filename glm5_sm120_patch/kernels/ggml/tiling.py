"""How the GGUF kernels divide their work, from the shape alone."""

from __future__ import annotations

from typing import NamedTuple

import triton

from glm5_sm120_patch.kernels.common.card import INTERPRETED
from glm5_sm120_patch.kernels.ggml.weight import STEP

MOST_SLICED_TOKENS = 64
"""A linear layer with more decodes its weights once, into scratch, and calls `torch.mm`."""
MOST_UNSORTED_ROUTES = 128
"""With more, enough routes share an expert to pay for sorting them."""


class Slices(NamedTuple):
    """One compiled variant of a kernel in which each warp takes a slice of the sum."""

    tokens: int
    rows: int
    warps: int
    unroll: int = 1


class Tile(NamedTuple):
    """One compiled variant of a kernel that multiplies an expert's routes together."""

    routes: int
    rows: int
    warps: int = 4
    stages: int = 2
    flipped: bool = False
    order: int = 1


def _warps(columns: int, most: int) -> int:
    return most if columns >= most * STEP else 2


def linear_slices(tokens: int, rows: int, columns: int) -> Slices:
    tile_tokens = 8 if tokens <= 8 else 32
    return Slices(tile_tokens, _rows(16 if tokens <= 8 else 32, rows), _warps(columns, 8))


def gate_up_slices(rows: int, columns: int) -> Slices:
    return Slices(8, _rows(16, rows), _warps(columns, 8))


def down_slices(rows: int) -> Slices:
    return Slices(8, _rows(16, rows), 8)


def expert_tiles(routes: int, experts: int, hidden: int, width: int) -> tuple[Tile, Tile]:
    """For gate and up, and for down."""
    tile_routes = 16 if routes <= 16 * experts else 64
    return Tile(tile_routes, _rows(64, width)), Tile(tile_routes, _rows(128, hidden))


def _rows(on_gpu: int, rows: int) -> int:
    """The interpreter runs programs one by one, so few large ones suit it."""
    return min(max(triton.next_power_of_2(rows), 16), 512) if INTERPRETED else on_gpu
