"""The facts of each dtype, and the conversion of Python numbers, against ml_dtypes and torch."""

import copy
import pickle

import ml_dtypes
import numpy as np
import pytest
from edge_values import INF, NAN, NUMPY, assert_same, cast_by_torch, edges

from weftgrad import dtypes
from weftgrad.errors import DTypeError


@pytest.mark.parametrize("dtype", dtypes.floats, ids=str)
def test_float_facts(dtype):
    info = ml_dtypes.finfo(NUMPY[dtype])
    assert (dtype.bitsize, dtype.exponent, dtype.mantissa) == (info.bits, info.nexp, info.nmant)
    assert (dtype.largest, 2.0 ** (1 - dtype.bias)) == (float(info.max), float(info.tiny))
    values = edges(dtype).astype(np.float64)
    assert (dtype.min, dtype.max) == (np.nanmin(values), np.nanmax(values))


@pytest.mark.parametrize("dtype", dtypes.ints, ids=str)
def test_integer_facts(dtype):
    info = np.iinfo(NUMPY[dtype])
    assert (dtype.min, dtype.max, dtype.bitsize) == (info.min, info.max, info.bits)
    assert np.dtype(dtype.fmt) == NUMPY[dtype]


@pytest.mark.parametrize("dtype", dtypes.floats, ids=str)
def test_floats_round_as_torch_casts(dtype):
    rng = np.random.default_rng(0)
    # Few significant bits make ties, and a nudge beside a tie shows any difference in rounding.
    ties = np.ldexp(rng.integers(-4096, 4096, 4000) >> rng.integers(0, 9, 4000), -12)
    ties = np.ldexp(ties, rng.integers(-30, 26, 4000))
    wide = np.ldexp(rng.uniform(-1, 1, 2000), rng.integers(-160, 140, 2000))
    values = np.concatenate([edges(dtypes.float64), ties, ties * (1 + 2**-40), wide])
    got = np.array([dtype.convert(x) for x in values.tolist()])
    assert_same(got, cast_by_torch(values, dtype).astype(np.float64))


@pytest.mark.parametrize("dtype", dtypes.floats, ids=str)
def test_bit_patterns(dtype):
    unsigned = f"u{dtype.itemsize}"
    random = np.frombuffer(np.random.default_rng(0).bytes(4000 * dtype.itemsize), NUMPY[dtype])
    values = np.concatenate([edges(dtype), random])
    with np.errstate(invalid="ignore"):
        numbers = values.astype(np.float64).tolist()
    assert_same(np.array([dtype.bits_of(x) for x in numbers], unsigned).view(values.dtype), values)


def test_integers_wrap_and_floats_truncate():
    assert [dtypes.int8.convert(x) for x in (127, 128, 300, -129, -2.9)] == [127, -128, 44, 127, -2]
    assert [dtypes.uint64.convert(x) for x in (-1, 2**64 + 5, 1e19)] == [2**64 - 1, 5, 10**19]
    assert [dtypes.bool.convert(x) for x in (0, -0.0, 0.1, 256, NAN)] == [0, 0, 1, 1, 1]
    for value in (INF, NAN):
        with pytest.raises(DTypeError, match=f"int32 cannot hold {value}"):
            dtypes.int32.convert(value)


def test_a_copy_is_the_same_object():
    for dtype in (*dtypes.all, dtypes.weakint, dtypes.weakfloat, dtypes.void):
        assert pickle.loads(pickle.dumps(dtype)) is dtype
        assert copy.deepcopy(dtype) is dtype
