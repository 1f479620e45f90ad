"""Masked accesses wider than a register, whose masks are partly known to the compiler."""

import numpy as np
import pytest
from support import close, normal, supported_isas

from weftgrad import Context, Tensor


@pytest.mark.parametrize("isa", supported_isas())
@pytest.mark.parametrize(("length", "padding"), [(70, 5), (67, 12), (130, 29), (3, 40)])
def test_padded_rows_read_nothing_beyond_their_buffer(length, padding, isa):
    surroundings = np.full(length + 200, np.nan, np.float32)
    row = surroundings[100:-100]
    row[:] = normal(length)
    for widths in ((0, 2), (0, padding)), ((2, 0), (padding, 0)):
        want = np.pad(np.tile(row, (3, 1)), widths)
        with Context(CPU_ISA=isa):
            padded = Tensor.from_dlpack(row).expand(3, length).pad(widths)
            close(padded.logsumexp(1), np.log(np.exp(want).sum(1)))
            close(padded * 2, want * 2)
