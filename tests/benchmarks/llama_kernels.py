"""llama.cpp's kernels as a peer, through the C interface of its ggml libraries.

A time is the sum of the GPU's kernel times. It leaves out the gaps between launches, which ours
includes. On the CPU it is by the clock, on every core.
"""

import contextlib
import ctypes
import os
import timeit
from ctypes import c_bool, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import gguf
import torch

from glm5_sm120_patch.verify.quantised import Quantised

ROUNDS = 3
PLAIN_TYPES = {torch.float32: "F32", torch.int32: "I32"}


class _ContextOptions(ctypes.Structure):
    _fields_ = [("bytes", c_size_t), ("memory", c_void_p), ("only_describes", c_bool)]


class Library:
    def __init__(self, folder, device="cuda"):
        # The CUDA runtime comes first, if the folder brings its own.
        for name in ("libcudart.so.*", "libcublas.so.*"):
            for path in sorted(Path(folder).glob(name))[:1]:
                ctypes.CDLL(str(path))
        self._base = ctypes.CDLL(str(min(Path(folder).glob("libggml-base.so*"))))
        kernels = ctypes.CDLL(str(Path(folder, f"libggml-{device}.so")))
        start = getattr(kernels, f"ggml_backend_{device}_init")
        start.restype = c_void_p
        self.backend, self.device = c_void_p(start(0)), device
        if device == "cpu":
            kernels.ggml_backend_cpu_set_n_threads(self.backend, os.cpu_count())
        self._weights, self._stores = {}, []

    def hold(self, weights):
        """Keep these quantised tensors on the device, and no others. Uploading them is slow."""
        if self._weights.keys() != set(weights):
            while self._stores:
                self._stores.pop().close()
            self._stores.append(store := _Graph(self))
            self._weights = {
                each: store.input(each.blocks(), each.type_name, each.weight.shape)
                for each in set(weights)
            }
            store.load()

    def weight(self, quantised):
        return self._weights[quantised]

    def call(self, name, *arguments):
        """Every result that matters here is a pointer, and a plain integer is 64 bits wide."""
        function = getattr(self._base, f"ggml_{name}")
        function.restype = c_void_p
        return c_void_p(function(*(c_int64(a) if type(a) is int else a for a in arguments)))

    def time(self, build, calls):
        """Microseconds a call, and the last call's result. `build(graph, *call)` describes one."""
        self.hold([each for call in calls for each in call if isinstance(each, Quantised)])
        with contextlib.closing(_Graph(self)) as graph:
            results = [build(graph, *call) for call in calls]
            graph.load()
            graph.compute()
            return self._microseconds(graph) / len(calls), graph.fetch(*results[-1])

    def _microseconds(self, graph):
        if self.device == "cpu":
            return 1e6 * min(timeit.repeat(graph.compute, number=1, repeat=ROUNDS))
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            for _ in range(ROUNDS):
                graph.compute()
        return sum(event.device_time_total for event in profile.key_averages()) / ROUNDS


class _Graph:
    def __init__(self, library):
        self._library, self._call = library, library.call
        self._context = self._call("init", _ContextOptions(64 << 20, None, True))
        self._graph = self._call("new_graph", self._context)
        self._inputs, self._buffer, self.weight = [], None, library.weight

    def input(self, data, type_name=None, shape=None):
        kind = gguf.GGMLQuantizationType[type_name or PLAIN_TYPES[data.dtype]]
        sizes = [*reversed(shape or data.shape), 1, 1][:3]
        tensor = self._call("new_tensor_3d", self._context, c_int(kind), *sizes)
        self._inputs.append((tensor, data))
        return tensor

    def node(self, operation, *operands):
        tensor = self._call(operation, self._context, *operands)
        self._call("build_forward_expand", self._graph, tensor)
        return tensor

    def load(self):
        self._buffer = self._call("backend_alloc_ctx_tensors", self._context, self._library.backend)
        while self._inputs:
            tensor, data = self._inputs.pop()
            pinned = torch.empty(data.shape, dtype=data.dtype, pin_memory=data.is_cuda).copy_(data)
            self._call("backend_tensor_set", tensor, pinned.data_ptr(), 0, pinned.nbytes)

    def compute(self):
        self._call("backend_graph_compute", self._library.backend, self._graph)

    def fetch(self, tensor, shape):
        result = torch.empty(shape)
        self._call("backend_tensor_get", tensor, result.data_ptr(), 0, result.nbytes)
        return result

    def close(self):
        self._call("backend_buffer_free", self._buffer)
        self._call("free", self._context)


def linear(graph, x, weight):
    out = graph.node("mul_mat", graph.weight(weight), graph.input(x.float()))
    return out, (len(x), weight.weight.shape[0])


def experts(graph, x, gate, up, down, topk_weights, topk_ids):
    """The nodes come in the order in which llama.cpp fuses them."""
    (tokens, hidden), top_k = x.shape, topk_ids.shape[1]
    inputs, ids = graph.input(x.float()[:, None]), graph.input(topk_ids)
    halves = [graph.node("mul_mat_id", graph.weight(each), inputs, ids) for each in (gate, up)]
    routes = graph.node("mul_mat_id", graph.weight(down), graph.node("swiglu_split", *halves), ids)
    routes = graph.node("mul", routes, graph.input(topk_weights[..., None]))
    total, *others = [
        graph.node("view_2d", routes, hidden, tokens, 4 * hidden * top_k, 4 * hidden * choice)
        for choice in range(top_k)
    ]
    for other in others:
        total = graph.node("add", total, other)
    return total, x.shape
