"""An engine whose weights are a GGUF file, which vLLM reads through vllm-gguf-plugin."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from glm5_sm120_patch.checkpoint.gguf.names import INSTALL
from glm5_sm120_patch.core import host, settings
from glm5_sm120_patch.core.errors import Refusal

if TYPE_CHECKING:
    from glm5_sm120_patch.checkpoint.gguf.header import Header
    from glm5_sm120_patch.shim.plan import Plan

FEATURE = "GGUF"
NEEDS_PLUGIN = f"vLLM reads GGUF files only with vllm-gguf-plugin. {INSTALL}"


def is_left_to_plugin() -> bool:
    return not host.source_of("vllm.model_executor.model_loader.gguf_loader")


def add_to(plan: Plan, vllm_config: Any) -> None:
    if "gguf" not in _formats(vllm_config):
        # The plugin would have put the config's folder here.
        if vllm_config.model_config.model.lower().endswith(".gguf"):
            raise Refusal(f"{NEEDS_PLUGIN} If you set VLLM_PLUGINS, add gguf to it.")
        return
    # Compiled graphs hold the tensors' types, and the plan is part of their cache's key.
    plan["gguf"] = checked_header(vllm_config).digest
    plan["features"].append(FEATURE)


def _formats(vllm_config: Any) -> tuple[str | None, str]:
    return vllm_config.model_config.quantization, vllm_config.load_config.load_format


def check_release() -> None:
    if not is_left_to_plugin():
        raise Refusal(
            f"vLLM {host.vllm_version()} reads GGUF files by itself, and does not know GLM-5's. "
            "Upgrade to vLLM 0.24 or newer, with vllm-gguf-plugin."
        )


def checked_header(vllm_config: Any) -> Header:
    """Raises Refusal unless this engine can be served from its file."""
    check_release()
    _check_flags(vllm_config)
    from glm5_sm120_patch.checkpoint.gguf import faults, header, metadata

    model, tp = vllm_config.model_config, vllm_config.parallel_config.tensor_parallel_size
    path = model.model_weights or model.model
    if not os.path.isfile(path):
        raise Refusal(
            f"{path} is not a file on this machine. Download the GGUF model, and give the path "
            "of its first shard."
        )
    found = header.read(path)
    config = metadata.config_of(found)
    if differences := list(metadata.differences(config, model.hf_text_config)):
        raise Refusal(
            f"the config of {model.model} is not that of {path}: {'; '.join(differences)}. "
            "Give --tokenizer or --hf-config-path the model that the file was made from."
        )
    problems = list(faults.of_target(found, config, tp))
    if not problems and _draft(vllm_config):
        problems += faults.of_draft(found, config, tp)
    if problems:
        raise Refusal(f"cannot serve {path}: {'; and '.join(p[:-1] for p in problems)}.")
    return found


def _draft(vllm_config: Any) -> Any:
    """The draft's config, if it has weights."""
    draft = getattr(vllm_config.speculative_config, "draft_model_config", None)
    return None if draft is vllm_config.model_config else draft


def _check_flags(vllm_config: Any) -> None:
    parallel, draft = vllm_config.parallel_config, _draft(vllm_config)
    quantization, load_format = _formats(vllm_config)
    in_use = {
        f"--quantization {quantization}": quantization != "gguf",
        f"--load-format {load_format}": load_format != "gguf",
        # The plugin's kernels take every expert to be on this rank.
        "--enable-expert-parallel": parallel.enable_expert_parallel,
        "--data-parallel-size": parallel.data_parallel_size > 1,
        "--enable-lora": vllm_config.lora_config is not None,
        # The plugin chooses its kernels by the size of the batch.
        settings.BATCH_INVARIANT: settings.is_batch_invariant(),
        "a draft other than the file's own MTP layer": draft is not None
        and (vllm_config.speculative_config.method, draft.model)
        != ("mtp", vllm_config.model_config.model),
    }
    for feature, is_in_use in in_use.items():
        if is_in_use:
            raise Refusal(
                f"{feature} is not supported with a GGUF file. "
                "Remove it, or use a safetensors checkpoint."
            )
