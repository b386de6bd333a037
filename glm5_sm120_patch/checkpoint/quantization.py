"""What a config says about its weights' format."""

from __future__ import annotations

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from glm5_sm120_patch.core.errors import Refusal

_IGNORE_KEYS = ("ignore", "exclude_modules", "ignored_layers", "modules_to_not_convert")
_NVFP4_BITS = 4 + 8 / 16


@dataclass(frozen=True)
class Quantization:
    name: str = "unquantised"
    bits: float | None = 16
    """For each quantised weight, with its share of the scales. None for an unknown format."""
    input_scale: str | None = None
    """The tensor that each NVFP4 layer needs if its inputs are quantised too."""
    ignored: tuple[str, ...] = ()
    targets: tuple[str, ...] = ()
    """Patterns that limit the format to some modules."""
    matches_parts: bool = True
    """Whether a plain name in a list also stands for the modules that contain it."""

    @staticmethod
    def declared_by(declared: dict[str, Any], where: str) -> Quantization:
        try:
            return _parse(declared.get("quantization", declared)) if declared else Quantization()
        except (AttributeError, TypeError, ValueError, re.error) as error:
            raise Refusal(
                f"the quantization settings of {where} are malformed ({error}). "
                "Download the model's own files again."
            ) from error

    def covers(self, module: str) -> bool:
        if self.bits == 16 or any(self._matches(name, module) for name in self.ignored):
            return False
        return not self.targets or any(self._matches(name, module) for name in self.targets)

    def _matches(self, pattern: str, module: str) -> bool:
        if pattern.startswith("re:"):
            return bool(re.match(pattern[3:], module))
        if not self.matches_parts:
            return pattern == module
        return f".{pattern.strip('.')}." in f".{module}." or (
            "*" in pattern and fnmatchcase(module, pattern)
        )


def _parse(declared: dict[str, Any]) -> Quantization:
    method = str(declared.get("quant_method", "modelopt")).lower()
    ignored = _patterns([name for key in _IGNORE_KEYS for name in declared.get(key) or ()])
    algorithm = str(declared.get("quant_algo", "")).upper()
    if "NVFP4" in algorithm:
        input_scale = None if "A16" in algorithm else "input_scale"
        return Quantization("NVFP4", _NVFP4_BITS, input_scale, ignored)
    if method == "fp8" or algorithm.startswith("FP8"):
        return Quantization("FP8", 8, None, ignored)
    if method == "compressed-tensors":
        return _compressed_tensors(list(declared.get("config_groups", {}).values()), ignored)
    if bits := declared.get("bits", declared.get("w_bit")):
        # GPTQ lists the modules that it left out as patterns with a minus sign.
        rules = declared.get("dynamic") or ()
        ignored += _patterns([f"re:{rule[2:]}" for rule in rules if rule.startswith("-:")])
        group = declared.get("group_size", declared.get("q_group_size"))
        return Quantization(f"{method} int{bits}", _with_scales(bits, group), None, ignored)
    return Quantization(f"{method} {algorithm}".strip(), None, None, ignored)


def _compressed_tensors(groups: list[Any], ignored: tuple[str, ...]) -> Quantization:
    if len(groups) != 1 or not groups[0].get("weights"):
        return Quantization("compressed-tensors", None, None, ignored, matches_parts=False)
    weights, targets = groups[0]["weights"], _patterns(groups[0].get("targets", ()))
    targets = () if "Linear" in targets else targets
    kind, bits = weights.get("type"), weights.get("num_bits")
    if (kind, bits, weights.get("group_size")) == ("float", 4, 16):
        input_scale = "input_global_scale" if groups[0].get("input_activations") else None
        return Quantization("NVFP4", _NVFP4_BITS, input_scale, ignored, targets, False)
    size = _with_scales(bits, weights.get("group_size"))
    return Quantization(f"compressed-tensors {kind}{bits}", size, None, ignored, targets, False)


def _with_scales(bits: int, group: int | None) -> float:
    return bits + (16 / group if group and group > 0 else 0)


def _patterns(names: Any) -> tuple[str, ...]:
    for name in names:
        if name.startswith("re:"):
            re.compile(name[3:])  # fails now, while the message can still name the file
    return tuple(names)
