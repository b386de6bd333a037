from __future__ import annotations

from types import ModuleType
from typing import Any

from glm5_sm120_patch.planning import decide
from glm5_sm120_patch.planning import gguf as gguf_plan
from glm5_sm120_patch.shim.patch import Patch, Wrapper, expect_parameters, shadowed

_SEAM = "EngineArgs.create_speculative_config"


def _probe(module: ModuleType) -> dict[str, Wrapper]:
    expect_parameters(module, _SEAM, "self, target_model_config, target_parallel_config")
    return {_SEAM: _create}


def _create(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    """There is no plan yet, but only we can serve such a model from such a file."""
    target = args[0] if args else kwargs["target_model_config"]
    if target.quantization != "gguf" or target.architecture not in decide.ARCHITECTURES:
        return wrapped(*args, **kwargs)
    # From 0.30 the draft would look for a config.json beside the file.
    with shadowed(target, "model_weights", ""):
        return wrapped(*args, **kwargs)


PATCH = Patch(
    name="gguf_draft_config",
    target="vllm.engine.arg_utils",
    releases=">=0.24,<0.36",
    reason="Takes the MTP draft's config from where the target's came, not from the GGUF file.",
    remove_when="vllm-gguf-plugin supports MTP drafts.",
    probe=_probe,
    is_needed=gguf_plan.is_left_to_plugin,
    feature=gguf_plan.FEATURE,
)
