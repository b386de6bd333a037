"""Awkward inputs that between them launch every compiled variant of the kernels."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import product
from typing import NamedTuple, cast

import torch

from glm5_sm120_patch import kernels
from glm5_sm120_patch.core import cache_formats
from glm5_sm120_patch.kernels.attention.nvfp4_writer import write_nvfp4_rows
from glm5_sm120_patch.kernels.attention.tiling import RTX_TILES, TILES
from glm5_sm120_patch.kernels.common import card
from glm5_sm120_patch.kernels.prepare import hadamard, latents, pools, queries
from glm5_sm120_patch.verify import (
    accuracy,
    dense_cases,
    formats,
    gguf_cases,
    offload_case,
    reference,
    samples,
)
from glm5_sm120_patch.verify.dcp_case import ShardedCase
from glm5_sm120_patch.verify.dense_cases import DenseCase
from glm5_sm120_patch.verify.gguf_cases import GgufCase
from glm5_sm120_patch.verify.prepare import effects
from glm5_sm120_patch.verify.prepare import reference as prepare_reference
from glm5_sm120_patch.verify.prepare import samples as prepare_samples
from glm5_sm120_patch.verify.samples import SCALE, Sampler

Call = tuple[tuple[object, ...], Mapping[str, object]]
_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}
_TOPK = 150 if card.INTERPRETED else 2048
_SELECTED = 16 if card.INTERPRETED else 2048
_PREPARED_TOKENS = 5 if card.INTERPRETED else 300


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


class PrepareCase(NamedTuple):
    """A case of a kernel in `kernels.prepare`.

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

        expected = getattr(prepare_reference, self.kernel.__name__)
        return effects.error(effects_of(self.kernel), effects_of(expected))


class WriterCase(NamedTuple):
    """Compares the 4-bit cache's writer with torch's, byte for byte."""

    dtype: torch.dtype

    def launch_on(self, device: torch.device | str) -> None:
        self._after(write_nvfp4_rows, device)

    def error_on(self, device: torch.device | str) -> accuracy.Error:
        ours = self._after(write_nvfp4_rows, device)
        wanted = self._after(reference.write_nvfp4_rows, device)
        values = formats.unpack_rows(*ours), formats.unpack_rows(*wanted)
        return accuracy.Error(accuracy.dissimilarity(*values), int((ours[0] != wanted[0]).sum()))

    def _after(self, write: Callable[..., None], device: torch.device | str) -> list[torch.Tensor]:
        arguments = prepare_samples.nvfp4_rows(Sampler(device), _PREPARED_TOKENS, self.dtype)
        write(**arguments)
        return [arguments["cache"], arguments["latent_scale"]]


AnyCase = Case | TopkCase | PrepareCase | WriterCase | ShardedCase | GgufCase | DenseCase
Cases = Iterator[tuple[str, bool, AnyCase]]
"""Each case's name, whether a bf16 server launches it, and the case."""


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


def _attention_cases() -> Cases:
    # Head counts that share a tile share its compiled kernel.
    sizes: dict[tuple[cache_formats.CacheFormat, int, bool], None] = {}
    for table in (TILES, RTX_TILES):
        tiles = {
            (stored, tile): (stored, heads, bool(is_large))
            for (stored, heads), choice in reversed(table.items())
            for is_large, tile in enumerate((choice.small, choice.large))
        }
        sizes |= dict.fromkeys(reversed(tiles.values()))
    for (stored, heads, is_large), (label, dtype), width, has_table in product(
        sizes, _DTYPES.items(), (576, 512), (True, False)
    ):
        if stored is cache_formats.NVFP4 and width == 512:
            continue
        name = (
            f"attention: {label}, {stored.label} cache, {heads} heads, "
            f"{'large' if is_large else 'small'} batch"
            f"{'' if width == 576 else ', no rope'}{'' if has_table else ', no table'}"
        )
        # A model without rope has 16 heads on each of four cards.
        is_served = dtype == torch.bfloat16 and has_table and (width == 576 or heads == 16)
        cache_dtype = next((d for d, each in samples.QUANTISED.items() if each is stored), dtype)
        make = partial(_attention, heads, is_large, cache_dtype, dtype, width, has_table)
        yield name, is_served, Case("sparse_mla", make)
    for label, dtype in _DTYPES.items():
        yield f"4-bit cache writer: {label}", dtype == torch.bfloat16, WriterCase(dtype)
    for (label, dtype), keys in product(_DTYPES.items(), (128, 256, 512, 1024, 2048)):
        case = Case("sparse_mla", partial(_one_token, keys, dtype))
        yield f"merge: {label}, {keys} keys", keys == 128, case


