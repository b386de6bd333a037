"""A quantised matrix, or a stack of them, laid out for the kernels."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence

import torch

from glm5_sm120_patch.core.ggml_types import (
    BAND,
    GROUP,
    PLAIN,
    STEP,
    SUPERBLOCK,
    is_banded,
    kind_of,
)
from glm5_sm120_patch.kernels.common.arguments import expect_shape
from glm5_sm120_patch.kernels.quantised import codebooks

DTYPES = (torch.bfloat16, torch.float16)
"""The types of activations, and of plain weights."""
PLAIN_NAMES = {torch.bfloat16: "BF16", torch.float16: "F16"}
_SCALE_DTYPES = {
    "MXFP4": torch.float8_e8m0fnu,
    "NVFP4": torch.float8_e4m3fn,
    "INT4_32": torch.bfloat16,
    "INT4_128": torch.bfloat16,
}
_VALUES_AT_ONCE = 1 << 25
MOST_VALUES = GROUP * (2**31 - 1)  # groups are counted in 32 bits
PlanesOf = Callable[[torch.Tensor], Sequence[torch.Tensor | None]]
"""Turns a file's rows into a plane for each field, in row order, or None for one that they lack."""


class Layout(str):
    """How a weight's bytes lie, which is all that a kernel is compiled for.

    Its text spells out its fields, because Triton keys on a constant's text and writes it as JSON.
    """

    type_name: str
    is_banded: bool
    """Whether rows are interleaved in bands. Other shapes stay in row order, which is slower."""
    codebook_bytes: int
    group_planes: tuple[int, ...]
    superblock_planes: tuple[int, ...]
    has_global_scale: bool
    levels: tuple[int, ...]

    @staticmethod
    @functools.cache
    def of(type_name: str, is_banded: bool) -> Layout:
        kind = kind_of(type_name)
        fields = kind._asdict() | {"type_name": type_name, "is_banded": is_banded}
        fields |= {"codebook_bytes": kind.codebook_bytes, "levels": codebooks.levels(type_name)}
        layout = Layout(list(fields.values()))
        vars(layout).update(fields)
        return layout


