"""A very long prompt under a max_model_len of a million."""

import math
from dataclasses import replace
from statistics import fmean

import pytest
from harness import gpu
from harness.agreement import ROUNDING_LIMIT, SHARE_OF_DENSE_LIMIT, decode_to_prefill
from harness.engine.outcome import SERVING_KERNELS, Completion
from harness.engine.pool import Pool
from harness.engine.scenario import Batch, Scenario, random_prompts
from harness.models.spec import ModelSpec

CONTEXT = 1 << 20


def _scenario(model, tokens, **where):
    (prompt,) = random_prompts(model, tokens)
    batches = {
        "whole": Batch([prompt], new_tokens=16, replay=True),
        # The yardstick: how much the last tokens' scores move if the far context is lost.
        "end-alone": Batch([prompt[-2 * model.top_k :]], new_tokens=1),
    }
    arguments = {
        "kv_cache_dtype": "fp8_ds_mla",
        "max_model_len": CONTEXT,
        "hf_overrides": {"max_position_embeddings": CONTEXT},
        "kv_cache_memory_bytes": CONTEXT * 800 * len(model.layers),
    }
    return Scenario(model, batches, engine_args=arguments, faults=("forbid_deep_gemm",), **where)


_ON_GPU = _scenario(
    ModelSpec(top_k=2048, hidden=1024, vocabulary=4096), 256 << 10, device="cuda", sm=gpu.pose()
)
SCENARIOS = {
    "cpu": _scenario(ModelSpec(layers="F"), 256),
    "gpu": _ON_GPU,
    "stock": replace(_ON_GPU, sm=None, mode=None, faults=()),
}


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    return Pool(SCENARIOS, *map(tmp_path_factory.mktemp, ("models", "engines")), at_once=2)


@pytest.fixture
def engine(size, engines):
    if size == "gpu" and gpu.architecture() == gpu.HOPPER:
        engines.start("stock")
    return engines.wait_for(size)


def scores(engine, batch="whole"):
    (completion,) = engine.batch(batch)
    return completion.prompt_log_probs


def distance_at_the_end(engine, others):
    last = engine.scenario.model.top_k
    return fmean(abs(a - b) for a, b in zip(scores(engine)[-last:], others[-last:], strict=True))


def distance_without_far_context(engine):
    return distance_at_the_end(engine, scores(engine, "end-alone"))


def test_our_kernels_score_every_token(engine):
    (whole,) = engine.batch("whole")
    assert len(whole.prompt_log_probs) == len(whole.prompt) - 1
    assert all(map(math.isfinite, whole.prompt_log_probs + whole.log_probs))
    assert set(engine.worker.launches) >= SERVING_KERNELS
    assert engine.worker.late_variants == []


def test_its_start_agrees_with_transformers(engine):
    (whole,), tokens = engine.batch("whole"), 2 * engine.scenario.model.top_k
    start = Completion(whole.prompt[:tokens], [], [], whole.prompt_log_probs[: tokens - 1], 0)
    ours, dense = engine.judge.distances([start]), engine.dense_judge.distances([start])
    assert ours.within_top_k < ROUNDING_LIMIT["fp8_ds_mla"]
    assert ours.past_top_k < dense.past_top_k


def test_decoding_at_its_end_agrees_with_prefill(engine, record_property):
    distance, lost = decode_to_prefill(engine.batch("whole")), distance_without_far_context(engine)
    record_property("figures", {"distance": distance, "without_far_context": lost})
    assert distance < SHARE_OF_DENSE_LIMIT * lost


def test_its_end_agrees_with_a_peer(size, engine, engines, record_property):
    """transformers cannot hold the full size, so there the peer is stock vLLM on Hopper."""
    if size == "cpu":
        expected = engine.judge.reference.log_probs(engine.batch("whole")[0].prompt)
    elif gpu.architecture() == gpu.HOPPER:
        expected = scores(engines.wait_for("stock"))
    else:
        pytest.skip("this compares with stock vLLM on Hopper, and needs an H100 or H200")
    distance, lost = distance_at_the_end(engine, expected), distance_without_far_context(engine)
    record_property("figures", {"distance": distance, "without_far_context": lost})
    assert distance < SHARE_OF_DENSE_LIMIT * lost
