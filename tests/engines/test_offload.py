"""`vllm serve` with experts in host memory, beside an engine that holds them all.

Each test runs in full on a GPU, and scaled down on CPU tensors.
"""

import re
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
from engines.cpu.published_flash import MODEL
from engines.gpu.checkpoints import FLASH_NVFP4, ON_GPU, TEXT_ONLY, AnyPool
from harness import gpu, ranks_on_gpus
from harness.engine import expert_audit
from harness.engine.scenario import Scenario, mtp, random_prompts
from harness.gguf_models.spec import GgufSpec

from glm5_sm120_patch.kernels.offload.staging import MOST_FETCHING_TOKENS

GGUF = GgufSpec(layers="FSS", mtp=True, expert_width=512, experts=6, active_experts=2)
SMALL_FLASH = replace(MODEL, layers="LFL", experts=6, active_experts=2)
SMALL_FLASH = replace(SMALL_FLASH, quantization=FLASH_NVFP4.quantization)
MANY = {"experts": 32, "active_experts": 4}
ON_CPU = Scenario(
    GGUF,
    engine_args=mtp(1) | TEXT_ONLY | {"moe_backend": "auto"},
    faults=("offload_from_cpu",),
    timeout=1200,
)
# Each with the GiB of about half of its experts.
MODELS = {
    "cpu-gguf": (ON_CPU, 0.0028),
    "cpu-flash": (replace(ON_CPU, model=SMALL_FLASH), 0.0013),
    "gpu-gguf": (replace(ON_GPU, model=replace(GGUF, top_k=2048, hidden=1024, **MANY)), 0.03),
    "gpu-flash": (replace(ON_GPU, model=replace(FLASH_NVFP4, **MANY)), 0.02),
}
SPLITS = {
    "one": {},
    "tp2": {"tensor_parallel_size": 2},
    "ep2": {"tensor_parallel_size": 2, "enable_expert_parallel": True},
    "pp2": {"pipeline_parallel_size": 2, "async_scheduling": True},
}
CHOSEN = ["cpu-gguf-one", "cpu-gguf-ep2", "cpu-gguf-pp2", "cpu-flash-tp2"]
CHOSEN += ["gpu-gguf-one", "gpu-gguf-tp2", "gpu-flash-one", "gpu-flash-tp2"]


def pair(name):
    model, _, split = name.rpartition("-")
    scenario, gib = MODELS[model]
    whole = replace(
        scenario,
        engine_args=scenario.engine_args | SPLITS[split],
        environment=scenario.environment | {"VLLM_LOG_STATS_INTERVAL": "1"},
        faults=(*scenario.faults, "audit_experts"),
    )
    offload = {"cpu_offload_gb": gib / (2 if SPLITS[split] else 1)}
    return {f"{name}-whole": whole, name: replace(whole, engine_args=whole.engine_args | offload)}


class OffloadPool(AnyPool):
    def play(self, scenario, model, folder):
        lengths = (10, 100, MOST_FETCHING_TOKENS + 1, 1500) if scenario.device == "cuda" else (20,)
        new_tokens, seen = 24 if scenario.device == "cuda" else 5, SimpleNamespace()
        with ranks_on_gpus.started(scenario, model, folder) as server:
            connection = server.connection()
            # One at a time, so that both engines take the same steps.
            prompts = random_prompts(model.spec, *lengths)
            seen.completions = [connection.complete([p], new_tokens, True) for p in prompts]
            seen.audits = expert_audit.audit(connection, folder)
            time.sleep(3)  # for the periodic log
            seen.metrics, seen.workers = connection.metrics(), server.workers()
        seen.log = (folder / "node-0.log").read_text()
        return seen


@pytest.fixture(scope="module")
def pool(request, tmp_path_factory, output_folder):
    names = [i.callspec.params["name"] for i in request.session.items if i.module is request.module]
    on_gpu = [name for name in names if name.startswith("gpu")]
    scenarios = {key: each for name in CHOSEN for key, each in pair(name).items()}
    at_once = gpu.engines_at_once() if on_gpu else 1
    pool = OffloadPool(scenarios, tmp_path_factory.mktemp("models"), output_folder, at_once)
    for key in (key for name in on_gpu for key in pair(name)):
        pool.start(key)
    return pool


def marks_of(name):
    tier = pytest.mark.gpu if name.startswith("gpu") else pytest.mark.slow
    return [tier, pytest.mark.xdist_group(f"offload-{name}")]


pytestmark = pytest.mark.parametrize("name", [pytest.param(n, marks=marks_of(n)) for n in CHOSEN])


def test_it_gives_the_tokens_and_scores_of_an_engine_that_holds_everything(pool, name):
    offloaded, whole = (pool.wait_for(each).outcome for each in (name, f"{name}-whole"))
    assert offloaded.completions == whole.completions
    assert all(worker.offloaded for worker in offloaded.workers)
    assert not any(worker.offloaded for worker in whole.workers)


def test_experts_move_and_keep_their_bytes_on_every_rank(pool, name):
    outcome = pool.wait_for(name).outcome
    assert len(outcome.audits) == len(outcome.workers)
    assert any(audit["moved"] for audit in outcome.audits)  # a rank's few may end where they began
    assert all(audit["experts"] > 0 == audit["changed"] for audit in outcome.audits)


def test_decoding_moves_them_with_kernels_that_start_up_compiled(pool, name):
    for worker in pool.wait_for(name).outcome.workers:
        launches = worker.captured_launches if name.startswith("gpu") else worker.launches
        assert launches.keys() >= {"offload.placement", "offload.moves"}
        assert worker.variants_missed_by_our_warm_up == []


def test_the_log_and_the_metrics_show_the_share_served_from_the_card(pool, name):
    outcome = pool.wait_for(name).outcome
    hits, routes = (outcome.metrics[f"expert_routes_{end}"] for end in ("on_card_total", "total"))
    assert 0 < hits < routes
    assert re.search(r"\d% of routes found their expert on the card", outcome.log)
