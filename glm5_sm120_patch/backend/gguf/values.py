"""A tensor's contents. Each is mapped by itself, and leaves host memory once it is dropped."""

import functools
import hashlib
import itertools
from collections.abc import Iterator

import gguf
import numpy
import torch

from glm5_sm120_patch.backend.loading.damage import FileTensor
from glm5_sm120_patch.backend.quantised.slices import Slice, Store
from glm5_sm120_patch.checkpoint.files import Folder
from glm5_sm120_patch.checkpoint.gguf.header import Header, TensorInfo
from glm5_sm120_patch.checkpoint.gguf.layout import Source
from glm5_sm120_patch.kernels import gguf_blocks

_PLAIN = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_VALUES_AT_ONCE = 1 << 20


def blocks(tensor: TensorInfo) -> torch.Tensor:
    """Map the tensor's bytes from the file, with a row for each of its rows."""
    shape = (*tensor.shape[:-1], tensor.bytes_of(tensor.shape[-1]))
    # Copy-on-write, because torch has no read-only tensors. Nothing writes to it.
    return torch.from_numpy(numpy.memmap(tensor.shard, numpy.uint8, "c", tensor.offset, shape))


def blocks_of(header: Header, part: Slice) -> torch.Tensor:
    tensor = header.tensors[part.tensor.name]
    rows = blocks(tensor).narrow(-2, part.first_row, part.rows)
    return rows.narrow(-1, tensor.bytes_of(part.first_column), tensor.bytes_of(part.columns))


def fill(header: Header, store: Store, layer: torch.nn.Module) -> None:
    weight, parts = store.weight(layer), [blocks_of(header, part) for part in store.slices]
    if weight.is_plain:
        weight.matrix().copy_(torch.cat(parts).view(_PLAIN[store.slices[0].tensor.type_name]))
        return
    experts = store.experts
    if weight.layout.has_global_scale:
        for number, part in enumerate(store.slices):
            scale = _scale_of(header, header.tensors[part.tensor.name])
            store.global_scales(layer, number).copy_(scale[experts or 0, None])
    if not experts:
        gguf_blocks.fill(weight, torch.cat(parts) if len(parts) > 1 else parts[0])
    # Experts that are neighbours in the file go together.
    for _, group in itertools.groupby(enumerate(experts), lambda pair: pair[1] - pair[0]):
        (place, number), *rest = group
        gguf_blocks.fill(weight, parts[0][number : number + 1 + len(rest)], first_expert=place)


