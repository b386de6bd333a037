"""`make demo`: `vllm serve` on a small GGUF of GLM-5 chats, and agrees with transformers."""

import re
import shutil
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path

from harness import gpu
from harness.agreement import ROUNDING_LIMIT, SHARE_OF_DENSE_LIMIT, Judge
from harness.engine import runner
from harness.engine.scenario import Batch, Scenario, random_prompts
from harness.gguf_models import files, vocabulary
from harness.gguf_models.spec import GgufSpec

from glm5_sm120_patch.checkpoint.gguf import header

MESSAGE = "hello"


def main():
    scenario = _scenario()
    folder = Path(tempfile.mkdtemp(prefix="glm5-demo-"))
    spec = scenario.model
    print(_describe_device(scenario))
    print(
        f"\n[1/4] Writing a random GLM-5 with the real attention dimensions as GGUF: "
        f"{len(spec.layers)} layers, {spec.heads} heads, top-k {spec.top_k}"
    )
    model = files.write(spec, folder / "model")
    types = sorted({tensor.kind.name for tensor in header.read(model.served).tensors.values()})
    print(f"      {len(model.shards)} shards, with the types {', '.join(types)}")

    print(f"\n[2/4] vllm serve {model.served.name}, with no plugin and no --tokenizer")
    outcome = _run(scenario, model, folder / "server")
    if outcome.error:
        sys.exit(f"The server failed: {outcome.error}\nThe log is {outcome.log_file}")
    _show_engine(outcome)

    print("\n[3/4] POST /v1/chat/completions. The weights are random, and so is the answer.")
    if not _chats(outcome.chats, spec):
        sys.exit(f"\nThe chat did not stop at the end of its turn. The log is {outcome.log_file}")

    print("\n[4/4] Mean difference in prompt log-probabilities from fp32 transformers")
    if not _agrees(model, scenario.device, *outcome.batches["demo"]):
        sys.exit(f"\nThey do not agree. The log is {outcome.log_file}")
    print("\nThey agree.")
    shutil.rmtree(folder)


def _scenario():
    spec = GgufSpec(mix="i-quants", tensors_a_shard=30)
    if gpu.architecture() is None:
        device, sm, length = "cpu", 120, 100
    else:
        device, sm, spec, length = "cuda", gpu.pose(), replace(spec, top_k=2048), 3500
    batches = {"demo": Batch(random_prompts(spec, length), new_tokens=2)}
    request = {"messages": [{"role": "user", "content": MESSAGE}], "max_tokens": 6}
    _, end_of_turn, _ = vocabulary.end_ids(spec.vocabulary)
    chats = {"free": request, "ended": request | {"logit_bias": {end_of_turn: 100}}}
    arguments = {"kv_cache_dtype": "bfloat16"}
    return Scenario(
        spec, batches, chats, device=device, sm=sm, engine_args=arguments, over_http=True
    )


def _describe_device(scenario):
    if scenario.device == "cpu":
        return "No GPU: using CPU tensors that pose as SM120, with kernels in Triton's interpreter."
    posing = f", posing as SM{scenario.sm}" if scenario.sm else ""
    return f"Using this machine's SM{gpu.architecture()} GPU{posing}."


def _run(scenario, model, folder):
    started = time.monotonic()
    with ThreadPoolExecutor(1) as thread:
        outcome = thread.submit(runner.run, scenario, model, folder)
        while wait([outcome], timeout=10).not_done:
            print(f"      {time.monotonic() - started:3.0f} s: {_stage(folder)}", flush=True)
    return outcome.result()


def _stage(folder):
    log = folder / runner.LOG
    started = log.exists() and "harness: running" in log.read_text(errors="replace")
    return "generating" if started else "starting the engine"


def _show_engine(outcome):
    for line in outcome.log.splitlines():
        if announcement := re.search(r"\] (glm5_sm120_patch\b.*)", line):
            print("     ", announcement[1])
    launches = ", ".join(f"{name} {count}" for name, count in sorted(outcome.launches.items()))
    print(f"      Launches of our Triton kernels: {launches}")


def _chats(answers, spec):
    (free,), (ended,) = (answers[name]["choices"] for name in ("free", "ended"))
    print(f"      user: {MESSAGE!r}\n      assistant: {free['message']['content']!r}")
    print(f"      Pushed to say {vocabulary.ENDS[1]}, it finishes with {ended['finish_reason']!r}")
    return ended["stop_reason"] == vocabulary.end_ids(spec.vocabulary)[1]


def _agrees(model, device, completion):
    ours = Judge(model, device).distances([completion])
    dense = Judge(model, device, sparse=False).distances([completion])
    print(f"      {ours.within_top_k:.3f}  within the top-k")
    print(f"      {ours.past_top_k:.3f}  past it, where vLLM's fp8 indexer flips near-ties")
    print(f"      {dense.past_top_k:.3f}  past it, from transformers with sparsity off, for scale")
    return (
        ours.within_top_k < ROUNDING_LIMIT["bfloat16"]
        and ours.past_top_k < SHARE_OF_DENSE_LIMIT * dense.past_top_k
    )


if __name__ == "__main__":
    main()
