"""Products of a symbolic number of rows, usually few: right, and alike for any number."""

import numpy as np
import pytest
from support import check, close, normal, stored, supported_isas

from weftgrad import Device, dtypes
from weftgrad.formats.quantized import SCHEMES, Quantized
from weftgrad.ir.graph.primitives import Placeholder
from weftgrad.llm.compiled import Compiled, download, size
from weftgrad.llm.interleaved import Interleaved
from weftgrad.llm.weights import product

MACHINES = ["native", "EMU/neoverse", "EMU/haswell"] + ["sse2", "soft/zen4"] * (
    "sse2" in supported_isas()
)


def weight_of(kind, columns, depth):
    if scheme := next((x for x in SCHEMES.values() if x.name == kind.split()[0]), None):
        shape = columns * depth // scheme.elements, scheme.nbytes
        blocks = np.random.default_rng(0).integers(0, 48, shape, np.uint8)  # Scales stay small.
        weight = Quantized(stored(blocks), scheme, (columns, depth))
        return Interleaved.of(weight, Device[Device.DEFAULT].target) if "bytes" in kind else weight
    return stored(normal(columns, depth)).cast(kind).realize()


@pytest.mark.slow(keep=2, sample=9)
@pytest.mark.parametrize("machine", MACHINES, indirect=True)
@pytest.mark.parametrize(
    ("kind", "columns", "depth"),
    [
        ("float32", 37, 132),
        ("bfloat16", 6, 1064),
        ("Q4_K", 5, 1280),
        ("Q8_0 in bytes", 16, 64),
        ("IQ4_NL in bytes", 16, 64),
    ],
)
def test_a_row_gets_the_same_bits_in_any_batch(kind, columns, depth, machine, kernels):
    weight, rows = weight_of(kind, columns, depth), size("rows", 300, 8)
    inputs = [Placeholder(dtypes.float32, (rows, depth))]
    function = Compiled(lambda x: [product(x, weight).relu()], inputs, [rows], Device.DEFAULT)
    x = normal(30 if "EMU" in machine else 300, depth)

    def result(x):
        return download(function([x], [len(x)])[0], np.float32).reshape(len(x), columns)

    whole = result(x)
    if "bytes" in kind:
        assert any("blockwise" in name for name in kernels) or machine == "sse2"
    else:
        assert any("skinny" in name for name in kernels)
        close(whole, np.maximum(x.astype(float) @ weight.float().numpy().T, 0))
    for count in 1, 2, 3, 5, 7, 8, 13, 26:
        check(result(x[-count:]), whole[-count:])
