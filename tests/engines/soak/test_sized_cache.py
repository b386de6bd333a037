"""vLLM's default start-up: it profiles memory, and from 0.34 commits the cache only as it warms up.

Other tests fix the cache's size, which skips both.
"""

from dataclasses import replace

import pytest
from harness import gpu
from harness.agreement import ROUNDING_LIMIT, SHARE_OF_DENSE_LIMIT
from harness.engine.pool import Pool
from harness.engine.scenario import Batch, Scenario, mtp, random_prompts
from harness.models.spec import ModelSpec
from harness.releases import LEGACY_MODEL_CODE

GLM52 = ModelSpec(layers="FS", mtp=True)
FLASH = ModelSpec(family="flash", layers="LF", heads=4, mhc=False)
FULL_SIZE = {"top_k": 2048, "hidden": 1024, "vocabulary": 4096}
DRAFTING = {"kv_cache_dtype": "fp8", **mtp(1)}
ENGINES = {
    "glm52": Scenario(GLM52, engine_args=DRAFTING),
    "glm52-legacy": Scenario(GLM52, engine_args=DRAFTING, release=LEGACY_MODEL_CODE),
    "glm52-sm80": Scenario(GLM52, engine_args=DRAFTING, sm=80),
    "flash": Scenario(FLASH, faults=("skip_autotuning",)),
}


def _sized(scenario, size):
    if size == "gpu":
        sm = gpu.pose() if scenario.sm == 120 else scenario.sm
        model = replace(scenario.model, **FULL_SIZE)
        scenario = replace(scenario, model=model, device="cuda", sm=sm)
    top_k = scenario.model.top_k
    batch = Batch(random_prompts(scenario.model, 5, top_k * 7 // 4), new_tokens=6)
    faults = (*scenario.faults, "forbid_deep_gemm")
    return replace(scenario, batches={"scored": batch}, sizes_its_cache=True, faults=faults)


def run(scenario, size, folder):
    return Pool({size: _sized(scenario, size)}, folder / "model", folder).wait_for(size)


@pytest.mark.parametrize("name", ENGINES)
def test_an_engine_that_sizes_its_cache_agrees_with_transformers(size, name, tmp_path):
    engine = run(ENGINES[name], size, tmp_path)
    ours, dense = (j.distances(engine.batch("scored")) for j in (engine.judge, engine.dense_judge))
    assert "Available KV cache memory" in engine.outcome.log
    assert ("Extended KV cache" in engine.outcome.log) == (name != "glm52-legacy")
    assert ours.within_top_k < ROUNDING_LIMIT[engine.worker.cache_dtype]
    assert ours.past_top_k < SHARE_OF_DENSE_LIMIT * dense.past_top_k
    assert engine.worker.late_variants == []


@pytest.mark.slow
def test_reading_an_uncommitted_block_ends_the_engine(tmp_path):
    scenario = Scenario(ModelSpec(layers="F"), faults=("read_last_block",))
    outcome = run(scenario, "cpu", tmp_path).outcome
    assert outcome.error
    assert "Segmentation fault" in outcome.log
    assert "in read_first" in outcome.log
