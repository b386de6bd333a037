"""Makes a larger card hold only as many of attention's programs as an RTX card does.

Shared memory decides that number. SM86, SM89 and SM12x have 100 KB, and an H100 has 228.
"""

import contextlib
from collections.abc import Iterator
from unittest import mock

import torch
from triton.compiler import CompiledKernel, make_backend

from glm5_sm120_patch.kernels.common import card

_RESERVED_BYTES = 1024  # by the driver, for each program


def padded(shared: int, multiprocessor_bytes: int) -> int:
    """Return the shared memory with which as many programs fit here as `shared` lets fit there."""
    programs = card.RTX_SHARED_BYTES // (shared + _RESERVED_BYTES)
    too_many = multiprocessor_bytes // (programs + 1) // 1024 * 1024
    return max(shared, too_many + 1024 - _RESERVED_BYTES)


@contextlib.contextmanager
def as_on_rtx() -> Iterator[None]:
    """Tile for such a card, and pad each variant that is first launched inside."""
    real, load = card.physical_card(torch.device("cuda", 0)), CompiledKernel._init_handles

    def pad_and_load(kernel: CompiledKernel) -> None:
        if kernel.module is None and kernel.name == "_attention_kernel":
            shared = padded(kernel.metadata.shared, real.multiprocessor_shared_bytes)
            kernel.metadata = metadata = kernel.metadata._replace(shared=shared)
            kernel.packed_metadata = make_backend(metadata.target).pack_metadata(metadata)
        load(kernel)

    posed = real._replace(multiprocessor_shared_bytes=card.RTX_SHARED_BYTES)
    with (
        mock.patch.object(card, "physical_card", return_value=posed),
        mock.patch.object(CompiledKernel, "_init_handles", pad_and_load),
    ):
        yield
