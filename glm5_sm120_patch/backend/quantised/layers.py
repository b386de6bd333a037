"""A linear layer and routed experts that keep their weights quantised, as vLLM's methods."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from glm5_sm120_patch.backend.attention.metadata import most_tokens
from glm5_sm120_patch.backend.quantised import operators
from glm5_sm120_patch.backend.quantised.slices import QuantisedTensor, Slice, Store
from glm5_sm120_patch.core.errors import Refusal
from glm5_sm120_patch.core.ggml_types import BAND
from glm5_sm120_patch.kernels.offload.cache import ExpertCache
from glm5_sm120_patch.kernels.offload.staging import Staging
from glm5_sm120_patch.kernels.quantised import experts, linear
from glm5_sm120_patch.kernels.quantised.weight import Weight

EXPERT_PARAMETERS = ("gate_blocks", "up_blocks", "down_blocks")
MODELS: weakref.WeakKeyDictionary[torch.nn.Module, Any] = weakref.WeakKeyDictionary()
"""This engine's models that have such layers, with their configs."""


class PackedLinear(LinearMethodBase):
    requires_device_loading = False  # nothing is done after loading

    def __init__(self, tensors: list[QuantisedTensor]) -> None:
        self._tensors = tensors

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        *args: Any,
        **kwargs: Any,
    ) -> None:
        slices = [
            tensor.slice_for(rows, input_size_per_partition, layer.tp_rank, layer.tp_size)
            for tensor, rows in zip(self._tensors, output_partition_sizes, strict=True)
        ]
        self.stores = [Store(layer, f"blocks_{n}", run) for n, run in enumerate(_runs(slices))]

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        rows = x.reshape(-1, x.shape[-1])
        parts = [operators.linear(rows, store.weight(layer)) for store in self.stores]
        out = torch.cat(parts, -1) if len(parts) > 1 else parts[0]
        out = out.view(*x.shape[:-1], out.shape[-1])
        return out if bias is None else out + bias


def _runs(slices: list[Slice]) -> Iterator[list[Slice]]:
    """Group a fused layer's parts for launches, each of which takes one type.

    A part that fills no whole bands stands alone, or it would share a band's global scale.
    """
    for _, run in itertools.groupby(slices, lambda s: (s.tensor.type_name, s.rows % BAND and s)):
        yield list(run)


class PackedExperts(FusedMoEMethodBase):
    requires_device_loading = False

    def __init__(self, moe: Any, tensors: list[QuantisedTensor]) -> None:
        """`tensors` are the stacks of gate, up and down."""
        super().__init__(moe)
        self._tensors = tensors
        self.offloaded: tuple[Staging, ExpertCache] | None = None
        """Set if some experts lie in host memory, whose three stores then follow the card's."""

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        total, places = self._tensors[0].shape[0], layer.expert_map
        # Each expert's place on this rank, or -1 if another rank has it.
        listed = list(range(total)) if places is None else places.tolist()
        held = sorted((n for n, place in enumerate(listed) if place >= 0), key=listed.__getitem__)
        if len(listed) != total or len(held) != num_experts or not held:
            raise Refusal(
                f"vLLM wants {num_experts} of {len(listed)} experts on this rank, and "
                f"{self._tensors[0].name} has {total}. Use plain tensor parallelism."
            )
        # Padding is routed to expert -1, which finds the last entry.
        table = None if places is None else torch.tensor([*listed, -1], dtype=torch.int32)
        layer.register_buffer("place_of_expert", table, persistent=False)
        inward = intermediate_size_per_partition, hidden_size
        sizes, split = (inward, inward, inward[::-1]), (self.moe.tp_rank, self.moe.tp_size)
        self.stores = [
            Store(layer, name, [tensor.slice_for(*size, *split)], held)
            for name, tensor, size in zip(EXPERT_PARAMETERS, self._tensors, sizes, strict=True)
        ]

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def apply(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: Any,  # vLLM runs them itself
        shared_experts_input: Any,
    ) -> torch.Tensor:
        table = layer.place_of_expert
        ids = topk_ids.to(torch.int32) if table is None else table[topk_ids]
        with self.serving(ids) as places:
            shares = topk_weights.float()
            return operators.experts(x, self.weights(layer), shares, places, layer.swiglu_limit)

    def serving(self, ids: torch.Tensor) -> contextlib.AbstractContextManager[torch.Tensor]:
        """Yield where these experts are in `weights`."""
        if not self.offloaded:
            return contextlib.nullcontext(ids)
        staging, cache = self.offloaded
        return staging.serving(cache, ids)

    def weights(self, layer: Any) -> list[Weight]:
        if self.offloaded:
            return self.offloaded[1].weights
        return [store.weight(layer) for store in self.stores]


def stores_of(model: torch.nn.Module) -> dict[str, tuple[Any, Store]]:
    """Return each parameter that stays quantised, with its layer, by name."""
    return {
        f"{name}.{store.name}": (layer, store)
        for name, layer in model.named_modules()
        if isinstance(vars(layer).get("quant_method"), PackedLinear | PackedExperts)
        for store in layer.quant_method.stores
    }


class Product(NamedTuple):
    """One call of our kernels."""

    weights: list[Weight]
    """One matrix, or gate, up and down."""
    limit: float | None = None


def products_of(model: torch.nn.Module) -> Iterator[Product]:
    for layer, store in stores_of(model).values():
        if store.name == EXPERT_PARAMETERS[0]:
            yield Product(layer.quant_method.weights(layer), layer.swiglu_limit)
        elif len(store.weight(layer).shape) == 2 and not store.weight(layer).is_plain:
            yield Product([store.weight(layer)])


def warm_up(vllm_config: Any, device: torch.device) -> None:
    """Launch each variant of the products that MODELS can need."""
    products = itertools.chain(*map(products_of, MODELS))
    distinct = {
        (p.limit, *((w.type_name, w.shape, w.staged is None) for w in p.weights)): p
        for p in products
    }
    model, tokens = vllm_config.model_config, most_tokens(vllm_config)
    for weights, limit in distinct.values():
        # Without UVA, an offloaded weight is on the card only while its layer runs.
        match [dataclasses.replace(weight, data=weight.data.to(device)) for weight in weights]:
            case [weight]:
                linear.warm_up(weight, model.dtype, tokens)
            case [gate, up, down]:
                top_k = model.hf_text_config.num_experts_per_tok
                experts.warm_up(gate, up, down, model.dtype, top_k, tokens, limit)
    for _, cache in offloaded_layers():
        cache.fetch(torch.full((1, 1), -1, dtype=torch.int32, device=device))


def offloaded_layers() -> list[tuple[Staging, ExpertCache]]:
    methods = (vars(layer).get("quant_method") for model in MODELS for layer in model.modules())
    return [m.offloaded for m in methods if isinstance(m, PackedExperts) and m.offloaded]


class PackedConfig(QuantizationConfig):
    """Gives our methods to the layers in `packed`. It is in none of vLLM's registries."""

    def __init__(self, name: str, packed: dict[str, list[QuantisedTensor]]) -> None:
        super().__init__()
        self._name, self.packed = name, packed

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        tensors = self.packed.get(prefix.replace(".mtp_block.", "."))
        if isinstance(layer, LinearBase):
            return PackedLinear(tensors) if tensors else UnquantizedLinearMethod()
        return PackedExperts(layer.moe_config, tensors) if tensors else None

    def get_name(self) -> str:
        return self._name

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> PackedConfig:
        raise NotImplementedError("a loader makes this config, from its checkpoint's types")
