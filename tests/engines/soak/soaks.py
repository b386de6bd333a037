"""One soak at two sizes, and how it is run."""

import time
from dataclasses import dataclass, replace

from harness import gpu
from harness.engine import expert_audit, live_server, memory_probe
from harness.engine.outcome import Completion
from harness.engine.pool import Run
from harness.engine.scenario import Scenario, mtp, random_prompts
from harness.engine.traffic import Reply, Traffic
from harness.models import checkpoint
from harness.models.spec import ModelSpec


@dataclass(frozen=True)
class Soak:
    scenario: Scenario
    traffic: Traffic


def _soak(model, traffic, context, cache_blocks, **where):
    """`cache_blocks` are too few for the traffic, so that requests are preempted."""
    arguments = {
        "kv_cache_dtype": "fp8",
        "max_model_len": context,
        "max_num_seqs": traffic.at_once,
        "num_gpu_blocks_override": cache_blocks,
        "async_scheduling": True,  # as by default; the host then only has bounds on lengths
        **mtp(2),
    }
    scenario = Scenario(
        model,
        engine_args=arguments,
        faults=("forbid_deep_gemm",),
        timeout=1800,
        **where,
    )
    return Soak(scenario, traffic)


_SMALL = {"layers": "FS", "latent_scale": 2**-7, "mtp": True}
SOAKS = {
    "gpu": _soak(
        ModelSpec(**_SMALL, top_k=2048, hidden=1024, vocabulary=4096, experts=8),
        Traffic(
            requests=2000,
            at_once=32,
            longest_prompt=6000,
            shared_prefix=2500,
            most_new_tokens=200,
            patience=120,
        ),
        context=8192,
        cache_blocks=640,
        device="cuda",
        sm=gpu.pose(),
    ),
    "cpu": _soak(
        ModelSpec(**_SMALL),
        Traffic(
            requests=18,
            at_once=4,
            longest_prompt=150,
            shared_prefix=130,
            most_new_tokens=16,
            patience=300,
        ),
        context=256,
        cache_blocks=6,
    ),
}


def offloading(size):
    """The same traffic, on 4-bit experts of which about half are in host memory."""
    scenario, traffic = SOAKS[size].scenario, SOAKS[size].traffic
    arguments = scenario.engine_args | {"cpu_offload_gb": 0.012, "moe_backend": "auto"}
    model = replace(scenario.model, layers="FSS", quantization="int4", experts=32, active_experts=4)
    faults = (*scenario.faults, "audit_experts")
    if size == "cpu":  # where each quantised layer takes a second
        small = {"hidden": 256, "heads": 2, "dense_layers": 0, "experts": 6, "active_experts": 1}
        model = ModelSpec(layers="F", quantization="nvfp4", **small)
        arguments["cpu_offload_gb"], faults = 0.00035, (*faults, "offload_from_cpu")
        del arguments["speculative_config"]
    return Soak(replace(scenario, model=model, engine_args=arguments, faults=faults), traffic)


@dataclass
class Soaked:
    traffic: Traffic
    engine: Run
    replies: list[Reply]
    counted: dict[str, float]  # how far each of vLLM's metrics rose during the traffic
    left: dict[str, float]  # the metrics once it was over
    before: list[Completion]  # two fixed prompts, within the top-k and past it
    after: list[Completion]
    memory: list[int]  # bytes, after each step of the traffic
    audits: list[dict]


def run(soak, folder):
    scenario, traffic, results = soak.scenario, soak.traffic, folder / "engine"
    model = checkpoint.write(scenario.model, folder / "model")
    requests = traffic.draw(model.spec.vocabulary, scenario.engine_args["max_model_len"])
    with live_server.serving(scenario, model, results) as server:
        connection = server.connection
        before = _ask_fixed_prompts(connection, model.spec)
        at_start, first_step = _metrics_at_rest(connection), len(memory_probe.read(results))
        replies = traffic.send(connection, requests)
        if errors := [reply.error for reply in replies if reply.error]:
            raise RuntimeError(f"requests failed; the server's log is in {results}: {errors}")
        left, memory = _metrics_at_rest(connection), memory_probe.read(results)[first_step:]
        after = _ask_fixed_prompts(connection, model.spec)
        is_audited = "audit_experts" in scenario.faults
        audits = expert_audit.audit(connection, results) if is_audited else []
    counted = {name: value - at_start.get(name, 0) for name, value in left.items()}
    engine = Run(scenario, model, server.outcome.succeeded())
    return Soaked(traffic, engine, replies, counted, left, before, after, memory, audits)


def _ask_fixed_prompts(connection, spec):
    """Each alone, and scored, which keeps the prefix cache from answering."""
    prompts = random_prompts(spec, spec.top_k // 2, spec.top_k * 2)
    return [connection.complete([p], new_tokens=8, score_prompts=True)[0] for p in prompts]


def _metrics_at_rest(connection, seconds=30):
    """The server learns of a hang-up a little later. If it never rests, a test will say so."""
    deadline = time.monotonic() + seconds
    while True:
        time.sleep(1)
        metrics = connection.metrics()
        busy = metrics["num_requests_running"] + metrics["num_requests_waiting"]
        if not busy or time.monotonic() > deadline:
            return metrics
