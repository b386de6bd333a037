"""How a model is spread over the cards: the flags of `vllm serve` that decide whether it fits."""

from __future__ import annotations

import itertools
import os
import re
from dataclasses import dataclass

from glm5_sm120_patch.planning import flags

# No more than any release's default for --gpu-memory-utilization.
USUAL_SHARE = 0.9
PARTITION = "VLLM_PP_LAYER_PARTITION"


@dataclass(frozen=True)
class Launch:
    tp: int | None
    """The tensor-parallel size, or None if there are no cards to go by."""
    pp: int = 1
    dcp: int = 1
    utilization: float | None = None
    """vLLM's share of each card's memory. None leaves it to vLLM."""
    offload_gib: float = 0
    speculation: dict[str, object] | None = None

    @property
    def cards(self) -> int | None:
        return self.tp and self.tp * self.pp

    @property
    def share(self) -> float:
        return self.utilization or USUAL_SHARE

    @property
    def has_mtp(self) -> bool:
        return flags.is_mtp((self.speculation or {}).get("method"))

    @property
    def draft_tokens(self) -> int:
        given = (self.speculation or {}).get("num_speculative_tokens")
        return given if isinstance(given, int) and given > 0 else int(bool(self.speculation))

    @property
    def has_other_draft(self) -> bool:
        """Whether it names a draft with files of its own, which doctor does not read."""
        return "model" in (self.speculation or {})

    def stages(self, layers: int) -> list[range] | None:
        """Give each stage's layers as vLLM would, or None if it cannot make these stages."""
        if self.pp > layers:
            return None
        each, spare = divmod(layers, self.pp)
        # The spare layers go to the stages just before the last, which also holds the head.
        sizes = [each + (1 <= self.pp - 1 - stage <= spare) for stage in range(self.pp)]
        if self.pp > 1 and (given := os.environ.get(PARTITION)) is not None:
            sizes = [int(size) for size in re.findall(r"[0-9]{1,9}", given)]
            if (len(sizes), sum(sizes)) != (self.pp, layers):
                return None
        return [range(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(sizes)])]
