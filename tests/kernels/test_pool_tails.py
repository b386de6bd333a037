import torch
from hypothesis import given
from hypothesis import strategies as st

from glm5_sm120_patch.kernels.indexer.pool_tails import keep_tails, pool_members
from glm5_sm120_patch.verify.samples import Sampler

POOL = 4


@given(
    steps=st.lists(st.tuples(st.integers(0, 11), st.integers(0, 11)), min_size=1, max_size=4),
    ring=st.sampled_from([4, 8]),
    padding=st.integers(0, 2),
)
def test_pools_get_their_own_keys_wherever_chunks_end(device, steps, ring, padding):
    """Each step holds a chunk of two requests. The tails share their storage with other layers."""
    prompts = Sampler(device).normal(2, 2, 44, 128).bfloat16()  # [request, keys or gates, ...]
    storage = torch.full((3, 2, 2, ring, 128), torch.nan, dtype=torch.bfloat16, device=device)
    tails, done = storage[:, 1], [0, 0]
    for lengths in steps:
        tokens = [(r, done[r] + i) for r, length in enumerate(lengths) for i in range(length)]
        done = [before + length for before, length in zip(done, lengths, strict=True)]
        slots = [(r + 1) * ring + position % ring for r, position in tokens] + [-1] * padding
        slots = torch.tensor(slots, dtype=torch.int64, device=device)
        chunk = prompts.new_zeros(2, len(slots), 128)
        for row, (r, position) in enumerate(tokens):
            chunk[:, row] = prompts[r, :, position]

        for plane in (0, 1):
            members = pool_members(chunk[plane], tails[:, plane], slots, POOL)
            for row, (r, position) in enumerate(tokens):
                if position % POOL == POOL - 1:
                    assert torch.equal(members[row], prompts[r, plane, position - 3 : position + 1])
        keep_tails(tails, *chunk, slots)
    assert storage[:, 0].isnan().all()
    assert tails[0].isnan().all()
