"""`make demo`: stock vLLM refuses a small GLM-5, and with the patch it agrees with transformers."""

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
from harness.models import checkpoint
from harness.models.spec import ModelSpec

REFUSAL = "No valid attention backend found"


def main():
    scenario = _scenario()
    folder = Path(tempfile.mkdtemp(prefix="glm5-demo-"))
    spec = scenario.model
    print(_describe_device(scenario))
    print(
        f"\n[1/4] Building a random GLM-5 with the real attention dimensions: "
        f"{len(spec.layers)} layers, {spec.heads} heads, top-k {spec.top_k}"
    )
    model = checkpoint.write(spec, folder / "model")

    print("\n[2/4] Stock vLLM, with --kv-cache-dtype bfloat16")
    stock = _run(replace(scenario, mode="off"), model, folder / "stock")
    if REFUSAL not in str(stock.error):
        sys.exit(f"Expected a refusal, but got: {stock.error}\nThe log is {stock.log_file}")
    print(f"      {stock.error.partition(' with ')[0]} ...")

    print("\n[3/4] The same with glm5_sm120_patch")
    patched = _run(scenario, model, folder / "patched")
    if patched.error:
        sys.exit(f"The engine failed: {patched.error}\nThe log is {patched.log_file}")
    (completion,) = patched.batches["demo"]
    _show_generation(patched, completion)

    print("\n[4/4] Mean difference in prompt log-probabilities from fp32 transformers")
    if not _agrees(model, scenario.device, completion):
        sys.exit(f"\nThey do not agree. The log is {patched.log_file}")
    print("\nThey agree.")
    shutil.rmtree(folder)


def _scenario():
    if gpu.architecture() is None:
        device, sm, spec, length = "cpu", 120, ModelSpec(), 100
    else:
        device, sm, spec, length = "cuda", gpu.pose(), ModelSpec(top_k=2048), 3500
    batches = {"demo": Batch(random_prompts(spec, length), new_tokens=8)}
    return Scenario(spec, batches, device, sm, engine_args={"kv_cache_dtype": "bfloat16"})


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


def _show_generation(outcome, completion):
    for line in outcome.log.splitlines():
        if announcement := re.search(r"\] (glm5_sm120_patch\b.*)", line):
            print("     ", announcement[1])
    print(f"      After {len(completion.prompt)} prompt tokens it generated {completion.tokens}")
    launches = ", ".join(f"{name} {count}" for name, count in sorted(outcome.launches.items()))
    print(f"      Launches of our Triton kernels: {launches}")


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
