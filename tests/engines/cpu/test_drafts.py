"""MTP. The target corrects a broken draft's tokens, so only the proposals show the fault."""

from engines.cpu.scenarios import on_engines
from harness.agreement import DRAFT_REGRET_LIMIT


def regrets_past_the_top_k(engine):
    """Against the sparse reference draft, and against the dense one."""
    _, *long = engine.batch("scored")
    return [judge.draft_quality(long).regret for judge in (engine.judge, engine.dense_judge)]


@on_engines("glm52")
def test_proposals_are_the_reference_drafts_within_the_top_k(engine):
    short, *_ = engine.batch("scored")
    assert engine.judge.draft_quality([short]).regret < DRAFT_REGRET_LIMIT


@on_engines("glm52")
def test_proposals_follow_the_sparse_reference_past_the_top_k(engine):
    sparse, dense = regrets_past_the_top_k(engine)
    assert sparse < dense


@on_engines("draft-ignores-top-k")
def test_a_draft_that_ignores_the_top_k_fails_that_check(engine):
    sparse, dense = regrets_past_the_top_k(engine)
    assert sparse > dense


@on_engines("glm52")
def test_some_proposals_are_accepted_and_some_rejected(engine):
    assert 0.1 < engine.judge.draft_quality(engine.batch("scored")).accepted < 0.9
