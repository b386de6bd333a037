"""Triton's own cache keys for many shapes, taken without compiling or launching anything."""

import functools
import inspect
import random

import pytest
import torch
from harness.memcheck import INTERPRETED, around_launches
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from glm5_sm120_patch import kernels
from glm5_sm120_patch.kernels.common import arguments, card
from glm5_sm120_patch.kernels.prepare import latents, queries
from glm5_sm120_patch.verify import formats
from glm5_sm120_patch.verify.prepare import samples
from glm5_sm120_patch.verify.samples import SCALE, Sampler

CARDS = {"SM120": card.Card(120, 188, 102_400), "SM80": card.Card(80, 108, 167_936)}
INT, FLOAT, BYTE, HALF = torch.int32, torch.float32, torch.uint8, torch.bfloat16


@functools.cache
def binder(function, *options):
    """What a compiled launch would look its kernel up by."""
    kernel = JITFunction(function, **{name: list(names) for name, names in options})
    backend = make_backend(GPUTarget("cuda", 120, 32))
    return create_function_from_signature(kernel.signature, kernel.params, backend)


def keys_of(launch_all, shapes):
    keys = set()

    def note(launch, kernel, args, kwargs):
        settings = kernel.kwargs if INTERPRETED else vars(kernel)
        options = [
            (name, tuple(settings.get(name) or ()))
            for name in inspect.signature(JITFunction).parameters
            if name.startswith("do_not_specialize")
        ]
        kwargs = {name: value for name, value in kwargs.items() if name not in ("grid", "warmup")}
        _, specialisation, rest = binder(kernel.fn, *options)(*args, **kwargs)
        keys.add((kernel.fn.__name__, str(specialisation), str(rest)))

    with around_launches(note), arguments.allowing_cpu_tensors():
        for shape in shapes:
            launch_all(*shape)
    return keys


def rows(dtype, skip, count, *shape):
    """A slice of a longer buffer, as vLLM passes a part of its batch."""
    return torch.empty(skip + count, *shape, dtype=dtype)[skip:]


def three_kernels(heads, cache_dtype, tokens, length, skip):
    table = rows(INT, skip, tokens, length // 64 + 1 + skip)[:, : length // 64 + 1]
    cache = torch.empty(1 + skip, 64, 656 if cache_dtype == BYTE else 576, dtype=cache_dtype)
    latent = torch.empty(heads, tokens, 512, dtype=HALF).transpose(0, 1)
    q = latent, rows(HALF, skip, tokens, heads, 256)[..., 192:]
    lookup = {"block_table": table, "requests": rows(INT, skip, tokens)}
    kernels.sparse_mla(q, cache, rows(INT, skip, tokens, 2048 + skip)[:, :2048], SCALE, **lookup)

    q, weights = rows(formats.E4M3, skip, tokens, 32, 128), rows(FLOAT, skip, tokens, 32)
    keys = rows(formats.E4M3, skip, length, 128), rows(FLOAT, skip, length)
    for width in (None, length):
        bounds = rows(INT, skip, tokens), rows(INT, skip, tokens)
        kernels.indexer_logits(q, *keys, weights, *bounds, shifted_width=width)

    drafts = 1 + length % 4
    q, weights = (
        rows(formats.E4M3, skip, tokens, drafts, 32, 128),
        rows(FLOAT, 0, tokens * drafts, 32),
    )
    lengths = rows(INT, skip, tokens, drafts + skip)[:, :drafts]
    pages = torch.empty(1 + skip, 64, 132, dtype=BYTE)
    kernels.paged_indexer_logits(q, pages, weights, lengths, table, length)


def _settings(name, heads, cache_dtype):
    is_quick = (name, heads, cache_dtype) == ("SM120", 8, BYTE)
    marks = [] if is_quick else [pytest.mark.slow]
    return pytest.param(name, heads, cache_dtype, marks=marks, id=f"{name}-{heads}-{cache_dtype}")


@pytest.mark.parametrize(
    ("name", "heads", "cache_dtype"),
    [_settings(n, heads, dtype) for n in CARDS for heads in (8, 64) for dtype in (BYTE, HALF)],
)
def test_1000_lengths_widths_and_strides_need_no_new_kernel(monkeypatch, name, heads, cache_dtype):
    monkeypatch.setattr(card, "physical_card", lambda device: CARDS[name])
    launch_all = functools.partial(three_kernels, heads, cache_dtype)
    # Only the number of tokens, and whether a request's rows are odd, may choose a variant.
    warm = keys_of(launch_all, [(tokens, 100 + tokens % 2, 0) for tokens in range(1, 200)])
    draw = random.Random(0)
    lengths = [1, 16, 64, 1 << 17, *(draw.randint(1, 9000) for _ in range(996))]
    shapes = [(draw.randint(1, 220), length, draw.randint(0, 17)) for length in lengths]
    assert keys_of(launch_all, shapes) - warm == set()
    assert len({kernel for kernel, *_ in warm}) == 4  # the merge too


def sm80_kernels(tokens, skip):
    def shifted(values):
        return rows(values.dtype, skip, tokens)

    asked = samples.queries(Sampler("cpu"), tokens, HALF, True)
    queries.prepare_queries(**asked | {"positions": shifted(asked["positions"])})
    keys = samples.latents(Sampler("cpu"), tokens, HALF, True, BYTE)
    destination = keys["destination"]._replace(slots=shifted(keys["destination"].slots))
    changes = {"positions": shifted(keys["positions"]), "destination": destination}
    latents.prepare_latents(**keys | changes)


def test_nor_do_the_sm80_kernels():
    warm = keys_of(sm80_kernels, [(5, 0)])
    assert keys_of(sm80_kernels, [(1, 1), (16, 0), (17, 3), (130, 2)]) == warm
    assert len(warm) == 2