def _indexer_cases() -> Cases:
    yield "prefill logits", True, Case("indexer_logits", partial(_prefill, None))
    yield "prefill logits: shifted", True, Case("indexer_logits", partial(_prefill, 270))
    for heads, rows in product((8, 16, 32, 64, 128), (1, 2)):
        case = Case("paged_indexer_logits", partial(_paged, heads, rows))
        yield f"paged logits: {heads} heads, {rows} a request", heads in (32, 64), case
    for kernel, make in (("indexer_topk", _prefill_topk), ("paged_indexer_topk", _paged_topk)):
        yield f"{kernel}: few rows", True, TopkCase(kernel, partial(make, False))
        yield f"{kernel}: many rows", True, TopkCase(kernel, partial(make, True))
    for ranks, interleave in ((2, 64), (4, 1), (8, 1), (16, 1)):
        yield f"context over {ranks} ranks", ranks == 8, ShardedCase(ranks, interleave)


def _prepare_cases() -> Cases:
    indexers = {"interleaved indexer": True, "split-half indexer": False, "no indexer": None}
    for (label, dtype), (indexer, interleaved) in product(_DTYPES.items(), indexers.items()):
        is_common = dtype == torch.bfloat16 and interleaved is not None
        layer = {"tokens": _PREPARED_TOKENS, "dtype": dtype, "interleaved": interleaved}
        case = _case(queries.prepare_queries, prepare_samples.queries, **layer)
        yield f"queries: {label}, {indexer}", is_common, case
        caches: dict[str, dict[str, object]] = {
            "16-bit cache": {"cache_dtype": dtype},
            "fp8 cache": {"cache_dtype": torch.uint8},
            "fp8 cache with exact scales": {"cache_dtype": torch.uint8, "power_of_two": False},
            "no cache": {"cache_dtype": None},
        }
        for name, cache in caches.items():
            case = _case(latents.prepare_latents, prepare_samples.latents, **layer, **cache)
            is_served = is_common and name != "no cache"
            yield f"SM80 latents: {label}, {indexer}, {name}", is_served, case


def _pooling_cases() -> Cases:
    count = _PREPARED_TOKENS
    case = _case(hadamard.transform_queries, prepare_samples.flash_queries, rows=7 * count)
    yield "SM80 Hadamard queries", True, case
    for page, is_masked in ((64, True), (32, True), (64, False)):
        name = f"SM80 pools in prefill: pages of {page}{'' if is_masked else ', no mask'}"
        settings = {"pools": count, "is_masked": is_masked, "page": page}
        is_common = page == 64 and is_masked
        yield name, is_common, _case(pools.write_pools, prepare_samples.whole_pools, **settings)
    # Drafts lengthen the ring.
    for page, (ring, tokens) in product((64, 32), ((4, 1), (8, 3), (16, 6))):
        name = f"SM80 pools in decode: pages of {page}, ring of {ring}"
        settings = {"requests": count, "tokens": tokens, "ring": ring, "page": page}
        is_common = (page, ring) == (64, 8)
        yield name, is_common, _case(pools.extend_pools, prepare_samples.growing_pools, **settings)


def _case(
    kernel: Callable[..., object], make: Callable[..., dict[str, object]], **settings: object
) -> PrepareCase:
    return PrepareCase(kernel, partial(make, **settings))


_FAMILIES = (
    *(_attention_cases, _indexer_cases, _prepare_cases, _pooling_cases),
    *(dense_cases.all_cases, gguf_cases.all_cases, offload_case.all_cases),
)
_LISTED = [each for family in _FAMILIES for each in family()]
ALL = {name: case for name, _, case in _LISTED}
COMMON = [name for name, is_common, _ in _LISTED if is_common]
"""The names of the cases that a bf16 server launches."""
