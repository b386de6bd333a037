"""How `sparse_mla` divides its work, from the shape and the card alone."""

import functools
from typing import NamedTuple

import triton

from glm5_sm120_patch.core.cache_formats import FP8, NVFP4, SIXTEEN_BIT, CacheFormat
from glm5_sm120_patch.kernels.attention.merge import MOST_SPLITS
from glm5_sm120_patch.kernels.common.card import RTX_SHARED_BYTES, Card

_QUERY_BYTES = SIXTEEN_BIT.row_bytes()
_SMALL_BUFFER_BYTES = 2048
_SPLIT_OVERHEAD = 96  # starting a split and merging its result take as long as this many keys


class Tile(NamedTuple):
    """One compiled variant of the kernel."""

    heads: int
    keys: int
    warps: int
    buffers: int
    """Tiles of keys in shared memory. With one, other programs must hide the wait for the next."""
    programs: int
    """The most that are worth running on one multiprocessor."""
    registers: int = 255
    flipped: bool = False
    loads: tuple[str, str, str] = ("scales", "latents", "rope")
    """The order in which a row's parts are asked for.

    Time it with a block table, because a server always has one and the best order differs without.
    """


class Tiling(NamedTuple):
    tile: Tile
    splits: int
    """The programs that share one token's indices."""
    split_length: int


class Choice(NamedTuple):
    """The tile for a batch that leaves the card part idle, and the tile for a larger one."""

    small: Tile
    large: Tile
    most_heads: float = 8
    """A small batch has up to this many heads for each multiprocessor, over all its tokens."""


_ROPE_FIRST = ("rope", "scales", "latents")
_LATENTS_FIRST = ("latents", "scales", "rope")
_16_HEADS = Tile(16, 64, warps=4, buffers=1, programs=2)
_32_HEADS = Tile(32, 32, warps=4, buffers=1, programs=2)
_MANY_TOKENS_8_HEADS = Tile(8, 32, warps=2, buffers=1, programs=4, flipped=True, loads=_ROPE_FIRST)
_FP8_8_HEADS = Tile(8, 64, warps=4, buffers=2, programs=1, flipped=True, loads=_LATENTS_FIRST)
_FEW_TOKENS_16_HEADS = Tile(16, 32, warps=4, buffers=2, programs=3, registers=168)
_NVFP4_8_HEADS = Tile(8, 32, warps=4, buffers=2, programs=2, loads=_ROPE_FIRST)
_NVFP4_16_HEADS = _16_HEADS._replace(loads=_ROPE_FIRST)

# By cache and heads.
TILES = {
    (SIXTEEN_BIT, 8): Choice(Tile(8, 32, warps=4, buffers=2, programs=1), _MANY_TOKENS_8_HEADS),
    (SIXTEEN_BIT, 16): Choice(_16_HEADS, _16_HEADS),
    (SIXTEEN_BIT, 32): Choice(_16_HEADS, _32_HEADS),
    (FP8, 8): Choice(_FP8_8_HEADS, _MANY_TOKENS_8_HEADS),
    (FP8, 16): Choice(_FEW_TOKENS_16_HEADS, _16_HEADS, most_heads=1),
    (FP8, 32): Choice(_16_HEADS, _32_HEADS),
    (NVFP4, 8): Choice(_NVFP4_8_HEADS, _MANY_TOKENS_8_HEADS, most_heads=1),
    (NVFP4, 16): Choice(_FEW_TOKENS_16_HEADS, _NVFP4_16_HEADS, most_heads=1),
    (NVFP4, 32): Choice(_NVFP4_16_HEADS, _32_HEADS),
}
_SHORT_16_HEADS = Tile(16, 32, warps=4, buffers=1, programs=2, loads=_ROPE_FIRST)
# With 100 KB of shared memory only one _16_HEADS fits, and nothing hides its wait for keys.
RTX_TILES = TILES | {
    (SIXTEEN_BIT, 16): Choice(_SHORT_16_HEADS._replace(buffers=2), _16_HEADS),
    (FP8, 16): Choice(_FEW_TOKENS_16_HEADS, _SHORT_16_HEADS, most_heads=1),
}


def tiles_for(card: Card) -> dict[tuple[CacheFormat, int], Choice]:
    return RTX_TILES if card.multiprocessor_shared_bytes <= RTX_SHARED_BYTES else TILES


@functools.lru_cache(maxsize=1 << 15)
def choose_tiling(
    tokens: int,
    heads: int,
    index_count: int,
    cache: CacheFormat,
    card: Card,
    is_invariant: bool = False,
) -> Tiling:
    """Choose the tile, and the number of splits that should finish soonest.

    With `is_invariant`, a token's sums are taken in the same order in a batch of any size.
    """
    tile_heads = min(max(triton.next_power_of_2(heads), 8), 32)
    choice = tiles_for(card)[cache, tile_heads]
    is_large = tokens * max(heads, 8) > choice.most_heads * card.multiprocessors
    tile = choice.large if is_large or is_invariant else choice.small
    programs = tokens * _ceil_div(heads, tile.heads)
    places = card.multiprocessors * _programs_per_multiprocessor(tile, cache, card)
    tiles = max(1, _ceil_div(index_count, tile.keys))

    def duration(tiles_per_split: int) -> int:
        waves = _ceil_div(programs * _ceil_div(tiles, tiles_per_split), places)
        return waves * (tiles_per_split * tile.keys + _SPLIT_OVERHEAD)

    most_splits = 1 if is_invariant else MOST_SPLITS
    tiles_per_split = min(
        (_ceil_div(tiles, splits) for splits in range(1, most_splits + 1)), key=duration
    )
    return Tiling(tile, _ceil_div(tiles, tiles_per_split), tiles_per_split * tile.keys)


def _ceil_div(count: int, size: int) -> int:
    return -(-count // size)  # triton.cdiv is slow, and start-up tiles every batch size


def _programs_per_multiprocessor(tile: Tile, cache: CacheFormat, card: Card) -> int:
    key_bytes = tile.keys * tile.buffers * cache.row_bytes()
    shared = key_bytes + tile.heads * _QUERY_BYTES + _SMALL_BUFFER_BYTES
    return max(1, min(card.multiprocessor_shared_bytes // shared, tile.programs))
