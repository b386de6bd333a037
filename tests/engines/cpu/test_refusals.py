"""Engines that must not start."""

from engines.cpu.scenarios import on_engines
from harness.releases import LEGACY_MODEL_CODE, NEW_MODEL_CODE

STOCK_REFUSAL = {
    NEW_MODEL_CODE: "No valid attention backend found",
    # It builds the indexer first, and without a driver DeepGEMM does not import.
    LEGACY_MODEL_CODE: "Sparse Attention Indexer CUDA op requires DeepGEMM",
}
MISSING_DRAFT = {
    NEW_MODEL_CODE: "glm5_sm120_patch: the checkpoint lacks weights of the MTP draft",
    # Its own loader notices a layer that is missing altogether, before we are asked.
    LEGACY_MODEL_CODE: "layer 2 weights missing from checkpoint",
}


@on_engines("absent", "off")
def test_stock_vllm_refuses_the_gpu(engine):
    assert STOCK_REFUSAL[engine.scenario.release] in engine.outcome.error


# The "glm52" engines load the same quantised checkpoint with nothing left out.
@on_engines("lacks-indexer")
def test_a_quantised_checkpoint_without_indexer_weights_stops_the_load(engine):
    assert "glm5_sm120_patch: the checkpoint lacks" in engine.outcome.error
    assert "model.layers.0.self_attn.indexer." in engine.outcome.error


@on_engines("lacks-draft")
def test_mtp_without_draft_weights_stops_the_load(engine):
    assert MISSING_DRAFT[engine.scenario.release] in engine.outcome.error
