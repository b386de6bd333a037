"""vLLM's compiled kernels that cannot serve here, as when the driver is too old for their PTX."""

import ctypes
import dataclasses
import functools
import importlib.util
import re
import subprocess
from pathlib import Path
from typing import Any

from glm5_sm120_patch.checkpoint.quantization import Quantization
from glm5_sm120_patch.core import host, vllm_traits
from glm5_sm120_patch.core.errors import Refusal
from glm5_sm120_patch.core.log import logger
from glm5_sm120_patch.models import tensors
from glm5_sm120_patch.models.spec import ModelSpec, is_mtp

# Each kernel's library in vLLM's folder.
_LIBRARIES = {
    "Marlin's experts": "_moe_C*.so",
    "dense Marlin": "_C*.so",
    "FlashAttention 2": "vllm_flash_attn/_vllm_fa2_C*.so",
}
_ENTRY = re.compile(r"arch = sm_(\d+)\w*\s+code version = \[(\d+),(\d+)\]")


def version() -> tuple[int, int] | None:
    """Return the newest CUDA that the driver runs, or None without one. It does not start CUDA."""
    found = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(found))
    except OSError:
        return None
    return (found.value // 1000, found.value % 1000 // 10) if found.value else None


def why_cannot_run(kernel: str, sm: int) -> str | None:
    """Say why this machine cannot run a kernel that `_LIBRARIES` names, and which driver could."""
    found = version()
    if found is None or (needed := _needed(kernel, sm)) is None or found >= needed:
        return None
    return (
        f"vLLM {host.vllm_version()} has no binary of {kernel} for SM{sm}, so that needs a driver "
        f"for CUDA {needed[0]}.{needed[1]} or newer, and this one is for {found[0]}.{found[1]}"
    )


def choose_tower_backend(model_config: Any, sm: int) -> None:
    """Give a vision tower Triton's attention, if it would take FlashAttention 2 and fail."""
    images = getattr(model_config, "multimodal_config", None)
    if not images or getattr(images.mm_encoder_attn_backend, "name", "FLASH_ATTN") != "FLASH_ATTN":
        return
    if cause := why_cannot_run("FlashAttention 2", sm):
        from vllm.v1.attention.backends.registry import AttentionBackendEnum

        logger.info("glm5_sm120_patch: the vision tower takes TRITON_ATTN: %s.", cause)
        images.mm_encoder_attn_backend = AttentionBackendEnum.TRITON_ATTN


@functools.cache
def _needed(kernel: str, sm: int) -> tuple[int, int] | None:
    """Return the CUDA release of the kernel's PTX, or None if it has a binary for this GPU.

    The library itself is read, because a build from source has other binaries than a wheel.
    """
    tools = _files("triton", "backends/nvidia/bin/cuobjdump")
    for library in _files("vllm", _LIBRARIES[kernel]) if tools else ():
        listing = subprocess.run([tools[0], library], capture_output=True, text=True).stdout
        for unit in listing.split("Fatbin ptx code")[1:]:  # its binaries follow its PTX
            (target, major, minor), *binaries = (map(int, each) for each in _ENTRY.findall(unit))
            if target == 80 and all(built // 10 != sm // 10 for built, *_ in binaries):
                # PTX 9.2 came with CUDA 13.2, and 8.7 with 12.8.
                return major + 4, minor + (major == 8 and minor > 5)
    return None


def _files(package: str, pattern: str) -> list[Path]:
    spec = importlib.util.find_spec(package)
    return sorted(Path(spec.origin).parent.glob(pattern)) if spec and spec.origin else []


_MARLIN_BY_OPTION = {"moe_backend": "Marlin's experts", "linear_backend": "dense Marlin"}


def groups_on_marlin(weights: Quantization, vllm_config: Any, sm: int) -> list[Quantization]:
    """List the formats for which vLLM would choose Marlin."""
    # NVFP4's other kernels need Blackwell, and take no adapters.
    only_marlin = ("int4", "NVFP4") if sm < 100 or vllm_config.lora_config else "int4"
    groups = weights.groups or [weights]
    return [group for group in groups if group.keeps_inputs or group.name.endswith(only_marlin)]


def check_marlin(spec: ModelSpec, vllm_config: Any, sm: int, beside_ours: bool = False) -> None:
    weights = Quantization.of(spec)
    groups = groups_on_marlin(weights, vllm_config, sm)
    groups = [group for group in groups if not (beside_ours and group.is_read_by_us)]
    on_marlin = dataclasses.replace(weights, groups=tuple(groups)) if weights.groups else weights
    for option, kernel in _MARLIN_BY_OPTION.items():
        asked = getattr(vllm_config.kernel_config, option, "auto")
        is_named = "marlin" in (asked, getattr(vllm_config.speculative_config, option, None))
        is_taken = is_named or (groups and asked == "auto")
        fault = _fault(kernel, spec, weights, sm) if is_taken else None
        if fault and (is_named or _quantises(spec, on_marlin, experts=option == "moe_backend")):
            raise Refusal(fault)
    _check_mxfp8_experts(spec, weights, vllm_config, sm)


def _check_mxfp8_experts(spec: ModelSpec, weights: Quantization, vllm_config: Any, sm: int) -> None:
    """Refuse MXFP8 experts if Marlin cannot run. vLLM's other kernels for them need SM100."""
    draft, layers = vllm_config.speculative_config, weights.mxfp8_experts
    in_target = layers - set(spec.draft_layers)
    named = getattr(vllm_config.kernel_config, "moe_backend", "auto")
    if not in_target:
        named = getattr(draft, "moe_backend", None) or named
    is_used = in_target or (layers and is_mtp(getattr(draft, "method", None)))
    if is_used and named == "auto" and (cause := why_cannot_run("Marlin's experts", sm)):
        fix = "" if in_target else ", or serve without MTP"
        raise Refusal(f"{cause}. This checkpoint's MXFP8 experts use it. Update the driver{fix}.")


def _fault(kernel: str, spec: ModelSpec, weights: Quantization, sm: int) -> str | None:
    if cause := why_cannot_run(kernel, sm):
        return (
            f"{cause}. Update the driver, or name other kernels: for int4 weights, "
            "--moe-backend triton --linear-backend triton."
        )
    if weights.has_nvfp4 and spec.dtype == "bfloat16" and vllm_traits.MARLIN_LOSES_SCALES():
        return (
            f"Marlin would serve these NVFP4 weights, and in vLLM {host.vllm_version()} it "
            "reads their small scales as zero. Upgrade to vLLM 0.19 or newer."
        )
    return None


def _quantises(spec: ModelSpec, weights: Quantization, experts: bool) -> bool:
    matrices = (t for t in tensors.target(spec) if t.is_quantisable and bool(t.experts) == experts)
    return any(weights.covers(next(matrix.modules())) for matrix in matrices)
