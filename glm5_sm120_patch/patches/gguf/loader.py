from __future__ import annotations

import importlib
from types import ModuleType
from typing import Any

from glm5_sm120_patch.checkpoint.gguf.names import PLUGIN_RELEASE
from glm5_sm120_patch.core.errors import Refusal
from glm5_sm120_patch.planning import gguf as gguf_plan
from glm5_sm120_patch.shim.patch import Mismatch, Patch, Wrapper, expect_parameters
from glm5_sm120_patch.shim.plan import plan_of

_SEAM = "GGUFModelLoader.load_model"
_MOE = "x, w1, w2, topk_weights, topk_ids, qweight_type, qweight_type2, activation"
_USED = (
    ("loader", _SEAM, "self, vllm_config, model_config, prefix"),
    ("quantization", "GGUFConfig.get_quant_method", "self, layer, prefix"),
    ("quantization.linear", "_fused_mul_mat_gguf", "x, qweight, qweight_type"),
    ("quantization.fused_moe", "_fused_moe_gguf", _MOE),
    ("ops", "ggml_moe_a8_vec", "X, W, topk_ids, top_k, quant_type, row, tokens"),
)


def _probe(module: ModuleType) -> dict[str, Wrapper]:
    try:
        for name, path, parameters in _USED:
            expect_parameters(importlib.import_module(f"vllm_gguf_plugin.{name}"), path, parameters)
    except (ImportError, Mismatch) as error:
        raise Mismatch(PLUGIN_RELEASE, f"other code ({error})") from None
    return {_SEAM: _load_model}


def _load_model(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    def load(vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
        plan = plan_of(vllm_config)
        if not plan or gguf_plan.FEATURE not in plan["features"]:
            return wrapped(*args, **kwargs)
        from glm5_sm120_patch.backend.gguf.loader import Loader

        # Again, because this may be another node, with a copy of its own.
        header = gguf_plan.checked_header(vllm_config)
        if header.digest != plan["gguf"]:
            raise Refusal(
                f"{header.shards[0]} is another quantisation than the engine was planned for. "
                "Give every node the same file."
            )
        is_draft = model_config.hf_config.model_type.endswith("_mtp")
        tp = vllm_config.parallel_config.tensor_parallel_size
        loader = Loader(vllm_config.load_config, header, is_draft, tp)
        return loader.load(vllm_config, model_config, prefix)

    return load(*args, **kwargs)


PATCH = Patch(
    name="gguf_loader",
    target="vllm_gguf_plugin.loader",
    releases=">=0.24,<0.36",
    reason="Loads GLM-5 and its MTP layer from a GGUF file, whose layout the plugin does not know.",
    remove_when="vllm-gguf-plugin loads glm-dsa files, and checks that they are whole.",
    probe=_probe,
    is_needed=gguf_plan.is_left_to_plugin,
    feature=gguf_plan.FEATURE,
)
