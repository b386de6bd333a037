"""The card that launch settings are chosen for."""

import functools
from typing import NamedTuple

import torch
import triton

INTERPRETED: bool = triton.knobs.runtime.interpret

RTX_SHARED_BYTES = 102_400
"""A multiprocessor's shared memory on SM86, SM89 and SM12x."""
_SMALLEST_SHARED_BYTES = 101_376
_SHARED_BYTES = {80: 166_912, 87: 166_912, 90: 232_448, 100: 232_448, 103: 232_448}


class Card(NamedTuple):
    sm: int
    multiprocessors: int
    multiprocessor_shared_bytes: int

    @property
    def shared_bytes(self) -> int:
        """The most shared memory that one block may use."""
        return _SHARED_BYTES.get(self.sm, _SMALLEST_SHARED_BYTES)

    @property
    def has_fp8(self) -> bool:
        return self.sm >= 89

    @property
    def pdl_keywords(self) -> dict[str, bool]:
        """Keywords for programmatic dependent launch (PDL), which hides a launch's latency.

        A kernel that takes them must wait, as `pdl.take_turn` does, before it touches memory other
        than weights.
        """
        is_possible = self.sm >= 90 and not INTERPRETED
        return {"USE_PDL": is_possible, "launch_pdl": is_possible}


def card_for(device: torch.device) -> Card:
    """Return the device's card, with the architecture that Triton compiles for.

    That need not be the device's own.
    """
    card = physical_card(device)
    override = triton.knobs.runtime.override_arch
    return card._replace(sm=int(override.removeprefix("sm"))) if override else card


@functools.cache
def physical_card(device: torch.device) -> Card:
    if device.type == "cuda":
        found = torch.cuda.get_device_properties(device)
        return Card(
            found.major * 10 + found.minor,
            found.multi_processor_count,
            found.shared_memory_per_multiprocessor,
        )
    # The interpreter runs programs one by one, so few multiprocessors suit it.
    return Card(120, 2 if INTERPRETED else 188, RTX_SHARED_BYTES)
