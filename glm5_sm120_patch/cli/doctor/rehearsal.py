"""Runs the probes and makes the plan against the installed vLLM, as start-up would.

It is a process of its own, because importing vLLM is slow, and can crash or hang.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Collection
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import glm5_sm120_patch
from glm5_sm120_patch import patches
from glm5_sm120_patch.core import host
from glm5_sm120_patch.core.errors import Refusal, summarise
from glm5_sm120_patch.planning import planner
from glm5_sm120_patch.shim import ledger
from glm5_sm120_patch.shim.patch import Patch

NOT_PROBED = "not probed"


def model_config(architecture: str, dtype: str, fields: dict[str, Any]) -> SimpleNamespace:
    """As much of vLLM's ModelConfig as the plan's rules read."""
    config = SimpleNamespace(**fields)
    return SimpleNamespace(
        model="",
        quantization=None,
        architecture=architecture,
        dtype=dtype,
        hf_config=config,
        hf_text_config=config,
        use_mla=True,
    )


def rehearse(
    sm: int | None, tp: int, dcp: int, model: dict[str, Any] | None, features: Collection[str] = ()
) -> dict[str, Any]:
    """`features` are those that doctor has checked by itself."""
    glm5_sm120_patch.activate()
    from vllm.platforms import current_platform

    has_driver = current_platform.is_cuda()
    answer: dict[str, Any] = {}
    if sm and model:
        try:
            answer["plan"] = planner.make_plan(_engine_config(model, tp, dcp), sm).as_data()
        except Refusal as refusal:
            answer["refusal"] = refusal.args[0]
        except Exception as error:
            answer["plan_error"] = summarise(error)
    features = [*features, *answer.get("plan", {}).get("features", ())]
    answer["patches"] = {p.name: _probe(p, sm, features, has_driver) for p in patches.ALL}
    return answer


def _probe(
    patch: Patch, sm: int | None, features: Collection[str], has_driver: bool
) -> tuple[str, str]:
    if sm and not patch.is_for_gpu(sm):
        return ledger.SKIPPED, f"SM{sm} does not need it"
    if patch.feature and patch.feature not in features:
        return ledger.SKIPPED, f"only for {patch.feature}"
    entry = ledger.entry_for(patch)
    try:
        ledger.require(patch.name)
    except Refusal:
        cannot_import = entry.detail.startswith("wanted the module") and host.source_of(
            patch.installed_target
        )
        # vLLM's compiled ops load only with a driver.
        if not has_driver and (cannot_import or ".ops." in entry.detail):
            return NOT_PROBED, f"vLLM finds no NVIDIA driver: {entry.detail}"
    except Exception as error:
        state = ledger.FAILED if has_driver else NOT_PROBED
        return state, f"importing {patch.target} raised {summarise(error)}"
    return entry.state, entry.detail


def _engine_config(model: dict[str, Any], tp: int, dcp: int) -> SimpleNamespace:
    """`vllm serve` with its defaults. The real VllmConfig would insist on the cards."""
    from vllm import envs
    from vllm.config import AttentionConfig, CacheConfig, LoadConfig
    from vllm.model_executor.models.registry import ModelRegistry

    config = model_config(**model)
    config.registry, config.use_mla = ModelRegistry, not envs.VLLM_MLA_DISABLE
    parallel = SimpleNamespace(
        tensor_parallel_size=tp,
        pipeline_parallel_size=1,
        decode_context_parallel_size=dcp,
        prefill_context_parallel_size=1,
    )
    return SimpleNamespace(
        model_config=config,
        parallel_config=parallel,
        attention_config=AttentionConfig(),
        cache_config=CacheConfig(),
        load_config=LoadConfig(),
        speculative_config=None,
        additional_config={},
    )


if __name__ == "__main__":
    question, answer_file = map(Path, sys.argv[1:])
    answer_file.write_text(json.dumps(rehearse(**json.loads(question.read_text()))))
