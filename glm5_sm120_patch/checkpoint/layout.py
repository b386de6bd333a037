"""The modules that a config calls for, named as checkpoints name them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

_LAYER = re.compile(r"model\.layers\.(\d+)\.")
_SPLIT = re.compile(
    r"(embed_tokens|lm_head|\.([qkvbo]|q_b|kv_b|[fg]_b|gate|up|down|gate_up)_proj|_conv1d)$"
)


class Module(NamedTuple):
    name: str
    weights: int
    is_quantisable: bool = False


def layer_of(name: str) -> int | None:
    match = _LAYER.match(name)
    return int(match[1]) if match else None


def is_split(module: str) -> bool:
    """Whether tensor parallelism divides it. Every card holds the others whole."""
    return bool(_SPLIT.search(module)) or ".experts" in module


def is_linear(config: Any, number: int) -> bool:
    """Most of GLM-5.3-Flash's layers are. They keep a state, and no cache."""
    kinds = config.layer_types[: config.num_hidden_layers] if _is_flash(config) else []
    return kinds[number : number + 1] == ["linear_attention"]


def _is_flash(config: Any) -> bool:
    return hasattr(config, "index_kpool")


def bare_tensors(config: Any, number: int) -> list[str]:
    """Those of a layer that belong to no module with a weight."""
    if not _is_flash(config):
        return []
    names = ["self_attn.A_log", "self_attn.dt_bias"]
    if not is_linear(config, number):
        names = [f"self_attn.indexer.index_kpool_compress_{part}" for part in ("ape", "gate")]
    if config.mhc and number < config.num_hidden_layers:
        names += [f"hc_{at}_{part}" for at in ("attn", "ffn") for part in ("fn", "base", "scale")]
    return [f"model.layers.{number}.{name}" for name in names]


def target(config: Any, shared_layers: set[int]) -> Iterator[Module]:
    yield Module("model.embed_tokens", config.vocab_size * config.hidden_size)
    for number in range(config.num_hidden_layers):
        yield from _layer(config, number, has_indexer=number not in shared_layers)
    yield Module("model.norm", config.hidden_size)
    if not getattr(config, "tie_word_embeddings", False):
        yield Module("lm_head", config.vocab_size * config.hidden_size)


def draft(config: Any) -> Iterator[Module]:
    """The MTP layers, which follow the target's."""
    first, hidden = config.num_hidden_layers, config.hidden_size
    for number in range(first, first + getattr(config, "num_nextn_predict_layers", 0)):
        yield from _layer(config, number, has_indexer=True)
        for norm in ("enorm", "hnorm", "shared_head.norm"):
            yield Module(f"model.layers.{number}.{norm}", hidden)
        yield Module(f"model.layers.{number}.eh_proj", 2 * hidden * hidden)


def _layer(config: Any, number: int, has_indexer: bool) -> Iterator[Module]:
    parts = [
        Module("input_layernorm", config.hidden_size),
        Module("post_attention_layernorm", config.hidden_size),
        *(_linear_attention(config) if is_linear(config, number) else _attention(config)),
        *(_indexer(config) if has_indexer and not is_linear(config, number) else ()),
        *_feed_forward(config, number),
    ]
    for name, weights, is_quantisable in parts:
        yield Module(f"model.layers.{number}.{name}", weights, is_quantisable)


def _attention(config: Any) -> Iterator[Module]:
    hidden, heads = config.hidden_size, config.num_attention_heads
    query, latent = config.q_lora_rank, config.kv_lora_rank
    nope, rope, value = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
    yield Module("self_attn.q_a_proj", hidden * query, True)
    yield Module("self_attn.q_a_layernorm", query)
    yield Module("self_attn.q_b_proj", query * heads * (nope + rope), True)
    yield Module("self_attn.kv_a_proj_with_mqa", hidden * (latent + rope), True)
    yield Module("self_attn.kv_a_layernorm", latent)
    yield Module("self_attn.kv_b_proj", latent * heads * (nope + value), True)
    yield Module("self_attn.o_proj", heads * value * hidden, True)


def _linear_attention(config: Any) -> Iterator[Module]:
    hidden, heads, width = config.hidden_size, config.linear_num_heads, config.linear_head_dim
    for part in "qkv":
        yield Module(f"self_attn.{part}_proj", hidden * heads * width, True)
        yield Module(f"self_attn.{part}_conv1d", heads * width * config.linear_conv_kernel_dim)
    for gate in "fg":
        yield Module(f"self_attn.{gate}_a_proj", hidden * width, True)
        yield Module(f"self_attn.{gate}_b_proj", width * heads * width, True)
    yield Module("self_attn.b_proj", hidden * heads, True)
    yield Module("self_attn.o_norm", width)
    yield Module("self_attn.o_proj", heads * width * hidden, True)


def _indexer(config: Any) -> Iterator[Module]:
    heads, width = config.index_n_heads, config.index_head_dim
    yield Module("self_attn.indexer.wq_b", config.q_lora_rank * heads * width, True)
    yield Module("self_attn.indexer.wk", config.hidden_size * width)
    yield Module("self_attn.indexer.k_norm", 2 * width)
    yield Module("self_attn.indexer.weights_proj", config.hidden_size * heads)


def _feed_forward(config: Any, number: int) -> Iterator[Module]:
    experts, period = config.n_routed_experts, getattr(config, "moe_layer_freq", 1) or 1
    is_sparse = number >= config.first_k_dense_replace and number % period == 0
    if _is_flash(config) and (kinds := getattr(config, "mlp_layer_types", None)):
        is_sparse = kinds[min(number, len(kinds) - 1)] == "sparse"  # the draft follows the last
    if experts and is_sparse:
        yield Module("mlp.gate", config.hidden_size * experts)
        widths = {f"mlp.experts.{n}": config.moe_intermediate_size for n in range(experts)}
        if config.n_shared_experts:
            widths["mlp.shared_experts"] = config.moe_intermediate_size * config.n_shared_experts
    else:
        widths = {"mlp": config.intermediate_size}
    for owner, width in widths.items():
        for part in ("gate_proj", "up_proj", "down_proj"):
            yield Module(f"{owner}.{part}", config.hidden_size * width, True)
