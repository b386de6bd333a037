"""Cache layouts, with torch code to write and read them for checks.

Attention cache, one row a token:

    16-bit      512 latent values | 64 rope values
    fp8_ds_mla  512 e4m3 bytes | 4 fp32 scales, one for each 128 | 64 bf16 rope values

A model without rope leaves out the last part, or leaves it unread.

Indexer cache, one page of n tokens a block:

    n x 128 e4m3 bytes | n fp32 scales
"""

from __future__ import annotations

import torch

LATENT = 512
ROPE = 64
SCALE_GROUP = 128
FP8_ROPE_START = LATENT + 4 * (LATENT // SCALE_GROUP)
FP8_ROW_BYTES = FP8_ROPE_START + 2 * ROPE

INDEXER_DIM = 128
INDEXER_ROW_BYTES = INDEXER_DIM + 4

E4M3 = torch.float8_e4m3fn
E4M3_MAX = 448.0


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
