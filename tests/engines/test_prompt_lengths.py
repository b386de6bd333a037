"""The real engine on prompts of 10, top-k and top-k + 1 tokens, alone and beside a decode."""

import pytest
from harness import gpu
from harness.agreement import ROUNDING_LIMIT, SHARE_OF_DENSE_LIMIT
from harness.engine.pool import Pool
from harness.engine.scenario import Batch, Scenario, random_prompts
from harness.models.spec import ModelSpec
from harness.releases import LEGACY_MODEL_CODE, NEW_MODEL_CODE

NEW_TOKENS = 12


def scenario(model, release, **where):
    prompts = random_prompts(model, 10, model.top_k, model.top_k + 1)
    step = sum(map(len, prompts)) + 1
    # The first prompt fills a step. In the next it decodes, beside the whole of the other three.
    batches = {"mixed": Batch([*random_prompts(model, step), *prompts], NEW_TOKENS)}
    batches |= {f"alone-{len(prompt)}": Batch([prompt], NEW_TOKENS) for prompt in prompts}
    arguments = {
        "kv_cache_dtype": "bfloat16",
        "max_num_batched_tokens": step,
        "max_model_len": step + 64,
    }
    return Scenario(model, batches, release=release, engine_args=arguments, **where)


SMALL = ModelSpec(layers="F", top_k=16)
FULL_SIZE = ModelSpec(top_k=2048, hidden=1024, vocabulary=4096)
SCENARIOS = {}
ON_GPU = {"device": "cuda", "sm": gpu.pose(), "faults": ("forbid_deep_gemm",)}
for release in (NEW_MODEL_CODE, LEGACY_MODEL_CODE):
    SCENARIOS[f"cpu-{release}"] = scenario(SMALL, release)
    SCENARIOS[f"cuda-{release}"] = scenario(FULL_SIZE, release, **ON_GPU)


def _parameter(name):
    kind = pytest.mark.gpu if name.startswith("cuda") else pytest.mark.slow
    return pytest.param(name, marks=[kind, pytest.mark.xdist_group(f"prompt-lengths-{name}")])


@pytest.fixture(scope="module", params=[_parameter(name) for name in SCENARIOS])
def engine(request, tmp_path_factory):
    folders = tmp_path_factory.mktemp("models"), tmp_path_factory.mktemp("engines")
    return Pool(SCENARIOS, *folders).wait_for(request.param)


def three_completions(engine, company):
    if company == "mixed":
        return engine.batch("mixed")[1:]
    return [engine.batch(name)[0] for name in engine.scenario.batches if name != "mixed"]


@pytest.mark.parametrize("company", ["alone", "mixed"])
def test_each_prompt_and_its_continuation_agree_with_transformers(engine, company):
    completions = three_completions(engine, company)
    assert len(completions) == 3
    for completion in completions:
        assert engine.judge.distances([completion]).within_top_k < ROUNDING_LIMIT["bfloat16"]
    # Just past a top-k of 2,048 dense attention is as near as rounding, so either bound will do.
    sparse, dense = (judge.distances(completions) for judge in (engine.judge, engine.dense_judge))
    assert sparse.decoded < max(ROUNDING_LIMIT["bfloat16"], SHARE_OF_DENSE_LIMIT * dense.decoded)
