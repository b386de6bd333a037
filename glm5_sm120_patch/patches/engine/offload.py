"""Gives an engine with offloaded experts larger steps, and reports how the card serves them."""

import contextlib
from typing import Any

from glm5_sm120_patch.core import hit_rate, vllm_traits
from glm5_sm120_patch.planning import offload
from glm5_sm120_patch.shim.patch import Patch, wrapping
from glm5_sm120_patch.shim.plan import plan_of

_READER = "glm5_sm120_new_routes"


def _note_default(wrapped: Any, engine_args: Any, args: Any, kwargs: Any) -> Any:
    offload.is_step_default.set(engine_args.max_num_batched_tokens is None)
    return wrapped(*args, **kwargs)


STEPS = Patch(
    name="offload_steps",
    target="vllm.engine.arg_utils",
    trait=vllm_traits.LACKS_GGUF_LOADER,
    reason="Tells the plan whether the step is vLLM's default, which offloaded experts raise.",
    remove_when="vLLM's default step allows for offloaded weights.",
    probe=wrapping("EngineArgs._set_default_max_num_seqs_and_batched_tokens_args", _note_default),
    feature=offload.FEATURE,
)


def _offloads(vllm_config: Any) -> bool:
    plan = plan_of(vllm_config)
    return bool(plan and offload.FEATURE in plan.features)


def _count_from_here(wrapped: Any, worker: Any, args: Any, kwargs: Any) -> Any:
    result = wrapped(*args, **kwargs)
    if _offloads(worker.vllm_config):
        import torch

        from glm5_sm120_patch.backend.quantised.layers import offloaded_layers

        torch.cuda.synchronize()
        layers = offloaded_layers()  # they share their counts, and a stage may have none
        setattr(
            worker,
            _READER,
            hit_rate.reader(layers[0][0].counts.tolist if layers else lambda: [0, 0]),
        )
    return result


COUNTS = Patch(
    name="offload_counts",
    target="vllm.v1.worker.gpu_worker",
    trait=vllm_traits.LACKS_GGUF_LOADER,
    reason="Lets the front end ask a worker how many routes found their expert on the card.",
    remove_when="vLLM lets a plugin add to a step's statistics.",
    probe=wrapping("Worker.compile_or_warm_up_model", _count_from_here, "self"),
    feature=offload.FEATURE,
)


def _log_routes_too(wrapped: Any, engine: Any, args: Any, kwargs: Any) -> Any:
    if not _offloads(engine.vllm_config):
        return wrapped(*args, **kwargs)

    async def log() -> None:
        await wrapped(*args, **kwargs)
        # Some executors refuse while asleep, and an error here would end vLLM's own log for good.
        with contextlib.suppress(Exception):
            hit_rate.publish(await engine.collective_rpc(_READER))

    return log()


LOG = Patch(
    name="offload_log",
    target="vllm.v1.engine.async_llm",
    trait=vllm_traits.LACKS_GGUF_LOADER,
    reason="Adds the share of routes served from the card to the periodic log and to /metrics.",
    remove_when="vLLM lets a plugin add to a step's statistics.",
    probe=wrapping("AsyncLLM.do_log_stats", _log_routes_too, "self"),
    feature=offload.FEATURE,
)
