"""What a tiny GGUF model looks like."""

from dataclasses import dataclass

from harness.models.spec import ModelSpec

# The first pattern that a matrix's name matches gives its type.
MIXES = {
    "bf16": {"*": "BF16"},
    "f16": {"*": "F16"},
    "q8_0": {"*": "Q8_0"},
    # As in published files, the parts of a layer that vLLM fuses differ.
    "k-quants": {
        "token_embd.*": "Q5_1",
        "output.*": "Q8_0",
        "*.eh_proj.*": "Q8_0",
        "*.attn_kv_a_mqa.*": "Q8_0",
        "*.attn_k_b.*": "Q5_0",  # its rows of 192 are too short for a K-quant
        "*.attn_q_b.*": "Q5_K",
        "*.attn_output.*": "Q6_K",
        "*.ffn_down_exps.*": "Q6_K",
        "blk.2.ffn_gate_exps.*": "IQ4_XS",
        "blk.2.ffn_up_shexp.*": "BF16",
        "*.ffn_up_shexp.*": "Q3_K",
        "*.ffn_down_shexp.*": "Q2_K",
        "*": "Q4_K",
    },
    # As in the files that fit four cards.
    "i-quants": {
        "*.ffn_down_exps.*": "IQ3_XXS",
        "*_exps.*": "IQ2_XS",
        "*": "Q8_0",
    },
    # As in the files that fit eight.
    "q4-k-experts": {
        "*.ffn_down_exps.*": "Q6_K",
        "*_exps.*": "Q4_K",
        "*": "Q8_0",
    },
    # Both kinds of experts, and fused layers of two types. blocks.drawn makes them all quickly.
    "wide": {
        "blk.1.ffn_down_exps.*": "Q6_K",
        "blk.1.*_exps.*": "Q4_K",
        "*.ffn_down_exps.*": "IQ3_XXS",
        "*_exps.*": "IQ2_XS",
        "*.attn_q_a.*": "Q4_K",
        "*.attn_output.*": "Q6_K",
        "blk.0.ffn_*": "Q4_K",
        "*": "Q8_0",
    },
    # As in a published Q4 file. Start-up compiles kernels for each type.
    "four-types": {
        "blk.1.ffn_down_exps.*": "Q6_K",
        "*.ffn_down_exps.*": "Q5_K",
        "*.ffn_*": "Q4_K",
        "*": "Q8_0",
    },
    # As the converter writes ModelOpt's checkpoints. The head is dequantised, with its scale.
    "nvfp4": {"*.ffn_*": "NVFP4", "*.attn_q_a.*": "NVFP4", "output.*": "NVFP4", "*": "Q8_0"},
    "nvfp4-mlp": {"*.ffn_*": "NVFP4", "*": "Q8_0"},  # llama.cpp has no place for the other scales
    # As in published files of Flash, some of whose small gates are F32.
    "flash": {
        "*.ffn_down_exps.*": "Q5_0",
        "*_exps.*": "Q4_K",
        "*.attn_k.*": "Q6_K",
        "*.ssm_beta.*": "F32",
        "*.ssm_f_a.*": "F32",
        "*": "Q8_0",
    },
    "mxfp4": {"*_exps.*": "MXFP4", "*": "Q8_0"},
}
# None is transformers' default, and these weights reach the clamp.
FLASH_BOUNDS = {
    "swiglu_limit": 0.5,
    "linear_lower_bound": -2.0,
    "hc_sinkhorn_iters": 7,
    "hc_eps": 2e-6,
}


@dataclass(frozen=True)
class GgufSpec(ModelSpec):
    mix: str = "k-quants"  # a key of MIXES
    requantized: str | None = None  # then put through llama-quantize, for a type such as Q4_K_M
    tensors_a_shard: int = 0  # 0 for one file
    spare_indexers: bool = False  # on the sharing layers too, as in early GLM-5.2 files
    mtp_apart: bool = False  # in an mtp- file, as the converter's --no-mtp and --mtp leave it
    expert_width: int = 256
    dense_width: int | None = None  # by default the hidden size
    query_rank: int = 512

    def config(self):
        """The router's bias keeps one expert out, so it matters and rounding does not."""
        routing = {"num_experts_per_tok": self.active_experts or self.experts - 1}
        widths = {
            "moe_intermediate_size": self.expert_width,
            "intermediate_size": self.dense_width or self.hidden,
            "q_lora_rank": self.query_rank,
        }
        return (
            super().config() | routing | widths | (FLASH_BOUNDS if self.family == "flash" else {})
        )
