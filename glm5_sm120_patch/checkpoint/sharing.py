"""Which layers of a config reuse an earlier layer's top-k."""

from __future__ import annotations

from typing import Any


def shared_layers(config: Any) -> set[int]:
    if kinds := getattr(config, "indexer_types", None):
        return {layer for layer, kind in enumerate(kinds) if kind == "shared"}
    return shared_by_pattern(config)


def shared_by_pattern(config: Any) -> set[int]:
    layers = range(config.num_hidden_layers)
    if (pattern := getattr(config, "index_topk_pattern", None)) is not None:
        return {layer for layer, mark in zip(layers, pattern, strict=False) if mark == "S"}
    period = max(getattr(config, "index_topk_freq", 1), 1)
    first_of_period = getattr(config, "index_skip_topk_offset", 2) - 1
    return {n for n in layers if n > first_of_period and (n - first_of_period) % period}
