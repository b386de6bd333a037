"""Looks on the device for weights that may be damaged: rows of zeros, NaN and infinities.

A sound model has zeros too, and a rank sees only its slice, so `damage` judges by the files.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from glm5_sm120_patch.checkpoint import completeness
from glm5_sm120_patch.shim.patch import shadowed

# The least magnitude, as bits, that is no finite number.
_NOT_FINITE = {
    torch.float32: 0x7F800000,
    torch.bfloat16: 0x7F80,
    torch.float16: 0x7C00,
    torch.float8_e4m3fn: 0x7F,
    torch.float8_e5m2: 0x7C,
    torch.float8_e8m0fnu: 0xFF,
}
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_BYTES_AT_ONCE = 1 << 27
_ROWS_OF_A_COLUMN = 32  # enough to tell that it is not zero
_Places = list[tuple[int | None, int]]


class Suspect(NamedTuple):
    parameter: str
    expert: int | None
    """Its number in the checkpoint, if the parameter is a stack of experts."""
    is_finite: bool


class Screen:
    """The screening of one load. Only `suspects` waits for the device."""

    def __init__(self, model: torch.nn.Module, device: torch.device) -> None:
        self._unseen = {layer: name for name, layer in model.named_modules()}
        self._device = device
        self._flags: list[tuple[str, Callable[[int], _Places], torch.Tensor]] = []

    @contextlib.contextmanager
    def before_repacking(self) -> Iterator[None]:
        """Screen each layer that vLLM repacks inside, as a reload does. Repacking can hide NaN."""

        def screening(repack: Any) -> Any:
            def screen_and_repack(layer: torch.nn.Module) -> Any:
                self._look_at(layer)
                return repack(layer)

            return screen_and_repack

        hook = "process_weights_after_loading"
        with contextlib.ExitStack() as stack:
            for layer in self._unseen:
                method = getattr(layer, "quant_method", None)
                if hasattr(method, hook):
                    stack.enter_context(shadowed(method, hook, screening(getattr(method, hook))))
            yield

    def suspects(self) -> Iterator[Suspect]:
        """Screen the remaining layers, and name all that has zeros or is not finite."""
        for layer in list(self._unseen):
            self._look_at(layer)
        rows = iter(torch.cat([flags for _, _, flags in self._flags]).tolist())
        for name, places, flags in self._flags:
            found = [next(rows) for _ in range(len(flags))]
            counts_zeros = not completeness.may_be_zero(name)
            is_suspect = [(zeros and counts_zeros) or not_finite for zeros, not_finite in found]
            for expert, place in places(len(found)) if any(is_suspect) else ():
                if is_suspect[place]:
                    yield Suspect(name, expert, is_finite=not found[place][1])

    def _look_at(self, layer: Any) -> None:
        if (owner := self._unseen.pop(layer, None)) is None:
            return
        held = {name: each.data for name, each in layer.named_parameters(recurse=False)}
        if "weight" in held and hasattr(layer, "shard_indices"):  # vLLM pads the vocabulary
            held["weight"] = held["weight"][: layer.shard_indices.num_org_elements]
        method = getattr(layer, "quant_method", None)
        stores: dict[str, Any] = {}
        for store in getattr(method, "stores", ()):
            del held[store.name]
            weight = store.weight(layer)
            parts = {f"{store.name}_{n}_scales": each for n, each in enumerate(weight.scales())}
            if getattr(method, "has_codes_apart", False):  # so a hole could miss every scale
                parts[f"{store.name}_weight"] = weight.codes()
            held |= parts
            stores |= dict.fromkeys(parts, store)
        for leaf, tensor in held.items():
            name = f"{owner}.{leaf}".lstrip(".")
            if tensor.numel() and not tensor.is_meta:
                pieces = _pieces(as_numbers(name, tensor), _holds_experts(layer))
                flags = torch.cat([_flags_of(piece.to(self._device)) for piece in pieces])
                places = functools.partial(_places, layer, stores.get(leaf))
                self._flags.append((name, places, flags))


def as_numbers(name: str, tensor: torch.Tensor) -> torch.Tensor:
    """Give the scales of the MX formats, which are stored as bytes, their own type."""
    is_exponents = tensor.dtype == torch.uint8 and completeness.SCALES.search(name)
    return tensor.view(torch.float8_e8m0fnu) if is_exponents else tensor


def _holds_experts(layer: Any) -> bool:
    return hasattr(layer, "expert_map")


def _places(layer: Any, store: Any, count: int) -> _Places:
    """Pair each of a parameter's `count` rows of flags with its expert, or with None."""
    if not _holds_experts(layer):
        return [(None, place) for place in range(count)]
    if store:
        return [(expert, place) for place, expert in enumerate(store.experts)]
    is_whole = layer.expert_map is None or count >= len(layer.expert_map)
    places = range(count) if is_whole else layer.expert_map.tolist()
    return [(expert, place) for expert, place in enumerate(places) if 0 <= place < count]


def _pieces(tensor: torch.Tensor, is_stack: bool) -> tuple[torch.Tensor, ...]:
    """Cut a parameter into small stacks of matrices. An expert stays whole."""
    tensor = torch.atleast_1d(tensor)
    if is_stack:
        stack = tensor.reshape(len(tensor), -1, tensor.shape[-1] if tensor.ndim > 1 else 1)
    else:
        stack = tensor.reshape(1, -1, tensor.shape[-1])
    axis = 0 if is_stack else 1
    return stack.split(max(stack.shape[axis] * _BYTES_AT_ONCE // stack.nbytes, 1), axis)


def _flags_of(stack: torch.Tensor) -> torch.Tensor:
    """Return for each matrix whether a row or column is zero, and whether a value is not finite.

    Columns count because vLLM transposes some formats.
    """
    bits = stack.view(_INTEGERS[stack.element_size()])
    if stack.dtype != torch.float8_e8m0fnu:  # which has no sign
        bits = bits & (1 << 8 * stack.element_size() - 1) - 1
    peaks = torch.cat([bits.amax(2), bits[:, :_ROWS_OF_A_COLUMN].amax(1)], 1).long()
    limit = _NOT_FINITE.get(stack.dtype, torch.iinfo(torch.int64).max)
    return torch.stack([peaks.amin(1) == 0, peaks.amax(1) >= limit], 1)
