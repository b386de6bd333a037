from __future__ import annotations

from collections.abc import Mapping
from types import ModuleType

from glm5_sm120_patch.patches.indexer import logits as indexer_logits
from glm5_sm120_patch.planning import flash
from glm5_sm120_patch.shim.patch import Patch, Wrapper, expect_call, expect_parameters, under_plan

_GUARD = "has_deep_gemm"


def _probe(module: ModuleType) -> Mapping[str, Wrapper]:
    if not flash.imports_logits_late():
        return indexer_logits.PATCH.probe(module)
    expect_parameters(module, _GUARD, "")
    for name in (_GUARD, indexer_logits.PREFILL, indexer_logits.PAGED):
        expect_call(module, name)
    return {_GUARD: under_plan(lambda: True)}


PATCH = Patch(
    name="flash_logits",
    target=flash.INDEXER,
    moved_from=flash.INDEXER_0_30,
    releases=">=0.30,<0.36",
    reason="Does for the pooled indexer what indexer_logits does for the plain one.",
    remove_when="indexer_logits goes.",
    probe=_probe,
    is_needed=flash.is_in_vllm,
    feature=flash.FEATURE,
)
