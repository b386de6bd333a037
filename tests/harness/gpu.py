"""How to use the GPU that is present."""

import pytest
import torch

SERVED = (80, 86, 89, 120, 121)
HOPPER = 90
MEMORY_PER_ENGINE = 5 << 30


def architecture():
    """Such as 90, or None without a GPU."""
    if not torch.cuda.is_available():
        return None
    major, minor = torch.cuda.get_device_capability()
    return 10 * major + minor


def pose():
    """None on a card that we serve; any other poses as SM120."""
    return None if architecture() in SERVED else 120


def can_pose_as(sm):
    """A card runs code that was lowered for an older one. Without a card, `gpu` tests fail."""
    return (architecture() or sm) >= sm


def require():
    if architecture() is None:
        pytest.fail("these tests need an NVIDIA GPU, and torch finds none", pytrace=False)


def engines_at_once():
    require()
    return max(1, torch.cuda.get_device_properties(0).total_memory // MEMORY_PER_ENGINE)
