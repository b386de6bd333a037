"""`vllm serve` on GLM-5.3-Flash as it is published: quantised, with an image, and in stages.

Two stages share one card if there is no other.
"""

import functools
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest
from engines.gpu.scenarios import BF16, DENSE_ATTENTION, FLASH, OURS, PROMPTS
from harness import gpu, images, ranks_on_gpus
from harness.agreement import (
    ROUNDING_LIMIT,
    SHARE_OF_DENSE_LIMIT,
    SPLIT_LIMIT,
    Judge,
    split_distance,
)
from harness.engine.scenario import mtp
from harness.models import checkpoint

pytestmark = pytest.mark.gpu

MODEL = replace(FLASH, vision=True, tower=True)
PICTURE, ANOTHER_PICTURE = images.picture(0), images.picture(1)


def _published(form, gemms, **arguments):
    """A posed card cannot run SM120's own FP4 and FP8 GEMMs, so `gemms` names portable ones."""
    speculation = mtp(1)["speculative_config"] | {"moe_backend": "triton"}
    defaults = {"moe_backend": gemms, "linear_backend": gemms, "language_model_only": True}
    return replace(
        OURS,
        model=replace(MODEL, quantization=form),
        batches={},
        engine_args=BF16 | defaults | {"speculative_config": speculation} | arguments,
        faults=(*OURS.faults, "skip_autotuning", "keep_gpu_behind"),
        environment={"VLLM_USE_DEEP_GEMM": "0"},
    )


_SEEING = _published(
    "flash-int4", "triton", language_model_only=False, mm_encoder_attn_backend=DENSE_ATTENTION
)
SCENARIOS = {
    "flash-int4": _published("flash-int4", "triton"),
    "flash-fp8": _published("flash-fp8", "triton"),
    "flash-nvfp4": _published("flash-nvfp4", "emulation"),
    "flash-nvfp4-fp8": _published("flash-nvfp4-fp8", "emulation"),
    "flash-stages": _published(
        "flash-int4", "triton", pipeline_parallel_size=2, async_scheduling=True
    ),
    "flash-image": replace(
        _SEEING,
        chats={"image": images.chat_about(PICTURE)},
        environment=_SEEING.environment | {"VLLM_USE_RUST_FRONTEND": "1"},
    ),
}


def on_engines(*names):
    return pytest.mark.parametrize("engine", names, indirect=True)


@pytest.fixture(scope="module")
def play(request, tmp_path_factory, output_folder):
    """Returns an engine's results by its name. Those of the selected tests run side by side."""

    def run(name, folder):
        scenario = SCENARIOS[name]
        written = checkpoint.write(scenario.model, folder)
        result = SimpleNamespace(checkpoint=written)
        with ranks_on_gpus.started(scenario, written, output_folder / name) as server:
            connection = server.connection()
            if scenario.chats:
                result.answer = connection.chat(scenario.chats["image"])
            else:
                result.completions = connection.complete(PROMPTS, 16, True)
            time.sleep(1)  # a rank may write its last report after the answer has left
            result.workers = server.workers()
        return result

    @functools.cache
    def start(name):
        return threads.submit(run, name, tmp_path_factory.mktemp("model"))

    @functools.cache
    def judged(name):
        result = start(name).result()
        result.judge, result.dense_judge = (
            Judge(result.checkpoint, OURS.device, sparse) for sparse in (True, False)
        )
        return result

    with ThreadPoolExecutor(gpu.engines_at_once()) as threads:
        for item in request.session.items:
            if item.module is request.module:
                start(item.callspec.params["engine"])
        yield judged


@pytest.fixture
def engine(request, play):
    return play(request.param)


def distances(engine, measured):
    ours, dense = (j.distances(engine.completions) for j in (engine.judge, engine.dense_judge))
    measured(distances=ours, distances_from_dense=dense)
    return ours, dense


@on_engines("flash-int4", "flash-stages")
def test_prompts_and_decoding_agree_with_transformers(engine, measured):
    ours, dense = distances(engine, measured)
    assert ours.within_top_k < ROUNDING_LIMIT["bfloat16"]
    assert max(ours.past_top_k, ours.decoded) < SHARE_OF_DENSE_LIMIT * dense.past_top_k


@on_engines("flash-fp8", "flash-nvfp4", "flash-nvfp4-fp8")
def test_rounded_activations_still_follow_the_sparse_reference(engine, measured):
    ours, dense = distances(engine, measured)
    assert ours.past_top_k < dense.past_top_k


@on_engines("flash-stages")
def test_two_stages_replay_graphs_and_agree_with_one(engine, play, measured):
    distance = split_distance(engine.completions, play("flash-int4").completions, MODEL.top_k)
    measured(from_one_stage=distance)
    assert distance < SPLIT_LIMIT
    assert [worker.graph_replays > 0 for worker in engine.workers] == [True, True]


@on_engines("flash-image")
def test_the_reply_to_an_image_is_transformers_for_that_image_alone(engine, measured):
    own, other = (images.distance(engine, engine.answer, p) for p in (PICTURE, ANOTHER_PICTURE))
    measured(distance=own, for_another_image=other)
    assert own < ROUNDING_LIMIT["bfloat16"] < other / 5
