"""Why a file cannot be served, as far as its header shows. Start-up and doctor both ask."""

from __future__ import annotations

from collections.abc import Iterator
from types import SimpleNamespace

from glm5_sm120_patch.checkpoint.gguf import layout, packing
from glm5_sm120_patch.checkpoint.gguf.header import Header
from glm5_sm120_patch.core.errors import some_of

_REPLACE = "Use a complete file, made by llama.cpp's converter."
# The plugin's kernels skip later experts, and find an expert's bytes with a 32-bit offset.
_MOST_EXPERTS = 256
_MOST_EXPERT_BYTES = 1 << 31


def of_target(header: Header, config: SimpleNamespace, tp: int | None) -> Iterator[str]:
    weights = layout.target(config)
    known = {name for weight in weights + layout.draft(config) for name in weight.tensors}
    if unmapped := sorted(header.tensors.keys() - known - layout.spare(config)):
        yield f"the file has tensors that GLM-5 has no place for: {some_of(unmapped)}. {_REPLACE}"
    yield from _of(header, weights, tp)


def of_draft(header: Header, config: SimpleNamespace, tp: int | None) -> Iterator[str]:
    weights = layout.draft(config)
    names = {name for weight in weights for name in weight.tensors if name.startswith("blk.")}
    for fault in (
        _of(header, weights, tp) if names & header.tensors.keys() else ["the file has none."]
    ):
        yield f"the MTP layer cannot be served: {fault} Or serve without --speculative-config."


def _of(header: Header, weights: list[layout.Weight], tp: int | None) -> Iterator[str]:
    wanted = {name: shape for weight in weights for name, shape in weight.tensors.items()}
    faults = list(_of_tensors(header, wanted))
    yield from faults
    if tp and not faults:
        yield from _of_experts(header, weights, tp)


def _of_tensors(header: Header, wanted: layout.Shapes) -> Iterator[str]:
    missing = [name for name in wanted if name not in header.tensors]
    if indexer := [name for name in missing if ".indexer." in name]:
        yield (
            "the file lacks indexer weights, so long prompts would get wrong tokens: "
            f"{some_of(indexer)}. Use a file that includes them."
        )
    if others := [name for name in missing if ".indexer." not in name]:
        yield f"the file lacks tensors: {some_of(others)}. {_REPLACE}"
    present = [header.tensors[name] for name in wanted if name in header.tensors]
    if misshapen := [
        f"{tensor.name} is {tensor.shape}, not {wanted[tensor.name]}"
        for tensor in present
        if tensor.shape != wanted[tensor.name]
    ]:
        yield f"tensors do not match the file's own metadata: {some_of(misshapen)}. {_REPLACE}"
    kinds = packing.PLAIN + packing.QUANTISED
    if unserved := [f"{t.name} ({t.kind.name})" for t in present if t.kind.name not in kinds]:
        yield (
            f"vllm-gguf-plugin has no kernels for the types of {some_of(unserved)}. "
            "Use another quantisation, such as Q4_K_M."
        )


def _of_experts(header: Header, weights: list[layout.Weight], tp: int) -> Iterator[str]:
    packed = packing.layers(header, weights, tp)
    for gate, up, down in (packed[layer] for layer in packed if packing.is_experts(layer)):
        experts, _, width = down.shape
        largest = max(gate.size + up.size, down.size)
        if experts > _MOST_EXPERTS:
            yield (
                f"{down.name} has {experts} experts, and vllm-gguf-plugin's kernels serve "
                f"{_MOST_EXPERTS}. Use a safetensors checkpoint."
            )
        elif width % (packing.COLUMN_STEP * tp):
            yield (
                f"the {width} quantised columns of {down.name} cannot be split {tp} ways in "
                f"multiples of {packing.COLUMN_STEP}. Lower --tensor-parallel-size, and give the "
                "other cards to --pipeline-parallel-size."
            )
        elif largest // tp >= _MOST_EXPERT_BYTES:
            yield (
                f"a card's share of {gate.name} and {up.name}, or of {down.name}, passes 2 GiB, "
                "where vllm-gguf-plugin's kernels overflow. Raise --tensor-parallel-size to "
                f"{1 << (largest // _MOST_EXPERT_BYTES).bit_length()} or more."
            )
        else:
            continue
        return  # the other layers would say the same
