"""The soak's driver notices what it is there to notice."""

import json
from dataclasses import replace

import pytest
from engines.soak.soaks import SOAKS
from harness.engine.http_client import Connection
from harness.engine.traffic import Request
from harness.mock_server import MockServer


def streams(*log_probs):
    choices = [{"token_ids": [7], "logprobs": {"token_logprobs": [p]}} for p in log_probs]
    return lambda handler: handler.stream(*(json.dumps({"choices": [c]}) for c in choices))


def send_two_to(answer):
    traffic = replace(SOAKS["cpu"].traffic, at_once=1, patience=1)
    with MockServer(fails=answer).running() as server:
        connection = Connection("tiny", int(server.url.rpartition(":")[2]))
        return traffic.send(connection, [Request([1], new_tokens=2)] * 2)


def test_good_replies_are_kept():
    replies = send_two_to(streams(-1.0, -2.0))
    assert [(r.error, r.log_probs) for r in replies] == [(None, [-1.0, -2.0])] * 2


@pytest.mark.parametrize(
    ("answer", "error"),
    [
        *((streams(-1.0, bad), "no log-probabilities") for bad in (float("nan"), None, -9999.0)),
        (streams(-1.0), "1 tokens came of 2"),
        (lambda handler: handler.stream('{"error": "engine dead"}'), "engine dead"),
        (lambda handler: handler.reply(500, ""), "answered 500"),
        (lambda handler: handler.server.mock.closing.wait(), "timed out"),
    ],
)
def test_a_bad_reply_ends_the_traffic(answer, error):
    (reply,) = send_two_to(answer)
    assert error in reply.error


@pytest.mark.parametrize("soak", SOAKS.values(), ids=SOAKS)
def test_every_request_fits_the_context_and_some_hang_up_at_each_stage(soak):
    context = soak.scenario.engine_args["max_model_len"]
    requests = soak.traffic.draw(soak.scenario.model.vocabulary, context)
    assert all(0 < r.new_tokens <= context - len(r.prompt) for r in requests)
    hang_ups = [r for r in requests if r.hang_up_after is not None]
    assert {r.hang_up_after > 0 for r in hang_ups} == {False, True}
    assert all(r.new_tokens > 5 * r.hang_up_after for r in hang_ups)
