"""One worker's self-test: what it has covered, and its verdict."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.utils.torch_utils import set_default_torch_dtype

from glm5_sm120_patch import models
from glm5_sm120_patch.backend.self_test import attention
from glm5_sm120_patch.backend.self_test.batch import batches_for
from glm5_sm120_patch.backend.self_test.layer import layers_of
from glm5_sm120_patch.backend.self_test.measures import ATTENTION, Step
from glm5_sm120_patch.core import host, settings
from glm5_sm120_patch.core.errors import Refusal, summarise
from glm5_sm120_patch.core.log import logger
from glm5_sm120_patch.shim.plan import plan_of


class Session:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._covered: set[tuple[object, ...]] = set()
        self._errors: dict[str, float] = {}
        self._seconds = 0.0
        self._are_linear: list[bool] = []  # for each model that was covered

    def cover(self, model: torch.nn.Module, vllm_config: Any) -> None:
        """Test each kind of layer that no earlier model had. The weights need not be loaded."""
        self.judge(self._measure(model, vllm_config), vllm_config)

    def judge(self, errors: Iterator[tuple[Step, float]], vllm_config: Any) -> None:
        """Take each step of a generator, and refuse the first that is past its limit."""
        started = time.monotonic()
        with _as_in_serving(vllm_config), _refusing_on_error():
            for step, error in errors:
                if error > step.limit:
                    raise Refusal(_explain(step, error))
                self._errors[step.name] = max(round(error, 4), self._errors.get(step.name, 0))
        self._seconds += time.monotonic() - started

    def conclude(self) -> dict[str, object]:
        """Log the pass, and return it as `status()` shows it."""
        is_exempt = self._are_linear and all(self._are_linear)
        with _refusing_on_error():
            if not is_exempt and ATTENTION.name not in self._errors:
                raise LookupError("no sparse attention layer of ours was found in the model")
        logger.info(
            "glm5_sm120_patch: self-test passed: %d steps match torch, in %.1f s.",
            len(self._errors),
            self._seconds,
        )
        return {"state": "passed", "seconds": round(self._seconds, 2), "errors": self._errors}

    def _measure(self, model: torch.nn.Module, vllm_config: Any) -> Iterator[tuple[Step, float]]:
        self._are_linear.append(_is_linear_stage(vllm_config))
        for layer in layers_of(model, vllm_config):
            yield from attention.measure_constants(layer)
            if self._is_new(layer.kind):
                for batch in batches_for(layer):
                    yield from attention.measure(layer, batch)
        if (plan := plan_of(vllm_config)) and plan.has_packed_weights:
            from glm5_sm120_patch.backend.self_test import (
                products,
            )  # older releases lack what it imports

            dtype = vllm_config.model_config.dtype
            for types, sample in products.samples_of(model).items():
                if self._is_new(types):
                    yield from products.measure(sample, bool(plan.gguf), self._device, dtype)
                if sample.weights[0].staged is not None and self._is_new(("offloaded",)):
                    yield from products.measure_moves(sample, bool(plan.gguf), self._device)

    def _is_new(self, kind: tuple[object, ...]) -> bool:
        is_new = kind not in self._covered
        self._covered.add(kind)
        return is_new


def _is_linear_stage(vllm_config: Any) -> bool:
    """Return whether this rank has only linear attention, and so nothing of ours to test."""
    model, parallel = vllm_config.model_config, vllm_config.parallel_config
    spec, (start, end) = models.spec_of(model), model.get_layers_start_end_indices(parallel)
    has_draft = vllm_config.speculative_config and end == spec.num_hidden_layers
    return set(range(start, end)) <= spec.linear_layers and not has_draft


@contextlib.contextmanager
def _as_in_serving(vllm_config: Any) -> Iterator[None]:
    """Set vLLM's config, torch's default dtype and inference mode as they are in serving.

    A loader changes torch's default dtype, and leaves autograd on.
    """
    default_dtype = set_default_torch_dtype(torch.float32)
    with set_current_vllm_config(vllm_config), default_dtype, torch.inference_mode():
        yield


@contextlib.contextmanager
def _refusing_on_error() -> Iterator[None]:
    try:
        yield
    except Refusal:
        raise
    except Exception as error:
        raise Refusal(
            f"the self-test could not run on vLLM {host.vllm_version()}: "
            f"{summarise(error)}. Install a tested release. If you know that this one serves "
            f"correctly, set {settings.SELF_TEST}=off."
        ) from error


def _explain(step: Step, error: float) -> str:
    return (
        f"the self-test failed at {step.name}, which is off by {error:.3g} ({step.unit}; the limit "
        f"is {step.limit:g}). vLLM {host.vllm_version()} {step.verdict}"
    )
