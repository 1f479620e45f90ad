"""Masked accesses whose masks are partly or wholly known to the compiler."""

import numpy as np
import pytest
from support import close, normal, stored, supported_isas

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


@pytest.mark.parametrize(("rows", "columns"), [(257, 257), (64, 1025), (16, 50257)])
def test_a_bfloat16_product_keeps_its_first_column(rows, columns):
    a, b = (stored(np.ones((n, 64), "f")).bfloat16().realize() for n in (rows, columns))
    assert ((a @ b.T).realize().numpy() == 64).all()


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16", "bfloat16"])
def test_a_narrowing_write_to_a_slice_leaves_its_neighbours(dtype):
    y = stored(np.full(70, 7, "f")).cast(dtype).realize()
    y[:65] = stored(np.ones(65, "f")).cast(dtype)
    assert y.realize().tolist() == [1] * 65 + [7] * 5


def test_bfloat16_attention_with_65_features():
    x = stored(np.ones((1, 1, 96, 65), "f")).bfloat16().realize()
    assert (x.scaled_dot_product_attention(x, x).realize().numpy() == 1).all()
