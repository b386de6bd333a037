"""Experts that move between the card and host memory."""

import random

import pytest
import torch
from harness.memcheck import checked_addresses

from glm5_sm120_patch import kernels
from glm5_sm120_patch.core.ggml_types import TYPES, packed_bytes
from glm5_sm120_patch.kernels.offload import moves, staging
from glm5_sm120_patch.kernels.quantised.weight import Weight
from glm5_sm120_patch.verify import quantised
from glm5_sm120_patch.verify.offload_case import part_of, split

SIDE = 256
LARGE = staging.MOST_FETCHING_TOKENS + 1
NO_EXPERTS = (-1, -(2**31), 2**31 - 1, 0x7FC00000)  # padding, and what a NaN's bits would be


def layer_of(sampler, names, experts):
    form = quantised.FourBit if names[0].startswith("INT") else quantised.Quantised
    return quantised.experts(sampler, names, experts, SIDE, SIDE, form)


def ids_of(rows, device):
    return torch.tensor(rows, dtype=torch.int32, device=device)


def runs_of(weight, slot):
    return [weight.data[at + slot * size :][:size].cpu() for at, size in weight.expert_runs()]


def assert_nothing_is_lost(cache, layer):
    places, held = cache.places.cpu(), cache.held[0].shape[0]
    assert sorted(places.tolist()) == list(range(len(places)))
    order = places.argsort().to(layer[0].choices.device)
    for stack, near, far in zip(layer, cache.held, cache.absent, strict=True):
        assert torch.equal(near.data, part_of(stack, order[:held]).data)
        assert torch.equal(far.data.cpu(), part_of(stack, order[held:]).data.cpu())


def assert_is_readable(cache, layer, expert, place):
    held = cache.held[0].shape[0]
    for stack, both, near, far in zip(layer, cache.weights, cache.held, cache.absent, strict=True):
        staged = Weight(both.staged, far.type_name, far.shape)
        found = runs_of(near, place) if place < held else runs_of(staged, place - held)
        assert all(map(torch.equal, found, runs_of(stack.weight, expert)))


@pytest.mark.parametrize("seed", range(4))
def test_no_traffic_loses_or_mixes_up_an_expert(sampler, seed):
    chance, device = random.Random(seed), sampler.device
    experts = chance.randint(3, 9)
    layers = [layer_of(sampler, chance.choices(list(TYPES), k=3), experts) for _ in range(3)]
    buffer, caches = split(layers, held := chance.randint(1, experts - 1))
    routes = hits = 0
    for _ in range(8):
        popular = chance.sample(range(experts), chance.randint(1, experts))
        choices = [*popular * 4, experts, *NO_EXPERTS]
        rows = [chance.choices(choices, k=2) for _ in range(chance.choice([1, 1, 2, 70, LARGE]))]
        # A step may be given up after any layer.
        for cache, layer in list(zip(caches, layers, strict=True))[: chance.choice([1, 2, 3, 3])]:
            before, ids = cache.places.tolist(), [each for row in rows for each in row]
            with checked_addresses(), buffer.serving(cache, ids_of(rows, device)) as places:
                found = set(zip(ids, places.flatten().tolist(), strict=True))
                for expert, place in found:
                    assert place == (cache.places[expert] if expert in popular else -1)
                    if place >= 0:
                        assert_is_readable(cache, layer, expert, place)
            routes += sum(each in popular for each in ids)
            hits += sum(each in popular and before[each] < held for each in ids)
    for cache, layer in zip(caches, layers, strict=True):
        assert_nothing_is_lost(cache, layer)
    assert buffer.counts.tolist() == [routes, hits]


@pytest.mark.parametrize("tokens", [3, 10, 70, pytest.param(LARGE, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "names", [("IQ2_XS", "NVFP4", "Q6_K"), ("INT4_128", "INT4_128", "NVFP4")], ids=str
)
def test_where_an_expert_lies_changes_no_bit(sampler, names, tokens):
    layer, x = layer_of(sampler, names, 5), sampler.normal(tokens, SIDE).bfloat16()
    buffer, (cache,) = split([layer], 2)
    for idle in (0, 1):
        shares, ids = quantised.routes(sampler, tokens, 5, 2)
        ids[ids == idle] = -1
        with buffer.serving(cache, ids) as places:
            found = kernels.gguf_experts(x, *cache.weights, shares, places)
        whole = (each.weight for each in layer)
        assert torch.equal(found, kernels.gguf_experts(x, *whole, shares, ids))


def test_the_card_follows_decoding_and_no_prompt_throws_that_out(sampler):
    buffer, (cache,) = split([layer_of(sampler, ["Q4_0"] * 3, 8)], 3)

    def on_card_after(*steps):
        for rows in steps:
            with buffer.serving(cache, ids_of(rows, sampler.device)):
                pass
        return {expert for expert, place in enumerate(cache.places.tolist()) if place < 3}

    assert on_card_after(*[[[5, 6]], [[6, 7]]] * 2) == {5, 6, 7}
    assert on_card_after([[0, 1]] * 40, *[[[2, 3]] * LARGE] * 5) == {5, 6, 7}
    assert on_card_after(*[[[0, 1]]] * 5) == {0, 1, 6}


@pytest.mark.parametrize("type_name", [*TYPES, "INT4_32", "INT4_128"])
def test_the_moved_runs_are_all_of_the_smallest_expert(type_name):
    block = TYPES[type_name].block_values if type_name in TYPES else 256
    one, two = (packed_bytes(type_name, (count, 32, block)) for count in (1, 2))
    runs = Weight(torch.empty(two, dtype=torch.uint8), type_name, (2, 32, block)).expert_runs()
    assert sum(size for _, size in runs) == two - one
    assert len(runs) <= moves.RUNS
    assert not any(number % moves.UNIT_BYTES for run in runs for number in run)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 8, 40, LARGE])
def test_a_graph_moves_experts_by_itself(sampler, tokens):
    layers = [layer_of(sampler, ["Q4_K", "Q4_K", "NVFP4"], 64) for _ in range(3)]
    buffer, caches = split(layers, 24)
    x, graph = sampler.normal(tokens, SIDE).bfloat16(), torch.cuda.CUDAGraph()
    shares, ids = quantised.routes(sampler, tokens, 64, 4)

    def step():
        for cache in caches:
            with buffer.serving(cache, ids) as places:
                yield kernels.gguf_experts(x, *cache.weights, shares, places)

    list(step())
    with torch.cuda.graph(graph):
        replayed = list(step())
    for number in range(60):
        ids.copy_(quantised.routes(sampler, tokens, 20, 4)[1] + number % 45)
        found = list(step()) if number % 3 == 0 else graph.replay() or replayed
        for out, layer in zip(found, layers, strict=True):
            whole = (each.weight for each in layer)
            assert torch.equal(out, kernels.gguf_experts(x, *whole, shares, ids))
    for cache, layer in zip(caches, layers, strict=True):
        assert_nothing_is_lost(cache, layer)
