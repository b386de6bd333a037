from __future__ import annotations

from types import ModuleType

from glm5_sm120_patch.core import host
from glm5_sm120_patch.shim.patch import Patch, Wrapper, expect_parameters, under_plan

_QUESTION = "supports_batch_invariance"
_SEAM = f"DeepseekV32IndexerBackend.{_QUESTION}"


def _probe(module: ModuleType) -> dict[str, Wrapper]:
    expect_parameters(module, _SEAM, "")
    return {_SEAM: under_plan(lambda: True)}


PATCH = Patch(
    name="indexer_invariance",
    target="vllm.v1.attention.backends.mla.indexer",
    releases=">=0.32,<0.36",
    reason="Lets the indexer run under VLLM_BATCH_INVARIANT, which our logits obey.",
    remove_when="vLLM's indexer declares it.",
    probe=_probe,
    is_needed=lambda: _QUESTION in host.source_of("vllm.v1.worker.gpu.attn_utils"),
)
