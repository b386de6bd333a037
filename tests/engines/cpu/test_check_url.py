"""`check --url` speaks to the real `vllm serve`. Random weights recall nothing, so no more."""

import json
import re

import pytest
from harness.engine import live_server
from harness.engine.scenario import Scenario
from harness.models import checkpoint
from harness.models.spec import ModelSpec

pytestmark = pytest.mark.slow

KEY = "a-made-up-key"
SCENARIO = Scenario(
    ModelSpec(layers="F"),
    engine_args={
        "max_model_len": 4096,
        "max_num_batched_tokens": 512,
        "served_model_name": "tiny",
        "chat_template": "{{ messages[0].content }}",
        "override_generation_config": {"max_new_tokens": 3},
    },
    environment={"VLLM_API_KEY": KEY},
)


def test_it_reads_vllms_listing_refusal_stream_and_usage(command, tmp_path):
    model = checkpoint.write(SCENARIO.model, tmp_path / "model")
    with live_server.serving(SCENARIO, model, tmp_path / "engine") as server:
        url = f"http://127.0.0.1:{server.connection.port}"
        without_key = command("check", "--url", url, VLLM_API_KEY="")
        done = command("check", "--url", url, "--json", VLLM_API_KEY=KEY)
        counted = server.connection.metrics()["prompt_tokens_total"]

    assert without_key.returncode == 2
    assert "answers 401" in without_key.stderr
    assert done.returncode == 2
    report = json.loads(done.stdout)["error"]
    assert f"'tiny' at {url}/v1, max_model_len 4,096" in report
    assert f"At {counted:.0f} tokens the answer was cut off" in report
    assert re.search(r"it answered 't\d+ t\d+ t\d+'", report), report
