"""How time and peak memory grow from a 25K prompt to ten times that, beside stock vLLM on Hopper.

It exits with 1 if either grows faster with our kernels than with stock's.
"""

import json
import os
import statistics
import sys

import side_by_side
from side_by_side import CACHES, OURS, STOCK

CONTEXT = 1 << 20
SHORT, LONG = 25_600, 256_000
ROUNDS = 3
NOISE = 0.05


class Engine(side_by_side.Engine):
    def __init__(self, folder, cache):
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # so that torch here sees its memory
        super().__init__(
            folder,
            cache,
            max_model_len=CONTEXT,
            hf_overrides={"max_position_embeddings": CONTEXT},
            kv_cache_memory_bytes=8 << 30,
        )
        self.prefill(LONG)  # whatever compiles late does so now

    def prefill(self, length):
        import torch

        torch.cuda.reset_peak_memory_stats()
        seconds = self.seconds(self.prompts(1, length), 1)
        return {"seconds": seconds, "peak_bytes": torch.cuda.max_memory_allocated()}


def compare(short, long, quantity):
    """`short` and `long` hold each mode's rounds."""
    medians = {
        mode: [statistics.median(r[quantity] for r in rounds[mode]) for rounds in (short, long)]
        for mode in (OURS, STOCK)
    }
    growth = {mode: at_long / at_short for mode, (at_short, at_long) in medians.items()}
    ratio = growth[OURS] / growth[STOCK]
    verdict = {"ok": ratio <= 1 + NOISE, "ratio_of_growths": ratio}
    return {"quantity": quantity, **verdict, "growth": growth, "short_and_long": medians}


def main():
    rows = []
    for cache in CACHES:
        with side_by_side.started(Engine, cache) as pipes:
            short, long = (side_by_side.in_turn(pipes, ROUNDS, "prefill", n) for n in (SHORT, LONG))
        for quantity in ("seconds", "peak_bytes"):
            rows.append({"cache": cache, **compare(short, long, quantity)})
            print(json.dumps(rows[-1]), flush=True)
    return 0 if all(row["ok"] for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
