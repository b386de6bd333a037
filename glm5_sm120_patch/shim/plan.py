"""The decision to serve one engine. It travels to every rank inside vLLM's config."""

from __future__ import annotations

from typing import Any

from glm5_sm120_patch.core import settings
from glm5_sm120_patch.core.errors import Refusal
from glm5_sm120_patch.core.version import VERSION
from glm5_sm120_patch.shim import state

KEY = "glm5_sm120_patch"


class Plan(dict[str, Any]):
    """Plain data, so that vLLM can hash it into the compile cache's key.

    Unpickling it imports this package, which hooks even a worker that loads no plugins.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, (dict(self),)

    def __deepcopy__(self, memo: object) -> Plan:
        return Plan(self)


def _receive(fields: dict[str, Any]) -> Plan:
    if fields["version"] != VERSION:
        raise Refusal(
            f"the engine was planned by version {fields['version']}, but this process has "
            f"{VERSION}. Install the same version on every node."
        )
    if not state.is_active:
        raise Refusal(
            "the engine was planned for our kernels, but this process is not hooked. "
            f"Give {settings.VARIABLE} the same value on every node."
        )
    return Plan(fields)


def plan_of(vllm_config: Any) -> Plan | None:
    extra = vllm_config.additional_config
    return extra.get(KEY) if isinstance(extra, dict) else None


def store_plan(vllm_config: Any, plan: Plan | None) -> None:
    state.latest_plan = plan
    if plan is None and plan_of(vllm_config) is None:
        return
    # A copy, because the user may pass the same dict to another engine.
    others = {key: value for key, value in vllm_config.additional_config.items() if key != KEY}
    vllm_config.additional_config = {**others, KEY: plan} if plan else others


def start_running(plan: Plan | None) -> None:
    """Note whose sparse layers this process holds: vLLM sets no config while it runs them."""
    state.latest_plan = state.running_plan = plan


def current_plan() -> Plan | None:
    from vllm.config import get_current_vllm_config_or_none

    vllm_config = get_current_vllm_config_or_none()
    return state.running_plan if vllm_config is None else plan_of(vllm_config)
