"""A GGUF model's metadata and tensor list, from the headers of its shards."""

from __future__ import annotations

import hashlib
import math
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from glm5_sm120_patch.checkpoint.gguf.names import INSTALL, SHARD_NAME
from glm5_sm120_patch.core.errors import Refusal, some_of

try:
    import gguf
    import numpy
except ImportError as error:
    raise Refusal(f"reading a GGUF file needs the gguf library ({error}). {INSTALL}") from error

_AGAIN = "Download it again."
# A damaged length would have all of a shard read as its header. GLM-5's needs a quarter of these.
_MOST_READS = 1 << 22
_LONGEST_READ = 1 << 26


class Tensor(NamedTuple):
    name: str
    kind: gguf.GGMLQuantizationType
    shape: tuple[int, ...]
    """In torch's order, which is the reverse of the file's."""
    shard: Path
    offset: int

    @property
    def values(self) -> int:
        return math.prod(self.shape)

    @property
    def size(self) -> int:
        return self.bytes_of(self.values)

    def bytes_of(self, values: int) -> int:
        block_values, block_bytes = gguf.GGML_QUANT_SIZES[self.kind]
        return values // block_values * block_bytes


@dataclass(frozen=True)
class Header:
    shards: tuple[Path, ...]
    metadata: dict[str, Any]
    """Without the tokenizer's."""
    tensors: dict[str, Tensor]

    @property
    def digest(self) -> str:
        """Tells one quantisation of a model from another."""
        kinds = sorted((tensor.name, tensor.kind.name) for tensor in self.tensors.values())
        return hashlib.sha256(repr(kinds).encode()).hexdigest()[:16]


def read(path: str | Path) -> Header:
    """Any shard stands for the whole model."""
    shards = _shards_of(Path(path))
    headers = [_read_shard(shard) for shard in shards]
    tensors: dict[str, Tensor] = {}
    for number, (shard, (metadata, listed)) in enumerate(zip(shards, headers, strict=True)):
        # A merged file keeps these keys, with a count of 0.
        place = metadata.get("split.no", 0), metadata.get("split.count") or 1
        if place != (number, len(shards)):
            raise Refusal(
                f"{shard} is shard {place[0] + 1} of {place[1]}, and its name says otherwise. "
                "Keep all shards in one folder, under their original names."
            )
        for tensor in listed:
            if tensor.name in tensors:
                raise Refusal(
                    f"{tensor.name} is in both {tensors[tensor.name].shard} and {shard}. "
                    "Use the shards of one download."
                )
            tensors[tensor.name] = tensor
    return Header(shards, headers[0][0], tensors)


def _shards_of(path: Path) -> tuple[Path, ...]:
    match = SHARD_NAME.fullmatch(path.name)
    if not match or not int(match["count"]):
        return (path,)
    start, end = match.span("number")
    shards = tuple(
        path.with_name(f"{path.name[:start]}{number:05}{path.name[end:]}")
        for number in range(1, int(match["count"]) + 1)
    )
    if missing := [shard.name for shard in shards if not shard.is_file()]:
        raise Refusal(
            f"shards are missing from {path.absolute().parent}: {some_of(missing)}. "
            "Download them into that folder."
        )
    return shards


class _Reader(gguf.GGUFReader):
    """Stops at the list of tensors: the library's errors about them would name none."""

    reads = 0

    def _build_tensors(self, start: int, fields: list[gguf.ReaderField]) -> None:
        self.listed = fields

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        # A vocabulary takes a million of these, and a plain array slices far faster than a memmap.
        self.data = numpy.asarray(self.data)  # type: ignore[assignment]
        values = super()._get(int(offset), dtype, count, override_order)
        self.reads += 1
        if len(values) < count or count > _LONGEST_READ or self.reads > _MOST_READS:
            raise EOFError
        return values


def _read_shard(path: Path) -> tuple[dict[str, Any], list[Tensor]]:
    try:
        _check_start(path)
        reader = _Reader(path)
        metadata = {
            name: field.contents()
            for name, field in reader.fields.items()
            if re.match(r"general\.architecture$|split\.|glm-dsa\.", name)
        }
    except OSError as error:
        raise Refusal(f"cannot read {path}: {error.strerror}. Check its path.") from error
    except (EOFError, KeyError, OverflowError, RecursionError, ValueError) as error:
        raise Refusal(f"the header of {path} is cut off or damaged. {_AGAIN}") from error
    if reader.byte_order != "I":
        raise Refusal(f"{path} has the other byte order. Use the little-endian file.")
    tensors = [_describe(field, path, int(reader.data_offset)) for field in reader.listed]
    _check_extents(tensors, int(reader.data_offset), int(reader.alignment), os.path.getsize(path))
    return metadata, tensors


def _check_extents(tensors: list[Tensor], start: int, alignment: int, file_size: int) -> None:
    """llama.cpp too insists that tensors follow each other, which shows up a damaged entry."""
    for tensor in tensors:
        name, shard = tensor.name, tensor.shard
        if tensor.offset != start:
            raise Refusal(f"{shard} is damaged: {name} does not follow its neighbour. {_AGAIN}")
        if start + tensor.size > file_size:
            raise Refusal(f"{shard} is cut off: it ends before {name} does. {_AGAIN}")
        start += tensor.size + -tensor.size % alignment


def _check_start(path: Path) -> None:
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise Refusal(f"{path} is a Git LFS pointer. Run `git lfs pull` there.")
    if not start.startswith(b"GGUF"):
        raise Refusal(f"{path} is {'not a GGUF file' if start else 'empty'}. {_AGAIN}")


def _describe(field: gguf.ReaderField, shard: Path, data_start: int) -> Tensor:
    *_, dimensions, (kind,), (offset,) = (part.tolist() for part in field.parts)
    if kind not in gguf.GGML_QUANT_SIZES:
        raise Refusal(
            f"{field.name} in {shard} has the unknown quantisation type {kind}. "
            "Use a file made by llama.cpp itself, not by a fork with types of its own."
        )
    shape = tuple(reversed(dimensions))
    if not shape or shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]:
        raise Refusal(f"the rows of {field.name} in {shard} are not whole blocks. {_AGAIN}")
    return Tensor(field.name, gguf.GGMLQuantizationType(kind), shape, shard, data_start + offset)
