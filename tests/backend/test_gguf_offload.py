"""The host memory that offloading takes."""

import random

import pytest
from vllm.model_executor.offloader.uva import UVAOffloader

from glm5_sm120_patch.backend.quantised import host_experts, offload
from glm5_sm120_patch.core.errors import Refusal


@pytest.mark.parametrize("chosen", [set(), {"down_blocks"}])
@pytest.mark.parametrize("has_uva", [True, False])
def test_torch_pins_the_weights_only_where_vllm_would_not(monkeypatch, has_uva, chosen):
    offloader = UVAOffloader(1 << 30, chosen)
    offloader.pin_memory, offloader.uva_offloading = True, has_uva
    monkeypatch.setattr(offload, "get_offloader", lambda: offloader)
    with offload.experts_first():
        assert offloader.pin_memory is not has_uva
    assert offloader.pin_memory


def layer_of(experts, expert_bytes):
    return type(
        "Layer", (), {"count": experts, "bytes_of": lambda _, count: count * expert_bytes}
    )()


@pytest.mark.parametrize("seed", range(20))
def test_layers_share_the_budget_evenly_and_never_pass_it(seed):
    chance = random.Random(seed)
    layers = [layer_of(16, chance.choice([10, 15, 40])) for _ in range(chance.randint(1, 9))]
    movable = sum(layer.bytes_of(15) for layer in layers)
    budget = chance.randrange(movable * 5 // 4)
    counts = host_experts.absent_counts(layers, budget)
    sizes = [layer.bytes_of(count) for layer, count in zip(layers, counts, strict=True)]
    assert min(budget, movable) - 40 < sum(sizes) <= budget
    assert max(counts) <= 15
    assert all(max(sizes) - size < 80 for size, n in zip(sizes, counts, strict=True) if n < 15)


def test_memory_that_the_driver_will_not_pin_is_refused_with_its_size(monkeypatch):
    def fail(_):
        raise RuntimeError("cudaHostAlloc failed: out of memory")

    monkeypatch.setattr(host_experts.torch_utils, "get_accelerator_view_from_cpu_tensor", fail)
    with pytest.raises(Refusal, match=r"pin another 0\.25 GiB for --cpu-offload-gb .*ulimit -l"):
        host_experts._pinned(1 << 28)
