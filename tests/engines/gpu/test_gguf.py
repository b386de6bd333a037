"""A GGUF file on a GPU that poses as SM120, with the plugin's real kernels and CUDA graphs."""

import pytest
from engines.gguf_scenarios import ON_GPU
from harness import gpu
from harness.agreement import ROUNDING_LIMIT
from harness.engine.outcome import DECODE_KERNELS
from harness.gguf_models import installs
from harness.gguf_models.engines import GgufPool

pytestmark = pytest.mark.gpu

# The plugin's kernels round activations to 8 bits, as llama.cpp's do, which measure 0.015.
LIMIT = 3 * ROUNDING_LIMIT["bfloat16"]


@pytest.fixture(scope="module")
def engines(request, tmp_path_factory):
    folders = map(tmp_path_factory.mktemp, ("gguf-models", "gguf-engines"))
    pool = GgufPool(ON_GPU, *folders, gpu.engines_at_once())
    for item in request.session.items:
        if item.module is request.module:
            pool.start(item.callspec.params["name"])
    return pool


@pytest.mark.parametrize("name", ON_GPU)
def test_log_probabilities_agree_within_and_past_the_top_k(engines, name, record_property):
    engine = engines.wait_for(name)
    ours = engine.judge.distances(engine.batch("scored"))
    dense = engine.dense_judge.distances(engine.batch("scored"))
    record_property("figures", {"ours": vars(ours), "from_dense": vars(dense)})
    record_property("compiled_kernels", engine.worker.has_compiled_gguf_kernels)
    assert engine.worker.graph_replays > 0
    assert set(engine.worker.captured_launches) >= DECODE_KERNELS
    assert ours.within_top_k < LIMIT
    assert ours.past_top_k < dense.past_top_k
    assert ours.decoded < dense.past_top_k


@pytest.mark.parametrize("name", ["k-quants", "k-quants-triton"])
def test_both_sets_of_the_plugins_kernels_ran(engines, name):
    is_compiled = engines.wait_for(name).worker.has_compiled_gguf_kernels
    if name == "k-quants" and not is_compiled:
        pytest.skip(installs.NO_COMPILED_KERNELS)
    assert is_compiled == (name == "k-quants")


@pytest.mark.parametrize("name", ["k-quants-mtp"])
def test_proposals_are_the_reference_drafts(engines, name, record_property):
    engine = engines.wait_for(name)
    drafts = engine.judge.draft_quality(engine.batch("scored")[:2])
    record_property("figures", vars(drafts))
    assert drafts.regret < LIMIT
