"""The real engine of every release, on CPU tensors, against transformers."""

import re
from dataclasses import replace

import pytest
from engines import checks
from engines.releases import matrix, records, refusals
from harness import releases
from harness.engine import runner
from harness.releases import DCP, minor

from glm5_sm120_patch.core.host import TESTED_RELEASES

# With the engine tests' two, these give `make test` a release of each family, and SM80.
QUICK = [(releases.OLD_INDEXER_CODE, 120), (releases.NEW_MODEL_CODE, 80)]


def cells(chosen):
    return pytest.mark.parametrize(("release", "sm"), chosen, ids=[f"{r}-sm{s}" for r, s in chosen])


@pytest.fixture
def run_and_check(release, sm, write, judges, tmp_path):
    def run():
        scenario = matrix.scenario_for(release, sm)
        refused = refusals.expected_on(release, scenario.model, write) if sm == 120 else {}
        attempts = {name: changes for name, (changes, _) in refused.items()}
        model = write(scenario.model)
        outcome = runner.run(replace(scenario, attempts=attempts), model, tmp_path)

        figures = checks.agreement(outcome, judges(model))
        if scenario.model.mtp:
            checks.first_proposals(outcome, judges(model))
        (worker,) = outcome.workers
        checks.platform(worker, release, sm)
        checks.pins(worker, release, sm)
        assert "is untested" not in outcome.log
        for name, (_, pattern) in refused.items():
            error = outcome.attempts[name]
            assert re.search(f"glm5_sm120_patch: .*{pattern}", str(error)), (name, error)
        return {**figures, "refused": sorted(refused)}

    return run


@pytest.mark.releases
@cells(matrix.CELLS)
def test_release(release, sm, run_and_check):
    records.record(release, sm, None)
    records.record(release, sm, run_and_check())


@pytest.mark.releases
@pytest.mark.parametrize("release", [r for r in TESTED_RELEASES if minor(r) >= DCP])
def test_dcp(release, write, judges, tmp_path):
    scenario = matrix.dcp_scenario_for(release)
    model = write(scenario.model)
    outcome = runner.run(scenario, model, tmp_path)
    checks.agreement(outcome, judges(model))
    assert len(outcome.workers) == 2
    for worker in outcome.workers:
        checks.platform(worker, release, scenario.sm)
        checks.pins(worker, release, scenario.sm)


@cells(QUICK)
def test_without_recording(run_and_check):
    run_and_check()
