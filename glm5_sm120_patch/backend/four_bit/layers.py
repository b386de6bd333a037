"""Our quantised layers, filled by vLLM's own loader.

It looks each tensor's parameter up by name, and calls that parameter's `weight_loader`. Ours hold
one byte, and their loaders write this rank's slice straight into the kernels' planes.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase

from glm5_sm120_patch.backend.four_bit.formats import DIVISOR, SCALES, Format, format_of
from glm5_sm120_patch.backend.quantised.layers import PackedExperts, PackedLinear
from glm5_sm120_patch.backend.quantised.slices import QuantisedTensor, Store
from glm5_sm120_patch.core import settings
from glm5_sm120_patch.core.errors import Refusal
from glm5_sm120_patch.kernels import four_bit

_EXPERT_PARTS = ("w1", "w3", "w2")  # vLLM's names for gate, up and down
_SCALE_DTYPES = {
    "NVFP4": (torch.float8_e4m3fn,),
    "MXFP4": (torch.uint8, torch.float8_e8m0fnu),
    "INT4": (torch.bfloat16, torch.float16, torch.float32),
}


def method_for(config: Any, layer: Any, prefix: str) -> Any:
    """Return our method for a layer, or None to leave it to vLLM."""
    holds_experts = isinstance(layer, RoutedExperts)
    is_product = holds_experts or isinstance(layer, LinearBase)
    if not (form := is_product and format_of(config, layer, prefix, holds_experts)):
        return None
    return FourBitExperts(layer, form, prefix) if holds_experts else FourBitLinear(form, prefix)


class FourBitLinear(PackedLinear):
    has_codes_apart = True

    def __init__(self, form: Format, prefix: str) -> None:
        super().__init__([])
        self._form, self._prefix = form, prefix

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        type_name = self._form.type_name(input_size_per_partition)
        is_fused = len(output_partition_sizes) > 1
        for part, rows in enumerate(layer.output_sizes if is_fused else [output_size]):
            rows //= layer.tp_size if part in getattr(layer, "replicated_shard_ids", ()) else 1
            self._tensors.append(QuantisedTensor(self._prefix, type_name, (rows, input_size)))
        super().create_weights(layer, input_size_per_partition, output_partition_sizes)
        _register(layer, self._form, "", functools.partial(self._load, layer))

    def _load(
        self, layer: Any, leaf: str, param: Any, tensor: torch.Tensor, part: int | None = None
    ) -> None:
        places = [(store, n) for store in self.stores for n in range(len(store.slices))]
        if part is None and len(places) > 1:
            raise Refusal(
                f"the checkpoint holds {self._prefix}'s parts as one tensor, which our kernels "
                f"do not read. Use one that holds them apart, or set {settings.FOUR_BIT}=vllm."
            )
        _store(layer, *places[part or 0], 0, self._form, leaf, tensor)


class FourBitExperts(PackedExperts):
    has_codes_apart = True

    def __init__(self, layer: Any, form: Format, prefix: str) -> None:
        moe = layer.moe_config
        count, hidden, own = moe.num_experts, moe.hidden_dim, moe.intermediate_size_per_partition
        inward = form.type_name(hidden), (count, own * moe.tp_size, hidden)
        outward = form.type_name(own), (count, hidden, own * moe.tp_size)
        parts = {"gate": inward, "up": inward, "down": outward}
        super().__init__(moe, [QuantisedTensor(f"{prefix}.{n}_proj", *parts[n]) for n in parts])
        self._form = form

    def create_weights(self, layer: Any, *args: Any, **kwargs: Any) -> None:
        super().create_weights(layer, *args, **kwargs)
        for fused in ("w13_", "w2_"):
            _register(layer, self._form, fused, functools.partial(self._load, layer))

    def _load(
        self,
        layer: Any,
        leaf: str,
        param: Any,
        loaded_weight: torch.Tensor,
        weight_name: str,
        shard_id: str,
        expert_id: int,
        return_success: bool = False,
    ) -> bool:
        for store in self.stores[_EXPERT_PARTS.index(shard_id) :: len(_EXPERT_PARTS)]:
            if (slot := store.slot_of(expert_id)) is not None:
                _store(layer, store, 0, slot, self._form, leaf, loaded_weight)
                return True
        return False


def _register(layer: Any, form: Format, fused: str, load: Callable[..., object]) -> None:
    for leaf in filter(None, (form.codes, SCALES, form.global_scale, *form.unread)):
        parameter = torch.nn.Parameter(torch.ones(1, dtype=torch.uint8), requires_grad=False)
        vars(parameter)["weight_loader"] = functools.partial(load, leaf)
        layer.register_parameter(fused + leaf, parameter)


def _store(
    layer: Any, store: Store, part: int, place: int, form: Format, leaf: str, tensor: torch.Tensor
) -> None:
    """Store this rank's slice of a tensor, in one part of a layer or one place of a stack."""
    whole, first_row, rows, first_column, columns = store.slices[part]
    (all_rows, all_columns), weight = whole.shape[-2:], store.weight(layer)
    name, at = f"{whole.name}.{leaf}", place * rows + store.first_row(part)
    if leaf == form.global_scale:
        _expect(name, tensor.flatten(), (1,), _SCALE_DTYPES["INT4"])
        scale = tensor.float().reciprocal() if leaf == DIVISOR else tensor
        torch.atleast_2d(store.global_scales(layer, part))[place].copy_(scale.flatten())
    elif leaf == form.codes:
        shape = all_rows, all_columns // (2 * form.codes_dtype.itemsize)
        _expect(name, tensor, shape, (form.codes_dtype,))
        codes = tensor.narrow(0, first_row, rows).view(torch.uint8)
        four_bit.fill_codes(weight, codes.narrow(1, first_column // 2, columns // 2), at)
    elif leaf == SCALES:
        group, run = form.group or all_columns, four_bit.VALUES_PER_SCALE[weight.type_name]
        _expect(name, tensor, (all_rows, all_columns // group), _SCALE_DTYPES[form.name])
        scales = tensor.narrow(0, first_row, rows)
        scales = scales if group == run else scales.repeat_interleave(group // run, 1)
        four_bit.fill_scales(weight, scales.narrow(1, first_column // run, columns // run), at)


def _expect(
    name: str, tensor: torch.Tensor, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...]
) -> None:
    if tensor.shape != shape or tensor.dtype not in dtypes:
        raise Refusal(
            f"{name} is {tensor.dtype} {tuple(tensor.shape)} in the checkpoint, and its config "
            f"calls for {dtypes[0]} {shape}. Use the checkpoint's own config."
        )
