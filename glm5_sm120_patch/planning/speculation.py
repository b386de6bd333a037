"""Speculative decoding, where a release or a draft does not suit our backend."""

from __future__ import annotations

from typing import Any

from glm5_sm120_patch.core import host
from glm5_sm120_patch.core.errors import Refusal
from glm5_sm120_patch.planning.cache_format import FP8_DS_MLA

_BUILDER = "vllm.v1.attention.backends.mla.indexer"
# Signs that the builder flattens a ragged batch, or sends it to prefill.
_REMEDIES = ("expanded_block_table", "require_uniform")


def check(vllm_config: Any) -> None:
    """0.16 pads a ragged batch's queries but not their head weights, so the two disagree."""
    source = host.source_of(_BUILDER)
    is_unsafe = "requires_padding" in source and not any(sign in source for sign in _REMEDIES)
    if is_unsafe and vllm_config.speculative_config is not None:
        raise Refusal(
            f"under speculative decoding, vLLM {host.vllm_version()}'s indexer can score one "
            "token with another's weights. Upgrade to vLLM 0.17 or newer, or remove "
            "--speculative-config."
        )


def check_draft_cache(vllm_config: Any, cache: str) -> None:
    """A draft inherits the target's cache format, and only MLA backends have fp8_ds_mla."""
    speculation = vllm_config.speculative_config
    draft = getattr(speculation, "draft_model_config", None)
    if cache != FP8_DS_MLA or draft is None or draft.use_mla:
        return
    has_cache = speculation.method not in ("medusa", "mlp_speculator")
    if has_cache and getattr(speculation, "kv_cache_dtype", None) is None:
        raise Refusal(
            f"the {speculation.method} draft does not use MLA, so it cannot share the {cache} "
            "cache. Pass --kv-cache-dtype bfloat16, or use the model's own MTP draft."
        )
