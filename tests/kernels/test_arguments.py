import pytest
import torch

from glm5_sm120_patch import kernels
from glm5_sm120_patch.verify.samples import SCALE


def valid_call(kernel, sampler):
    if kernel == "indexer_logits":
        names, values = "q k k_scale weights starts ends", sampler.prefill(2, 8, 4)
    elif kernel == "paged_indexer_logits":
        names, values = "q cache weights lengths block_table width", sampler.paged([9, 9], 1, 4, 64)
    else:
        names = "q cache indices scale"
        values = (
            sampler.query(2, 8),
            sampler.cache(1, torch.uint8),
            sampler.integers(64, 2, 8),
            SCALE,
        )
    return dict(zip(names.split(), values, strict=True))


def every_other_element(tensor):
    return tensor.repeat_interleave(2, -1)[..., ::2]


def off_by_a_byte(tensor):
    return torch.cat([tensor[..., :1], tensor], -1)[..., 1:]


MISTAKES = [
    ("sparse_mla", "q", torch.Tensor.float, "q must be torch.bfloat16 or torch.float16"),
    ("sparse_mla", "q", lambda q: q[0], r"q must have shape \[tokens, heads, 576 or 512\]"),
    ("sparse_mla", "q", lambda q: q[..., :256], "576 wide, or 512 without rope, not 256"),
    ("sparse_mla", "q", lambda q: (q[..., :512], q[:1, :, 512:]), "rope part must have shape"),
    ("sparse_mla", "q", lambda q: (q,), "a pair"),
    ("sparse_mla", "q", every_other_element, "stride 1, not 2"),
    ("sparse_mla", "cache", lambda cache: cache[..., :528], "rows of 656, not 528"),
    ("sparse_mla", "cache", torch.Tensor.half, "cache must be torch.bfloat16 or torch.uint8"),
    ("sparse_mla", "cache", off_by_a_byte, "multiples of 4 bytes"),
    ("sparse_mla", "cache", lambda cache: cache.to("meta"), "on one device"),
    ("sparse_mla", "indices", torch.Tensor.long, "indices must be torch.int32"),
    ("sparse_mla", "indices", lambda indices: indices[:1], r"shape \[2, k\]"),
    ("sparse_mla", "indices", torch.Tensor.tolist, "must be a tensor, not list"),
    ("sparse_mla", "requests", lambda _: torch.zeros(2), "given together"),
    ("indexer_logits", "k", torch.Tensor.half, "k must be torch.float8_e4m3fn"),
    ("indexer_logits", "k_scale", lambda scale: scale[1:], r"shape \[8\]"),
    ("indexer_logits", "weights", lambda weights: weights.T, r"shape \[2, 4\]"),
    ("indexer_logits", "ends", torch.Tensor.long, "ends must be torch.int32"),
    ("indexer_logits", "shifted_width", lambda _: -1, "0 or more"),
    ("paged_indexer_logits", "cache", lambda cache: cache[:, ::2], "must be contiguous"),
    ("paged_indexer_logits", "cache", lambda cache: cache[:, :, None], r"\[blocks, page, 132\]"),
    ("paged_indexer_logits", "lengths", lambda lengths: lengths[:, 0], r"shape \[2, 1\]"),
    ("paged_indexer_logits", "block_table", lambda table: table[:1], "block_table must have shape"),
    ("paged_indexer_logits", "width", float, "width must be an int"),
]


@pytest.mark.parametrize(("kernel", "name", "spoil", "message"), MISTAKES)
def test_a_wrong_argument_is_named_with_what_was_expected(sampler, kernel, name, spoil, message):
    arguments = valid_call(kernel, sampler)
    arguments[name] = spoil(arguments.get(name))
    with pytest.raises(ValueError, match=message):
        getattr(kernels, kernel)(**arguments)
