"""A plan is plain data inside vLLM's config, and the same typed value when it comes out."""

import copy
import json
import pickle
from types import SimpleNamespace

import pytest

from glm5_sm120_patch.shim import state
from glm5_sm120_patch.shim.plan import Plan, plan_of, store_plan

WAYS = {
    "pickle": lambda data: pickle.loads(pickle.dumps(data)),
    "deepcopy": copy.deepcopy,
    "json": lambda data: json.loads(json.dumps(data)),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "plan",
    [Plan(80, "bfloat16"), Plan(120, "fp8_ds_mla", ("DCP", "GGUF"), "digest", ("a:b", None))],
)
def test_it_arrives_whole(monkeypatch, way, plan):
    monkeypatch.setattr(state, "is_active", True)
    monkeypatch.setattr(state, "latest_plan", None)
    config = SimpleNamespace(additional_config={})
    store_plan(config, plan)
    assert plan_of(SimpleNamespace(additional_config=WAYS[way](config.additional_config))) == plan
