"""A whole layer in the real engine, fused beside unfused. Exits with 1 if it misses a must.

The model is one rank's share of GLM-5 from a GGUF file, with random weights, on a card that poses
as SM120. No all-reduce runs.
A layer's time goes from one attention kernel to the next, under the profiler.
"""

import argparse
import functools
import itertools
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import side_by_side
from harness import pose

CONTEXT, STEPS = 8192, 24
PROMPT = "prompt"
# By ranks, and by the batch or PROMPT: the must and the aim, in microseconds.
TARGETS = {
    8: {1: (77, 55), 4: (115, 90), 32: (355, 290), PROMPT: (8900, 7000)},
    4: {1: (98, 75), 4: (168, 135), 32: (545, 460), PROMPT: (13_000, 10_500)},
}
WHOLE = {
    # It sizes its cache and captures its graphs as a server does, so its memory profile is one's.
    "GLM-5": {"kv_cache_memory_bytes": None, "gpu_memory_utilization": 0.95, "max_num_seqs": 1024},
    "GLM-5.3": {"hf_overrides": {"index_topk_freq": 4, "index_skip_topk_offset": 3}},
}


class Engine(side_by_side.Engine):
    def __init__(self, path, layers, is_fused, decoded_context=CONTEXT, **arguments):
        os.environ["GLM5_SM120_FUSED_LAYER"] = "on" if is_fused else "off"
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # so that the worker poses too
        pose.on_gpu(120)
        started, self._loads = time.monotonic(), side_by_side.timed_loads()
        super().__init__(
            str(path),
            "fp8_ds_mla",
            load_format="auto",
            max_model_len=CONTEXT + 512,
            worker_extension_cls="worker_probes.Probes",
            **{"kv_cache_memory_bytes": 36 * (decoded_context + 512) * 800 * layers} | arguments,
        )
        self._layers, self._start_up = layers, time.monotonic() - started
        self._ask("spread_routes")
        self._cached = self.prompts(32, decoded_context)
        self.seconds(self._cached[:1], 4)

    def start_up(self, _):
        seconds = {"start_up_s": round(self._start_up), "load_s": round(sum(self._loads), 1)}
        return seconds | self._ask("costs_of_loading")

    def layer(self, batch):
        """The launches of the layer whose time is the median, up to the next layer's attention."""
        prompts = self.prompts(1, CONTEXT) if batch == PROMPT else self._cached[:batch]
        if batch != PROMPT:
            self.seconds(prompts, 1)  # into the prefix cache
        self._ask("start_profiling", 0 if batch == PROMPT else STEPS // 3)
        self.seconds(prompts, 1 if batch == PROMPT else STEPS)
        return median_layer(self._ask("stop_profiling_in_order"), self._layers)

    def rate(self, batch):
        """Tokens a second, by the clock."""
        if batch == PROMPT:
            return CONTEXT / self.seconds(self.prompts(1, CONTEXT), 1)
        self.seconds(prompts := self._cached[:batch], 1)
        few, many = (self.seconds(prompts, steps) for steps in (STEPS, 5 * STEPS))
        return batch * 4 * STEPS / (many - few)


def median_layer(launches, layers):
    """Of the layers with experts. The first layer is dense, and the last ends in the sampler."""
    marks = [n for n, (_, _, name) in enumerate(launches) if name.startswith("_attention")]
    pairs = [
        pair for n, pair in enumerate(itertools.pairwise(marks)) if 0 < n % layers < layers - 1
    ]
    pairs.sort(key=lambda pair: launches[pair[1]][0] - launches[pair[0]][0])
    first, last = pairs[len(pairs) // 2]
    return [(at - launches[first][0], *rest) for at, *rest in launches[first : last + 1]]


def write(folder, ranks, layers, dense_layers):
    from harness.gguf_models import convert, wide

    config = side_by_side.share_of(ranks, layers, dense_layers)
    tensors = wide.repeated_tensors_of(config, "q4-k-experts")
    return convert.write(Path(folder, f"{ranks}.gguf"), convert.metadata_of(config), tensors)[0]


def build(*arguments, **keywords):
    return side_by_side.OURS, functools.partial(Engine, *arguments, **keywords)


def layer_rows(pipes, rounds, lists_launches):
    """Yields a row for each target. `pipes` are by ranks, and by whether the layer is fused."""
    for ranks, targets in TARGETS.items():
        pair = {"fused": pipes[ranks, True], "unfused": pipes[ranks, False]}
        for batch, (must, aim) in targets.items():
            seen = side_by_side.in_turn(pair, rounds, "layer", batch)
            times = {k: round(statistics.median(e[-1][0] for e in v), 1) for k, v in seen.items()}
            row = {"ranks": ranks, "batch": batch, **times, "must": must, "aim": aim}
            yield row | {"launches": len(seen["fused"][0]) - 1, "ok": times["fused"] <= must}
            for at, microseconds, name in seen["fused"][0][:-1] if lists_launches else ():
                print(f"{at:10.1f} to {at + microseconds:8.1f}  {name[:70]}", file=sys.stderr)


def whole_rows(path, layers, rounds, models):
    """Yields the rates of all layers. One engine fills an H100, decoding at half the context."""
    for model in models or WHOLE:
        engines = {model: build(path, layers, True, CONTEXT // 2, **WHOLE[model])}
        with side_by_side.running(engines) as pipes:
            row = {"indexers": model} | side_by_side.ask(pipes[model], "start_up", None)
            for batch in (1, 32, PROMPT):
                rates = side_by_side.in_turn(pipes, rounds, "rate", batch)[model]
                row[batch] = round(statistics.median(rates), 1)
            yield row


def rows(folder, options):
    if options.whole is not None:
        yield from whole_rows(write(folder, 8, 78, 3), 78, options.rounds, options.whole)
        return
    paths = {ranks: write(folder, ranks, options.layers, 1) for ranks in TARGETS}
    keys = itertools.product(TARGETS, (True, False))
    engines = {(ranks, fused): build(paths[ranks], options.layers, fused) for ranks, fused in keys}
    with side_by_side.running(engines) as pipes:
        yield from layer_rows(pipes, options.rounds, options.launches)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--launches", action="store_true", help="list the fused layer's launches")
    parser.add_argument(
        "--whole", nargs="*", choices=WHOLE, help="rates of all 78 layers, in 61 GB"
    )
    options, is_ok = parser.parse_args(arguments), True
    with tempfile.TemporaryDirectory() as folder:
        for row in rows(folder, options):
            print(json.dumps(row), flush=True)
            is_ok &= row.get("ok", True)
    return int(not is_ok)


if __name__ == "__main__":
    sys.exit(main())
