"""The memory checks catch broken kernels, and find nothing in the variants that a server runs."""

import pytest
import torch
import triton
import triton.language as tl
from harness.kernel_checks import interpreter_only
from harness.memcheck import StrayAccess, checked_addresses, guard_regions, memcheck

from glm5_sm120_patch.verify import cases

ROWS, WIDTH, STRIDE = 2, 4, 8
# In elements from the tensor's start. The third is inside its storage, but between its rows.
strays = pytest.mark.parametrize("stray", [-1, STRIDE + WIDTH, WIDTH], ids=str)


@triton.jit
def _copy_one(source, read_at, destination, write_at):
    tl.store(destination + write_at, tl.load(source + read_at))


def copy_one(device, read_at=0, write_at=0, dtype=torch.float32):
    """The storage goes on at both ends, so that the stray access itself is harmless."""
    storage = torch.zeros(2, ROWS + 2, STRIDE, dtype=dtype, device=device)
    source, destination = (part.clone()[1:-1, :WIDTH] for part in storage)
    _copy_one[(1,)](source.fill_(-1), read_at, destination, write_at)
    return destination


def test_a_sound_kernel_passes_and_its_result_comes_back(device):
    with memcheck():
        assert copy_one(device, STRIDE + WIDTH - 1, STRIDE).tolist() == [[0] * 4, [-1, 0, 0, 0]]


@strays
@pytest.mark.parametrize("dtype", [torch.float32, torch.int32], ids=str)
def test_guards_catch_a_stray_write(device, stray, dtype):
    with guard_regions(), pytest.raises(StrayAccess, match="write outside destination"):
        copy_one(device, write_at=stray, dtype=dtype)


@strays
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_guards_turn_a_stray_read_into_nan(device, stray, dtype):
    with guard_regions():
        assert copy_one(device, read_at=stray, dtype=dtype)[0, 0].isnan()


def test_an_unwritten_output_is_nan(device):
    with memcheck():
        assert torch.empty(3, device=device).isnan().all()
        assert torch.ones(1, device=device).bfloat16().new_empty(3).isnan().all()


@interpreter_only
@strays
def test_address_checks_catch_either_access_whatever_becomes_of_it(device, stray):
    with checked_addresses():
        with pytest.raises(StrayAccess, match="load outside source"):
            copy_one(device, read_at=stray)
        with pytest.raises(StrayAccess, match="store outside destination"):
            copy_one(device, write_at=stray)


def _variant(name):
    """The attention and indexer tests already run under these checks."""
    is_quick = name.endswith(("split-half indexer", "split-half indexer, fp8 cache"))
    return pytest.param(name, marks=[] if is_quick else [pytest.mark.slow])


@pytest.mark.parametrize("name", [_variant(name) for name in cases.COMMON])
def test_every_served_variant_is_clean(device, name):
    with memcheck():
        error = cases.ALL[name].error_on(device)
    assert error.is_acceptable, error
