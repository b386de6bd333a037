"""What a tiny model looks like, and its config.json."""

from dataclasses import dataclass

from harness.models import flash, tower

GLM = {
    "architectures": ["GlmMoeDsaForCausalLM"],
    "model_type": "glm_moe_dsa",
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "index_n_heads": 32,
    "rope_interleave": True,
    "indexer_rope_interleave": True,
}
DEEPSEEK = {
    "architectures": ["DeepseekV32ForCausalLM"],
    "model_type": "deepseek_v32",
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "index_n_heads": 64,
}
FLASH = {
    "architectures": ["Glm5NextForCausalLM"],
    "qk_nope_head_dim": 256,
    "v_head_dim": 256,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 10_000.0,
    "factor": 40.0,
    "original_max_position_embeddings": 4096,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
FAMILIES = {"glm": GLM, "deepseek": DEEPSEEK, "flash": FLASH}


@dataclass(frozen=True)
class ModelSpec:
    """The defaults are small enough for Triton's interpreter."""

    family: str = "glm"
    layers: str = "FF"  # F has an indexer; S shares the last top-k (GLM-5.2); L is linear (Flash)
    dense_layers: int = 1  # the rest are MoE
    heads: int = 8
    top_k: int = 32
    hidden: int = 512
    vocabulary: int = 512
    experts: int = 4  # all active, so that rounding cannot change the routing
    active_experts: int | None = None  # fewer, for engines that are compared with each other
    latent_scale: float = 1.0  # shrinks the cached latents and leaves the model's outputs alone
    rope_scale: float = 1.0  # multiplies the cached rope keys, likewise
    yarn: bool = False  # as DeepSeek-V3.2 publishes it
    mtp: bool = False
    draft_reuses_top_k: bool = False  # its later steps, as published configs ask
    mhc: bool = True  # Flash only. Without it, vLLM needs no TileLang
    vision: bool = False  # Flash only: the multimodal class and its names, with no tower weights
    tower: bool = False  # with `vision`: the tower's weights and config, and the image processor
    quantization: str | None = None  # a key of quantize.FORMATS or flash_formats.ALL
    lacks: str | None = None  # weights left out, by a name in checkpoint.write

    def config(self):
        config = {
            **FAMILIES[self.family],
            "dtype": "bfloat16",
            "vocab_size": self.vocabulary,
            "hidden_size": self.hidden,
            "hidden_act": "silu",
            "rms_norm_eps": 1e-6,
            "tie_word_embeddings": False,
            "num_hidden_layers": len(self.layers),
            "num_nextn_predict_layers": int(self.mtp),
            "max_position_embeddings": 8192,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1_000_000.0},
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.heads,
            "q_lora_rank": 512,
            "kv_lora_rank": 512,
            "qk_rope_head_dim": 64,
            "index_head_dim": 128,
            "index_topk": self.top_k,
            "intermediate_size": self.hidden,
            "first_k_dense_replace": self.dense_layers,
            "moe_intermediate_size": 256,
            "n_routed_experts": self.experts,
            "num_experts_per_tok": self.active_experts or self.experts,
            "n_shared_experts": 1,
            "n_group": 1,
            "topk_group": 1,
            "norm_topk_prob": True,
            "routed_scaling_factor": 2.5,
            "scoring_func": "sigmoid",
            "topk_method": "noaux_tc",
        }
        if self.yarn:
            config["max_position_embeddings"] = 40 * 4096
            config["rope_parameters"] = YARN.copy()
        if self.draft_reuses_top_k:
            config["index_share_for_mtp_iteration"] = True
        if "S" in self.layers:
            # vLLM's legacy model class reads only the first; the new one prefers the second.
            config["index_topk_pattern"] = self.layers
            config["indexer_types"] = ["full" if kind == "F" else "shared" for kind in self.layers]
        return config | flash.text_config(self) if self.family == "flash" else config

    def saved_config(self):
        """As published: Flash nests its text model's."""
        config = self.config()
        if self.family != "flash":
            return config
        outer = {"architectures": config.pop("architectures"), "dtype": config["dtype"]}
        if self.vision:
            outer["architectures"] = ["Glm5NextForConditionalGeneration"]
        if self.tower:
            outer |= tower.config(self)
        return outer | {"model_type": "glm5_next", "text_config": config}


# Quantised in name, so that vLLM leaves the check for missing weights to us.
FLASH = ModelSpec(family="flash", layers="LF", heads=4, quantization="all-layers-exempt")
