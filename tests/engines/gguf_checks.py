"""What an engine with a GGUF file must show, on any device."""

from engines.gguf_scenarios import ORDINARY_TOKEN
from harness.gguf_models import vocabulary


def runs_on_our_kernels(outcome):
    for worker in outcome.succeeded().workers:
        assert "GGUF" in worker.status["plan"]["features"]
        assert "quantised.linear" in worker.launches
    # A pipeline stage may have only dense layers.
    assert any(name.startswith("quantised.") and "experts" in name for name in outcome.launches)


def chats_stop_at_every_end_of_turn(engine):
    answers, size = engine.outcome.succeeded().chats, engine.scenario.model.vocabulary
    tokens = vocabulary.tiny(size)["tokenizer.ggml.tokens"]
    for end in vocabulary.end_ids(size):
        (choice,) = answers[str(end)]["choices"]
        assert (choice["finish_reason"], choice["token_ids"]) == ("stop", [end])
    answer = answers[str(ORDINARY_TOKEN)]
    (choice,) = answer["choices"]
    assert choice["finish_reason"] == "length"
    assert choice["message"]["content"] == 2 * tokens[ORDINARY_TOKEN]
    prompt = "".join(tokens[token] for token in answer["prompt_token_ids"])
    assert prompt == "[gMASK]<sop><|user|>hello<|assistant|>"
    assert answer["model"] == engine.scenario.named


def only_some_experts_are_offloaded(worker):
    assert worker.offloaded
    assert all(".experts." in name and ".host_" in name for name in worker.offloaded)
