"""Tokens a second in the real engine on Hopper: GLM5_SM120_PATCH=force beside stock vLLM."""

import json
import statistics

import side_by_side
from side_by_side import CACHES, OURS, STOCK

CONTEXT = 16_384
ROUNDS = 5
FEW_TOKENS, MANY_TOKENS = 16, 400


class Engine(side_by_side.Engine):
    def __init__(self, folder, cache):
        super().__init__(folder, cache, max_model_len=CONTEXT + 1024, kv_cache_memory_bytes=5 << 30)
        self._cached_prompts = self.prompts(32, CONTEXT)
        self.prefill(1)  # whatever compiles late does so now

    def prefill(self, batch):
        return batch * CONTEXT / self.seconds(self.prompts(batch, CONTEXT), 1)

    def decode(self, batch):
        prompts = self._cached_prompts[:batch]
        self.seconds(prompts, 1)  # into the prefix cache
        # The difference leaves out everything but the steps.
        seconds = self.seconds(prompts, MANY_TOKENS) - self.seconds(prompts, FEW_TOKENS)
        return batch * (MANY_TOKENS - FEW_TOKENS) / seconds


def main():
    for cache in CACHES:
        with side_by_side.started(Engine, cache) as pipes:
            for phase, batch in (("decode", 1), ("decode", 32), ("prefill", 4)):
                rates = side_by_side.in_turn(pipes, ROUNDS, phase, batch)
                ratio = statistics.median(rates[OURS]) / statistics.median(rates[STOCK])
                row = {"cache": cache, "phase": phase, "batch": batch, "ratio": ratio, **rates}
                print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
