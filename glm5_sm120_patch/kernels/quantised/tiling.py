"""How the products divide their work, from the shape alone."""

import math
from typing import NamedTuple

import triton

from glm5_sm120_patch.core.ggml_types import STEP
from glm5_sm120_patch.kernels.common.card import INTERPRETED

IS_BEFORE_TRITON_3_8 = triton.__version__.startswith(("3.6.", "3.7."))
MOST_SLICED_TOKENS = 64
"""The most tokens for the sliced kernel.

A linear layer with more decodes its weights once, into scratch, and calls `torch.mm`.
"""
MOST_UNSORTED_ROUTES = 128
"""The most routes that stay unsorted.

With more, enough routes share an expert to pay for sorting them.
"""
MOST_SPREAD_ROUTES = 16
"""The most routes whose programs take eight warps, to fill the card.

With more, programs of four warps need fewer waves.
"""
BLOCK_ROUTES = 32
"""The most routes in one product. A larger tile has several."""


class Slices(NamedTuple):
    """One compiled variant of a kernel in which each warp takes a slice of the sum."""

    tokens: int
    rows: int
    warps: int
    registers: int | None = None
    """The limit on registers per thread.

    Given a limit, the assembler uses it to load earlier. Without one it saves registers.
    """


class Tile(NamedTuple):
    """One compiled variant of a kernel that multiplies an expert's routes together."""

    routes: int
    rows: int
    stages: int
    turns: int = 1
    """The tiles of rows that one program takes in turn. Short rows would not repay its start."""
    warps: int = 4
    registers: tuple[int | None, int | None] = (None, None)
    """Limits that let one more program run, for LEAN_TYPES and for the IQ types."""

    def registers_for(self, *type_names: str) -> int | None:
        """Other types would spill under a limit."""
        others = set(type_names) - LEAN_TYPES
        return self.registers[bool(others)] if all(n.startswith("IQ") for n in others) else None


LEAN_TYPES = {"Q4_0", "Q4_1", "Q4_K", "NVFP4", "MXFP4", "INT4_32", "INT4_128"}
_FEW = (128, 128)
# By the most routes that an expert has on average: the tiles for gate and up, and for down.
# Other shapes can be ten times slower: Triton must give each warp its own rows.
TILES = {
    3: (
        Tile(8, 64, stages=3, registers=(96, 128)),
        Tile(8, 128, stages=2, turns=4, registers=_FEW),
    ),
    12: (Tile(16, 64, stages=3, registers=_FEW), Tile(16, 128, stages=2, turns=4, registers=_FEW)),
    64: (Tile(32, 64, stages=3), Tile(32, 128, stages=3, turns=4)),
    math.inf: (Tile(96, 128, stages=3, warps=8), Tile(96, 256, stages=2, turns=12, warps=8)),
}


def linear_slices(tokens: int, rows: int, columns: int) -> Slices:
    if tokens <= 8 and rows >= 4096:  # smaller programs, so that one wave holds them all
        warps, registers = (4, 128) if columns <= 2048 else (8, 80)
        return Slices(8, _rows(16, rows), _warps(columns, warps), registers)
    if tokens <= 16:
        return Slices(8 if tokens <= 8 else 16, _rows(16, rows), _warps(columns, 8), registers=128)
    is_long = tokens <= 32 and columns >= 4096
    return Slices(32, _rows(32, rows), _warps(columns, 8 if is_long else 4))


def expert_slices(routes: int, hidden: int, width: int) -> tuple[Slices, Slices]:
    """Return the slices for gate and up, and for down. Only a narrow down gains from four warps."""
    warps = 8 if routes <= MOST_SPREAD_ROUTES else 4
    return (
        Slices(8, _rows(16, width), _warps(hidden, warps), registers=128),
        Slices(8, _rows(16, hidden), warps if width < 4 * STEP else 8, registers=80),
    )


def expert_tiles(routes: int, experts: int, hidden: int, width: int) -> tuple[Tile, Tile]:
    first, second = next(tiles for most, tiles in TILES.items() if routes <= most * experts)
    return (
        first._replace(rows=_rows(first.rows, width)),
        second._replace(rows=_rows(second.rows, hidden)),
    )


def tail_tile(tile: Tile, rows: int, is_down: bool) -> Tile | None:
    """Return the tile for an expert's last routes if they fill one block, where `tile` has more.

    An empty block takes as long as a full one.
    """
    if tile.routes <= BLOCK_ROUTES:
        return None
    short = next(pair[is_down] for pair in TILES.values() if pair[0].routes == BLOCK_ROUTES)
    return short._replace(rows=_rows(short.rows, rows))


def _warps(columns: int, most: int) -> int:
    return most if columns >= most * STEP else 2


def _rows(on_gpu: int, rows: int) -> int:
    """Return a tile's rows: `on_gpu`, or up to 512 in the interpreter.

    The interpreter runs programs one by one, so few large ones suit it.
    """
    return min(max(triton.next_power_of_2(rows), 16), 512) if INTERPRETED else on_gpu
