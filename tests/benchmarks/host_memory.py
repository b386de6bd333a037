"""Whole layers of GLM-5 with some experts in host memory. Exits with 1 if it misses a must.

The engines have default flags, on a card that poses as SM120. Times are by the clock, in
milliseconds for each layer with experts.
"""

import argparse
import functools
import json
import os
import random
import sys
import tempfile
import time
from pathlib import Path

import llama_kernels
import routed_model
import side_by_side
from harness import pose
from routed_model import LAYER_GIB, STEPS

from glm5_sm120_patch.cli.bench import gguf_shapes, measure
from glm5_sm120_patch.verify.samples import Sampler

LAYERS, PROMPT = 4, 16_384
WORK = {"one request": (1, 600), "eight requests": (8, 100), "prompt": (0, 1)}  # and new tokens
# By the percentage of experts on the card: the must and the aim for each kind of work.
TARGETS = {
    25: ((2.6, 2.0), (22, 17), (210, 120)),
    50: ((1.5, 1.1), (12, 9.5), (180, 115)),
    75: ((0.8, 0.6), (4.9, 3.8), (150, 110)),
}
ARGUMENTS = {"max_model_len": PROMPT + 128, "max_num_seqs": 8, "enable_prefix_caching": False}


def prompts_for(requests):
    """Requests start far apart in the routes. With none, it is one long prompt."""
    starts = [[100 + number * (STEPS // 9)] for number in range(requests)]
    return starts or [random.choices(range(STEPS), k=PROMPT)]


class Engine(side_by_side.Engine):
    def __init__(self, path, held):
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # so that the worker poses too
        pose.on_gpu(120)
        super().__init__(
            str(path),
            "fp8_ds_mla",
            load_format="auto",
            max_num_batched_tokens=None,
            kv_cache_memory_bytes=1 << 30,
            cpu_offload_gb=LAYERS * LAYER_GIB * (1 - held / 100),
            **ARGUMENTS,
        )

    def milliseconds(self, work):
        from vllm import SamplingParams

        requests, steps = WORK[work]
        greedy = SamplingParams(temperature=0, max_tokens=steps, ignore_eos=True)
        prompts = [{"prompt_token_ids": each} for each in prompts_for(requests)]
        self.seconds([{"prompt_token_ids": [0]}], 100)  # so that the card holds a request's experts
        started = time.perf_counter()
        outputs = self._llm.generate(prompts, greedy, use_tqdm=False)
        seconds = time.perf_counter() - started
        for each in outputs:
            routed_model.expect_routes_followed(each.prompt_token_ids, each.outputs[0].token_ids)
        return round(1000 * seconds / steps / LAYERS, 2)


def engine_rows(path):
    engines = {held: (side_by_side.OURS, functools.partial(Engine, path, held)) for held in TARGETS}
    with side_by_side.running(engines) as pipes:
        for held, targets in TARGETS.items():
            for work, (must, aim) in zip(WORK, targets, strict=True):
                ours = min(side_by_side.ask(pipes[held], "milliseconds", work) for _ in range(2))
                row = {"on_card": held, "work": work, "ms": ours, "must": must, "aim": aim}
                yield row | {"ok": ours <= must}


def peer_rows(folder):
    """llama.cpp's experts alone, all on the CPU, with uniform routes."""
    library, sampler = llama_kernels.Library(folder, "cpu"), Sampler("cuda")
    for name in ("Q4_K", "IQ2_XS"):
        for tokens in (1, 8):
            shape = gguf_shapes.experts(name, tokens, (routed_model.EXPERTS, 6144, 2048))
            draws = [shape.draw(sampler) for _ in range(8)]
            us, out = library.time(llama_kernels.experts, [each.inputs for each in draws])
            is_right = draws[-1].error(out.cuda()) < measure.PEER_DISSIMILARITY
            yield {"llama.cpp": name, "tokens": tokens, "ms": round(us / 1000, 2), "ok": is_right}


def served_rows(path, layers, gib):
    """`vllm serve` on a model that the card could not hold, once it has read the file."""
    import torch
    from harness import loopback
    from harness.engine.http_client import HttpClient

    os.environ.update(loopback.ENVIRONMENT, GLM5_SM120_PATCH=side_by_side.OURS)
    os.environ.update(TRITON_OVERRIDE_ARCH="sm120", VLLM_USE_FLASHINFER_SAMPLER="0")
    size, started = sum(each.stat().st_size for each in path.parent.iterdir()), time.monotonic()
    server = HttpClient(str(path), ARGUMENTS | {"kv_cache_dtype": "fp8", "cpu_offload_gb": gib})
    try:
        row = {"layers": layers + 1, "file_gib": round(size / 2**30, 1), "offload_gib": gib}
        row["start_up_s"] = round(time.monotonic() - started)
        server.complete([[0]], 100, False)
        for work, (requests, steps) in WORK.items():
            prompts, started = prompts_for(requests), time.perf_counter()
            for each in server.complete(prompts, steps, False):
                routed_model.expect_routes_followed(each.prompt, each.tokens)
            row[work] = round((requests * steps or PROMPT) / (time.perf_counter() - started), 1)
    finally:
        server.process.terminate()
        server.process.wait()
    yield row | {"ok": size > torch.cuda.get_device_properties(0).total_memory}


def rows(options, folder, overflow):
    layers = options.serve or LAYERS
    if options.routes:
        routes = routed_model.recorded_routes(options.routes, layers)
    else:
        routes = routed_model.seeded_routes()
    path = routed_model.write(routes, layers, folder, options.overflow and overflow)
    if options.serve:
        yield from served_rows(path, layers, options.cpu_offload_gb)
        return
    yield from engine_rows(path)
    yield from peer_rows(options.ggml) if options.ggml else ()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--routes", help="an .npz of recorded routes (default: seeded ones)")
    parser.add_argument("--ggml", help="a folder with llama.cpp's libggml-base and libggml-cpu")
    parser.add_argument("--serve", type=int, metavar="LAYERS", help="tokens a second over HTTP")
    parser.add_argument("--cpu-offload-gb", type=float, default=32, help="for --serve")
    parser.add_argument("--overflow", help="a folder for half of the model, if TMPDIR is small")
    options, is_ok = parser.parse_args(), True
    with (
        tempfile.TemporaryDirectory() as folder,
        tempfile.TemporaryDirectory(dir=options.overflow) as overflow,
    ):
        for row in rows(options, Path(folder), Path(overflow)):
            print(json.dumps(row), flush=True)
            is_ok &= row["ok"]
    return int(not is_ok)


if __name__ == "__main__":
    sys.exit(main())
