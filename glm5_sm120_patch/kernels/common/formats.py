"""Torch code that recognises, writes and reads the layouts of core/cache_formats.py."""

from __future__ import annotations

import torch

from glm5_sm120_patch.core import cache_formats
from glm5_sm120_patch.core.cache_formats import (
    FP8_ROPE_START,
    FP8_ROW_BYTES,
    INDEXER_DIM,
    INDEXER_ROW_BYTES,
    LATENT,
    SCALE_GROUP,
)

E4M3 = torch.float8_e4m3fn
E4M3_MAX = 448.0


def format_of(dtype: torch.dtype) -> cache_formats.CacheFormat:
    """The format of an attention cache whose tensor has this dtype."""
    return cache_formats.FP8 if dtype == torch.uint8 else cache_formats.SIXTEEN_BIT


def quantise(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """e4m3 values, and one fp32 scale for each run of the last dimension."""
    scales = values.float().abs().amax(-1).clamp(min=1e-30) / E4M3_MAX
    return (values.float() / scales[..., None]).to(E4M3), scales


def pack_fp8_rows(rows: torch.Tensor) -> torch.Tensor:
    values, scales = quantise(rows[..., :LATENT].unflatten(-1, (-1, SCALE_GROUP)))
    parts = [values.flatten(-2), scales]
    if rows.shape[-1] > LATENT:
        parts.append(rows[..., LATENT:].bfloat16().contiguous())
    return torch.cat([part.view(torch.uint8) for part in parts], -1)


def unpack_fp8_rows(rows: torch.Tensor) -> torch.Tensor:
    def field(start: int, end: int, dtype: torch.dtype) -> torch.Tensor:
        return rows[..., start:end].contiguous().view(dtype).float()

    scales = field(LATENT, FP8_ROPE_START, torch.float32).repeat_interleave(SCALE_GROUP, -1)
    latent = field(0, LATENT, E4M3) * scales
    if rows.shape[-1] == FP8_ROPE_START:
        return latent
    return torch.cat([latent, field(FP8_ROPE_START, FP8_ROW_BYTES, torch.bfloat16)], -1)


def pack_indexer_pages(keys: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """[blocks, page, 128] e4m3 and [blocks, page] fp32 become [blocks, page, 132] bytes."""
    pages = torch.cat([keys.view(torch.uint8).flatten(1), scales.view(torch.uint8)], 1)
    return pages.unflatten(1, (-1, INDEXER_ROW_BYTES))


def unpack_indexer_pages(cache: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    page = cache.shape[1]
    keys, scales = cache.flatten(1).split([page * INDEXER_DIM, page * 4], 1)
    return (
        keys.contiguous().view(E4M3).unflatten(1, (page, INDEXER_DIM)),
        scales.contiguous().view(torch.float32),
    )
