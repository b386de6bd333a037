"""The buffers through which absent experts reach the kernels. Layers take them in turn."""

import contextlib
from collections.abc import Iterator, Sequence

import torch

from glm5_sm120_patch.core.workload import STAGING_BUFFERS
from glm5_sm120_patch.kernels.offload.cache import ExpertCache
from glm5_sm120_patch.kernels.quantised.weight import Weight

MOST_FETCHING_TOKENS = 256
"""A larger step needs nearly every expert, and says little about which ones decoding will need."""


class Staging:
    def __init__(self, size: int, device: torch.device) -> None:
        self._buffers = [
            torch.empty(size, dtype=torch.uint8, device=device) for _ in range(STAGING_BUFFERS)
        ]
        is_gpu = device.type == "cuda"
        # In host memory, so that reading them waits for nothing, even while the engine sleeps.
        self.counts = torch.zeros(2, dtype=torch.int64, device="cpu", pin_memory=is_gpu)
        self._stream = torch.cuda.Stream(device) if is_gpu else None
        self._caches: list[ExpertCache] = []
        self._ahead: ExpertCache | None = None

    def add_layer(self, held: Sequence[Weight], absent: Sequence[Weight]) -> ExpertCache:
        """Layers come in the order in which they run."""
        buffer = self._buffers[len(self._caches) % STAGING_BUFFERS]
        self._caches.append(ExpertCache(held, absent, buffer, self.counts))
        return self._caches[-1]

    @contextlib.contextmanager
    def serving(self, cache: ExpertCache, ids: torch.Tensor) -> Iterator[torch.Tensor]:
        """Yield the places of a step's experts, which `cache.weights` holds until the exit.

        In a large step the next layer's copy starts now, and runs beside a whole layer's work.
        """
        ahead, self._ahead = self._ahead, None
        if ahead and self._stream:
            torch.cuda.current_stream().wait_stream(self._stream)
        if len(ids) <= MOST_FETCHING_TOKENS:
            yield cache.fetch(ids)
            return
        if ahead is not cache:
            cache.stage_all()
        # A graph may end between two layers, and must not leave a stream running.
        is_captured = self._stream and torch.cuda.is_current_stream_capturing()
        if cache is not self._caches[-1] and not is_captured:
            self._ahead = self._caches[self._caches.index(cache) + 1]
            with self._beside_compute():
                self._ahead.stage_all()
        yield cache.locate(ids)

    def _beside_compute(self) -> contextlib.AbstractContextManager[object]:
        if not self._stream:
            return contextlib.nullcontext()
        self._stream.wait_stream(torch.cuda.current_stream())
        return torch.cuda.stream(self._stream)
