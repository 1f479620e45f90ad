"""Floats of 8 and 16 bits: every value, and every rounding boundary, on each instruction set."""

import numpy as np
import pytest
from edge_values import (
    INF,
    NUMPY,
    assert_all_same,
    assert_same,
    cast_by_torch,
    edges,
    pairs,
)
from support import check, stored, supported_isas

from weftgrad import Context, Tensor, dtypes

NARROW = [dtype for dtype in dtypes.floats if dtype.bitsize < 32]
each_dtype = pytest.mark.parametrize("dtype", NARROW, ids=str)
each_isa = pytest.mark.parametrize("isa", supported_isas())


@pytest.fixture(autouse=True)
def quiet_numpy():
    with np.errstate(all="ignore"):
        yield


def every_value(dtype):
    return np.arange(2**dtype.bitsize).astype(f"u{dtype.itemsize}").view(NUMPY[dtype])


def boundaries(dtype):
    """Each value, each point halfway to the next, and the float32 on either side of those."""
    sizes = np.unique(np.abs(every_value(dtype).astype(np.float64)))
    sizes = sizes[np.isfinite(sizes)]
    sizes = np.append(sizes, 2 * sizes[-1] - sizes[-2])  # Where the next value would be.
    points = np.concatenate([sizes, (sizes[1:] + sizes[:-1]) / 2]).astype(np.float32)
    points = np.concatenate([points, np.nextafter(points, 0), np.nextafter(points, INF)])
    return np.concatenate([points, -points, edges(dtypes.float32)])


@each_isa
@each_dtype
def test_every_value_widens_exactly(dtype, isa):
    values = every_value(dtype)
    with Context(CPU_ISA=isa):
        got = stored(values).float().realize()
    assert_same(got, values.astype(np.float32))
    assert_same(got, cast_by_torch(values, dtypes.float32))


@pytest.mark.parametrize("dtype", dtypes.fp8s, ids=str)
def test_widening_is_exact_where_another_library_has_turned_subnormals_off(dtype):
    torch = pytest.importorskip("torch")
    values = every_value(dtype)
    torch.set_flush_denormal(True)
    try:
        got = stored(values).float().realize()
    finally:
        torch.set_flush_denormal(False)
    assert_same(got, values.astype(np.float32))


@each_isa
@each_dtype
def test_rounding(dtype, isa):
    x, unsigned = boundaries(dtype), f"uint{dtype.bitsize}"
    with Context(CPU_ISA=isa):
        got = stored(x).cast(dtype).bitcast(unsigned).numpy().view(NUMPY[dtype])
    want = cast_by_torch(x, dtype)
    assert_same(got, want)
    if dtype in dtypes.fp8s:
        check(got.view(unsigned), want.view(unsigned))  # Even the pattern of NaN.
    # ml_dtypes makes NaN of an e4m3 overflow, where torch saturates.
    agreed = ~(np.abs(x) > 464) if dtype is dtypes.fp8e4m3 else slice(None)
    assert_same(got[agreed], x[agreed].astype(NUMPY[dtype]))


def test_fp8_overflow():
    x = stored(np.array([1e6, -INF], np.float32))
    check(x.cast(dtypes.fp8e4m3), [448, -448])
    check(x.cast(dtypes.fp8e5m2), [INF, -INF])
    check(x.cast(dtypes.fp8e4m3fnuz), [np.nan, np.nan])
    check(x.cast(dtypes.fp8e5m2fnuz), [np.nan, np.nan])


@each_dtype
def test_each_operation_of_a_fused_chain_rounds(dtype):
    values = every_value(dtype)[:: 1 if dtype.bitsize == 8 else 251]
    a, b = pairs(values, values)
    x, y, wide_a, wide_b = stored(a), stored(b), a.astype(np.float32), b.astype(np.float32)

    def rounded(wide):
        return cast_by_torch(wide, dtype)

    product = rounded(wide_a * wide_b)
    cases = {
        "sum": (x + y, rounded(wide_a + wide_b)),
        "quotient": (x / y, rounded(wide_a / wide_b)),
        "chain": (x * y - x, rounded(product.astype(np.float32) - wide_a)),
        "number": (x * 0.3, rounded(wide_a * np.float32(0.3))),
        "negative": (-x, rounded(-wide_a)),
        "less": (x < y, wide_a < wide_b),
        "choice": ((x < y).where(x, 0.3), rounded(np.where(wide_a < wide_b, wide_a, 0.3))),
        "isinf": (x.isinf(), np.isinf(wide_a)),
        "isfinite": (x.isfinite(), np.isfinite(wide_a)),
        "beyond": (x < 1e39, wide_a < INF),
    }
    assert_all_same(cases)


@each_dtype
def test_reductions_accumulate_in_float32(dtype):
    small = np.full((3, 3000), 2.0**-6, np.float32)  # A narrow total would stop growing.
    x, signs = stored(small.astype(NUMPY[dtype])), stored(np.array([-2, -1.5], NUMPY[dtype]))
    total = cast_by_torch(small.sum(1), dtype)
    cases = {
        "sum": (x.sum(1), total),
        "mean": (x.mean(1), small[:, 0].astype(NUMPY[dtype])),
        "product": (x @ Tensor.ones(3000, dtype=dtype), total),
        "max": (signs.max(), np.array(-1.5, NUMPY[dtype])),
        "prod": (signs.prod(), np.array(3, NUMPY[dtype])),
    }
    assert_all_same(cases)


@each_dtype
def test_gradients_pass_through_the_cast(dtype):
    x = stored(np.array([0.3, -2.0], np.float32))
    narrow = x.cast(dtype)
    by_x, by_narrow = (narrow * 3).float().sum().gradient(x, narrow)
    assert_same(by_x, np.array([3, 3], np.float32))
    assert_same(by_narrow, np.array([3, 3], NUMPY[dtype]))
