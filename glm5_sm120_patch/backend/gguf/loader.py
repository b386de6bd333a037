"""Builds GLM-5, or its MTP draft, and fills it from a GGUF file."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from typing import Any

import torch
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm_gguf_plugin.quantization import GGUFConfig

from glm5_sm120_patch.backend.gguf import shares, values
from glm5_sm120_patch.backend.gguf.experts import PackedExperts
from glm5_sm120_patch.backend.gguf.linear import PackedLinear
from glm5_sm120_patch.checkpoint.gguf import layout, metadata, packing
from glm5_sm120_patch.checkpoint.gguf.header import Header
from glm5_sm120_patch.core.errors import Refusal, some_of
from glm5_sm120_patch.shim.patch import shadowed

_LAYER = re.compile(r"model\.layers\.\d+\.")


class Loader(BaseModelLoader):
    def __init__(self, load_config: Any, header: Header, is_draft: bool, tp: int) -> None:
        super().__init__(load_config)
        config = metadata.config_of(header)
        self.header = header
        self.weights = layout.draft(config) if is_draft else layout.target(config)
        self.packed = packing.layers(header, self.weights, tp)

    def download_model(self, model_config: Any) -> None:
        """The plan takes only local files."""

    def load(self, vllm_config: Any, model_config: Any, prefix: str) -> torch.nn.Module:
        with shadowed(GGUFConfig, "get_quant_method", self._method_for):
            return self.load_model(vllm_config, model_config, prefix)

    def _method_for(self, layer: Any, prefix: str) -> Any:
        tensors = self.packed.get(prefix.replace(".mtp_block.", "."))
        if isinstance(layer, LinearBase):
            return PackedLinear(tensors) if tensors else UnquantizedLinearMethod()
        return PackedExperts(layer.moe_config, tensors) if tensors else None

    def load_weights(self, model: Any, model_config: Any) -> None:
        unset = dict(model.named_parameters())
        wanted = [weight for weight in self.weights if _is_held(weight, unset)]
        taken = set()
        for name, layer in model.named_modules():
            method = vars(layer).get("quant_method")
            for store in method.stores if isinstance(method, PackedLinear | PackedExperts) else ():
                shares.fill(layer, store)
                taken |= {share.tensor.name for share in store.shares}
                del unset[f"{name}.{store.name}"]
        rest = [weight for weight in wanted if taken.isdisjoint(weight.tensors)]
        loaded = model.load_weights(self._stream(rest, model_config.dtype))
        if missing := sorted(unset.keys() - loaded):
            raise Refusal(
                f"nothing in {self.header.shards[0]} filled {some_of(missing, shown=6)}, so the "
                "model would give wrong tokens. Use the original config.json and a tested vLLM."
            )

    def _stream(
        self, weights: list[layout.Weight], dtype: torch.dtype
    ) -> Iterator[tuple[str, torch.Tensor]]:
        for weight in weights:
            yield from values.as_in_checkpoint(self.header, weight, dtype)


def _is_held(weight: layout.Weight, parameters: Collection[str]) -> bool:
    """A pipeline stage holds only some layers, and a draft may have no tables of its own."""
    if weight.module.endswith(".embed_tokens"):
        return "model.embed_tokens.weight" in parameters
    layer = _LAYER.match(weight.name)
    if layer is None or weight.module.endswith(".head"):
        return weight.name in parameters
    return any(name.startswith(layer[0]) for name in parameters)