def as_in_checkpoint(
    header: Header, weight: Source, dtype: torch.dtype, rows: range | None = None
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield a weight's tensors as a checkpoint holds them, undoing the converter.

    Quantised tensors become `dtype`, and the others keep theirs. vLLM takes its slice from a whole
    tensor. Given `rows`, other rows may be left unwritten, so that they are not read and take no
    memory.
    """
    if len(weight.tensors) == 2:
        yield weight.name, _join_heads(header, weight, dtype, rows)
        return
    (whole,) = map(header.tensors.__getitem__, weight.tensors)
    scales = _scale_of(header, whole)
    for (name, tensor), scale in zip(_matrices(weight.name, whole), scales, strict=False):
        yield name, weight.undo(decode(blocks(tensor), tensor, dtype, rows, float(scale)))


def as_in_file(header: Header, weight: Source) -> Iterator[FileTensor]:
    named = [(weight.name, header.tensors[name]) for name in weight.tensors]
    scales = [header.scale_of(tensor) for _, tensor in named]
    named += [(f"{weight.name}_scale_2", s._replace(shape=(s.values, 1))) for s in scales if s]
    for name, part in itertools.chain(*itertools.starmap(_matrices, named)):
        numbers = functools.partial(_numbers, weight, part)
        yield FileTensor(name, part.name, part.shard, functools.partial(_stored, part), numbers)


def _numbers(weight: Source, tensor: TensorInfo, rows: torch.Tensor) -> torch.Tensor:
    return weight.undo(decode(rows, tensor, torch.float32))


def _scale_of(header: Header, tensor: TensorInfo) -> torch.Tensor:
    """Return the global scale of the tensor's matrices, or a 1 for each."""
    scale = header.scale_of(tensor)
    return _stored(scale).flatten() if scale else torch.ones(tensor.shape[0], device="cpu")


def _matrices(name: str, tensor: TensorInfo) -> Iterator[tuple[str, TensorInfo]]:
    """Yield a tensor by its name in a checkpoint, or each expert's part by itself."""
    if ".experts." not in name:
        yield name, tensor
        return
    first = tensor._replace(shape=tensor.shape[1:])
    for number in range(tensor.shape[0]):
        label, offset = f"expert {number} of {tensor.name}", first.offset + number * first.size
        numbered = name.replace(".experts.", f".experts.{number}.")
        yield numbered, first._replace(name=label, offset=offset)


def _stored(tensor: TensorInfo) -> torch.Tensor:
    return blocks(tensor).view(_PLAIN.get(tensor.kind.name, torch.uint8))


def _join_heads(
    header: Header, weight: Source, dtype: torch.dtype, rows: range | None
) -> torch.Tensor:
    """Make kv_b_proj from each head's keys, which the file transposes, and its values."""
    tensors = [header.tensors[name] for name in weight.tensors]
    (heads, latent, nope), (_, value, _) = (tensor.shape for tensor in tensors)
    width = nope + value
    held = slice(None) if rows is None else slice(rows.start // width, -(-rows.stop // width))
    keys, values = (
        decode(blocks(t)[held], t, dtype, scale=float(_scale_of(header, t)[0])) for t in tensors
    )
    joined = torch.empty(heads, width, latent, dtype=dtype, device="cpu")
    joined[held, :nope], joined[held, nope:] = keys.transpose(1, 2), values
    return joined.flatten(0, 1)


def decode(
    raw: torch.Tensor,
    tensor: TensorInfo,
    dtype: torch.dtype,
    rows: range | None = None,
    scale: float = 1,
) -> torch.Tensor:
    if tensor.kind.name in _PLAIN:
        return raw.view(_PLAIN[tensor.kind.name])
    matrix, columns = raw.reshape(-1, raw.shape[-1]), tensor.shape[-1]
    decoded = torch.empty(len(matrix), columns, dtype=dtype, device="cpu")
    first, end = (0, len(matrix)) if rows is None else (rows.start, rows.stop)
    step = max(_VALUES_AT_ONCE // columns, 1)  # the library works in float32
    for start in range(first, end, step):
        part = slice(start, min(start + step, end))
        values = torch.from_numpy(gguf.dequantize(matrix[part].numpy(), tensor.kind))
        decoded[part] = values if scale == 1 else values * scale
    return decoded.view(*raw.shape[:-1], columns)


_SAMPLE_BYTES = 256
_ABOUT_THE_FILE = ("general.", "split.", "quantize.")


def fingerprint(header: Header) -> str:
    """Hash the config, and each tensor's type, shape and middle bytes, however they are split."""
    config = [item for item in header.metadata.items() if not item[0].startswith(_ABOUT_THE_FILE)]
    entries = []
    for shard in header.shards:
        tensors = [tensor for tensor in header.tensors.values() if tensor.shard == shard]
        spans = [_middle(tensor.offset, tensor.size) for tensor in tensors]
        samples = Folder(shard.parent, [shard.name]).read(shard.name, spans)
        for tensor, sample in zip(tensors, samples, strict=True):
            entries.append((tensor.name, tensor.kind.name, tensor.shape, sample))
    return hashlib.sha256(repr((sorted(config), sorted(entries))).encode()).hexdigest()


def _middle(start: int, size: int) -> tuple[int, int]:
    return start + size // 2, start + min(size // 2 + _SAMPLE_BYTES, size)
