"""Every rank of an engine has the same plan, or none starts.

With --nnodes or torchrun each node makes its own config, so one can lack this package or have
other settings. A store is used, because a collective would hang on a rank that never joins it.
"""

from __future__ import annotations

import itertools
import time
from typing import Any

from glm5_sm120_patch.core import settings
from glm5_sm120_patch.core.errors import Refusal
from glm5_sm120_patch.shim.plan import KEY, Plan

# The ranks have just left a barrier together.
PATIENCE_SECONDS = 60

_engines = itertools.count()  # torchrun keeps one store for all of a script's engines


def agree(plan: Plan | None, store: Any, rank: int, ranks: int) -> None:
    prefix, own = f"{KEY}/{next(_engines)}/", _describe(plan)
    store.set(f"{prefix}{rank}", own)
    if plan is None:
        return  # a rank with a plan will object
    deadline = time.monotonic() + PATIENCE_SECONDS
    for other in range(ranks):
        key = f"{prefix}{other}"
        while not store.check([key]) and time.monotonic() < deadline:
            time.sleep(0.05)
        theirs = store.get(key).decode() if store.check([key]) else "no sign of this package"
        if theirs != own:
            raise Refusal(
                f"the ranks disagree: rank {rank} has {own}, and rank {other} has {theirs}. "
                "Install the same version on every node, and give each the same flags, "
                f"{settings.VARIABLE}, {settings.BATCH_INVARIANT} and VLLM_PLUGINS."
            )


def _describe(plan: Plan | None) -> str:
    if plan is None:
        return "stock vLLM's attention"
    invariance = ", batch-invariant" if settings.is_batch_invariant() else ""
    file = f", the GGUF quantisation {plan.gguf}" if plan.gguf else ""
    return f"our attention ({plan.version}, {plan.kv_cache_dtype} cache{invariance}{file})"
