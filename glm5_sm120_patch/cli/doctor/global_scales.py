"""Reads and compares the NVFP4 global scales of the projections that vLLM fuses."""

from __future__ import annotations

import functools
import struct
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from glm5_sm120_patch.checkpoint import global_scales, layout
from glm5_sm120_patch.checkpoint.files import Files
from glm5_sm120_patch.checkpoint.safetensors_header import Stored
from glm5_sm120_patch.checkpoint.shards import PARALLEL_READS, Tensors
from glm5_sm120_patch.cli.doctor.finding import PROBLEM, UNCHECKED, WARNING, Finding
from glm5_sm120_patch.cli.doctor.model import Model
from glm5_sm120_patch.core.errors import some_of

# safetensors groups tensors by type, so a shard's scalars mostly come in one read.
_LARGEST_GAP = 256
_REMOTE_READS_PER_SHARD = 8
_TO_FLOAT32 = {"F32": b"", "BF16": b"\0\0"}


def find(model: Model, weights: Tensors) -> Iterator[Finding]:
    pairs = list(_pairs(weights))
    by_shard = defaultdict(list)
    for _, *pair in pairs:
        for tensor in pair:
            by_shard[tensor.shard].append(tensor)
    values: dict[Stored, float] = {}
    with ThreadPoolExecutor(PARALLEL_READS) as pool:
        for part in pool.map(functools.partial(_read, model.files), by_shard.values()):
            values |= part
    read = [(name, values[a], values[b]) for name, a, b in pairs if a in values and b in values]
    if unequal := list(dict.fromkeys(name for name, a, b in read if global_scales.differ(a, b))):
        layers = model.config.num_hidden_layers
        in_target = [name for name in unequal if (layout.layer_of(name) or 0) < layers]
        yield Finding(
            PROBLEM if in_target else WARNING,
            "global scales",
            global_scales.explain(some_of(in_target or unequal), is_draft=not in_target),
        )
    if len(read) < len(pairs):
        yield Finding(
            UNCHECKED,
            "global scales",
            f"Only {len(read):,} of {len(pairs):,} pairs of NVFP4 global scales were compared. The "
            "rest are no float scalars, or too scattered to fetch; a folder has no such limit.",
        )


def _pairs(weights: Tensors) -> Iterator[tuple[str, Stored, Stored]]:
    """Pair the first global scale of each fused matrix with each later one."""
    firsts: dict[tuple[str, str], Stored] = {}
    for module, tensors in weights.items():
        for leaf, tensor in tensors.items():
            owner = global_scales.sharing_in(module, leaf)
            if owner and (first := firsts.setdefault((owner, leaf), tensor)) is not tensor:
                yield owner, first, tensor


def _is_scalar(tensor: Stored) -> bool:
    padding = _TO_FLOAT32.get(tensor.dtype)
    return padding is not None and tensor.end - tensor.start + len(padding) == 4


def _read(files: Files, tensors: list[Stored]) -> dict[Stored, float]:
    runs: list[list[Stored]] = []
    for tensor in sorted(filter(_is_scalar, tensors), key=lambda tensor: tensor.start):
        if not runs or tensor.start - runs[-1][-1].end > _LARGEST_GAP:
            runs.append([])
        runs[-1].append(tensor)
    if files.is_remote:
        runs = runs[:_REMOTE_READS_PER_SHARD]
    chunks = files.read(tensors[0].shard, [(run[0].start, run[-1].end) for run in runs])
    values = {}
    for run, chunk in zip(runs, chunks, strict=True):
        for tensor in run:
            raw = chunk[tensor.start - run[0].start : tensor.end - run[0].start]
            values[tensor] = struct.unpack("<f", _TO_FLOAT32[tensor.dtype] + raw)[0]
    return values
