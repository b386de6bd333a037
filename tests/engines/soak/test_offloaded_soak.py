"""Offloaded experts stay whole under mixed traffic."""

from engines.soak import soaks


def test_no_cancelled_or_preempted_request_changes_an_expert(size, tmp_path, record_property):
    soaked = soaks.run(soaks.offloading(size), tmp_path)
    (audit,), counted = soaked.audits, soaked.counted
    record_property("figures", audit | {n: rise for n, rise in counted.items() if "_total" in n})
    assert counted["num_preemptions_total"] > 0
    assert any(reply.request.hang_up_after for reply in soaked.replies)
    assert audit["moved"] > 0 == audit["changed"]
    assert soaked.after[0] == soaked.before[0]
