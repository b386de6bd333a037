"""Awkward inputs that between them launch every compiled variant of the kernels."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, cast

import torch

from glm5_sm120_patch import kernels
from glm5_sm120_patch.core import cache_formats
from glm5_sm120_patch.kernels.ampere import hadamard, latents, pools, queries
from glm5_sm120_patch.kernels.attention.tiling import TILES
from glm5_sm120_patch.kernels.common import card
from glm5_sm120_patch.verify import accuracy, reference, samples
from glm5_sm120_patch.verify.ampere import effects
from glm5_sm120_patch.verify.ampere import reference as ampere_reference
from glm5_sm120_patch.verify.ampere import samples as ampere_samples
from glm5_sm120_patch.verify.dcp_case import ShardedCase
from glm5_sm120_patch.verify.ggml import cases as gguf_cases
from glm5_sm120_patch.verify.samples import SCALE, Sampler
from glm5_sm120_patch.verify.writer_case import WriterCase

Call = tuple[tuple[object, ...], Mapping[str, object]]
_TOPK = 150 if card.INTERPRETED else 2048
_SELECTED = 16 if card.INTERPRETED else 2048
_AMPERE_TOKENS = 5 if card.INTERPRETED else 300


class Case(NamedTuple):
    kernel: str
    make_call: Callable[[Sampler], Call]

    def launch_on(self, device: torch.device | str) -> None:
        args, kwargs = self.make_call(Sampler(device))
        getattr(kernels, self.kernel)(*args, **kwargs)

    def error_on(self, device: torch.device | str) -> accuracy.Error:
        args, kwargs = self.make_call(Sampler(device))
        result = getattr(kernels, self.kernel)(*args, **kwargs)
        expected = getattr(reference, self.kernel)(*args, **kwargs)
        if self.kernel == "sparse_mla":
            return accuracy.attention_error(result, expected)
        return accuracy.logits_error(result, expected)


class TopkCase(NamedTuple):
    """A case of a top-k kernel.

    `make_call` gives the operands of the logits that the kernel selects from.
    """

    kernel: str
    make_call: Callable[[Sampler], Call]

    def launch_on(self, device: torch.device | str) -> None:
        self._select(self.make_call(Sampler(device))[0])

    def error_on(self, device: torch.device | str) -> accuracy.Error:
        args, _ = self.make_call(Sampler(device))
        logits = getattr(reference, self.kernel.replace("topk", "logits"))
        width = len(cast(torch.Tensor, args[1]))
        shifted = {"shifted_width": width} if self.kernel == "indexer_topk" else {}
        return accuracy.topk_error(self._select(args), logits(*args, **shifted))

    def _select(self, args: tuple[object, ...]) -> torch.Tensor:
        operands = args if self.kernel == "indexer_topk" else args[:-1]  # it takes no width
        return getattr(kernels, self.kernel)(*operands, _SELECTED)


class AmpereCase(NamedTuple):
    """A case of a kernel in `kernels.ampere`.

    These kernels write into their arguments, so the reference gets its own.
    """

    kernel: Callable[..., object]
    make_arguments: Callable[[Sampler], dict[str, object]]

    def launch_on(self, device: torch.device | str) -> None:
        self.kernel(**self.make_arguments(Sampler(device)))

    def error_on(self, device: torch.device | str) -> accuracy.Error:
        def effects_of(function: Callable[..., object]) -> dict[str, torch.Tensor]:
            arguments = self.make_arguments(Sampler(device))
            return effects.of_call(arguments, function(**arguments))

        expected = getattr(ampere_reference, self.kernel.__name__)
        return effects.error(effects_of(self.kernel), effects_of(expected))


def _attention(
    heads: int,
    is_large: bool,
    cache_dtype: torch.dtype,
    dtype: torch.dtype,
    width: int,
    has_table: bool,
    sampler: Sampler,
) -> Call:
    tokens = card.card_for(sampler.device).multiprocessors + 1 if is_large else 3
    cache = sampler.cache(32, cache_dtype, width)
    cache[0].view(torch.uint8).fill_(0xFF)  # NaN in every format, where a masked read would land
    indices = 64 + sampler.integers(31 * 64, tokens, _TOPK)
    indices[0] = -1
    indices[1, ::3] = -1
    indices[2, _TOPK // 2 :] = -1
    table = {
        "block_table": 1 + sampler.integers(31, 2, 32),
        "requests": sampler.integers(2, tokens),
    }
    keywords = samples.keywords_for(cache) | (table if has_table else {})
    return (sampler.query(tokens, heads, dtype, width), cache, indices, SCALE), keywords


def _one_token(keys: int, dtype: torch.dtype, sampler: Sampler) -> Call:
    indices = sampler.integers(32 * 64, 1, keys)
    return (sampler.query(1, 8, dtype), sampler.cache(32, dtype), indices, SCALE), {}


def _prefill(shifted_width: int | None, sampler: Sampler) -> Call:
    *operands, starts, ends = sampler.prefill(70, 300, 32)
    starts[40:] = 100
    return (*operands, starts, ends), {"shifted_width": shifted_width}


def _paged(heads: int, rows: int, sampler: Sampler) -> Call:
    return sampler.paged([130, 0, 700, 1, 64], rows, heads, width=1024), {}


def _contexts(is_large: bool, sampler: Sampler) -> list[int]:
    """Return context lengths: one that needs several programs or passes, and shorter ones.

    In a large batch those go down to 3 keys.
    """
    count = card.card_for(sampler.device).multiprocessors + 1 if is_large else 2
    return [9 * _SELECTED + 5, *(_SELECTED * (n % 3) + n for n in range(1, count))]


def _prefill_topk(is_large: bool, sampler: Sampler) -> Call:
    contexts = _contexts(is_large, sampler)
    *operands, starts, _ = sampler.prefill(len(contexts), contexts[0] + 3, 8)
    return (*operands, starts + 3, starts.new_tensor(contexts) + 3), {}


def _paged_topk(is_large: bool, sampler: Sampler) -> Call:
    contexts = _contexts(is_large, sampler)
    q, cache, weights, lengths, table, width = sampler.paged(contexts[:1], 1, 32, contexts[0])
    q, weights = sampler.indexer_query(len(contexts), 1, 32)
    lengths, table = lengths.new_tensor(contexts)[:, None], table.repeat(len(contexts), 1)
    return (q, cache, weights, lengths, table, width), {}


def _ampere_queries(
    dtype: torch.dtype, interleaved: bool | None, sampler: Sampler
) -> dict[str, object]:
    return ampere_samples.queries(sampler, _AMPERE_TOKENS, dtype, interleaved)


def _ampere_latents(
    dtype: torch.dtype,
    interleaved: bool | None,
    cache_dtype: torch.dtype | None,
    power_of_two: bool,
    sampler: Sampler,
) -> dict[str, object]:
    arguments = ampere_samples.latents(sampler, _AMPERE_TOKENS, dtype, interleaved, cache_dtype)
    return {**arguments, "power_of_two_scales": power_of_two}


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _ampere_cases() -> Iterator[tuple[str, bool, AmpereCase]]:
    indexers = {"interleaved indexer": True, "split-half indexer": False, "no indexer": None}
    for dtype, (indexer, interleaved) in itertools.product(
        (torch.bfloat16, torch.float16), indexers.items()
    ):
        layer = f"{_name(dtype)}, {indexer}"
        is_common = dtype == torch.bfloat16 and interleaved is not None
        make = functools.partial(_ampere_queries, dtype, interleaved)
        yield f"SM80 queries: {layer}", is_common, AmpereCase(queries.prepare_queries, make)
        caches = {
            "16-bit cache": (dtype, True),
            "fp8 cache": (torch.uint8, True),
            "fp8 cache with exact scales": (torch.uint8, False),
            "no cache": (None, True),
        }
        for cache, settings in caches.items():
            make = functools.partial(_ampere_latents, dtype, interleaved, *settings)
            case = AmpereCase(latents.prepare_latents, make)
            yield f"SM80 latents: {layer}, {cache}", is_common and cache != "no cache", case


def _flash_cases() -> Iterator[tuple[str, bool, AmpereCase]]:
    def case(
        kernel: Callable[..., object], make: Callable[..., dict[str, object]], **settings: object
    ) -> AmpereCase:
        return AmpereCase(kernel, functools.partial(make, **settings))

    count = _AMPERE_TOKENS
    queries_case = case(hadamard.transform_queries, ampere_samples.flash_queries, rows=7 * count)
    yield "SM80 Flash queries", True, queries_case
    for page, is_masked in ((64, True), (32, True), (64, False)):
        name = f"SM80 Flash prefill: pages of {page}{'' if is_masked else ', no mask'}"
        settings = {"pools": count, "is_masked": is_masked, "page": page}
        is_common = page == 64 and is_masked
        yield name, is_common, case(pools.write_pools, ampere_samples.whole_pools, **settings)
    # Drafts lengthen the ring.
    for page, (ring, tokens) in itertools.product((64, 32), ((4, 1), (8, 3), (16, 6))):
        name = f"SM80 Flash decode: pages of {page}, ring of {ring}"
        settings = {"requests": count, "tokens": tokens, "ring": ring, "page": page}
        is_common = (page, ring) == (64, 8)
        yield name, is_common, case(pools.extend_pools, ampere_samples.growing_pools, **settings)


AnyCase = Case | TopkCase | AmpereCase | WriterCase | ShardedCase | gguf_cases.GgufCase


def _all_cases() -> tuple[dict[str, AnyCase], list[str]]:
    cases: dict[str, AnyCase] = {}
    common: list[str] = []

    def add(
        name: str, is_common: bool, kernel: str, make: Callable[..., Call], *settings: object
    ) -> None:
        cases[name] = Case(kernel, functools.partial(make, *settings))
        common.extend([name] * is_common)

    dtypes = (torch.bfloat16, torch.float16)
    # Head counts that share a tile share its compiled kernel.
    tiles = {
        (stored, tile): (heads, bool(is_large))
        for (stored, heads), choice in reversed(TILES.items())
        for is_large, tile in enumerate((choice.small, choice.large))
    }
    for ((stored, _), (heads, is_large)), dtype, width, has_table in itertools.product(
        reversed(tiles.items()), dtypes, (576, 512), (True, False)
    ):
        if stored is cache_formats.NVFP4 and width == 512:
            continue
        name = (
            f"attention: {_name(dtype)}, {stored.label} cache, {heads} heads, "
            f"{'large' if is_large else 'small'} batch"
            f"{'' if width == 576 else ', no rope'}{'' if has_table else ', no table'}"
        )
        # Rope-free rows are GLM-5.3-Flash's, which has 16 heads on each of four cards.
        is_served = dtype == torch.bfloat16 and has_table and (width == 576 or heads == 16)
        cache_dtype = next((d for d, each in samples.QUANTISED.items() if each is stored), dtype)
        settings = (heads, is_large, cache_dtype, dtype, width, has_table)
        add(name, is_served, "sparse_mla", _attention, *settings)
    for dtype in dtypes:
        cases[name := f"4-bit cache writer: {_name(dtype)}"] = WriterCase(dtype)
        common.extend([name] * (dtype == torch.bfloat16))
    for dtype, splits in itertools.product(dtypes, (4, 8, 16, 32, 64)):
        name = f"merge: {_name(dtype)}, {32 * splits} keys"
        add(name, splits == 4, "sparse_mla", _one_token, 32 * splits, dtype)
    add("prefill logits", True, "indexer_logits", _prefill, None)
    add("prefill logits: shifted", True, "indexer_logits", _prefill, 270)
    for heads, rows in itertools.product((8, 16, 32, 64, 128), (1, 2)):
        name = f"paged logits: {heads} heads, {rows} a request"
        add(name, heads in (32, 64), "paged_indexer_logits", _paged, heads, rows)
    for (kernel, make), is_large in itertools.product(
        {"indexer_topk": _prefill_topk, "paged_indexer_topk": _paged_topk}.items(), (False, True)
    ):
        name = f"{kernel}: {'many' if is_large else 'few'} rows"
        cases[name] = TopkCase(kernel, functools.partial(make, is_large))
        common.append(name)
    for ranks, interleave in ((2, 64), (4, 1), (8, 1), (16, 1)):
        name = f"context over {ranks} ranks"
        cases[name] = ShardedCase(ranks, interleave)
        common.extend([name] * (ranks == 8))
    others: Iterator[tuple[str, bool, AnyCase]] = itertools.chain(
        _ampere_cases(), _flash_cases(), gguf_cases.all_cases()
    )
    for name, is_common, case in others:
        cases[name] = case
        common.extend([name] * is_common)
    return cases, common


ALL, COMMON = _all_cases()
"""Cases by name, and the names of those that a bf16 server launches."""
