"""`quality` against servers whose scores are known."""

import json
import math
import re

import pytest
from harness.mock_server import MockServer

from glm5_sm120_patch.cli import main

TEXT = "one three\nseventeen a\n" * 5  # 20 words, each a token
SIZES = ("--context", 8, "--top-k", 4)
# A run of the first three words, in the format of 0.2.0. Every later version must read it.
FORMAT_1 = {
    "format": 1,
    "model": "glm",
    "tokens": 3,
    "context": 8,
    "text_sha256": "200d8666282c97676ebf602e88706f45f08752ec614c1434f3882ae4d87a3a11",
    "tokens_sha256": "7c29744dd5eea3c6bf8c409c7e9a955fb7e8d87dc7e2e1390796c27f877d9a92",
    "log_probs": [[-1.0, -1.5]],
    "best_tokens": [[5, 0]],
}


def sharp(position, token):
    """A token costs 1 if at most 4 come before it, and else 2."""
    return {token: -1.0 if position <= 4 else -2.0}


def blunter(position, token):
    """Past those, every other token costs 1 more, and is not the best."""
    return {token: -3.0, 0: -0.5} if position > 4 and position % 2 else sharp(position, token)


@pytest.fixture
def quality(tmp_path, capsys, monkeypatch):
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text").write_text(TEXT)

    def run(*flags, text="text", as_json=True, **behaviour):
        with MockServer(**{"scores": sharp} | behaviour).running() as server:
            given = [text, "--url", server.url, *map(str, flags), *["--json"] * as_json]
            status = main(["quality", *given])
        run.out, run.progress = capsys.readouterr()
        run.scored = sum(each["path"].endswith("/completions") for each in server.requests)
        report = json.loads(run.out) if as_json else {"ok": True}
        assert status == (0 if report["ok"] else 2)
        return report

    return run


def test_it_gives_the_perplexity_within_the_top_k_and_past_it(quality):
    report = quality(*SIZES)
    within, past = report["within_top_k"], report["past_top_k"]
    assert (within["tokens"], past["tokens"]) == (4 + 4 + 3, 3 + 3)
    assert (within["perplexity"], past["perplexity"]) == pytest.approx((math.e, math.e**2))
    assert (past["distance"], report["saved_model"]) == (None, None)
    assert "[3/3] a prompt of 4 tokens" in quality.progress


def test_a_saved_run_gives_the_distance_and_how_often_the_best_token_agrees(quality):
    quality(*SIZES, "--save", "run")
    report = quality("--against", "run", "--top-k", 4, scores=blunter)
    figures = [
        [report[part][key] for key in ("distance", "agreement")]
        for part in ("within_top_k", "past_top_k")
    ]
    assert figures == [[0, 1], pytest.approx([2 / 3, 1 / 3])]
    quality("--against", "run", "--top-k", 4, scores=blunter, as_json=False)
    assert quality.out.splitlines()[-1].split()[2:] == ["6", "14.3919", "7.3891", "0.6667", "33.3%"]


def test_a_run_of_the_first_format_is_read(quality, tmp_path):
    (tmp_path / "run").write_text(json.dumps(FORMAT_1))
    within = quality("--against", "run")["within_top_k"]
    assert (within["distance"], within["agreement"]) == (0.25, 0.5)


@pytest.mark.parametrize("score", [math.nan, math.inf, -math.inf])
def test_a_saved_score_that_is_no_number_is_refused(quality, tmp_path, score):
    (tmp_path / "run").write_text(json.dumps(FORMAT_1 | {"log_probs": [[-1.0, score]]}))
    assert "run is no saved run" in quality("--against", "run")["error"]


def test_a_text_as_windows_saves_it_is_the_same_text(quality, tmp_path):
    (tmp_path / "other").write_text(TEXT, "utf-8-sig", newline="\r\n")
    quality("--save", "run")
    assert quality("--against", "run", text="other")["within_top_k"]["distance"] == 0


def test_prompts_fit_the_server_and_a_short_one_says_what_it_missed(quality):
    small = [{"id": "a\x1b[2J", "max_model_len": 6}]
    quality(models=small, as_json=False)
    assert quality.out.startswith("a\\x1b[2J, in prompts of 5 tokens")
    assert "No token lay past the top-k" in quality.out
    assert "max_model_len of 6" in quality("--context", 6, models=small)["error"]


@pytest.mark.parametrize(
    ("flags", "options", "cause"),
    [
        (["--against", "run"], {"text": "run"}, "of another text"),
        (["--against", "run"], {"token_of": lambda word: ord(word[0])}, "another tokenizer"),
        (["--against", "run", "--context", 9], {}, "--context 8. Give neither"),
        (["--against", "absent"], {}, "absent is no file"),
        (["--against", "text"], {}, "text is no saved run"),
        (["--against", "later"], {}, "has format 2.*Upgrade"),
        (["--against", "another"], {}, "no saved run"),
        (["--save", "run"], {}, "run exists"),
        (["--save", "absent/run"], {}, "cannot be written"),
        ([], {"text": "absent"}, "cannot read absent"),
        ([], {"text": "wide"}, "not UTF-8"),
        ([], {"text": "empty"}, "fewer than two tokens"),
    ],
)
def test_a_mistake_is_named_before_anything_is_scored(quality, tmp_path, flags, options, cause):
    quality(*SIZES, "--save", "run")
    saved = (tmp_path / "run").read_text()
    for name, text in {"later": '{"format": 2}', "another": '{"format": 1}', "empty": ""}.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "wide").write_text(TEXT, "utf-16")
    assert re.search(cause, quality(*flags, **options)["error"])
    assert (quality.scored, (tmp_path / "run").read_text()) == (0, saved)


@pytest.mark.parametrize(
    ("scores", "cause"),
    [(None, "no usable prompt_logprobs"), (lambda _, token: {token: math.nan}, "no numbers")],
)
def test_a_server_without_scores_is_named_and_nothing_is_saved(quality, tmp_path, scores, cause):
    assert cause in quality("--save", "run", scores=scores)["error"]
    assert not (tmp_path / "run").exists()
