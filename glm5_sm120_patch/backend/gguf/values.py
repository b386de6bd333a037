"""A tensor's contents. Each is mapped by itself, and leaves host memory once it is dropped."""

from __future__ import annotations

from collections.abc import Iterator

import gguf
import numpy
import torch

from glm5_sm120_patch.checkpoint.gguf.header import Header, Tensor
from glm5_sm120_patch.checkpoint.gguf.layout import Weight

_PLAIN = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_VALUES_AT_ONCE = 1 << 20


def blocks(tensor: Tensor) -> torch.Tensor:
    """The file's bytes, with a row for each of the tensor's rows."""
    shape = (*tensor.shape[:-1], tensor.bytes_of(tensor.shape[-1]))
    # Copy-on-write, because torch has no read-only tensors. Nothing writes to it.
    return torch.from_numpy(numpy.memmap(tensor.shard, numpy.uint8, "c", tensor.offset, shape))


def as_in_checkpoint(
    header: Header, weight: Weight, dtype: torch.dtype
) -> Iterator[tuple[str, torch.Tensor]]:
    """Undo the converter. Quantised tensors become `dtype`, and the others keep theirs."""
    tensors = [header.tensors[name] for name in weight.tensors]
    if len(tensors) == 2:
        keys, values = (_decode(blocks(tensor), tensor, dtype).to(dtype) for tensor in tensors)
        yield weight.name, torch.cat([keys.transpose(1, 2), values], 1).flatten(0, 1)
    elif ".experts." in weight.name:
        for number, expert in enumerate(blocks(tensors[0])):
            name = weight.name.replace(".experts.", f".experts.{number}.")
            yield name, _decode(expert, tensors[0], dtype)
    else:
        yield weight.name, _decode(blocks(tensors[0]), tensors[0], dtype)


def _decode(raw: torch.Tensor, tensor: Tensor, dtype: torch.dtype) -> torch.Tensor:
    if tensor.kind.name in _PLAIN:
        return raw.view(_PLAIN[tensor.kind.name])
    rows, columns = raw.reshape(-1, raw.shape[-1]), tensor.shape[-1]
    decoded = torch.empty(len(rows), columns, dtype=dtype, device="cpu")
    step = max(_VALUES_AT_ONCE // columns, 1)  # the library works in float32
    for packed, part in zip(rows.split(step), decoded.split(step), strict=True):
        part.copy_(torch.from_numpy(gguf.dequantize(packed.numpy(), tensor.kind)))
    return decoded.view(*raw.shape[:-1], columns)
