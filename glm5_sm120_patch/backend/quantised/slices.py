"""One rank's slices of quantised tensors, and the parameters that hold them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from glm5_sm120_patch.core.errors import Refusal
from glm5_sm120_patch.core.ggml_types import PLAIN, kind_of, packed_bytes
from glm5_sm120_patch.kernels.quantised.weight import PLAIN_NAMES, Weight


class QuantisedTensor(NamedTuple):
    """A checkpoint's quantised matrix, or its stack of experts."""

    name: str
    type_name: str
    shape: tuple[int, ...]

    def slice_for(self, rows: int, columns: int, rank: int, ranks: int) -> Slice:
        """Return what a layer of this size holds: all of it, some rows, or some columns."""
        whole = self.shape[-2:]
        splits = [(rows, columns), (rows * ranks, columns), (rows, columns * ranks)]
        if whole not in splits or columns % kind_of(self.type_name).block_values:
            raise Refusal(
                f"vLLM wants {rows} x {columns} of {self.name} on each of {ranks} ranks, and its "
                f"{whole[0]} x {whole[1]} cannot be split so. Use plain tensor parallelism."
            )
        first_row = 0 if rows == whole[0] else rank * rows
        first_column = 0 if columns == whole[1] else rank * columns
        return Slice(self, first_row, rows, first_column, columns)


class Slice(NamedTuple):
    tensor: QuantisedTensor
    first_row: int
    rows: int
    first_column: int
    columns: int


def empty_bytes(count: int) -> torch.Tensor:
    return torch.empty(count, dtype=torch.uint8)


class Store:
    """A parameter that holds slices of one type, one below the other. A loader fills it."""

    def __init__(
        self,
        layer: torch.nn.Module,
        name: str,
        slices: list[Slice],
        experts: Sequence[int] = (),
        empty: Callable[[int], torch.Tensor] = empty_bytes,
    ) -> None:
        """`experts` are the checkpoint's numbers for a stack's. A single matrix has none."""
        self.name, self.slices = name, slices
        self._slots = {expert: slot for slot, expert in enumerate(experts)}
        stack = (len(experts),) if experts else ()
        self._type_name = slices[0].tensor.type_name
        if kind_of(self._type_name) is PLAIN:  # as vLLM builds a model, its dtype is the default
            self._type_name = PLAIN_NAMES[torch.get_default_dtype()]
        self._shape = (*stack, sum(each.rows for each in slices), slices[0].columns)
        data = empty(packed_bytes(self._type_name, self._shape))
        layer.register_parameter(name, torch.nn.Parameter(data, requires_grad=False))
        vars(layer)["_skip_layerwise_reload"] = True  # or vLLM warns that it loaded nothing here

    @property
    def experts(self) -> list[int]:
        return list(self._slots)

    def slot_of(self, expert: int) -> int | None:
        return self._slots.get(expert)

    def first_row(self, part: int) -> int:
        return sum(each.rows for each in self.slices[:part])

    def global_scales(self, layer: torch.nn.Module, part: int) -> torch.Tensor:
        """View where one slice's global scale goes, which in a stack has a row for each expert."""
        held, rows = self.weight(layer).global_scales(), self._shape[-2]
        return held.split([each.rows * held.shape[-1] // rows for each in self.slices], -1)[part]

    def weight(self, layer: torch.nn.Module) -> Weight:
        """Return the parameter as a `Weight`. Offloading replaces it, so it is looked up anew."""
        return Weight(getattr(layer, self.name), self._type_name, self._shape)
