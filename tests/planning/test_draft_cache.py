"""Which cache a draft gets beside its target's."""

import re
from types import SimpleNamespace

import pytest
from harness.engine.scenario import mtp, parallel
from harness.releases import LEGACY_MODEL_CODE, NEW_MODEL_CODE

from glm5_sm120_patch.core import vllm_traits
from glm5_sm120_patch.core.errors import Refusal
from glm5_sm120_patch.planning.speculation import choose_draft_cache

FP8 = "fp8_ds_mla"


def caches(seen):
    """The target's, the draft's, and the draft's in the plan."""
    assert seen["error"] is None
    return seen["cache_dtype"], seen["draft_cache_dtype"], seen["plan"].get("draft_kv_cache_dtype")


def engine(method, use_mla=False, **config):
    draft = SimpleNamespace(use_mla=use_mla, hf_text_config=SimpleNamespace(**config))
    return SimpleNamespace(
        model_config=SimpleNamespace(dtype="torch.bfloat16"),
        speculative_config=SimpleNamespace(method=method, draft_model_config=draft),
    )


@pytest.mark.parametrize("method", ["eagle3", "dflash"])
def test_a_dense_draft_gets_16_bits_beside_an_fp8_target(vllm, method):
    assert caches(vllm.start_with_draft(method=method)) == (FP8, "auto", "bfloat16")


def test_a_draft_that_can_share_the_targets_format_does(vllm):
    beside_16_bits = vllm.start_with_draft(method="eagle3", kv_cache_dtype="bfloat16")
    assert caches(beside_16_bits) == ("auto", None, None)
    assert caches(vllm.start(model={"mtp": True}, **mtp(1))) == (FP8, None, None)
    ngram = {"method": "ngram", "num_speculative_tokens": 2}
    assert caches(vllm.start(speculative_config=ngram)) == (FP8, None, None)


@pytest.mark.parametrize(
    ("asked", "planned"), [("bfloat16", "bfloat16"), ("auto", "bfloat16"), ("fp8", "fp8")]
)
def test_the_users_own_format_wins(vllm, asked, planned):
    seen = vllm.start_with_draft(method="eagle3", draft={"kv_cache_dtype": asked})
    assert caches(seen) == (FP8, asked, planned)


@pytest.mark.parametrize("target", ["fp8", "bfloat16"])
@pytest.mark.parametrize(
    ("asked", "cause"), [(FP8, "it is dense"), ("float16", "runs in bfloat16")]
)
def test_a_format_that_the_draft_cannot_use_is_refused(vllm, target, asked, cause):
    draft = {"kv_cache_dtype": asked}
    error = vllm.start_with_draft(method="dflash", draft=draft, kv_cache_dtype=target)["error"]
    assert re.match(f"glm5_sm120_patch: the dflash draft.*{asked}.*{cause}.*Remove that key", error)


def test_a_stock_engines_draft_is_left_alone(vllm):
    off = {"GLM5_SM120_PATCH": "off"}
    seen = vllm.start_with_draft(method="eagle3", kv_cache_dtype=FP8, environment=off)
    assert (seen["plan"], seen["draft_cache_dtype"]) == (None, None)


@pytest.mark.xdist_group(NEW_MODEL_CODE)
@pytest.mark.parametrize(("tp", "dcp", "drafts_dcp"), [(2, 2, 1), (4, 4, 1), (4, 2, 2)])
def test_a_dense_draft_takes_dcp_only_among_copies_of_its_key_heads(sessions, tp, dcp, drafts_dcp):
    seen = sessions(NEW_MODEL_CODE).start_with_draft(method="eagle3", **parallel(tp, 1, dcp))
    assert (seen["error"], seen["draft_dcp"]) == (None, drafts_dcp)


@pytest.mark.xdist_group(LEGACY_MODEL_CODE)
def test_a_release_that_cannot_spare_the_draft_dcp_refuses_it(sessions):
    seen = sessions(LEGACY_MODEL_CODE).start_with_draft(method="eagle3", **parallel(2, 1, 2))
    assert re.match("glm5_sm120_patch: under DCP.*wrong key heads. Upgrade", seen["error"])


def test_mla_without_an_indexer_is_dense_too():
    assert choose_draft_cache(engine("eagle3", use_mla=True), FP8) == "bfloat16"
    assert choose_draft_cache(engine("eagle3", use_mla=True, index_topk=2048), FP8) is None


def test_an_older_release_refuses_only_a_dense_draft_that_would_inherit_fp8(monkeypatch):
    monkeypatch.setattr(vllm_traits, "DRAFT_HAS_OWN_CACHE_FORMAT", lambda: False)
    with pytest.raises(Refusal, match=r"eagle3 draft.*vLLM 0\.26.*--kv-cache-dtype bfloat16"):
        choose_draft_cache(engine("eagle3"), FP8)
    assert choose_draft_cache(engine("eagle3"), "bfloat16") is None
    assert choose_draft_cache(engine("medusa"), FP8) is None
    assert choose_draft_cache(engine("mtp", use_mla=True, index_topk=2048), FP8) is None
