"""What a layer's call takes beside its result, and what that result depends on."""

import weakref
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from glm5_sm120_patch.core import vllm_traits
from glm5_sm120_patch.patches.engine import scratch_memory
from glm5_sm120_patch.verify.samples import Sampler


class Allocations(TorchDispatchMode):
    """The storages that operators create, as opposed to view."""

    def __init__(self):
        super().__init__()
        self.created = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if "empty" in operator.__name__ or "sort" in operator.__name__:
            tensors = result if isinstance(result, tuple) else [result]
            self.created += [(weakref.ref(t), t.untyped_storage().nbytes()) for t in tensors]
        return result

    def bytes(self, only_live=False):
        return sum(size for tensor, size in self.created if not only_live or tensor() is not None)


def one_request(sampler, tokens):
    table = torch.arange(4, dtype=torch.int32, device=sampler.device)[None]
    return SimpleNamespace(block_table=table, request_of_token=table.new_zeros(tokens))


def held_during_the_profile(config, device):
    class Runner:
        def profile_run(self):
            return allocations.bytes(only_live=True)

    worker = SimpleNamespace(vllm_config=config, model_runner=Runner(), device=device)
    with Allocations() as allocations:
        held = scratch_memory._profile_with_scratch(
            lambda: worker.model_runner.profile_run(), worker, (), {}
        )
    assert allocations.bytes(only_live=True) == 0
    assert vars(worker.model_runner) == {}
    return held


@pytest.mark.parametrize(("ranks", "invariant"), [(1, "0"), (1, "1"), (2, "0")])
def test_the_profile_holds_what_any_batch_takes(make_layer, device, monkeypatch, ranks, invariant):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", invariant)
    impl, config = make_layer(tokens=5, picks=1024, ranks=ranks)
    impl.picks.fill_(-1)
    sampler, taken = Sampler(device), []
    cache = sampler.cache(4, torch.uint8)
    for tokens in range(1, 6):
        q, batch = sampler.query(tokens, 8 * ranks), one_request(sampler, tokens)
        with Allocations() as allocations:
            impl.forward_mqa(q, cache, batch, None)
        taken.append(allocations.bytes())
    assert max(taken) <= held_during_the_profile(config, device) <= 3 * max(taken)


def test_the_profile_holds_what_rounding_adds_to_a_raised_logits_budget(
    make_layer, device, monkeypatch
):
    _, config = make_layer()
    monkeypatch.setenv("VLLM_SPARSE_INDEXER_MAX_LOGITS_MB", "8")
    exact = held_during_the_profile(config, device)
    monkeypatch.setenv("VLLM_SPARSE_INDEXER_MAX_LOGITS_MB", "9")
    assert held_during_the_profile(config, device) == exact + (7 << 20)


@pytest.mark.parametrize(
    ("architecture", "width"), [("GlmMoeDsaForCausalLM", 4096), ("Glm5NextForCausalLM", 1024)]
)
def test_the_profile_holds_decode_logits_where_vllm_does_not(
    make_layer, device, monkeypatch, architecture, width
):
    _, config = make_layer()
    config.model_config = SimpleNamespace(
        architecture=architecture, max_model_len=4096, hf_text_config=SimpleNamespace(index_kpool=4)
    )
    monkeypatch.setenv("VLLM_SPARSE_INDEXER_MAX_LOGITS_MB", "0")
    counted = held_during_the_profile(config, device)
    monkeypatch.setattr(vllm_traits, "COUNTS_DECODE_LOGITS", lambda: False)
    assert held_during_the_profile(config, device) - counted == 4 * width * 4


def test_a_stock_engine_holds_nothing(make_layer, device):
    _, config = make_layer()
    config.additional_config = {}
    assert held_during_the_profile(config, device) == 0


@pytest.mark.parametrize("invariant", [True, False])
def test_only_batch_invariance_hides_the_order_of_the_picks(
    make_layer, device, monkeypatch, invariant
):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", str(int(invariant)))
    (impl, _), sampler = make_layer(tokens=2, picks=200), Sampler(device)
    impl.picks[0] = sampler.integers(256, 200)
    impl.picks[1] = impl.picks[0].flip(0)
    q = sampler.query(1, 8).repeat(2, 1, 1)
    out, _ = impl.forward_mqa(q, sampler.cache(4, torch.uint8), one_request(sampler, 2), None)
    assert torch.equal(out[0], out[1]) == invariant
