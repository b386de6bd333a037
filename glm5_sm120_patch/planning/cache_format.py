"""What --kv-cache-dtype means when we serve."""

from __future__ import annotations

from glm5_sm120_patch.core import host
from glm5_sm120_patch.core.errors import Refusal

FP8_DS_MLA = "fp8_ds_mla"
# Per-tensor fp8 ruins these models' small latents, so each e4m3 name means per-group scales.
_FP8_NAMES = ("fp8", "fp8_e4m3", FP8_DS_MLA)


def choose(requested: str, model_dtype: str, sm: int, why_no_fp8: str | None = None) -> str:
    """Return fp8_ds_mla or the model's dtype."""
    # vLLM's cache writers disagree on the type of a float16 model's rope bytes.
    fp8_is_safe = model_dtype == "bfloat16" and not why_no_fp8
    if requested == "auto":
        return FP8_DS_MLA if fp8_is_safe and host.stock_defaults_to_fp8_cache(sm) else model_dtype
    if requested == model_dtype:
        return model_dtype
    if requested not in _FP8_NAMES:
        raise Refusal(
            f"a {model_dtype} model cannot use --kv-cache-dtype {requested}. "
            f"Pass --kv-cache-dtype {model_dtype}" + (" or fp8." if fp8_is_safe else ".")
        )
    if why_no_fp8:
        raise Refusal(f"{why_no_fp8}. Pass --kv-cache-dtype {model_dtype}.")
    if not fp8_is_safe:
        raise Refusal(
            f"the fp8 cache needs a bfloat16 model, and this one runs in {model_dtype}. "
            f"Pass --dtype bfloat16, or --kv-cache-dtype {model_dtype}."
        )
    return FP8_DS_MLA


def vllm_name(cache_format: str) -> str:
    """Every release's cache writer knows the model's dtype as "auto"; not all know its name."""
    return FP8_DS_MLA if cache_format == FP8_DS_MLA else "auto"
