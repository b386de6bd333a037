"""The GGUF engine benchmark's verdicts, with made-up engines. Nothing is timed."""

import importlib
from pathlib import Path

import pytest

AT_THE_TARGETS = {
    "q4_k": {"decode": 101, "prefill": 61, "decode_graph": 150, "routing": [1.5]},
    "iq": {"decode": 90, "prefill": 51, "decode_graph": 101, "routing": [1.5]},
    "bf16": {"decode": 100, "prefill": 100, "decode_graph": 100, "routing": [1.5]},
}


class Pipe:
    def __init__(self, answers):
        self.answers = answers

    def send(self, question):
        self.method, _ = question

    def recv(self):
        return self.answers[self.method]


@pytest.mark.parametrize(
    ("name", "changes", "missed"),
    [
        ("iq", {}, []),
        ("iq", {"decode_graph": 100}, ["decode_graph"]),
        ("q4_k", {"prefill": 55}, ["prefill"]),
        ("bf16", {"routing": [1.5, 32]}, ["routing"]),
        ("bf16", {"routing": [], "decode_graph": None}, ["routing"]),
    ],
)
def test_each_target_can_be_missed(monkeypatch, name, changes, missed):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    answers = AT_THE_TARGETS | {name: AT_THE_TARGETS[name] | changes}
    pipes = {name: Pipe(each) for name, each in answers.items()}
    rows = importlib.import_module("gguf_engine").measure(pipes, rounds=3)
    assert [row["phase"] for row in rows if not row.get("ok", True)] == missed
