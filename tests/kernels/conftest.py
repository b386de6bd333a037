import pytest
import triton
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(params=["fp8 instructions", "fp8 by hand"])
def either_fp8_path(request, device):
    if request.param == "fp8 instructions":
        yield
        return
    # Triton keeps a compiled kernel by its arguments, and HAS_FP8 is one of them.
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.override_arch = "sm80"
        yield
