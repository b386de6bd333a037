"""Note a worker's memory after every step: torch's reserve on a GPU, resident bytes on a CPU."""

import os
from pathlib import Path

from wrapt import when_imported, wrap_function_wrapper


def install(folder):
    def note_after(step, worker, args, kwargs):
        result = step(*args, **kwargs)
        with open(folder / f"memory-{os.getpid()}.txt", "a") as notes:
            print(_bytes_held(worker.device), file=notes)
        return result

    @when_imported("vllm.v1.worker.gpu_worker")
    def _(gpu_worker):
        wrap_function_wrapper(gpu_worker, "Worker.sample_tokens", note_after)


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def _bytes_held(device):
    if device.type == "cpu":
        return resident_bytes()
    import torch

    return torch.cuda.memory_reserved(device)


def read(folder):
    """The one worker's bytes, by step."""
    (notes,) = folder.glob("memory-*.txt")
    return [int(line) for line in notes.read_text().split()]
