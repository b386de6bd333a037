"""The engine benchmarks' plumbing and arithmetic, with made-up engines. Nothing is timed."""

import importlib
import json
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parent
MADE_UP = """
import os

class Quadratic:
    '''Twice as fast as stock on a short prompt, and slower on a long one.'''

    def __init__(self, folder, cache):
        self.is_ours = os.environ["GLM5_SM120_PATCH"] == "force"

    def prefill(self, length):
        seconds = length**2 / 51_200 if self.is_ours else length
        return {"seconds": seconds, "peak_bytes": length * (3 if self.is_ours else 1)}

class Refused(Quadratic):
    def __init__(self, folder, cache):
        if os.environ["GLM5_SM120_PATCH"] == "off":
            raise RuntimeError("No valid attention backend found")
"""


@pytest.fixture
def long_context_on(monkeypatch, tmp_path):
    (tmp_path / "made_up_engines.py").write_text(MADE_UP)
    for folder in (BENCHMARKS, tmp_path):
        monkeypatch.syspath_prepend(folder)
    benchmark, engines = map(importlib.import_module, ("long_context", "made_up_engines"))
    monkeypatch.setattr(benchmark, "CACHES", ["bfloat16"])

    def run(engine):
        monkeypatch.setattr(benchmark, "Engine", getattr(engines, engine))
        return benchmark.main()

    return run


def test_the_verdict_is_on_growth_and_not_on_size(long_context_on, capsys):
    assert long_context_on("Quadratic") == 1
    time, memory = map(json.loads, capsys.readouterr().out.splitlines())
    assert (time["ok"], time["growth"]) == (False, {"force": 100, "off": 10})
    assert (memory["ok"], memory["ratio_of_growths"]) == (True, 1)


def test_an_engine_that_cannot_start_ends_the_benchmark(long_context_on):
    with pytest.raises(EOFError):
        long_context_on("Refused")
