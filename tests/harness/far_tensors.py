"""Tensors whose offsets pass 2^31, in little real memory."""

import functools
import mmap

import torch

from harness.memcheck import SANITIZED

NO_RESERVE = 0x4000  # Linux's flag; Python names it only from 3.13
EMPTY = torch.empty


@functools.cache
def _arena():
    """Under compute-sanitizer freed memory does not come back, so all far tensors share this."""
    return EMPTY(16 << 30, dtype=torch.uint8, device="cuda")


def untouched(*shape, dtype, device):
    """Address space that takes no memory until it is written."""
    size = torch.Size(shape).numel() * dtype.itemsize
    if SANITIZED:
        return _arena()[:size].view(dtype).view(shape)
    if device.type == "cuda":
        return EMPTY(*shape, dtype=dtype, device=device)
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | NO_RESERVE)
    return torch.frombuffer(pages, dtype=torch.uint8).view(dtype).view(shape)


def spread(tensor, dim):
    """A copy whose stride along `dim` fits in int32, while its last offset does not."""
    strides = list(tensor.contiguous().stride())
    # Bytes may be addressed as 16-bit words.
    reach = 2**31 * (2 if tensor.dtype == torch.uint8 and tensor.shape[-1] > 512 else 1)
    strides[dim] = -(-reach // (tensor.shape[dim] - 1) // 256) * 256
    size = strides[dim] * (tensor.shape[dim] - 1) + tensor.numel()
    storage = untouched(size, dtype=tensor.dtype, device=tensor.device)
    return storage.as_strided(tensor.shape, strides).copy_(tensor)
