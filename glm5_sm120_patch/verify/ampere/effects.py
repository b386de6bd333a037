"""What a call of a kernel returned and wrote, to compare with its twin's."""

from __future__ import annotations

from typing import Any

import torch

from glm5_sm120_patch.kernels.common import formats
from glm5_sm120_patch.verify import accuracy

# A value near a tie may round either way, so one step of e4m3 is no outlier.
_RELATIVE, _SHARE_OF_MEAN = 1 / 7, 1e-2


def of_call(arguments: dict[str, Any], result: Any) -> dict[str, torch.Tensor]:
    if "queries" in arguments:
        found = dict(zip(("indexer queries", "scales"), result, strict=True))
    elif "gates" in arguments:
        tails = arguments.get("tails")
        found = {"indexer cache": arguments["destination"].cache, "tails": tails and tails.cache}
    elif isinstance(result, tuple):
        found = dict(zip(("rope", "indexer queries", "indexer weights"), result, strict=True))
    else:
        destination, indexer = arguments["destination"], arguments["indexer"]
        found = {
            "query": result,
            "latent": arguments["latent_out"],
            "rope": arguments["rope_out"],
            "cache": destination and destination.cache,
            "indexer cache": indexer and indexer.destination and indexer.destination.cache,
            "topk": indexer and indexer.topk,
        }
    return {name: tensor for name, tensor in found.items() if tensor is not None}


def error(effects: dict[str, torch.Tensor], twins: dict[str, torch.Tensor]) -> accuracy.Error:
    dissimilarities, outliers = [], 0
    for name in twins:
        values, twin = _decode(name, effects[name]), _decode(name, twins[name])
        tolerance = twin.abs() * _RELATIVE + twin.abs().mean(-1, keepdim=True) * _SHARE_OF_MEAN
        outliers += int((~((values - twin).abs() <= tolerance)).sum())  # NaN counts too
        dissimilarities.append(accuracy.dissimilarity(values, twin))
    return accuracy.Error(max(dissimilarities), outliers)


def _decode(name: str, tensor: torch.Tensor) -> torch.Tensor:
    if name == "indexer cache":
        keys, scales = formats.unpack_indexer_pages(tensor)
        return keys.float() * scales[..., None]
    return formats.unpack_fp8_rows(tensor) if tensor.dtype == torch.uint8 else tensor.float()
