"""Divides each layer's experts between the card and pinned host memory."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from vllm.utils import torch_utils

from glm5_sm120_patch.backend.quantised.slices import Slice, Store, empty_bytes
from glm5_sm120_patch.core.errors import Refusal
from glm5_sm120_patch.core.ggml_types import packed_bytes
from glm5_sm120_patch.core.log import logger
from glm5_sm120_patch.core.workload import STAGING_BUFFERS
from glm5_sm120_patch.kernels.offload.staging import Staging

_GIB = 1 << 30


class MovingStore(Store):
    """Holds whichever of a rank's experts are now in some places, so a reload finds each one."""

    def __init__(
        self,
        layer: Any,
        name: str,
        slices: list[Slice],
        experts: Sequence[int],
        places: slice,
        empty: Callable[[int], torch.Tensor],
    ) -> None:
        super().__init__(layer, name, slices, experts[places], empty)
        self._layer, self._places = layer, range(len(experts))[places]
        self._ids = {expert: own for own, expert in enumerate(experts)}

    @property
    def experts(self) -> list[int]:
        by_place = sorted(zip(self._layer.expert_places.tolist(), self._ids, strict=True))
        return [expert for place, expert in by_place if place in self._places]

    def slot_of(self, expert: int) -> int | None:
        if expert not in self._ids:
            return None
        place = int(self._layer.expert_places[self._ids[expert]])
        return place - self._places.start if place in self._places else None


class ReleasedLayer:
    """Routed experts that give up their memory until every layer's size is known."""

    def __init__(self, layer: Any) -> None:
        self._layer, self._stores = layer, layer.quant_method.stores
        self.count = len(self._stores[0].experts)
        weights = [store.weight(layer) for store in self._stores]
        self._kinds = [(each.type_name, each.shape[1:]) for each in weights]
        self.device = weights[0].data.device
        for store in self._stores:
            delattr(layer, store.name)

    def bytes_of(self, experts: int) -> int:
        sizes = (packed_bytes(name, (experts, *shape)) for name, shape in self._kinds)
        return sum(sizes) if experts else 0

    def allocate(self, absent: int, staging: Staging) -> None:
        layer, method, experts = self._layer, self._layer.quant_method, self._stores[0].experts
        if not absent:
            method.stores = [Store(layer, s.name, s.slices, experts) for s in self._stores]
            return
        sides = ("", slice(-absent), empty_bytes), ("host_", slice(-absent, None), _pinned)
        method.stores = [
            MovingStore(layer, prefix + store.name, store.slices, experts, places, empty)
            for prefix, places, empty in sides
            for store in self._stores
        ]
        for store in method.stores[3:]:
            getattr(layer, store.name)._vllm_is_uva_offloaded = True
        weights = [store.weight(layer) for store in method.stores]
        method.offloaded = staging, (cache := staging.add_layer(weights[:3], weights[3:]))
        for name in ("places", "scores", "runs"):  # vLLM keeps buffers through a deep sleep
            layer.register_buffer(f"expert_{name}", getattr(cache, name), persistent=False)


def absent_counts(layers: Sequence[ReleasedLayer], budget: int) -> list[int]:
    """Give each layer about as many of the bytes, since the same buffers stage any layer's.

    A layer keeps at least one expert on the card.
    """
    counts = dict.fromkeys(layers, 0)
    for number, layer in enumerate(sorted(layers, key=lambda each: each.bytes_of(each.count))):
        share = budget // (len(layers) - number)
        counts[layer] = sum(layer.bytes_of(count) <= share for count in range(1, layer.count))
        budget -= layer.bytes_of(counts[layer])
    return list(counts.values())


def divide(layers: Sequence[ReleasedLayer], budget: int) -> tuple[int, bool]:
    """Allocate the layers. Returns the bytes of host memory, and whether no more could go there."""
    counts = absent_counts(layers, budget)
    sizes = [layer.bytes_of(count) for layer, count in zip(layers, counts, strict=True)]
    staging, total = Staging(max(sizes), layers[0].device), sum(each.count for each in layers)
    for layer, count in zip(layers, counts, strict=True):
        layer.allocate(count, staging)
    logger.info(
        "glm5_sm120_patch: the card holds the busiest %.0f%% of the experts. The others take "
        "%.2f GiB of host memory, and reach it through %d buffers of %.2f GiB.",
        *(100 - 100 * sum(counts) / total, sum(sizes) / _GIB, STAGING_BUFFERS, max(sizes) / _GIB),
    )
    return sum(sizes), sum(counts) == total - len(layers)


def _pinned(size: int) -> torch.Tensor:
    """Pin exactly so many bytes, as the card sees them. torch would round up to a power of two."""
    try:
        data = torch.empty(size, dtype=torch.uint8, device="cpu")
        return torch_utils.get_accelerator_view_from_cpu_tensor(data)
    except RuntimeError as error:
        raise Refusal(
            f"the driver would not pin another {size / _GIB:.2f} GiB for --cpu-offload-gb "
            f"({error}). Lower that, or raise the limit on locked memory (`ulimit -l`)."
        ) from None
