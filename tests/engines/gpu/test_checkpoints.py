"""Flash from GGUF, and 4-bit safetensors on our kernels, against transformers."""

import pytest
from engines.gpu.checkpoints import SCENARIOS, AnyPool
from harness.agreement import ROUNDING_LIMIT, SHARE_OF_DENSE_LIMIT

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("engine", SCENARIOS, indirect=True)]


@pytest.fixture(scope="module")
def pool(start_pool):
    return start_pool(AnyPool, SCENARIOS)


@pytest.fixture
def engine(request, pool):
    return pool.wait_for(request.param)


def test_prompts_and_decoding_agree_with_transformers(engine, measured):
    completions = engine.outcome.completions
    ours, dense = (judge.distances(completions) for judge in (engine.judge, engine.dense_judge))
    measured(ours=ours, from_dense=dense)
    assert ours.within_top_k < ROUNDING_LIMIT["bfloat16"]
    assert max(ours.past_top_k, ours.decoded) < SHARE_OF_DENSE_LIMIT * dense.past_top_k


def test_every_rank_drafts_in_graphs_on_our_kernels(engine):
    workers = engine.outcome.workers
    assert len(workers) == engine.scenario.engine_args.get("tensor_parallel_size", 1)
    assert engine.outcome.metrics["spec_decode_num_draft_tokens_total"] > 0
    for worker in workers:
        assert worker.graph_replays > 0
        assert "quantised.unsorted_experts" in worker.captured_launches
        assert [name for name in worker.late_compiles if "glm5_sm120_patch" in name] == []
