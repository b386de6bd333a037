"""The tensors of a checkpoint, from the headers of its shards."""

from __future__ import annotations

import functools
import json
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from glm5_sm120_patch.checkpoint.files import LFS_POINTER, Files, has_weights, read_json, start_of
from glm5_sm120_patch.cli.doctor.finding import PROBLEM, UNCHECKED, Finding
from glm5_sm120_patch.core.errors import some_of

PARALLEL_READS = 16
_INDEX = "model.safetensors.index.json"
_LENGTH_BYTES = 8
_LARGEST_HEADER = 100_000_000  # safetensors' own limit


class Tensor(NamedTuple):
    dtype: str
    shard: str
    start: int
    end: int


# By module, then by the last part of the name: weights["model.norm"]["weight"].
Weights = dict[str, dict[str, Tensor]]


def read(files: Files) -> tuple[Weights | None, list[Finding]]:
    """No weights unless every shard is whole: the tensors of a lost one would only add noise."""
    if not has_weights(files):
        message = "There are no safetensors files here, so the checkpoint was not examined."
        return None, [Finding(UNCHECKED, "checkpoint", message)]
    shards = _shard_names(files)
    if not shards:
        message = f"{_INDEX} has no usable weight_map. Download it again."
        return None, [Finding(PROBLEM, "shards", message)]
    weights: Weights = defaultdict(dict)
    damaged = defaultdict(list)
    with ThreadPoolExecutor(PARALLEL_READS) as pool:
        headers = pool.map(functools.partial(_header, files), shards)
        for shard, header in zip(shards, headers, strict=True):
            if isinstance(header, str):
                damaged[header].append(shard)
                continue
            for name, tensor in header.items():
                module, _, leaf = name.replace("language_model.", "").rpartition(".")
                weights[module][leaf] = tensor
    findings = [
        Finding(PROBLEM, "shards", f"{fault}: {some_of(names)}. Download them again.")
        for fault, names in damaged.items()
    ]
    return None if findings else dict(weights), findings


def _shard_names(files: Files) -> list[str]:
    if _INDEX not in files.sizes:
        return [name for name in files.sizes if name.endswith(".safetensors") and "/" not in name]
    # vLLM loads only the shards that the index names.
    weight_map = read_json(files, _INDEX)[0].get("weight_map")
    return sorted(set(map(str, weight_map.values()))) if isinstance(weight_map, dict) else []


def _header(files: Files, shard: str) -> dict[str, Tensor] | str:
    """The shard's tensors, or what is wrong with it."""
    if shard not in files.sizes:
        return "Shards that the index names are missing"
    cut_off, foreign = "Shards are cut off", "Shards are not valid safetensors files"
    start = start_of(files, shard)
    if start.startswith(LFS_POINTER):
        return "Shards are Git LFS pointers, not weights"
    length = int.from_bytes(start[:_LENGTH_BYTES], "little")
    data = _LENGTH_BYTES + length
    if length > _LARGEST_HEADER:
        return foreign
    if data > files.sizes[shard]:
        return cut_off
    try:
        entries = json.loads(files.read(shard, [(_LENGTH_BYTES, data)])[0])
        entries.pop("__metadata__", None)
        tensors = {
            name: Tensor(entry["dtype"], shard, *(data + at for at in entry["data_offsets"]))
            for name, entry in entries.items()
        }
    except (AttributeError, KeyError, TypeError, ValueError):
        return foreign
    end = max((tensor.end for tensor in tensors.values()), default=data)
    if end != files.sizes[shard]:
        return cut_off if end > files.sizes[shard] else foreign
    return tensors