@dataclasses.dataclass(frozen=True, eq=False)
class Weight:
    data: torch.Tensor
    """The bytes, as uint8: the codebook, then the planes. They may be copied or moved as such."""
    type_name: str
    shape: tuple[int, ...]
    """The shape in values: `[rows, columns]` or `[experts, rows, columns]`."""
    staged: torch.Tensor | None = None
    """The bytes of a stack's last experts, as a weight of their own, if `data` lacks them."""
    staged_groups: int = 0

    @staticmethod
    def plain(matrix: torch.Tensor) -> Weight:
        """View a dense 16-bit matrix of whole groups, so that a launch can take it with others."""
        return Weight(matrix.view(torch.uint8), PLAIN_NAMES[matrix.dtype], tuple(matrix.shape))

    def followed_by(self, staged: Weight) -> Weight:
        """Return one stack for the expert kernels, of this one's experts and then another's."""
        shape = self.shape[0] + staged.shape[0], *self.shape[1:]
        return Weight(self.data, self.type_name, shape, staged.data, staged.groups)

    def expert_runs(self) -> list[tuple[int, int]]:
        """Return where each plane of a stack starts, and each expert's bytes in it."""
        planes = [plane for plane, _ in self._planes()]
        planes += [self.global_scales()] if self.layout.has_global_scale else []
        start = self.data.data_ptr()
        return [(plane.data_ptr() - start, plane.nbytes // self.shape[0]) for plane in planes]

    def matrix(self) -> torch.Tensor:
        """View a plain weight as its values."""
        dtype = torch.bfloat16 if self.type_name == "BF16" else torch.float16
        return self.data.view(dtype).view(self.shape)

    @property
    def nbytes(self) -> int:
        return self.data.nbytes

    @property
    def groups(self) -> int:
        """The groups in `data`."""
        return math.prod(self.shape) // GROUP - self.staged_groups

    @property
    def layout(self) -> Layout:
        return Layout.of(self.type_name, is_banded(self.shape) and not self.is_plain)

    @property
    def is_plain(self) -> bool:
        return kind_of(self.type_name) is PLAIN

    def scales(self) -> list[torch.Tensor]:
        """Return its floating-point numbers, each kind as `[..., rows, scales]`."""
        if self.is_plain:
            return [self.matrix()]
        *_, (plane, together) = self._planes()
        if self.layout.is_banded:
            plane = plane.view(len(plane) // BAND, -1, BAND, together).transpose(1, 2)
        plane = plane.reshape(*self.shape[:-1], -1)
        scales = [plane.view(scale_dtype(self.type_name))]
        if self.layout.has_global_scale:
            scales.append(self.global_scales()[..., None])
        return scales

    def codes(self) -> torch.Tensor:
        """View the first plane as `[..., runs, bytes]`, where each run lies within one row."""
        plane, together = next(self._planes())
        run = together if self.layout.is_banded else plane.shape[1]
        return plane.view(*self.shape[:-2], -1, run)

    def global_scales(self) -> torch.Tensor:
        """View the factor of each band, or of each row if there are no bands."""
        start = sum(plane.numel() for plane, _ in self._planes())
        count = self.shape[-2] // (BAND if self.layout.is_banded else 1)
        return self.data[start:].view(torch.float32).view(*self.shape[:-2], count)

    def fill(self, planes_of: PlanesOf, source: torch.Tensor, first_row: int = 0) -> None:
        """Store some rows, or some whole experts, from any device. A stack's rows run on."""
        if not source.numel():
            return
        (rows, _), kind = source.shape[-2:], kind_of(self.type_name)
        if kind.codebook_entries and not first_row:
            self.data[: kind.codebook_bytes] = codebooks.codebook(self.type_name)
        # In pieces, so that the temporaries stay small beside a tensor of gigabytes.
        most_rows = max(_VALUES_AT_ONCE // self.shape[-1] // BAND, 1) * BAND
        stack = source if source.ndim == 3 else source[None]
        for experts in stack.split(max(most_rows // rows, 1)):
            for piece in experts.split(most_rows, 1):
                flat = piece.to(self.data.device).flatten(0, 1)
                self._store(planes_of(flat), first_row, len(flat))
                first_row += len(flat)

    def _store(self, fields: Sequence[torch.Tensor | None], first: int, rows: int) -> None:
        for field, (plane, together) in zip(fields, self._planes(), strict=True):
            if field is None:
                continue
            if self.layout.is_banded:
                field = field.reshape(rows // BAND, BAND, -1, together).transpose(1, 2)
            plane[first : first + rows].view(field.shape).copy_(field)

    def _planes(self) -> Iterator[tuple[torch.Tensor, int]]:
        """Yield each plane as `[rows, bytes]`, and the bytes of a row that a band keeps together.

        A stack's rows run on.
        """
        kind, (*rows, columns) = kind_of(self.type_name), self.shape
        sizes = [(width * columns // GROUP, width * STEP // GROUP) for width in kind.group_planes]
        sizes += [(width * columns // SUPERBLOCK, width) for width in kind.superblock_planes]
        start, count = kind.codebook_bytes, math.prod(rows)
        for row_bytes, together in sizes:
            yield self.data[start : start + count * row_bytes].view(count, row_bytes), together
            start += count * row_bytes


def scale_dtype(type_name: str) -> torch.dtype:
    return _SCALE_DTYPES.get(type_name, torch.float16)


def aligned(x: torch.Tensor) -> torch.Tensor:
    """Return activations, or a copy if their rows could not be read 16 bytes at a time."""
    if x.data_ptr() % 16 or x.stride(0) % 8:
        return torch.empty(x.shape, dtype=x.dtype, device=x.device).copy_(x)
    return x


def expect_weight(name: str, weight: object, *shape: int | str) -> None:
    """Raise ValueError unless this is a `Weight` of this shape, in which a name is any size."""
    if not isinstance(weight, Weight):
        raise ValueError(f"{name} must come from gguf_weight, not be a {type(weight).__name__}")
    expect_shape(name, weight.shape, shape)
