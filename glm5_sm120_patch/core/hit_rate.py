"""The share of routes whose expert was on the card: read in workers, and shown by the server."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from glm5_sm120_patch.core.log import logger

if TYPE_CHECKING:
    from prometheus_client import Counter

_METRICS = {
    "glm5_sm120:expert_routes": "Routes to the experts of offloaded layers, over all ranks.",
    "glm5_sm120:expert_routes_on_card": "Those whose expert did not have to cross the link.",
}


def reader(totals: Callable[[], list[int]]) -> Callable[[], list[int]]:
    """Return a function that gives the routes and the hits since its last call, or since now."""
    last = totals()

    def read() -> list[int]:
        before, last[:] = last[:], totals()
        return [now - then for now, then in zip(last, before, strict=True)]

    return read


def publish(of_ranks: Sequence[Sequence[int]]) -> None:
    routes, hits = map(sum, zip(*of_ranks, strict=True))
    for counter, count in zip(_counters(), (routes, hits), strict=True):
        counter.inc(count)
    if routes:
        share = 100 * min(hits / routes, 1)  # a step may be between the two counts
        logger.info("glm5_sm120_patch: %.1f%% of routes found their expert on the card.", share)


@functools.cache
def _counters() -> list["Counter"]:
    from prometheus_client import Counter  # vLLM brings it

    return [Counter(name, meaning) for name, meaning in _METRICS.items()]
