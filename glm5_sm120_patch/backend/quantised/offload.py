"""Spends --cpu-offload-gb on routed experts first.

A token reads a few of a layer's experts and all of its other weights, so those cost the most to
fetch over PCIe. vLLM by itself would offload the first layers whole.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from vllm.model_executor.offloader import get_offloader
from vllm.model_executor.offloader.uva import UVAOffloader

from glm5_sm120_patch.backend.quantised import host_experts
from glm5_sm120_patch.backend.quantised.layers import EXPERT_PARAMETERS, PackedExperts
from glm5_sm120_patch.shim.patch import shadowed

# Parts of parameters' names. Experts on vLLM's kernels are in its own two parameters.
_FIRST = {*EXPERT_PARAMETERS, "w13_weight", "w2_weight"}
_THEN = {"self_attn", "gate_up_proj", "down_proj"}


@contextlib.contextmanager
def experts_first() -> Iterator[None]:
    """Take over the offloading of a model that is built inside, unless the user chose an order."""
    offloader = get_offloader()
    if not isinstance(offloader, UVAOffloader):
        yield
        return
    wrap_modules = offloader.wrap_modules

    def in_order(layers: Any, *args: Any, **kwargs: Any) -> Any:
        released: list[host_experts.ReleasedLayer] = []
        # `layers` builds each when it is asked, so its experts leave before the next one's come.
        layers = _releasing(layers, released) if offloader.uva_offloading else layers
        with shadowed(offloader, "cpu_offload_params", _FIRST):
            layers = wrap_modules(layers, *args, **kwargs)
        if released:
            left = max(offloader.cpu_offload_max_bytes - offloader.cpu_offload_bytes, 0)
            taken, is_all = host_experts.divide(released, left)
            offloader.cpu_offload_bytes += taken
            if not is_all:
                return layers
        with shadowed(offloader, "cpu_offload_params", _THEN):
            return wrap_modules(layers, *args, **kwargs)

    wrap = wrap_modules if offloader.cpu_offload_params else in_order
    # torch rounds what it pins up to a power of two. vLLM's UVA view pins the exact size itself.
    is_torch_pinning = offloader.pin_memory and not offloader.uva_offloading
    with (
        shadowed(offloader, "wrap_modules", wrap),
        shadowed(offloader, "pin_memory", is_torch_pinning),
    ):
        yield


def _releasing(layers: Iterable[Any], released: list[host_experts.ReleasedLayer]) -> Iterator[Any]:
    for layer in layers:
        for module in layer.modules():
            if isinstance(vars(module).get("quant_method"), PackedExperts):
                released.append(host_experts.ReleasedLayer(module))
        yield layer
