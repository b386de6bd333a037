"""The indexer's logits over keys that lie in one array, as in prefill."""

import torch
import triton
import triton.language as tl

from glm5_sm120_patch.core.cache_formats import INDEXER_DIM
from glm5_sm120_patch.kernels.common import arguments, compiling, e4m3
from glm5_sm120_patch.kernels.common.card import card_for
from glm5_sm120_patch.kernels.common.formats import E4M3

_TILE = {"ROWS": 16, "KEYS": 256, "HEADS": 2, "STAGES": 3, "num_warps": 4}
_MOST_ROW_TILES = tl.constexpr(8)
_WAVES = 32  # programs for each multiprocessor, so that the last wave matters little
_LARGEST_SIZE_STEP = 1 << 27  # fp32 elements in vLLM's default logits budget


@compiling.retried
@triton.jit(
    do_not_specialize=[
        *("k_scale", "weights", "weights_stride", "starts", "ends"),
        *("row_count", "key_count", "heads", "width", "rows_per_program"),
    ]
)
def _prefill_logits_kernel(
    q, q_row_stride, q_head_stride,
    k, k_stride, k_scale,
    weights, weights_stride,
    starts, ends, out,
    row_count, key_count, heads, width, rows_per_program,
    SHIFTED: tl.constexpr, PADDED: tl.constexpr, HAS_FP8: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, HEADS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Score a few tiles of rows against one tile of keys, which stays in registers."""
    first_key = tl.program_id(0) * KEYS
    first_row = tl.program_id(1) * rows_per_program
    end_row = tl.minimum(first_row + rows_per_program, row_count)
    own = first_row + tl.arange(0, ROWS * _MOST_ROW_TILES)
    own_start = tl.maximum(tl.load(starts + own, mask=own < end_row, other=0), first_key)
    own_end = tl.minimum(tl.load(ends + own, mask=own < end_row, other=0), key_count)
    if tl.max((own_start < tl.minimum(own_end, first_key + KEYS)).to(tl.int32)) == 0:
        return

    keys = first_key + tl.arange(0, KEYS)
    is_key = keys < key_count
    k_tile = e4m3.load_vectors(k + keys.to(tl.int64) * k_stride, is_key, HAS_FP8, True)
    for tile in range(first_row, end_row, ROWS):
        rows = (tile + tl.arange(0, ROWS)).to(tl.int64)
        is_row = rows < end_row
        row_q, row_weights = q + rows * q_row_stride, weights + rows * weights_stride
        # Head by head, so that their sum never crosses threads.
        total = tl.zeros((ROWS, KEYS), tl.float32)
        for first_head in tl.range(0, heads, HEADS, num_stages=STAGES):
            for i in tl.static_range(HEADS):
                is_used = is_row & (first_head + i < heads)
                q_starts = row_q + tl.cast(first_head + i, tl.int64) * q_head_stride
                q_tile = e4m3.load_vectors(q_starts, is_used, HAS_FP8, False)
                weight = tl.load(row_weights + first_head + i, mask=is_used, other=0.0)
                scores = tl.maximum(e4m3.dot_vectors(q_tile, k_tile, HAS_FP8), 0.0)
                total += weight[:, None] * scores

        scale = tl.load(k_scale + keys, mask=is_key, other=0.0) * e4m3.dot_correction(HAS_FP8)
        row_starts, columns, wanted = rows * width, keys[None, :], is_row[:, None]
        if PADDED:
            row_starts = tl.multiple_of(row_starts, KEYS)
        else:
            start = tl.load(starts + rows, mask=is_row, other=0)[:, None]
            end = tl.minimum(tl.load(ends + rows, mask=is_row, other=0), key_count)[:, None]
            wanted = (columns >= start) & (columns < end)
            if SHIFTED:
                columns = columns - start
            wanted &= (columns >= 0) & (columns < width)
        tl.store(out + row_starts[:, None] + columns, total * scale[None, :], mask=wanted)


def indexer_logits(
    q: torch.Tensor,  # e4m3 [M, heads, 128]
    k: torch.Tensor,  # e4m3 [N, 128]
    k_scale: torch.Tensor,  # fp32 [N]
    weights: torch.Tensor,  # fp32 [M, heads]
    starts: torch.Tensor,  # int32 [M]
    ends: torch.Tensor,  # int32 [M]
    *,
    shifted_width: int | None = None,
) -> torch.Tensor:
    """Return fp32 [M, N]: k_scale[j] * sum_h weights[i, h] * relu(q[i, h] . k[j]).

    Only starts[i] <= j < ends[i] is defined. With `shifted_width` the result has that many
    columns instead, and key j of row i stands in column j - starts[i].
    """
    check_operands(q, k, k_scale, weights, starts, ends)
    width = len(k) if shifted_width is None else shifted_width
    arguments.expect_width("shifted_width", width)
    with arguments.launching_on(
        q=q, k=k, k_scale=k_scale, weights=weights, starts=starts, ends=ends
    ):
        return score(q, k, k_scale, weights, starts, ends, width, shifted_width is not None)


def score(
    q: torch.Tensor,
    k: torch.Tensor,
    k_scale: torch.Tensor,
    weights: torch.Tensor,
    starts: torch.Tensor,
    ends: torch.Tensor,
    width: int | None = None,
    is_shifted: bool = False,
) -> torch.Tensor:
    """Return the logits of checked operands. Without a width, rows are padded to whole tiles."""
    (row_count, heads, _), key_count = q.shape, len(k)
    out = _allocate(row_count, row_stride(key_count) if width is None else width, q.device)
    card, key_tiles = card_for(q.device), triton.cdiv(key_count, _TILE["KEYS"])
    row_tiles = key_tiles * row_count // (_TILE["ROWS"] * _WAVES * card.multiprocessors)
    rows_per_program = _TILE["ROWS"] * min(max(row_tiles, 1), _MOST_ROW_TILES.value)
    if out.numel() and key_count:
        _prefill_logits_kernel[key_tiles, triton.cdiv(row_count, rows_per_program)](
            q.view(torch.uint8), q.stride(0), q.stride(1),
            k.view(torch.uint8), k.stride(0), k_scale,
            weights, weights.stride(0),
            starts, ends, out,
            row_count, key_count, heads, out.shape[1], rows_per_program,
            SHIFTED=is_shifted, PADDED=width is None, HAS_FP8=card.has_fp8, **_TILE,
        )  # fmt: skip
    return out[:, :key_count] if width is None else out


def row_stride(key_count: int) -> int:
    return triton.cdiv(key_count, _TILE["KEYS"]) * _TILE["KEYS"]


def check_operands(
    q: torch.Tensor,
    k: torch.Tensor,
    k_scale: torch.Tensor,
    weights: torch.Tensor,
    starts: torch.Tensor,
    ends: torch.Tensor,
) -> None:
    arguments.expect("q", q, E4M3, "M", "heads", INDEXER_DIM)
    arguments.expect("k", k, E4M3, "N", INDEXER_DIM)
    (row_count, heads, _), key_count = q.shape, len(k)
    arguments.expect("k_scale", k_scale, torch.float32, key_count)
    arguments.expect("weights", weights, torch.float32, row_count, heads)
    arguments.expect("starts", starts, torch.int32, row_count)
    arguments.expect("ends", ends, torch.int32, row_count)
    arguments.expect_word_aligned("q", q)
    arguments.expect_word_aligned("k", k)


def rounded_size(size: int, largest_step: int = _LARGEST_SIZE_STEP) -> int:
    """Round a size up, so that torch's allocator can reuse the block for the next, longer chunk."""
    step = min(triton.next_power_of_2(max(size, 1)), largest_step)
    return triton.cdiv(size, step) * step


def _allocate(rows: int, width: int, device: torch.device) -> torch.Tensor:
    storage = torch.empty(rounded_size(rows * width), dtype=torch.float32, device=device)
    return storage[: rows * width].view(rows, width)
