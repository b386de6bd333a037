import logging

from prometheus_client import REGISTRY

from glm5_sm120_patch.core import hit_rate


def test_each_route_since_start_up_is_published_once(caplog, monkeypatch):
    monkeypatch.setattr(hit_rate, "logger", logging.getLogger(__name__))
    caplog.set_level(logging.INFO)
    counts = [100, 10]
    with_experts, without = hit_rate.reader([counts.copy]), hit_rate.reader([])
    for now in ([108, 16], [108, 16], [112, 20]):
        counts[:] = now
        hit_rate.publish([with_experts(), without()])
    assert [message.split()[1] for message in caplog.messages] == ["75.0%", "100.0%"]
    names = "glm5_sm120:expert_routes_total", "glm5_sm120:expert_routes_on_card_total"
    assert list(map(REGISTRY.get_sample_value, names)) == [12, 10]
