import itertools

import pytest

from glm5_sm120_patch.core import cache_formats
from glm5_sm120_patch.kernels.attention.merge import MOST_SPLITS
from glm5_sm120_patch.kernels.attention.tiling import choose_tiling, tiles_for
from glm5_sm120_patch.kernels.common.card import Card
from glm5_sm120_patch.kernels.common.formats import format_of
from glm5_sm120_patch.verify import cases
from glm5_sm120_patch.verify.samples import Sampler

CARDS = {
    "RTX PRO 6000": Card(120, 188, 102_400),
    "RTX 5090": Card(120, 170, 102_400),
    "A100": Card(80, 108, 167_936),
    "GB10": Card(121, 48, 102_400),
}
each_card = pytest.mark.parametrize("card", CARDS.values(), ids=CARDS)


@each_card
def test_splits_cover_every_index_and_none_is_empty(card):
    for shape in itertools.product((1, 3, 20, 700), (1, 8, 16, 128), (1, 2048, 2176, 50_000)):
        for stored in cache_formats.ALL:
            tile, splits, split_length = choose_tiling(*shape, stored, card)
            assert 1 <= splits <= MOST_SPLITS
            assert split_length % tile.keys == 0
            assert (splits - 1) * split_length < shape[2] <= splits * split_length


@each_card
@pytest.mark.parametrize("stored", cache_formats.ALL)
def test_no_decode_batch_leaves_much_of_the_card_idle(card, stored):
    for tokens in range(6, card.multiprocessors + 1):
        programs = tokens * choose_tiling(tokens, 8, 2048, stored, card).splits
        waves = -(-programs // card.multiprocessors)
        assert programs / (waves * card.multiprocessors) >= 0.5, tokens


@pytest.mark.parametrize("card", [CARDS["GB10"], Card(80, 48, 167_936)], ids=["RTX", "larger"])
def test_the_common_cases_reach_every_tile(monkeypatch, card):
    monkeypatch.setattr(cases.card, "card_for", lambda device: card)
    reached = set()
    for name in (name for name in cases.COMMON if name.startswith("attention")):
        (q, cache, indices, _), _ = cases.ALL[name].make_call(Sampler("cpu"))
        stored = format_of(cache)
        reached.add((stored, choose_tiling(*q.shape[:2], indices.shape[1], stored, card).tile))
    assert reached == {
        (stored, tile)
        for (stored, _), choice in tiles_for(card).items()
        for tile in (choice.small, choice.large)
    }
