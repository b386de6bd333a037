import pytest
from harness import gpu


@pytest.fixture(
    scope="module",
    params=[
        # One worker takes all of a size's tests, so that its engine starts only once.
        pytest.param("cpu", marks=[pytest.mark.slow, pytest.mark.xdist_group("soak-cpu")]),
        pytest.param("gpu", marks=[pytest.mark.gpu, pytest.mark.xdist_group("soak-gpu")]),
    ],
)
def size(request):
    """Each test here runs in full on a GPU, and scaled down on CPU tensors."""
    if request.param == "gpu":
        gpu.require()
    return request.param
