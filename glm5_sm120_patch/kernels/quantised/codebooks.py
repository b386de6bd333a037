"""The IQ types' tables, read from the `gguf` library and packed for byte-permute instructions.

A codebook entry holds no weights, only their ranks among the type's few magnitudes. So the largest
codebook is 4 KiB, and a warp's scattered lookups touch few cache lines.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Protocol

import torch

from glm5_sm120_patch.core.ggml_types import TYPES

if TYPE_CHECKING:
    import numpy

LEVEL_OFFSET = 128
"""A level is stored as a byte with this added."""


@functools.cache
def codebook(type_name: str) -> torch.Tensor:
    """Return a type's codebook: 16-bit entries, as bytes.

    Nibble `i` has the rank of weight `i`, and above it of `i + 4`.
    """
    if type_name == "TQ1_0":  # all combinations of four trits
        entries = torch.arange(TYPES[type_name].codebook_entries, device="cpu")
        ranks = torch.stack([entries // 3**place % 3 for place in range(4)], 1)
    else:
        quant = _library_type(type_name)
        quant.init_grid()
        ranks = torch.from_numpy(quant.grid[0, 0]).unique(return_inverse=True)[1]
    if ranks.shape[1] == 8:
        ranks = ranks[:, :4] | ranks[:, 4:] << 2
    return (ranks[:, 0::2] | ranks[:, 1::2] << 4).to(torch.uint8).flatten()


@functools.cache
def levels(type_name: str) -> tuple[int, ...]:
    """Return the 8 or 16 integers that a type's codes choose from, four to a word.

    Some have none.
    """
    if type_name == "TQ1_0":
        values = [-1, 0, 1, 0] * 2
    elif type_name in ("IQ4_NL", "IQ4_XS"):
        values = list(_library_type("IQ4_NL").kvalues)
    elif type_name.startswith("IQ1"):  # in eighths, with the shift up and then down
        grid = [*_library_type(type_name).grid_map, 0]
        values = [8 * value + shift for shift in (1, -1) for value in grid]
    elif type_name.startswith("IQ"):
        magnitudes = list(_library_type(type_name).grid_map)
        magnitudes += [0] * (-len(magnitudes) % 4)
        values = [sign * magnitude for sign in (1, -1) for magnitude in magnitudes]
    else:
        values = []
    stored = bytes(value + LEVEL_OFFSET for value in values)
    return tuple(int.from_bytes(stored[at : at + 4], "little") for at in range(0, len(stored), 4))


class _LibraryType(Protocol):
    """The tables of one of the gguf library's classes. Each type has only some."""

    grid: numpy.ndarray
    grid_map: tuple[int, ...]
    kvalues: tuple[int, ...]

    def init_grid(self) -> None: ...


def _library_type(type_name: str) -> _LibraryType:
    try:
        from gguf import quants
    except ImportError as error:
        raise ValueError(
            f"{type_name}'s tables are in the gguf library ({error}). Run `pip install gguf`."
        ) from error
    return getattr(quants, type_name)
