"""The checkpoints that people download, as `vllm serve` on a GPU."""

import importlib.util
import os
import shutil
import time
from dataclasses import replace
from types import SimpleNamespace

from engines.gpu.scenarios import BF16, FLASH, GLM5, OURS, PROMPTS
from harness import ranks_on_gpus
from harness.engine.pool import Pool
from harness.engine.scenario import mtp
from harness.gguf_models import files
from harness.gguf_models.spec import GgufSpec

HAS_TILELANG = bool(importlib.util.find_spec("tilelang"))
FLASH_GGUF = GgufSpec(
    family="flash", layers="LFLF", top_k=2048, hidden=1024, vocabulary=4096, mtp=True, mix="flash"
)
FLASH_NVFP4 = replace(
    FLASH, quantization="flash-linear-attention", mhc=True, vision=True, tower=True
)
TEXT_ONLY = {"language_model_only": True}
ON_GPU = replace(
    OURS,
    batches={},
    engine_args=BF16 | mtp(1) | TEXT_ONLY | {"kernel_config": {"enable_jit_warmup": HAS_TILELANG}},
    faults=(*OURS.faults, "skip_autotuning", *["mix_streams_in_torch"] * (not HAS_TILELANG)),
)
_TWO_RANKS = replace(ON_GPU, engine_args=ON_GPU.engine_args | {"tensor_parallel_size": 2})
_FOLDERS = os.environ["PATH"].split(os.pathsep)
_NO_NVCC = {
    "PATH": os.pathsep.join(each for each in _FOLDERS if not shutil.which("nvcc", path=each)),
    "CUDA_HOME": os.devnull,
}


def _without_nvcc(form):
    model = replace(GLM5, quantization=form, mtp=True)
    return replace(OURS, model=model, batches={}, engine_args=BF16 | mtp(1), environment=_NO_NVCC)


SCENARIOS = {
    "flash-gguf-tp2": replace(_TWO_RANKS, model=replace(FLASH_GGUF, heads=2, expert_width=512)),
    "flash-nvfp4-tp2": replace(_TWO_RANKS, model=FLASH_NVFP4),
    "glm5-nvfp4": _without_nvcc("nvfp4-own-scales"),
    "glm5-int4": _without_nvcc("int4"),
}


class AnyPool(Pool):
    """Serves GGUF files and safetensors, with a process for each rank."""

    def write(self, spec, folder):
        return (files.write if isinstance(spec, GgufSpec) else super().write)(spec, folder)

    def play(self, scenario, model, folder):
        seen = SimpleNamespace()
        with ranks_on_gpus.started(scenario, model, folder) as server:
            connection = server.connection()
            if scenario.chats:
                seen.answer = connection.chat(scenario.chats["image"])
            else:
                seen.completions = connection.complete(PROMPTS, 16, True)
            time.sleep(1)  # a rank may write its last report after the answer has left
            seen.metrics, seen.workers = connection.metrics(), server.workers()
        return seen
