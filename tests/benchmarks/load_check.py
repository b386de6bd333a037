"""The time that the check of values adds to loading weights onto a GPU, from the page cache.

Only the weights' own load is timed, without building the model or repacking, and a disk is slower.
Exits with 1 if the check adds more than the limit.
"""

import contextlib
import functools
import json
import math
import os
import statistics
import sys
import tempfile
from pathlib import Path

import side_by_side
import torch
from harness import repeated_loads
from harness.gguf_models import convert, wide
from harness.models import quantize
from safetensors.torch import save_file

from glm5_sm120_patch.checkpoint import config
from glm5_sm120_patch.models.tensors import target

LIMIT, ROUNDS = 0.05, 3
FORMATS = ("bf16", "fp8", "gguf")
CONFIG = side_by_side.CONFIG | {"num_hidden_layers": 6, "first_k_dense_replace": 1}


class Loads:
    def __init__(self, name, folder):
        os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", GLM5_SM120_SELF_TEST="off")
        Path(folder).mkdir()
        model = _write_gguf(folder) if name == "gguf" else _write_safetensors(name, folder)
        self._load = repeated_loads.loader_of(
            model, max_model_len=1024, enforce_eager=True, gpu_memory_utilization=0.1
        )
        self._seconds = side_by_side.timed_loads()

    def seconds(self, is_checked):
        from unittest import mock

        from glm5_sm120_patch.backend.loading.screen import Screen

        unchecked = {
            "suspects": lambda _: (),
            "before_repacking": lambda _: contextlib.nullcontext(),
        }
        with contextlib.nullcontext() if is_checked else mock.patch.multiple(Screen, **unchecked):
            self._load()
        return self._seconds[-1]


def _write_gguf(folder):
    tensors = wide.tensors_of(CONFIG, "q4-k-experts")
    return str(*convert.write(Path(folder, "model.gguf"), convert.metadata_of(CONFIG), tensors))


def _write_safetensors(name, folder):
    form, tensors = quantize.FORMATS["fp8"], {}
    declared = {"quantization_config": form.config} if name == "fp8" else {}
    Path(folder, "config.json").write_text(json.dumps(CONFIG | declared))
    for weight in target(config.read(CONFIG, folder, takes_defaults=False)[0]):
        values = torch.randn(weight.shape) / math.sqrt(weight.shape[-1])
        parts = {weight.leaf: values.bfloat16()}
        if declared and weight.module.rpartition(".")[2] in form.modules:
            parts, _ = form.write(values)
        for module in weight.modules():
            tensors |= {f"{module}.{leaf}": part.clone() for leaf, part in parts.items()}
    save_file(tensors, Path(folder, "model.safetensors"))
    return folder


def main():
    with tempfile.TemporaryDirectory() as root:
        engines = {
            name: (side_by_side.OURS, functools.partial(Loads, name, f"{root}/{name}"))
            for name in FORMATS
        }
        with side_by_side.running(engines) as pipes:
            rows = [_measure(name, pipe) for name, pipe in pipes.items()]
    print(*map(json.dumps, rows), sep="\n")
    return any(row["added"] > LIMIT for row in rows)


def _measure(name, pipe):
    seconds = functools.partial(side_by_side.ask, pipe, "seconds")
    seconds(False)
    pairs = [(seconds(True), seconds(False)) for _ in range(ROUNDS)]
    checked, unchecked = map(statistics.median, zip(*pairs, strict=True))
    return {
        "format": name,
        "unchecked_s": round(unchecked, 4),
        "checked_s": round(checked, 4),
        "first_checked_s": round(pairs[0][0], 4),  # CUDA loads each kernel at its first use
        "added": round(checked / unchecked - 1, 4),
    }


if __name__ == "__main__":
    sys.exit(main())
