"""Whose kernels multiply a safetensors checkpoint's NVFP4, int4 or MXFP4 weights."""

import contextlib
import os
from pathlib import Path
from typing import Any

from glm5_sm120_patch.checkpoint import global_scales, shards
from glm5_sm120_patch.checkpoint.files import Files, Folder
from glm5_sm120_patch.checkpoint.locate import HUB_NAME
from glm5_sm120_patch.checkpoint.quantization import Quantization
from glm5_sm120_patch.core import host, settings, vllm_traits
from glm5_sm120_patch.core.errors import Refusal
from glm5_sm120_patch.models.spec import ModelSpec
from glm5_sm120_patch.planning import driver, limits, nvcc, offload

FEATURE = "our 4-bit kernels"
_CHOICES = ("auto", "ours", "vllm")
_SAMPLED_SHARDS = 4


def why_ours(spec: ModelSpec, vllm_config: Any, sm: int) -> str | None:
    """Say why our kernels take these weights, or None if vLLM's do.

    Raises Refusal if the user asks for ours, and they cannot.
    """
    asked, weights = settings.choice(settings.FOUR_BIT, _CHOICES), Quantization.of(spec)
    if asked == "vllm" or not weights.is_read_by_us:
        return None
    obstacle = why_unavailable() or _unsupported_flag(vllm_config)
    if asked == "ours":
        if obstacle:
            raise Refusal(f"{settings.FOUR_BIT}=ours cannot be had: {obstacle}. Or unset it.")
        return f"{settings.FOUR_BIT} is ours"
    kernels = vllm_config.kernel_config
    if obstacle or {kernels.moe_backend, kernels.linear_backend} != {"auto"}:
        return None
    if offload.is_used(vllm_config):
        return "only with them do offloaded experts follow the traffic"
    try:
        driver.check_marlin(spec, vllm_config, sm)
    except Refusal:
        return "the driver is too old for Marlin"
    if weights.has_nvfp4 and not weights.keeps_inputs and nvcc.why_no_nvfp4_experts(sm):
        return "vLLM's need an nvcc that this machine lacks"
    if weights.has_nvfp4 and _has_unequal_scales(vllm_config):
        return "vLLM's would give fused matrices one global scale"
    # Our layers lack vLLM's parameter names, and dummy bytes would make their scales NaN.
    if offload.names_parameters(vllm_config) or vllm_config.load_config.load_format == "dummy":
        return None
    on_marlin = driver.groups_on_marlin(weights, vllm_config, sm)
    if all(group in on_marlin for group in weights.groups or [weights] if group.is_read_by_us):
        return "they decode faster than Marlin, which vLLM would take"
    return None


def can_take(weights: Quantization) -> bool:
    return weights.is_read_by_us and not why_unavailable()


def is_asked_for(weights: Quantization) -> bool:
    return weights.is_read_by_us and settings.choice(settings.FOUR_BIT, _CHOICES) == "ours"


def why_unavailable() -> str | None:
    """Say why no engine here could have our kernels. Without a vLLM, a recent one is assumed."""
    if settings.choice(settings.FOUR_BIT, _CHOICES) == "vllm":
        return f"{settings.FOUR_BIT} is vllm"
    if host.vllm_version() and not vllm_traits.TAKES_OUR_FOUR_BIT_LAYERS():
        return f"they need vLLM 0.35 or newer, and this is {host.vllm_version()}. Upgrade it"
    return None


def describe(spec: ModelSpec, reason: object) -> str | None:
    """Say whose kernels a plan gives these weights, if there was a choice."""
    if reason:
        return f"Our kernels multiply the 4-bit weights, since {reason}."
    if can_take(Quantization.of(spec)):
        return f"vLLM's kernels multiply the 4-bit weights. {settings.FOUR_BIT}=ours chooses ours."
    return None


def _unsupported_flag(vllm_config: Any) -> str | None:
    flags = limits.flags_against_packed_weights(vllm_config)
    flags["--quantization-config"] = getattr(vllm_config.model_config, "quantization_config", None)
    # These restore the parameters of the engine that saved them.
    loader = vllm_config.load_config.load_format
    flags[f"--load-format {loader}"] = "sharded" in loader or loader == "tensorizer"
    found = next((flag for flag in flags if flags[flag]), None)
    return found and f"they do not support {found}. Remove that"


def _has_unequal_scales(vllm_config: Any) -> bool:
    """Compare the global scales. Before a download a few shards must do: the load checks all."""
    with contextlib.suppress(Refusal, OSError):  # the load will say what is wrong with the files
        if files := _files_of(vllm_config):
            tensors = shards.read(files, _SAMPLED_SHARDS if files.is_remote else None).tensors
            return bool(global_scales.compare(files, tensors).unequal)
    return False


def _files_of(vllm_config: Any) -> Files | None:
    model = vllm_config.model_config
    if os.path.isdir(model.model):
        return Folder(Path(model.model))
    if not HUB_NAME.fullmatch(model.model) or os.environ.get("VLLM_USE_MODELSCOPE"):
        return None
    from glm5_sm120_patch.checkpoint import hub

    access = hub.Access(model.revision, vllm_config.load_config.download_dir, model.hf_token)
    cached = hub.cached(model.model, access)
    if cached and shards.are_among(cached) and not shards.read(cached, _SAMPLED_SHARDS).faults:
        return cached
    return hub.open_repository(model.model, access)
