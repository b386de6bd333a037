"""Models that are not ours must not notice the package."""

import functools
from dataclasses import replace

import pytest
import torch
import transformers
from harness.engine import runner
from harness.engine.scenario import Batch, Scenario, random_prompts
from harness.models.checkpoint import Checkpoint
from harness.models.spec import ModelSpec
from harness.releases import NEW_MODEL_CODE
from harness.trees import Tree

SMALL = {
    "vocab_size": ModelSpec.vocabulary,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "initializer_range": 0.1,
}
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**SMALL, num_key_value_heads=2),
    "deepseek-v3": lambda: transformers.DeepseekV3Config(
        **SMALL, num_key_value_heads=4, q_lora_rank=256
    ),
}
STOCK_BACKEND = {"llama": "FLASH_ATTN", "deepseek-v3": "TRITON_MLA"}
ABSENT = Scenario(ModelSpec(), {"scored": Batch(random_prompts(ModelSpec(), 12), 4)}, mode=None)


@pytest.fixture(scope="session")
def stock(tmp_path_factory):
    """A model, and what it gives when vLLM never loads the package."""

    @functools.cache
    def run(name):
        model = Checkpoint(ModelSpec(), tmp_path_factory.mktemp(name))
        torch.manual_seed(0)
        weights = transformers.AutoModelForCausalLM.from_config(CONFIGS[name]())
        weights.to(torch.bfloat16).save_pretrained(model.served)
        return model, runner.run(ABSENT, model, model.root / "engine").succeeded()

    return run


@pytest.mark.parametrize(
    "probe_fails",
    [pytest.param(False, marks=pytest.mark.slow), True],
    ids=["sound", "failed probe"],
)
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=pytest.mark.xdist_group(n)) for n in CONFIGS]
)
def test_the_backend_and_the_tokens_are_stocks(stock, tmp_path, name, probe_fails):
    model, absent = stock(name)
    tree = Tree(NEW_MODEL_CODE, tmp_path / "tree")
    if probe_fails:
        tree.substitute("_cached_get_attn_backend", "_select", "v1/attention/selector.py")
    scenario = replace(ABSENT, mode="auto", overlay=str(tree))
    installed = runner.run(scenario, model, tmp_path / "engine").succeeded()

    (without,), (worker,) = absent.workers, installed.workers
    states = {patch["name"]: patch["state"] for patch in worker.status["patches"]}
    assert without.status is None
    assert states["backend_selector"] == ("failed" if probe_fails else "applied")
    assert states["engine_plan"] == states["loaded_weights"] == "applied"
    assert list(worker.backends) == list(without.backends) == [STOCK_BACKEND[name]]
    assert installed.batches == absent.batches  # log-probabilities included
    assert "glm5_sm120_patch:" not in installed.log
