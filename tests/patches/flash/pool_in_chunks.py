"""Pool one prompt through vLLM's own prefill calls, whole and in chunks, with and without a plan.

It prints how many of the pools differ from the whole prompt's, as JSON.
"""

import json

from harness import cpu

POOL, TOKENS, CHUNKS = 4, 24, (5, 2, 10, 7)


def pooled(indexer, chunks):
    import torch

    draw = torch.Generator().manual_seed(0)
    keys, gates = torch.randn(2, TOKENS, 128, generator=draw).bfloat16()
    bias = torch.randn(POOL, 128, generator=draw)
    cache = torch.zeros(1, 64, 132, dtype=torch.uint8)
    tails = torch.zeros(2, 2, POOL, 128, dtype=torch.bfloat16)
    for positions in torch.arange(TOKENS).split(chunks):
        k, gate = keys[positions], gates[positions]
        slots = (positions // POOL).where(positions % POOL == POOL - 1, -1)
        indexer._kpool_compress_insert(k, gate, bias, cache, slots, POOL, 128, round_scale=True)
        indexer.kpool_ops.kpool_seed_tail_cache(tails, k, gate, POOL + positions % POOL, POOL, 128)
    return cache.flatten()[: TOKENS // POOL * 128].view(-1, 128)


def main():
    cpu.boot(120)
    from vllm.models.glm5next.nvidia import sparse_indexer

    from glm5_sm120_patch.shim import plan

    whole, wrong = pooled(sparse_indexer, TOKENS), {}
    for name, running in {"stock": None, "ours": plan.Plan(120, "bfloat16")}.items():
        plan.start_running(running)
        wrong[name] = int((pooled(sparse_indexer, CHUNKS) != whole).any(1).sum())
    print(json.dumps(wrong))


if __name__ == "__main__":
    main()
