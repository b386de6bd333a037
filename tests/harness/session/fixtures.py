import pytest

from harness import releases
from harness.session.client import Session

RELEASES = [releases.NEW_MODEL_CODE, releases.LEGACY_MODEL_CODE]


@pytest.fixture(scope="session")
def sessions(tmp_path_factory):
    started = {}

    def get(release):
        if release not in started:
            started[release] = Session(release, tmp_path_factory.mktemp("session"))
        return started[release]

    yield get
    for session in started.values():
        session.close()


@pytest.fixture(params=[pytest.param(r, marks=pytest.mark.xdist_group(r)) for r in RELEASES])
def vllm(request, sessions):
    """Real vLLM, imported once. Each call to it runs in a fork, so none sees another's state."""
    return sessions(request.param)
