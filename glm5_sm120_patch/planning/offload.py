"""What --cpu-offload-gb means for an engine, and whether its nodes can hold that."""

import contextvars
from typing import Any

from glm5_sm120_patch import models
from glm5_sm120_patch.checkpoint.quantization import Quantization
from glm5_sm120_patch.core import host, host_memory
from glm5_sm120_patch.core.errors import Refusal
from glm5_sm120_patch.models import tensors
from glm5_sm120_patch.shim.plan import Plan

FEATURE = "offloaded experts"
_GIB = 1 << 30
_SPARE_GIB = 1  # for each rank, which has yet to load and compile
is_step_default = contextvars.ContextVar("is_step_default", default=False)
"""Whether the user left the step of the engine that is being configured to vLLM."""


def asked_gib(vllm_config: Any) -> float:
    offload = getattr(vllm_config, "offload_config", None)  # from vLLM 0.17
    return float((offload.uva if offload else vllm_config.cache_config).cpu_offload_gb)


def names_parameters(vllm_config: Any) -> bool:
    """Return whether the user chose what to offload, by names that are vLLM's layers' own."""
    offload = getattr(vllm_config, "offload_config", None)
    return bool(offload and (offload.uva.cpu_offload_params or offload.prefetch.offload_params))


def is_used(vllm_config: Any) -> bool:
    """Return whether experts on our kernels would follow the traffic."""
    return bool(asked_gib(vllm_config)) and not names_parameters(vllm_config)


def raise_step(vllm_config: Any) -> None:
    scheduler = vllm_config.scheduler_config
    usual, most = scheduler.max_num_batched_tokens, scheduler.max_num_seqs
    if is_step_default.get():
        larger = min(step_tokens(usual), most * vllm_config.model_config.max_model_len)
        scheduler.max_num_batched_tokens = max(usual, larger)


def step_tokens(usual: int) -> int:
    """Raise vLLM's default step, since each step of a prompt copies every absent expert once.

    Small cards, for which it is below 8,192, have no room for the largest.
    """
    return max(usual, 16_384) if usual >= 8192 else 8192


def check_gpu(sm: int, gib: float) -> None:
    if gib and sm == host.SPARK_SM:
        raise Refusal(
            "a DGX Spark has one memory, so offload frees none of it. Remove --cpu-offload-gb."
        )


def check_node(plan: Plan, vllm_config: Any, ranks: int, nodes: int) -> None:
    """Compare what this node's ranks will pin with its free memory. Nothing pinned is swapped."""
    if not (asked := asked_gib(vllm_config)):
        return
    here = ranks // nodes
    each = min(asked, (plan.gguf_bytes or _bytes_of_layers(vllm_config)) / ranks / _GIB)
    available = host_memory.available_bytes() / _GIB
    if (most := available / here - _SPARE_GIB) < each:
        raise Refusal(
            f"--cpu-offload-gb {asked:g} would pin {each * here:.1f} GiB for this node's {here} "
            f"rank{'s' * (here > 1)}, and {available:.1f} GiB are available to them. Lower it to "
            f"{max(int(most), 0)}, free some memory, or raise the container's limit."
        )


def _bytes_of_layers(vllm_config: Any) -> float:
    """Estimate a safetensors checkpoint's, with an unknown format at its least."""
    spec = models.spec_of(vllm_config.model_config)
    bits = Quantization.of(spec).bits or 2
    held = (each for each in tensors.target(spec) if tensors.layer_of(each.name) is not None)
    return sum(each.values for each in held) * bits / 8
