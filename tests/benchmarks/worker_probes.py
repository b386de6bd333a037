"""Methods that a benchmark adds to vLLM's worker, to see inside an engine."""

import contextlib
import itertools
from unittest import mock

import torch
from harness.gguf_models import wide


class Probes:
    """vLLM's worker_extension_cls. Each start_ method has a stop_ method that gives its result."""

    def draw_weights(self):
        """Gives dummy weights the sizes of the GGUF files', so that tokens are routed alike."""
        for name, weight in self.get_model().named_parameters():
            if weight.is_floating_point() and weight.dim():
                mean, deviation = wide.distribution(name, weight.shape[-1], weight.dim() == 1)
                weight.data.normal_(mean, deviation)

    def spread_routes(self):
        """Makes a token's embedding outweigh what the layers add, which is alike for all tokens.

        Otherwise a random model sends nearly every token to the same few experts.
        """
        self.get_model().model.embed_tokens.weight.data.normal_(0, 1000)

    def costs_of_loading(self):
        """The GiB of the weights, and of vLLM's memory profile. Its log has the graphs'."""
        weights = self.model_runner.model_memory_usage
        sizes = {"weights_gib": weights}
        if hasattr(self, "total_consumed"):
            sizes["other_held_gib"] = self.total_consumed - weights
            sizes["step_gib"] = self.peak_activation_memory - self.cudagraph_memory_estimate
        return {name: round(size / 2**30, 2) for name, size in sizes.items()}

    def start_counting_routes(self):
        from vllm.model_executor.layers.fused_moe.router.fused_moe_router import FusedMoERouter

        select, self._routes = FusedMoERouter.select_experts, {}
        experts = self.model_config.hf_text_config.n_routed_experts

        def counted(router, *args, **kwargs):
            weights, ids = select(router, *args, **kwargs)
            counts = torch.bincount(ids[ids >= 0].long(), minlength=experts)
            self._routes[id(router)] = self._routes.get(id(router), 0) + counts
            return weights, ids

        self._replace(FusedMoERouter, "select_experts", counted)

    def stop_counting_routes(self):
        """For each layer, each expert's routes. Those inside a CUDA graph are not seen."""
        self._probing.close()
        return [counts.tolist() for counts in self._routes.values()]

    def start_timing_graphs(self):
        replay, self._events = torch.cuda.CUDAGraph.replay, []

        def timed(graph):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            replay(graph)
            end.record()
            self._events.append((id(graph), start, end))

        self._replace(torch.cuda.CUDAGraph, "replay", timed)

    def stop_timing_graphs(self):
        """The seconds of each replay of the graph that was replayed most, which is the decode's."""
        self._probing.close()
        torch.cuda.synchronize()
        seconds = {}
        for graph, start, end in self._events:
            seconds.setdefault(graph, []).append(start.elapsed_time(end) / 1000)
        return max(seconds.values(), key=len, default=[])

    def start_profiling(self, skipped_steps):
        execute, steps = self.model_runner.execute_model, itertools.count()
        self._profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])

        def profiled(*args, **kwargs):
            if next(steps) == skipped_steps:
                torch.cuda.synchronize()
                self._profiler.start()
            return execute(*args, **kwargs)

        self._replace(self.model_runner, "execute_model", profiled)

    def stop_profiling(self):
        """Each GPU kernel's name, microseconds and calls."""
        self._probing.close()
        torch.cuda.synchronize()
        self._profiler.stop()
        return [
            (event.key, event.self_device_time_total, event.count)
            for event in self._profiler.key_averages()
            if event.device_type == torch.autograd.DeviceType.CUDA
        ]

    def stop_profiling_in_order(self):
        """Each launch's start, microseconds and name."""
        self.stop_profiling()
        on_gpu = (e for e in self._profiler.events() if e.device_type.name == "CUDA")
        return sorted((e.time_range.start, e.time_range.elapsed_us(), e.name) for e in on_gpu)

    def _replace(self, owner, name, replacement):
        self._probing = contextlib.ExitStack()
        self._probing.enter_context(mock.patch.object(owner, name, replacement))
