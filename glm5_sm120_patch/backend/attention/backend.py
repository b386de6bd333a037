"""What our backend tells vLLM about itself."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from vllm.v1.attention.backend import AttentionBackend, MultipleOf

from glm5_sm120_patch.backend.attention.impl import SparseMLAImpl
from glm5_sm120_patch.backend.attention.metadata import SparseMLAMetadataBuilder
from glm5_sm120_patch.core import host
from glm5_sm120_patch.kernels.common import formats
from glm5_sm120_patch.shim.plan import current_plan


def _cache_format(given: str) -> str:
    """0.25 says "auto" for every layer that declares no quantisation, and its MLA layers do not."""
    is_declared = "kv_quant_mode" in host.source_of(
        "vllm.model_executor.layers.attention.mla_attention"
    )
    plan = current_plan()
    return given if is_declared or plan is None else str(plan["kv_cache_dtype"])


class SparseMLABackend(AttentionBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.bfloat16, torch.float16]
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", "bfloat16", "float16", "fp8_ds_mla"]
    accept_output_buffer = True  # up to 0.19, the layer's other path fails

    @staticmethod
    def get_name() -> str:
        # A stock name would switch on that backend's cache rewrites and warm-ups.
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[SparseMLAImpl]:
        return SparseMLAImpl

    @staticmethod
    def get_builder_cls() -> type[SparseMLAMetadataBuilder]:
        return SparseMLAMetadataBuilder

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def is_sparse(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return [formats.LATENT + formats.ROPE, formats.LATENT]

    @staticmethod
    def get_supported_kernel_block_sizes(*args: Any, **kwargs: Any) -> list[Any]:
        return [MultipleOf(64)]  # the indexer's page, with which we share a block table

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int,
        block_size: int,
        num_kv_heads: int,
        head_size: int,
        cache_dtype_str: str = "auto",
    ) -> tuple[int, int, int]:
        is_fp8 = _cache_format(cache_dtype_str) == "fp8_ds_mla"
        return num_blocks, block_size, formats.FP8_ROW_BYTES if is_fp8 else head_size
