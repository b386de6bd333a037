"""The tensors that llama.cpp's converter writes for a config, and what each was made from."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from glm5_sm120_patch.checkpoint import sharing

Shapes = dict[str, tuple[int, ...]]


class Weight(NamedTuple):
    name: str
    """As in a safetensors checkpoint, except that stacked experts have no number."""
    tensors: Shapes
    """By their names in the file. Only kv_b_proj has two."""

    @property
    def module(self) -> str:
        return self.name.rpartition(".")[0]


def target(config: Any) -> list[Weight]:
    table, shared = (config.vocab_size, config.hidden_size), sharing.shared_layers(config)
    # The two tables come first and last, so that they are never in host memory together.
    weights = [Weight("model.embed_tokens.weight", {"token_embd.weight": table})]
    for number in range(config.num_hidden_layers):
        weights += _layer(config, number, has_indexer=number not in shared)
    weights.append(Weight("model.norm.weight", {"output_norm.weight": (config.hidden_size,)}))
    return [*weights, Weight("lm_head.weight", {"output.weight": table})]


def draft(config: Any) -> list[Weight]:
    """The MTP layers. They use the target's two tables, as in vLLM."""
    first, hidden = config.num_hidden_layers, config.hidden_size
    table, weights = (config.vocab_size, hidden), []
    for number in range(first, first + config.num_nextn_predict_layers):
        layer = f"model.layers.{number}"
        own = [
            _weight("enorm", "nextn.enorm", hidden),
            _weight("hnorm", "nextn.hnorm", hidden),
            _weight("eh_proj", "nextn.eh_proj", hidden, 2 * hidden),
            _weight("shared_head.norm", "nextn.shared_head_norm", hidden),
        ]
        weights += [
            Weight(f"{layer}.embed_tokens.weight", {"token_embd.weight": table}),
            *_layer(config, number, has_indexer=True),
            *_in_layer(number, own),
            Weight(f"{layer}.shared_head.head.weight", {"output.weight": table}),
        ]
    return weights


def spare(config: Any) -> set[str]:
    """Copies that some files carry, and that nothing reads."""
    first, names = config.num_hidden_layers, set()
    for number in sharing.shared_layers(config):
        names |= {name for each in _in_layer(number, _indexer(config)) for name in each.tensors}
    for number in range(first, first + config.num_nextn_predict_layers):
        names |= {f"blk.{number}.nextn.{n}.weight" for n in ("embed_tokens", "shared_head_head")}
    return names


def _weight(module: str, in_file: str, *shape: int) -> Weight:
    return Weight(f"{module}.weight", {f"{in_file}.weight": shape})


def _in_layer(number: int, weights: list[Weight]) -> Iterator[Weight]:
    for name, tensors in weights:
        in_file = {f"blk.{number}.{tensor}": shape for tensor, shape in tensors.items()}
        yield Weight(f"model.layers.{number}.{name}", in_file)


def _layer(config: Any, number: int, has_indexer: bool) -> Iterator[Weight]:
    is_dense = number < config.first_k_dense_replace
    weights = [
        _weight("input_layernorm", "attn_norm", config.hidden_size),
        _weight("post_attention_layernorm", "ffn_norm", config.hidden_size),
        *_attention(config),
        *(_indexer(config) if has_indexer else ()),
        *(_mlp(config, "mlp", "", config.intermediate_size) if is_dense else _moe(config)),
    ]
    return _in_layer(number, weights)


def _attention(config: Any) -> list[Weight]:
    hidden, heads = config.hidden_size, config.num_attention_heads
    query, latent = config.q_lora_rank, config.kv_lora_rank
    nope, rope, value = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
    halves: Shapes = {
        "attn_k_b.weight": (heads, latent, nope),
        "attn_v_b.weight": (heads, value, latent),
    }
    return [
        _weight("self_attn.q_a_proj", "attn_q_a", query, hidden),
        _weight("self_attn.q_a_layernorm", "attn_q_a_norm", query),
        _weight("self_attn.q_b_proj", "attn_q_b", heads * (nope + rope), query),
        _weight("self_attn.kv_a_proj_with_mqa", "attn_kv_a_mqa", latent + rope, hidden),
        _weight("self_attn.kv_a_layernorm", "attn_kv_a_norm", latent),
        Weight("self_attn.kv_b_proj.weight", halves),
        _weight("self_attn.o_proj", "attn_output", hidden, heads * value),
    ]


def _indexer(config: Any) -> list[Weight]:
    hidden, heads, width = config.hidden_size, config.index_n_heads, config.index_head_dim
    return [
        _weight("self_attn.indexer.wq_b", "indexer.attn_q_b", heads * width, config.q_lora_rank),
        _weight("self_attn.indexer.wk", "indexer.attn_k", width, hidden),
        _weight("self_attn.indexer.weights_proj", "indexer.proj", heads, hidden),
        _weight("self_attn.indexer.k_norm", "indexer.k_norm", width),
        Weight("self_attn.indexer.k_norm.bias", {"indexer.k_norm.bias": (width,)}),
    ]


def _moe(config: Any) -> list[Weight]:
    experts, width = config.n_routed_experts, config.moe_intermediate_size
    shared = width * config.n_shared_experts
    return [
        _weight("mlp.gate", "ffn_gate_inp", experts, config.hidden_size),
        Weight("mlp.gate.e_score_correction_bias", {"exp_probs_b.bias": (experts,)}),
        *_mlp(config, "mlp.experts", "_exps", width, experts),
        *(_mlp(config, "mlp.shared_experts", "_shexp", shared) if shared else ()),
    ]


def _mlp(config: Any, module: str, suffix: str, width: int, *stack: int) -> list[Weight]:
    hidden = config.hidden_size
    return [
        _weight(f"{module}.gate_proj", f"ffn_gate{suffix}", *stack, width, hidden),
        _weight(f"{module}.up_proj", f"ffn_up{suffix}", *stack, width, hidden),
        _weight(f"{module}.down_proj", f"ffn_down{suffix}", *stack, hidden, width),
    ]
