import asyncio
import logging
from types import SimpleNamespace

from prometheus_client import REGISTRY

from glm5_sm120_patch.core import hit_rate
from glm5_sm120_patch.patches.engine.offload import _log_routes_too
from glm5_sm120_patch.planning import offload
from glm5_sm120_patch.shim.plan import KEY, Plan


def test_each_route_since_start_up_is_published_once(caplog, monkeypatch):
    monkeypatch.setattr(hit_rate, "logger", logging.getLogger(__name__))
    caplog.set_level(logging.INFO)
    counts = [100, 10]
    with_experts, without = hit_rate.reader(counts.copy), hit_rate.reader([0, 0].copy)
    for now in ([108, 16], [108, 16], [112, 20]):
        counts[:] = now
        hit_rate.publish([with_experts(), without()])
    assert [message.split()[1] for message in caplog.messages] == ["75.0%", "100.0%"]
    names = "glm5_sm120:expert_routes_total", "glm5_sm120:expert_routes_on_card_total"
    assert list(map(REGISTRY.get_sample_value, names)) == [12, 10]


def test_workers_that_do_not_answer_leave_vllms_log_running():
    plan, calls = Plan(120, "bfloat16", features=(offload.FEATURE,)).as_data(), []

    async def log():
        calls.append("logged")

    async def refuse(method):
        calls.append("asked")
        raise RuntimeError("asleep")

    config = SimpleNamespace(additional_config={KEY: plan})
    asyncio.run(
        _log_routes_too(log, SimpleNamespace(vllm_config=config, collective_rpc=refuse), (), {})
    )
    assert calls == ["logged", "asked"]
