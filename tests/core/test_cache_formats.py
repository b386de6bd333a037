"""The table of cache formats, against rows that torch code really packs."""

import pytest
import torch

from glm5_sm120_patch.core import cache_formats
from glm5_sm120_patch.core.errors import Refusal
from glm5_sm120_patch.kernels.common import formats


@pytest.mark.parametrize("width", [512, 576])
def test_a_row_takes_the_bytes_that_the_table_gives(width):
    plain = torch.ones(1, width, dtype=torch.bfloat16)
    for name, row in {"bfloat16": plain, "fp8_ds_mla": formats.pack_fp8_rows(plain)}.items():
        stored = cache_formats.named(name)
        assert formats.format_of(row.dtype) is stored
        assert (row.nbytes, row.itemsize) == (stored.row_bytes(width > 512), stored.element_bytes)


def test_an_unknown_format_does_not_pass_for_16_bits():
    with pytest.raises(Refusal, match="a nvfp4_ds_mla cache"):
        cache_formats.named("nvfp4_ds_mla")
