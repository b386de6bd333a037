"""One layer's experts, of which the card holds the busiest and host memory the others.

Each expert has one copy and one place. The card's slots are the first places, and the host's
follow. The expert kernels read an absent expert from its slot in a staging buffer on the card, so
they do the same arithmetic wherever it lies.
"""

import dataclasses
from collections.abc import Sequence

import torch
import triton

from glm5_sm120_patch.kernels.common.arguments import launching_on
from glm5_sm120_patch.kernels.common.card import INTERPRETED
from glm5_sm120_patch.kernels.offload.moves import RUNS, UNIT_BYTES, move_kernel
from glm5_sm120_patch.kernels.offload.placement import place_kernel
from glm5_sm120_patch.kernels.quantised.weight import Weight

_PROGRAMS, _BLOCK = (1, 1 << 15) if INTERPRETED else (16, 4096)


class ExpertCache:
    def __init__(
        self,
        held: Sequence[Weight],
        absent: Sequence[Weight],
        staging: torch.Tensor,
        counts: torch.Tensor,
    ) -> None:
        """`held` and `absent` are gate, up and down. Layers may share the other two.

        `counts` is int64 `[2]`, and sums all routes and those whose expert was on the card.
        """
        self.held, self.absent, self._counts = held, absent, counts
        sizes = [each.nbytes for each in absent]
        self._staged = staging[: sum(sizes)].split(sizes)
        self.weights = [
            own.followed_by(dataclasses.replace(other, data=part))
            for own, other, part in zip(held, absent, self._staged, strict=True)
        ]
        """What the expert kernels take, with places for ids."""
        experts, device = self.weights[0].shape[0], staging.device
        self.places = torch.arange(experts, dtype=torch.int32, device=device)
        self.scores = torch.zeros(experts, dtype=torch.float32, device=device)
        self.runs = torch.tensor(list(map(_runs, held, absent)), device=device) // UNIT_BYTES

    def fetch(self, ids: torch.Tensor) -> torch.Tensor:
        """Bring a step's experts to the card, and return their places."""
        places, moves = self._place(ids, 1 / max(len(ids), 1))
        parts = [each.data for each in (*self.held, *self.absent)]
        with launching_on(moves=moves):
            move_kernel[_PROGRAMS, 3](
                *parts, *self._staged, self.runs, moves, BLOCK=_BLOCK, num_warps=8
            )
        return places

    def stage_all(self) -> None:
        """Copy every absent expert on the copy engine, which leaves the multiprocessors free."""
        for part, weight in zip(self._staged, self.absent, strict=True):
            part.copy_(weight.data, non_blocking=True)

    def locate(self, ids: torch.Tensor) -> torch.Tensor:
        """Return the places for a step after `stage_all`, and change nothing."""
        return self._place(ids, 0.0)[0]

    def _place(self, ids: torch.Tensor, share: float) -> tuple[torch.Tensor, torch.Tensor]:
        ids, experts = ids.contiguous(), len(self.places)
        found, moves = torch.empty_like(ids), ids.new_empty(1 + 2 * experts)
        with launching_on(ids=ids, places=self.places):
            place_kernel[(1,)](
                *(ids, found, self.places, self.scores, moves, self._counts),
                *(ids.numel(), experts, self.held[0].shape[0], share),
                EXPERTS=max(triton.next_power_of_2(experts), 32),
                num_warps=1,
            )
        return found, moves


def _runs(held: Weight, absent: Weight) -> list[tuple[int, int, int]]:
    pairs = zip(held.expert_runs(), absent.expert_runs(), strict=True)
    runs = [(near, far, size) for (near, size), (far, _) in pairs]
    return runs + [(0, 0, 0)] * (RUNS - len(runs))
