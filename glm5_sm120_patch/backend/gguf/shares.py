"""One rank's share of quantised tensors, and the parameters that hold it."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import torch

from glm5_sm120_patch.backend.gguf import values
from glm5_sm120_patch.checkpoint.gguf import packing
from glm5_sm120_patch.checkpoint.gguf.header import Tensor
from glm5_sm120_patch.core.errors import Refusal

# The compiled Q2_K and Q3_K kernels load two blocks at a time, even from a last row of one.
_SPARE_BYTES = 256


class Share(NamedTuple):
    tensor: Tensor
    first_row: int
    rows: int
    first_byte: int
    row_bytes: int


class Store(NamedTuple):
    """A parameter: shares of one type, one below the other."""

    name: str
    kind: int
    shares: list[Share]


def of(tensor: Tensor, rows: int, columns: int, rank: int, ranks: int) -> Share:
    """The part that a layer of this size holds: all of it, some rows, or some columns."""
    whole = tensor.shape[-2:]
    splits = [(rows, columns), (rows * ranks, columns), (rows, columns * ranks)]
    if whole not in splits or columns % packing.COLUMN_STEP:
        raise Refusal(
            f"vLLM wants {rows} x {columns} of {tensor.name} on each of {ranks} ranks, and its "
            f"{whole[0]} x {whole[1]} cannot be split so. Use plain tensor parallelism."
        )
    row_bytes = tensor.bytes_of(columns)
    first_row = 0 if rows == whole[0] else rank * rows
    first_byte = 0 if columns == whole[1] else rank * row_bytes
    return Share(tensor, first_row, rows, first_byte, row_bytes)


def allocate(layer: torch.nn.Module, name: str, shares: list[Share]) -> list[Store]:
    """A fused layer's parts can differ in type, and a kernel takes one type."""
    stores: list[Store] = []
    for kind, run in itertools.groupby(shares, lambda share: share.tensor.kind):
        store = Store(f"{name}_{len(stores)}", int(kind), list(run))
        first, rows = store.shares[0], sum(share.rows for share in store.shares)
        shape = torch.Size((*first.tensor.shape[:-2], rows, first.row_bytes))
        data = torch.empty(shape.numel() + _SPARE_BYTES, dtype=torch.uint8)[:-_SPARE_BYTES]
        data = data.view(shape)
        layer.register_parameter(store.name, torch.nn.Parameter(data, requires_grad=False))
        stores.append(store)
    return stores


def fill(layer: torch.nn.Module, store: Store) -> None:
    parts = getattr(layer, store.name).data.split([share.rows for share in store.shares], -2)
    for part, share in zip(parts, store.shares, strict=True):
        source = values.blocks(share.tensor).narrow(-2, share.first_row, share.rows)
        source = source.narrow(-1, share.first_byte, share.row_bytes)
        # An expert at a time: a strided copy to the GPU is staged whole, on both sides.
        pairs = zip(part, source, strict=True) if part.dim() == 3 else [(part, source)]
        for into, matrix in pairs:
            into.copy_(matrix)
