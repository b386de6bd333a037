"""Starts every engine that the selected tests need, and keeps what the tests measure.

GLM5_TEST_OUTPUT names a folder for each engine's log and raw results, and for summary.json.
"""

import dataclasses
import json

import pytest
import torch
from engines.gpu.scenarios import BASELINES, SCENARIOS
from harness import gpu
from harness.engine.pool import Pool

FIGURES = pytest.StashKey[dict]()


@pytest.fixture(scope="session")
def gpu_engines(request, tmp_path_factory, output_folder):
    pool = Pool(SCENARIOS, tmp_path_factory.mktemp("models"), output_folder, gpu.engines_at_once())
    for item in request.session.items:
        if "gpu_engines" in item.fixturenames and not item.get_closest_marker("skip"):
            name = item.callspec.params["engine"]
            pool.start(name)
            if "stock" in item.fixturenames and gpu.architecture() == gpu.HOPPER:
                pool.start(BASELINES[name])
    return pool


@pytest.fixture(scope="module")
def start_pool(request, tmp_path_factory, output_folder):
    """Call it to start, side by side, the engines that a module's selected tests name."""

    def start(kind, scenarios):
        models = tmp_path_factory.mktemp("models")
        pool = kind(scenarios, models, output_folder, gpu.engines_at_once())
        for item in request.session.items:
            if item.module is request.module:
                pool.start(item.callspec.params["engine"])
        return pool

    return start


@pytest.fixture
def engine(request, gpu_engines):
    return gpu_engines.wait_for(request.param)


@pytest.fixture
def stock(request, gpu_engines):
    if gpu.architecture() != gpu.HOPPER:
        pytest.skip("this compares with stock vLLM on Hopper, and needs an H100 or H200")
    return gpu_engines.wait_for(BASELINES[request.node.callspec.params["engine"]])


@pytest.fixture
def measured(request, output_folder):
    """Call it with figures by keyword before asserting on them, so that a failure keeps them."""
    figures = request.config.stash.setdefault(FIGURES, {"gpu": torch.cuda.get_device_name()})

    def record(**values):
        plain = json.loads(json.dumps(values, default=dataclasses.asdict), parse_float=_rounded)
        figures.setdefault(request.node.callspec.params["engine"], {}).update(plain)
        (output_folder / "summary.json").write_text(json.dumps(figures, indent=2))

    return record


def _rounded(number):
    return round(float(number), 5)


def pytest_terminal_summary(terminalreporter, config):
    figures = dict(config.stash.get(FIGURES, {}))
    if figures:
        terminalreporter.section(f"measured on {figures.pop('gpu')}")
    for engine_name, values in figures.items():
        terminalreporter.line(engine_name)
        for name, value in values.items():
            terminalreporter.line(f"  {name}: {value}")
