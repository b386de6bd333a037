"""What the interpreter cannot show: full sizes, CUDA graphs and the compile cache."""

import random

import pytest
import torch
import triton
from harness.kernel_checks import attend, each_cache

from glm5_sm120_patch import kernels
from glm5_sm120_patch.cli.bench import occupancy
from glm5_sm120_patch.verify import accuracy, cases, reference
from glm5_sm120_patch.verify.samples import SCALE

pytestmark = pytest.mark.gpu

KERNEL_CASES = [
    "attention: bfloat16, fp8 cache, 8 heads, small batch",
    "attention: bfloat16, 16-bit cache, 8 heads, large batch",
    "attention: bfloat16, 4-bit cache, 8 heads, small batch",
    "prefill logits: shifted",
    "paged logits: 32 heads, 2 a request",
]


@pytest.mark.parametrize("name", cases.ALL)
def test_every_variant_is_accurate(name):
    error = cases.ALL[name].error_on("cuda")
    assert error.is_acceptable, error


@pytest.mark.parametrize("name", [name for name in cases.COMMON if name.startswith("attention")])
def test_an_rtx_cards_tiles_are_accurate_on_any_card(name):
    with occupancy.as_on_rtx():
        error = cases.ALL[name].error_on("cuda")
    assert error.is_acceptable, error


@pytest.mark.parametrize("name", KERNEL_CASES)
def test_a_graph_replays_bitwise_what_a_launch_gives(sampler, name):
    case = cases.ALL[name]
    args, kwargs = case.make_call(sampler)

    def launch(module):
        result = getattr(module, case.kernel)(*args, **kwargs)
        return result[0] if isinstance(result, tuple) else result

    defined = ~launch(reference).isnan()
    expected = launch(kernels)[defined]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # a host sync would fail the capture
        replayed = launch(kernels)
    for _ in range(20):
        replayed.fill_(torch.nan)
        graph.replay()
        assert torch.equal(replayed[defined], expected)


@pytest.mark.parametrize(
    "name", [name for name in cases.COMMON if "GGUF" in name and "Q4_K" in name]
)
def test_a_graph_replays_a_gguf_product_bitwise_on_new_inputs(name):
    case = cases.ALL[name]
    x, *rest = case.arguments("cuda")
    first = x.clone()
    expected = [case.call(each, *rest) for each in (first, -first)]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = case.call(x * 1, *rest)  # the product must wait for the kernel before it
    for turn in range(20):
        x.copy_(-first if turn % 2 else first)
        graph.replay()
        assert torch.equal(replayed, expected[turn % 2])


def test_logits_with_more_than_2_to_the_31_elements(sampler):
    q, k, k_scale, *by_row = sampler.prefill(2100, 1 << 20, 32)
    logits = kernels.indexer_logits(q, k, k_scale, *by_row)
    expected = reference.indexer_logits(q[-2:], k, k_scale, *(values[-2:] for values in by_row))
    assert logits.numel() > 2**31
    assert accuracy.logits_error(logits[-2:], expected).is_acceptable


def test_paged_logits_at_a_million_tokens(sampler):
    arguments = sampler.paged([1 << 20, 5], 2, 32, 1 << 20)
    logits, expected = (
        kernels.paged_indexer_logits(*arguments),
        reference.paged_indexer_logits(*arguments),
    )
    assert accuracy.logits_error(logits, expected).is_acceptable


@each_cache
@pytest.mark.parametrize("tokens", [2, 300])
def test_attention_at_a_million_tokens(sampler, tokens, cache_dtype):
    """Two requests of that length on pages shuffled over a cache of more than 2^31 bytes."""
    pages = (1 << 20) // 64
    cache = torch.cat([sampler.cache(pages // 8, cache_dtype) for _ in range(48)])
    lookup = {
        "block_table": sampler.normal(len(cache)).argsort()[: 2 * pages].int().view(2, pages),
        "requests": sampler.integers(2, tokens),
    }
    indices = sampler.integers(1 << 20, tokens, 2048)
    indices[:, 0] = (1 << 20) - 1
    arguments = sampler.query(tokens, 8), cache, indices, SCALE
    result, expected = (attend(*arguments, by=module, **lookup) for module in (kernels, reference))
    assert cache.nbytes > 2**31
    assert accuracy.attention_error(result, expected).is_acceptable


def test_new_lengths_widths_and_strides_compile_nothing(sampler, monkeypatch):
    cache = sampler.cache(8, torch.uint8)

    def launch_all(tokens, size, skip):
        lookup = {
            "block_table": sampler.integers(8, 3, size + skip)[:, skip:],
            "requests": sampler.integers(3, tokens + skip)[skip:],
        }
        indices = sampler.integers(512, tokens, 2048 + skip)[:, skip:]
        kernels.sparse_mla(sampler.query(tokens, 8), cache, indices, SCALE, **lookup)
        q, k, k_scale, *by_row = sampler.prefill(tokens + skip, tokens + skip + size, 32)
        kernels.indexer_logits(
            q[skip:], k, k_scale, *(x[skip:] for x in by_row), shifted_width=size
        )
        kernels.paged_indexer_logits(*sampler.paged([size] * min(tokens, 40), 1, 32, size + skip))

    for tokens in range(1, 300):
        launch_all(tokens, 100, 0)
    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime,
        "jit_post_compile_hook",
        lambda **event: compiled.append(event["repr"]),
    )
    draw = random.Random(0)
    for _ in range(1000):
        launch_all(draw.randint(1, 600), draw.randint(1, 700), draw.randint(0, 17))
    assert compiled == []
