"""The software and the GPU that a report was made with."""

from __future__ import annotations

from typing import Any

from glm5_sm120_patch.core import host
from glm5_sm120_patch.core.errors import Refusal
from glm5_sm120_patch.core.version import VERSION


def describe_software() -> dict[str, Any]:
    try:
        import torch
        import triton
    except ImportError as error:
        raise Refusal(
            f"this command needs torch and Triton ({error}). Run it in vLLM's environment."
        ) from error
    return {
        "glm5_sm120_patch": VERSION,
        "torch": str(torch.__version__),
        "triton": triton.__version__,
        "vllm": host.vllm_version(),
    }


def describe_gpu(without_one: str) -> dict[str, Any]:
    import torch

    from glm5_sm120_patch.kernels.common.card import INTERPRETED, card_for

    if not torch.cuda.is_available():
        raise Refusal(f"torch finds no NVIDIA GPU. {without_one}")
    if INTERPRETED:
        raise Refusal("Triton's interpreter would run instead of the GPU. Unset TRITON_INTERPRET.")
    gpu = torch.cuda.get_device_properties(0)
    sm = gpu.major * 10 + gpu.minor
    if sm < 80:
        raise Refusal(f"{gpu.name} is SM{sm}, and the kernels need SM80 or newer.")
    return {
        "name": gpu.name,
        "sm": sm,
        "compiled_for": card_for(torch.device("cuda", 0)).sm,
        "multiprocessors": gpu.multi_processor_count,
        "l2_bytes": gpu.L2_cache_size,
    }
