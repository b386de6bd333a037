"""The indexer's logits over keys that lie in one array, as in prefill."""

import torch
import triton
import triton.language as tl

from glm5_sm120_patch.core.cache_formats import INDEXER_DIM
from glm5_sm120_patch.kernels.common import arguments, e4m3
from glm5_sm120_patch.kernels.common.card import card_for
from glm5_sm120_patch.kernels.common.formats import E4M3

_TILE = {"ROWS": 16, "KEYS": 256, "STAGES": 3, "num_warps": 4}
_LARGEST_SIZE_STEP = 1 << 27  # fp32 elements in vLLM's default logits budget


@triton.jit(
    do_not_specialize=[
        *("k_scale", "weights", "weights_stride", "starts", "ends"),
        *("row_count", "key_count", "heads", "width"),
    ]
)
def _prefill_logits_kernel(
    q, q_row_stride, q_head_stride,
    k, k_stride, k_scale,
    weights, weights_stride,
    starts, ends, out,
    row_count, key_count, heads, width,
    SHIFTED: tl.constexpr, HAS_FP8: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    first_key = tl.program_id(0) * KEYS
    rows = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    is_row = rows < row_count
    start = tl.load(starts + rows, mask=is_row, other=0)
    end = tl.minimum(tl.load(ends + rows, mask=is_row, other=0), key_count)
    overlaps = tl.maximum(start, first_key) < tl.minimum(end, first_key + KEYS)
    if tl.max(overlaps.to(tl.int32)) == 0:
        return

    keys = first_key + tl.arange(0, KEYS)
    is_key = keys < key_count
    k_tile = e4m3.load_vectors(k + keys.to(tl.int64) * k_stride, is_key, HAS_FP8, True)
    rows = rows.to(tl.int64)
    q += rows * q_row_stride
    weights += rows * weights_stride
    # Head by head, so that their sum never crosses threads. Two share each read of the keys.
    total = tl.zeros((ROWS, KEYS), tl.float32)
    for pair in tl.range(0, heads, 2, num_stages=STAGES):
        for i in tl.static_range(2):
            is_used = is_row & (pair + i < heads)
            q_starts = q + tl.cast(pair + i, tl.int64) * q_head_stride
            q_tile = e4m3.load_vectors(q_starts, is_used, HAS_FP8, False)
            weight = tl.load(weights + pair + i, mask=is_used, other=0.0)
            total += weight[:, None] * tl.maximum(e4m3.dot_vectors(q_tile, k_tile, HAS_FP8), 0.0)

    scale = tl.load(k_scale + keys, mask=is_key, other=0.0) * e4m3.dot_correction(HAS_FP8)
    columns = keys[None, :] - start[:, None] if SHIFTED else keys[None, :]
    wanted = (keys[None, :] >= start[:, None]) & (keys[None, :] < end[:, None])
    wanted &= (columns >= 0) & (columns < width)
    tl.store(out + rows[:, None] * width + columns, total * scale[None, :], mask=wanted)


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
    arguments.expect("q", q, E4M3, "M", "heads", INDEXER_DIM)
    arguments.expect("k", k, E4M3, "N", INDEXER_DIM)
    (row_count, heads, _), key_count = q.shape, len(k)
    arguments.expect("k_scale", k_scale, torch.float32, key_count)
    arguments.expect("weights", weights, torch.float32, row_count, heads)
    arguments.expect("starts", starts, torch.int32, row_count)
    arguments.expect("ends", ends, torch.int32, row_count)
    arguments.expect_word_aligned("q", q)
    arguments.expect_word_aligned("k", k)
    width = key_count if shifted_width is None else shifted_width
    arguments.expect_width("shifted_width", width)

    with arguments.launching_on(
        q=q, k=k, k_scale=k_scale, weights=weights, starts=starts, ends=ends
    ):
        out = _allocate(row_count, width, q.device)
        grid = (triton.cdiv(key_count, _TILE["KEYS"]), triton.cdiv(row_count, _TILE["ROWS"]))
        if out.numel() and key_count:
            _prefill_logits_kernel[grid](
                q.view(torch.uint8), q.stride(0), q.stride(1),
                k.view(torch.uint8), k.stride(0), k_scale,
                weights, weights.stride(0),
                starts, ends, out,
                row_count, key_count, heads, width,
                SHIFTED=shifted_width is not None, HAS_FP8=card_for(q.device).has_fp8, **_TILE,
            )  # fmt: skip
    return out


def rounded_size(size: int) -> int:
    """Without it, each longer chunk of a prompt would strand the last one's cached block."""
    step = min(triton.next_power_of_2(max(size, 1)), _LARGEST_SIZE_STEP)
    return triton.cdiv(size, step) * step


def _allocate(rows: int, width: int, device: torch.device) -> torch.Tensor:
    storage = torch.empty(rounded_size(rows * width), dtype=torch.float32, device=device)
    return storage[: rows * width].view(rows, width)
