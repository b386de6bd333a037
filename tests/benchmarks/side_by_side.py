"""Engines on one Hopper card, each in its own process, measured in turn.

The model is one TP8 rank's slice of GLM-5's first six layers, with random weights.
"""

import contextlib
import functools
import json
import multiprocessing
import os
import random
import tempfile
import time
from pathlib import Path

import torch
from harness import loopback
from harness.models.spec import ModelSpec
from wrapt import wrap_function_wrapper

CACHES = ("bfloat16", "fp8_ds_mla")
OURS, STOCK = "force", "off"  # values of GLM5_SM120_PATCH
MODEL = ModelSpec(layers="F" * 6, dense_layers=3, top_k=2048, hidden=6144, vocabulary=19_360)
CONFIG = MODEL.config() | {
    "q_lora_rank": 2048,
    "intermediate_size": 12_288 // 8,
    "moe_intermediate_size": 2048 // 8,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "max_position_embeddings": 202_752,
}


def share_of(ranks, layers, dense_layers):
    """The config of one rank's share of so many of GLM-5's layers."""
    return CONFIG | {
        "num_hidden_layers": layers,
        "first_k_dense_replace": dense_layers,
        **dict.fromkeys(("num_attention_heads", "num_key_value_heads"), 64 // ranks),
        "intermediate_size": 12_288 // ranks,
        "moe_intermediate_size": 2048 // ranks,
    }


class Engine:
    """A benchmark adds its measurements as methods."""

    def __init__(self, folder, cache, load_format="dummy", **arguments):
        from vllm import LLM

        usual = {"max_num_seqs": 32, "max_num_batched_tokens": 8192, "gpu_memory_utilization": 0.1}
        self._llm = LLM(
            folder,
            load_format=load_format,
            skip_tokenizer_init=True,
            kv_cache_dtype=cache,
            **usual | arguments,
        )
        self._random = random.Random(0)

    def prompts(self, count, length):
        """New on each call, so not in the prefix cache."""
        tokens = range(MODEL.vocabulary)
        return [{"prompt_token_ids": self._random.choices(tokens, k=length)} for _ in range(count)]

    def seconds(self, prompts, new_tokens):
        from vllm import SamplingParams

        greedy = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True)
        started = time.perf_counter()
        self._llm.generate(prompts, greedy, use_tqdm=False)
        return time.perf_counter() - started

    def _ask(self, method, *arguments):
        """Calls one of the worker's probes."""
        (answer,) = self._llm.collective_rpc(method, args=arguments)
        return answer


def timed_loads():
    """Returns a list that gets the seconds of each checked load of weights in this process."""
    seconds, module = [], "glm5_sm120_patch.patches.engine._checked_load"

    @contextlib.contextmanager
    def timed(watching, _, args, kwargs):
        torch.cuda.synchronize()
        started = time.monotonic()
        with watching(*args, **kwargs):
            yield
        torch.cuda.synchronize()
        seconds.append(time.monotonic() - started)

    wrap_function_wrapper(module, "CheckedLoad.watching", timed)
    return seconds


@contextlib.contextmanager
def started(engine_class, cache):
    """Yields a pipe to our engine and one to stock vLLM's, by their modes."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        build = functools.partial(engine_class, folder, cache)
        with running({mode: (mode, build) for mode in (OURS, STOCK)}) as pipes:
            yield pipes


@contextlib.contextmanager
def running(engines):
    """Yields a pipe for each name once all engines are up, so that none disturbs another.

    `engines` gives each name a mode, and a function that builds its engine.
    """
    spawn, pipes, processes = multiprocessing.get_context("spawn"), {}, []
    try:
        for name, (mode, build) in engines.items():
            pipes[name], theirs = spawn.Pipe()
            processes.append(spawn.Process(target=_serve, args=(theirs, mode, build)))
            processes[-1].start()
            theirs.close()  # so that a dead engine ends our wait
        for pipe in pipes.values():
            pipe.recv()
        yield pipes
    finally:
        for pipe in pipes.values():
            pipe.close()
        for process in processes:
            process.join()


def _serve(pipe, mode, build):
    os.dup2(2, 1)  # vLLM logs to stdout
    os.environ.update(loopback.ENVIRONMENT, GLM5_SM120_PATCH=mode, VLLM_USE_FLASHINFER_SAMPLER="0")
    engine = build()
    with contextlib.suppress(EOFError, BrokenPipeError):
        pipe.send("ready")
        while True:
            method, argument = pipe.recv()
            pipe.send(getattr(engine, method)(argument))


def ask(pipe, method, argument):
    pipe.send((method, argument))
    return pipe.recv()


def in_turn(pipes, rounds, method, argument):
    """Each engine's results. They alternate, so that a drifting clock slows both alike."""
    results = {name: [] for name in pipes}
    for _ in range(rounds):
        for name, pipe in pipes.items():
            results[name].append(ask(pipe, method, argument))
    return results


def print_kernels(title, kernels, shown):
    """`kernels` holds each one's microseconds, calls and name, the slowest first."""
    print(f"\n{title}: {sum(each[0] for each in kernels):,.0f} microseconds of kernels")
    for microseconds, calls, kernel in kernels[:shown]:
        print(f"{microseconds:12,.1f} in {calls:6.1f} calls  {kernel[:70]}", flush=True)
