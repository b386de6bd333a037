"""A server stays up and stays right under mixed traffic.

An error, a hang or a NaN in any reply ends the traffic, and fails every test.
"""

from statistics import fmean

import pytest
from engines.soak import soaks
from harness.agreement import ROUNDING_LIMIT, SHARE_OF_DENSE_LIMIT
from harness.engine.outcome import SERVING_KERNELS, Completion

JUDGED_REPLIES = 48
# One more of the allocator's large segments: a step's logits at the longest context.
LATE_GROWTH_LIMIT = 64 << 20
# vLLM's warm-up misses variants of these with its own attention backends too.
LEFT_COLD_BY_VLLM = {"fused_moe_kernel", "_topk_log_softmax_kernel"}


@pytest.fixture(scope="module")
def soaked(size, tmp_path_factory):
    return soaks.run(soaks.SOAKS[size], tmp_path_factory.mktemp("soak"))


def test_our_kernels_answer_every_request_that_waits(soaked):
    waited = [reply for reply in soaked.replies if reply.request.hang_up_after is None]
    assert len(soaked.replies) == soaked.traffic.requests
    assert soaked.counted["request_success_total"] == len(waited)
    assert set(soaked.engine.worker.launches) >= SERVING_KERNELS


def test_requests_are_preempted_and_hit_the_prefix_cache(soaked, record_property):
    record_property("figures", {n: rise for n, rise in soaked.counted.items() if "_total" in n})
    assert soaked.counted["num_preemptions_total"] > 0
    # Unlike prefix_cache_hits, this counts only what the model was really spared.
    assert soaked.counted["prompt_tokens_cached_total"] > 0


def test_drafts_are_accepted_and_rejected(soaked):
    accepted = soaked.counted["spec_decode_num_accepted_tokens_total"]
    assert 0 < accepted < soaked.counted["spec_decode_num_draft_tokens_total"]


def test_cancelled_requests_stop_and_leave_nothing_behind(soaked):
    """vLLM has no counter for hang-ups. They got a first token, and never finished."""
    cancelled = sum(bool(reply.request.hang_up_after) for reply in soaked.replies)
    begun = soaked.counted["time_to_first_token_seconds_count"]
    assert begun - soaked.counted["request_success_total"] >= cancelled > 0
    for gauge in ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"):
        assert soaked.left[gauge] == 0, gauge


def test_no_kernel_of_attention_or_the_indexer_compiles_after_start_up(soaked, record_property):
    worker = soaked.engine.worker
    record_property("figures", worker.late_compiles)
    assert worker.late_variants == []
    assert {name.split()[-1] for name in worker.late_compiles} <= LEFT_COLD_BY_VLLM


def test_memory_levels_off(soaked, record_property):
    half = len(soaked.memory) // 2
    early, late = max(soaked.memory[:half]), max(soaked.memory[half:])
    record_property("figures", {"steps": len(soaked.memory), "early": early, "late": late})
    assert early > 0
    assert late - early <= LATE_GROWTH_LIMIT


def test_the_replies_agree_with_transformers(soaked, record_property):
    """The last ones, whose cache blocks have had the most owners."""
    engine = soaked.engine
    long = [r for r in soaked.replies if len(r.request.prompt) > engine.judge.top_k * 3 // 2]
    completions = [
        Completion(reply.request.prompt, reply.tokens, reply.log_probs, [], cached_tokens=0)
        for reply in long[-JUDGED_REPLIES:]
    ]
    ours, dense = engine.judge.distances(completions), engine.dense_judge.distances(completions)
    record_property("figures", {"ours": vars(ours), "from_dense": vars(dense)})
    assert ours.decoded < SHARE_OF_DENSE_LIMIT * dense.decoded


def test_a_prompt_within_the_top_k_gets_the_very_same_answer_afterwards(soaked):
    assert soaked.after[0] == soaked.before[0]


def test_a_prompt_past_the_top_k_gets_the_same_answer_afterwards(soaked, record_property):
    """On a GPU vLLM's top-k comes in no fixed order, so sums round differently and ties flip."""
    before, after = soaked.before[1], soaked.after[1]
    rounding = ROUNDING_LIMIT["bfloat16"] if soaked.engine.scenario.device == "cuda" else 0
    scores = zip(before.prompt_log_probs, after.prompt_log_probs, strict=True)
    distance = fmean(abs(a - b) for a, b in scores)
    record_property("figures", {"distance": distance, "same": before.tokens == after.tokens})
    assert distance <= rounding
    for step, (a, b) in enumerate(zip(before.log_probs, after.log_probs, strict=True)):
        assert abs(a - b) <= 10 * rounding
        if before.tokens[step] != after.tokens[step]:
            break  # a tie, since both were as likely; what follows differs for good reason
