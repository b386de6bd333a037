"""Parameters for tests that share named engines."""

from collections.abc import Collection
from dataclasses import dataclass

import pytest

from harness.engine.pool import Pool


@dataclass(eq=False)
class Suite:
    """Scenarios by name. Each starts at most once in a test run."""

    scenarios: dict
    quick: Collection[str] = ()  # these are in `make test`, and the others are slow
    pool: type = Pool

    def each(self, names, group=lambda name: name):
        """Run a test once for each name. Its `engine` fixture is a pool.Run."""

        def parameter(name):
            # One worker takes all of a group's tests, so that each engine starts only once.
            marks = [pytest.mark.xdist_group(group(name))]
            marks += [] if name in self.quick else [pytest.mark.slow]
            return pytest.param((self, name), id=name, marks=marks)

        return pytest.mark.parametrize("engine", list(map(parameter, names)), indirect=True)
