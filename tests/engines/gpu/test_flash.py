"""`vllm serve` on GLM-5.3-Flash as it is published: quantised, with an image, and in stages.

Two stages share one card if there is no other.
"""

from dataclasses import replace

import pytest
from engines.gpu.checkpoints import AnyPool
from engines.gpu.scenarios import BF16, DENSE_ATTENTION, FLASH, OURS
from harness import images
from harness.agreement import (
    ROUNDING_LIMIT,
    SHARE_OF_DENSE_LIMIT,
    SPLIT_LIMIT,
    assert_agreement_under_rounded_activations,
    split_distance,
)
from harness.engine.scenario import mtp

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
def pool(start_pool):
    return start_pool(AnyPool, SCENARIOS)


@pytest.fixture
def engine(request, pool):
    return pool.wait_for(request.param)


def distances(engine, measured):
    completions = engine.outcome.completions
    ours, dense = (j.distances(completions) for j in (engine.judge, engine.dense_judge))
    measured(distances=ours, distances_from_dense=dense)
    return ours, dense


@on_engines("flash-int4", "flash-stages")
def test_prompts_and_decoding_agree_with_transformers(engine, measured):
    ours, dense = distances(engine, measured)
    assert ours.within_top_k < ROUNDING_LIMIT["bfloat16"]
    assert max(ours.past_top_k, ours.decoded) < SHARE_OF_DENSE_LIMIT * dense.past_top_k


@pytest.mark.parametrize(
    ("engine", "noise"),
    [("flash-fp8", 0.025), ("flash-nvfp4", 0.077), ("flash-nvfp4-fp8", 0.043)],
    indirect=["engine"],
)
def test_rounded_activations_still_follow_the_sparse_reference(engine, measured, noise):
    assert_agreement_under_rounded_activations(*distances(engine, measured), noise)


@on_engines("flash-stages")
def test_two_stages_replay_graphs_and_agree_with_one(engine, pool, measured):
    two, one = engine.outcome, pool.wait_for("flash-int4").outcome
    distance = split_distance(two.completions, one.completions, MODEL.top_k)
    measured(from_one_stage=distance)
    assert distance < SPLIT_LIMIT
    assert [worker.graph_replays > 0 for worker in two.workers] == [True, True]


@on_engines("flash-image")
def test_the_reply_to_an_image_is_transformers_for_that_image_alone(engine, measured):
    answer = engine.outcome.answer
    own, other = (images.distance(engine, answer, p) for p in (PICTURE, ANOTHER_PICTURE))
    measured(distance=own, for_another_image=other)
    assert own < ROUNDING_LIMIT["bfloat16"] < other / 5
