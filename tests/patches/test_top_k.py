"""The top-k operators that serve: on rows 780K wide, and on logits too close for a coarse bin."""

import re

import pytest
import torch
from harness import releases

from glm5_sm120_patch.core import host
from glm5_sm120_patch.patches.indexer import decode_topk

K = 2048
OPS = "torch.ops._C."


def patched_ops(monkeypatch, release, version=None):
    """The wrappers that the patch installs over this release's source, by operator."""
    folder = releases.package_folder(release)

    def source_of(module):
        file = folder.joinpath(*module.split(".")[1:]).with_suffix(".py")
        return file.read_text() if file.exists() else ""

    monkeypatch.setattr(host, "source_of", source_of)
    monkeypatch.setattr(host, "vllm_version", lambda: version or release)
    monkeypatch.setattr(decode_topk, "expect_callable", lambda module, path: None)
    wrappers = decode_topk.PATCH.probe(None) if decode_topk.PATCH.is_needed() else {}
    return {path.removeprefix(OPS): wrapper for path, wrapper in wrappers.items()}


def _release(release):
    is_at_hand = release in (releases.OLD_INDEXER_CODE, releases.LEGACY_MODEL_CODE)
    return pytest.param(release, marks=[] if is_at_hand else [pytest.mark.releases])


@pytest.mark.parametrize("release", [_release(r) for r in host.TESTED_RELEASES[:-1]])
def test_before_0_35_no_operator_but_the_per_row_one_is_left_to_our_cards(monkeypatch, release):
    patched = patched_ops(monkeypatch, release)
    source = decode_topk._source()
    called = set(re.findall(r"\bops\.(?:_C\.)?(\w*topk|top_k\w*)\(", source))
    if "not current_platform.is_device_capability_family(120)" in source:
        called.discard("cooperative_topk")  # vLLM then keeps it for Hopper and SM10x
    assert called - set(patched) - {"top_k_per_row_decode"} == {"top_k_per_row_prefill"}


@pytest.mark.parametrize(
    ("version", "is_replaced"),
    [("0.35.0", False), ("0.34.1rc1.dev9+g7a1eb8ac2", True), ("0.1.dev20051+g487ecf187", True)],
)
def test_the_fast_operator_is_trusted_only_under_a_later_version(monkeypatch, version, is_replaced):
    patched = patched_ops(monkeypatch, releases.NEW_MODEL_CODE, version)
    assert ("persistent_topk" in patched) is is_replaced


@pytest.mark.parametrize(
    ("plan", "expected"), [({"sm": 120}, (1, [69, 70, 0, 0])), (None, (2, [70, 0]))]
)
def test_old_releases_never_count_back_from_a_padding_request(monkeypatch, plan, expected):
    wrapper = patched_ops(monkeypatch, releases.OLD_INDEXER_CODE)["top_k_per_row_decode"]
    monkeypatch.setattr(decode_topk, "current_plan", lambda: plan)

    def operator(logits, rows_per_request, lengths, out):
        return rows_per_request, lengths.tolist()

    assert wrapper(operator, None, (None, 2, torch.tensor([70, 0]), None), {}) == expected


def per_row(logits, lengths, out):
    decode_topk._per_row_topk(logits, lengths[:, None], out, None, K, logits.shape[1])


def in_prefill(logits, lengths, out):
    bounds = torch.zeros_like(lengths), lengths
    torch.ops._C.top_k_per_row_prefill(logits, *bounds, out, len(logits), *logits.stride(), K)


def in_decode(logits, lengths, out):
    """What the installed release runs on our cards once it is patched."""
    if decode_topk.PATCH.is_needed() or not hasattr(torch.ops._C, "persistent_topk"):
        return per_row(logits, lengths, out)
    workspace = torch.zeros(1 << 20, dtype=torch.uint8, device=logits.device)
    torch.ops._C.persistent_topk(logits, lengths, out, workspace, K, int(lengths.max()))


ROWS = {
    # The fast operator's method depends on the number of rows, and on their length.
    **{f"{rows} close rows": [16_385] * rows for rows in (1, 8, 32, 33)},
    "close and short": [8_000] * 8,
    "close and long": [134_000] * 33,
    "780K wide": [780_000, 400_000],
    "around k in a wide row": [780_000, 0, 10, K, K + 1, 28_000],
}


@pytest.mark.gpu
@pytest.mark.parametrize("select", [per_row, in_prefill, in_decode], ids=lambda f: f.__name__)
@pytest.mark.parametrize("lengths", ROWS.values(), ids=ROWS)
def test_the_choice_is_exact(sampler, select, lengths):
    import vllm._custom_ops  # noqa: F401  (registers the operators)

    width = -(-max(lengths) // 64) * 64
    logits = 1 + 0.245 * sampler.integers(1 << 20, len(lengths), width) / (1 << 20)
    for row, length in zip(logits, lengths, strict=True):
        row[length:] = 2.0  # our kernels leave anything there
    out = torch.full((len(lengths), K), -2, dtype=torch.int32, device=sampler.device)
    select(logits, torch.tensor(lengths, dtype=torch.int32, device=sampler.device), out)
    for row, length, indices in zip(logits, lengths, out, strict=True):
        chosen = indices[indices != -1].long()
        assert len(chosen) == len(chosen.unique()) == min(length, K)
        assert ((chosen >= 0) & (chosen < length)).all()
        best = row[:length].topk(len(chosen)).values
        assert torch.equal(row[chosen].sort(descending=True).values, best)
