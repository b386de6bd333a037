"""Host pages for the cache that vLLM grows after warm-up, from 0.34.

As on a GPU, touching a block that is not yet committed ends the process.
"""

import ctypes
import faulthandler
import mmap

from wrapt import when_imported, wrap_function_wrapper

_NO_ACCESS = 0


def install():
    faulthandler.enable()
    when_imported("vllm.utils.vmm_driver")(_replace_driver)
    when_imported("vllm.utils.extensible_tensor")(_accept_cpu)


class _HostDriver:
    dlpack_device_type = 1  # the CPU

    def __init__(self):
        self._reservations = []

    def granularity(self, *_):
        return mmap.PAGESIZE

    def reserve(self, size):
        self._reservations.append(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE))
        address = ctypes.addressof(ctypes.c_char.from_buffer(self._reservations[-1]))
        self.unmap(address, size)
        return address

    def set_access(self, address, size, device):
        _protect(address, size, mmap.PROT_READ | mmap.PROT_WRITE)

    def unmap(self, address, size):
        _protect(address, size, _NO_ACCESS)

    ensure_context = create = map = release = free_reserved = lambda *_: None


def _protect(address, size, access):
    if ctypes.CDLL(None).mprotect(ctypes.c_void_p(address), ctypes.c_size_t(size), access):
        raise OSError("mprotect failed")


def _replace_driver(module):
    driver = _HostDriver()
    module.get_vmm_driver = lambda: driver
    module.vmm_unavailable_reason = lambda *_: None


def _accept_cpu(module):
    def as_on_cuda(initialise, tensor, args, kwargs):
        return initialise(*args, **kwargs | {"device": "cuda:0"})

    wrap_function_wrapper(module, "ExtensibleTensor.__init__", as_on_cuda)
    module._MIN_GRANULARITY = mmap.PAGESIZE  # 2 MiB would commit most of a tiny cache at once
