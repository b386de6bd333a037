"""Inputs that between them launch each quantised product, with each tiling, for every type."""

import importlib.util
from collections.abc import Iterator
from typing import NamedTuple

import torch

from glm5_sm120_patch import kernels
from glm5_sm120_patch.core.ggml_types import TYPES
from glm5_sm120_patch.kernels.quantised import tiling
from glm5_sm120_patch.verify import accuracy, quantised
from glm5_sm120_patch.verify.samples import Sampler

_HIDDEN, _TOP_K = 4096, 4


class GgufCase(NamedTuple):
    type_name: str
    tokens: int
    experts: int = 0
    """The number of experts. With none, this is a linear layer."""
    hidden: int = _HIDDEN
    form: type[quantised.Quantised] = quantised.Quantised
    limit: float | None = None
    width: int = 256

    @property
    def kernel(self) -> str:
        return "gguf_experts" if self.experts else "gguf_linear"

    def arguments(self, device: torch.device | str) -> tuple[object, ...]:
        sampler = Sampler(device)
        x = sampler.normal(self.tokens, self.hidden).bfloat16()
        if not self.experts:
            return x, self.form.random(sampler, self.type_name, 72, self.hidden)
        names = self.type_name, self.type_name, self.type_name
        weights, ids = quantised.routes(
            sampler, self.tokens, self.experts, min(_TOP_K, self.experts)
        )
        ids[0, 0] = -1
        return (
            x,
            *quantised.experts(sampler, names, self.experts, self.hidden, self.width, self.form),
            weights,
            ids,
            self.limit,
        )

    def call(self, *arguments: object) -> torch.Tensor:
        return getattr(kernels, self.kernel)(*(getattr(a, "weight", a) for a in arguments))

    def launch_on(self, device: torch.device | str) -> None:
        self.call(*self.arguments(device))

    def error_on(self, device: torch.device | str) -> accuracy.Error:
        arguments = self.arguments(device)
        expected = getattr(quantised, self.kernel)(*arguments)
        measure = accuracy.experts_error if self.experts else accuracy.logits_error
        return measure(self.call(*arguments), expected)


def all_cases() -> Iterator[tuple[str, bool, GgufCase]]:
    """Yield each case's name, whether `check` runs it, and the case.

    GGUF's own need the gguf library.
    """
    if importlib.util.find_spec("gguf"):
        for type_name in TYPES:
            # The kernels share a type's decoder, and the types share the kernels.
            yield from _cases("GGUF", GgufCase(type_name, 0), is_example=type_name == "Q4_K")
    for type_name in ("NVFP4", "INT4_32", "INT4_128"):
        case = GgufCase(type_name, 0, form=quantised.FourBit, limit=0.5)
        yield from _cases("safetensors", case, is_example=False)


def _cases(source: str, case: GgufCase, is_example: bool) -> Iterator[tuple[str, bool, GgufCase]]:
    few_sorted = tiling.MOST_UNSORTED_ROUTES // _TOP_K + 1
    for tokens in (3, 11, 20, 40, tiling.MOST_SLICED_TOKENS + 1):
        name = f"{source} linear: {case.type_name}, {tokens} tokens"
        yield name, is_example or tokens == 3, case._replace(tokens=tokens)
    for tokens, experts in ((1, 4), (5, 4), (few_sorted, 44), (few_sorted, 12), (40, 4), (70, 4)):
        name = f"{source} experts: {case.type_name}, {tokens} tokens on {experts}"
        hidden = 1024 if tokens < few_sorted else 256
        is_checked = is_example or (case.type_name, bool(case.limit), experts) == ("NVFP4", True, 4)
        yield name, is_checked, case._replace(tokens=tokens, experts=experts, hidden=hidden)
    wide = case._replace(tokens=1, experts=2, hidden=256, width=1024)
    yield f"{source} experts: {case.type_name}, 1 token on wide ones", is_example, wide
