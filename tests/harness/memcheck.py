"""A stand-in for compute-sanitizer's memcheck, for every Triton launch made inside `memcheck()`.

Guard regions work anywhere. They show a stray write, and a stray read that reaches a result.
In the interpreter every address is checked as well, which shows any stray access.
"""

import contextlib
import os
from collections import Counter, defaultdict
from unittest import mock

import numpy as np
import torch
import triton
from torch.overrides import TorchFunctionMode
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

INTERPRETED = triton.knobs.runtime.interpret
# compute-sanitizer goes by the bounds of allocations, which guards would widen.
SANITIZED = "PYTORCH_NO_CUDA_MEMORY_CACHING" in os.environ
# NaN as e4m3, fp16, bf16 and fp32. As an integer it is huge, where 0xFF bytes would be a valid -1.
_POISON = 0x7FFF
_GUARD_BYTES = 1 << 16
_ALIGNMENT = 256  # kept, so that the same compiled variant runs


class StrayAccess(AssertionError):
    pass


@contextlib.contextmanager
def memcheck():
    """Yields the interpreter's count of work, as `checked_addresses` does."""
    guards = contextlib.nullcontext() if SANITIZED else guard_regions()
    with checked_addresses() as work, guards, _PoisonedAllocations():
        yield work


@contextlib.contextmanager
def around_launches(wrapper):
    """Calls wrapper(launch, kernel, args, kwargs) in place of each launch."""
    kind = interpreter.InterpretedFunction if INTERPRETED else JITFunction
    launch = kind.run

    def run(kernel, /, *args, **kwargs):
        return wrapper(launch, kernel, args, kwargs)

    with mock.patch.object(kind, "run", run):
        yield


def poison(tensor):
    """Fills a dense tensor with NaN bytes."""
    raw = tensor.view(-1).view(torch.uint8)
    raw[0::2], raw[1::2] = _POISON & 0xFF, _POISON >> 8
    return tensor


class _PoisonedAllocations(TorchFunctionMode):
    """So that reading scratch before writing it, or leaving an output unwritten, shows too."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        is_fresh = function in (torch.empty, torch.Tensor.new_empty)
        return poison(result) if is_fresh and result.numel() else result


def guard_regions():
    """Runs each launch on copies of its tensors, with poison around them and between their rows."""

    def guarded(launch, kernel, args, kwargs):
        arguments = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
        by_storage = defaultdict(dict)
        for name, tensor in _tensors(arguments).items():
            by_storage[tensor.untyped_storage().data_ptr()][name] = tensor
        regions = [_Region(tensors) for tensors in by_storage.values()]
        for region in regions:
            arguments |= region.copies
        result = launch(kernel, **arguments)
        for region in regions:
            region.copy_back_and_check()
        return result

    return around_launches(guarded)


def _tensors(arguments):
    return {n: t for n, t in arguments.items() if isinstance(t, torch.Tensor) and t.numel()}


def _end(tensor):
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr() + (last + 1) * tensor.element_size()


class _Region:
    """Views of one storage, which stay aliases of each other."""

    def __init__(self, tensors):
        self.tensors = tensors
        first = min(tensor.data_ptr() for tensor in tensors.values())
        self.origin = first // _ALIGNMENT * _ALIGNMENT - _GUARD_BYTES
        size = max(map(_end, tensors.values())) + _GUARD_BYTES - self.origin
        device = next(iter(tensors.values())).device
        self.words = torch.full((-(-size // 8) * 4,), _POISON, dtype=torch.int16, device=device)
        self.copies = {name: self._view(self.words, t).copy_(t) for name, t in tensors.items()}

    def _view(self, words, tensor):
        offset = (tensor.data_ptr() - self.origin) // tensor.element_size()
        return words.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), offset)

    def copy_back_and_check(self):
        expected = torch.full_like(self.words, _POISON)
        for name, tensor in self.tensors.items():
            tensor.copy_(self.copies[name])
            self._view(expected, tensor).copy_(tensor)
        if not torch.equal(self.words, expected):
            raise StrayAccess(f"a write outside {' and '.join(self.tensors)}")


@contextlib.contextmanager
def checked_addresses():
    """Every unmasked address must be an aligned element of one of the launch's tensors.

    Yields a Counter of programs, loads, stores and their bytes. On a GPU it does nothing.
    """
    work, extents, builder = Counter(), [], interpreter.interpreter_builder
    if not INTERPRETED:
        yield work
        return

    def note_tensors(launch, kernel, args, kwargs):
        arguments = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
        extents[:] = [_Extent(name, tensor) for name, tensor in _tensors(arguments).items()]
        work["programs"] += int(np.prod(kwargs["grid"]))
        try:
            return launch(kernel, *args, **kwargs)
        except interpreter.InterpreterError as error:
            cause = error
            while cause.__cause__:
                cause = cause.__cause__
            raise (cause if isinstance(cause, StrayAccess) else error) from None

    def checked(kind, mask_position):
        access = getattr(builder, f"create_masked_{kind}")

        def check_first(*args):
            pointers, mask = args[0], args[mask_position]
            addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
            size = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
            work.update({f"{kind}s": 1, f"{kind} bytes": addresses.size * size})
            if addresses.size:
                _check(kind, addresses.astype(np.int64), size, extents)
            return access(*args)

        return mock.patch.object(builder, f"create_masked_{kind}", check_first)

    with around_launches(note_tensors), checked("load", 1), checked("store", 2):
        yield work


def _check(kind, addresses, size, extents):
    if np.bitwise_or.reduce(addresses) % size:
        raise StrayAccess(f"a misaligned {kind} of {size} bytes")
    low, high = int(addresses.min()), int(addresses.max()) + size
    if not any(e.start <= low and high <= e.end and e.holds(addresses, size) for e in extents):
        nearest = min(extents, key=lambda e: max(e.start - low, low - e.end + 1, 0))
        raise StrayAccess(
            f"a {kind} outside {nearest.name}: bytes {low - nearest.start} to "
            f"{high - nearest.start} of its {nearest.end - nearest.start}"
        )


class _Extent:
    """The bytes of one strided view, as dense runs at the steps of its outer dimensions."""

    def __init__(self, name, tensor):
        self.name, self.start, self.end = name, tensor.data_ptr(), _end(tensor)
        self.run, self.outer = tensor.element_size(), []
        for stride, count in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
            step = stride * tensor.element_size()
            if step == self.run:
                self.run *= count
            elif step and count > 1:
                self.outer.insert(0, (step, count))

    def holds(self, addresses, size):
        offsets = addresses - self.start
        for step, count in self.outer:
            offsets -= np.minimum(offsets // step, count - 1) * step
        return offsets.max() + size <= self.run
