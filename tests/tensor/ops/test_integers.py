"""Every integer edge for every integer dtype, against Python's unbounded integers."""

import operator

import numpy as np
import pytest
from edge_values import INF, NAN, NUMPY, assert_all_same, edges, pairs
from support import check, stored, supported_isas

from weftgrad import Context, Tensor, dtypes
from weftgrad.errors import DTypeError

each_dtype = pytest.mark.parametrize("dtype", dtypes.ints, ids=str)
COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]


def truncated(a, b):
    return b and abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def power(a, b):
    return pow(a, b, 2**64) if b >= 0 else a ** (b % 2) * (abs(a) == 1)


BINARY = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "__floordiv__": lambda a, b: b and a // b,
    "mod": lambda a, b: b and a % b,
    "idiv": truncated,
    "fmod": lambda a, b: b and a - truncated(a, b) * b,
    "pow": power,
    "lshift": lambda a, b: a << b if 0 <= b < 64 else 0,
    "rshift": lambda a, b: a >> (b if 0 <= b < 64 else 64),
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "maximum": max,
    "minimum": min,
}
UNARY = {
    "neg": operator.neg,
    "abs": abs,
    "bitwise_not": operator.invert,
    "square": lambda a: a * a,
    "sign": lambda a: (a > 0) - (a < 0),
    "relu": lambda a: max(a, 0),
    "relu6": lambda a: min(max(a, 0), 6),
    "hardtanh": lambda a: min(max(a, -1), 1),
} | dict.fromkeys(["floor", "ceil", "trunc", "round"], operator.pos)


def wrapped(numbers, dtype):
    return np.array([x % 2**64 for x in numbers], np.uint64).astype(NUMPY[dtype])


@pytest.mark.slow(keep=8)
@pytest.mark.parametrize("isa", supported_isas())
@each_dtype
def test_every_pair_of_edges(dtype, isa):
    a, b = pairs(edges(dtype), edges(dtype))
    x, y, cases = stored(a), stored(b), {}
    for name, exact in BINARY.items():
        cases[name] = getattr(x, name)(y), wrapped(map(exact, a.tolist(), b.tolist()), dtype)
    for name, exact in UNARY.items():
        cases[name] = getattr(x, name)(), wrapped(map(exact, a.tolist()), dtype)
    with Context(CPU_ISA=isa):
        assert_all_same(cases)


@each_dtype
def test_constant_divisors_and_counts(dtype):
    """These are compiled without the guards that a tensor operand needs."""
    a = edges(dtype)
    x, cases = stored(a), {}
    for number in {0, 7, dtype.bitsize, dtype.max, dtype.min, max(dtype.min, -1)}:
        for name in ("__floordiv__", "mod", "lshift", "rshift"):
            want = wrapped([BINARY[name](i, number) for i in a.tolist()], dtype)
            cases[name, number] = getattr(x, name)(number), want
    assert_all_same(cases)


@pytest.mark.parametrize("dtype", [dtypes.int8, dtypes.uint8, dtypes.int32], ids=str)
def test_a_number_that_does_not_fit_gives_the_exact_result_wrapped(dtype):
    a = edges(dtype)
    x, cases = stored(a), {}
    for number in (dtype.max * 2 + 2, dtype.min - 3):
        for name in ("add", "mul", "bitwise_and", "__floordiv__", "mod", "lshift", "rshift"):
            exact, method = BINARY[name], getattr(x, name)
            want = [exact(i, number) for i in a.tolist()]
            cases[name, number] = method(number), wrapped(want, dtype)
            want = [exact(number, i) for i in a.tolist()]
            cases[number, name] = method(number, reverse=True), wrapped(want, dtype)
    assert_all_same(cases)


def test_a_number_that_does_not_fit_is_never_picked():
    x = stored(np.array([0, 200], np.uint8))
    for same in (x.clamp(-1, 256), x.maximum(-(2**70)), x.minimum(300)):
        assert (same.dtype, same.tolist()) == (dtypes.uint8, [0, 200])
    check(x.masked_fill(x > 0, -1), [0, 255])
    for call in (x.maximum, x.clamp, lambda n: x.masked_fill(x > 0, n)):
        with pytest.raises(OverflowError, match=r"256 does not fit dtypes\.uint8"):
            call(256)
    for call in (x.minimum, x.cast("uint64").mod):
        with pytest.raises(OverflowError, match="-1 does not fit"):
            call(-1)


@pytest.mark.parametrize("left", ["bool", "uint8", "uint32", "uint64"])
@pytest.mark.parametrize("right", ["int8", "int64"])
def test_mixed_signs_compare_exactly(left, right):
    a, b = pairs(edges(getattr(dtypes, left)), edges(getattr(dtypes, right)))
    x, y, cases = stored(a), stored(b), {}
    for compare in COMPARISONS:
        cases[compare] = compare(x, y), np.array(list(map(compare, a.tolist(), b.tolist())))
        cases[compare, 1] = compare(y, x), np.array(list(map(compare, b.tolist(), a.tolist())))
    assert_all_same(cases)


def test_mixed_signs_widen_in_arithmetic():
    a, b = pairs(edges(dtypes.uint32), edges(dtypes.int8))
    check(stored(a) * stored(b), a.astype(np.int64) * b)
    check(stored(a).maximum(stored(b)), np.maximum(a, b))
    check(stored(a) > Tensor(-1), np.ones(len(a), bool))


@pytest.mark.parametrize("name", ["bool", "int8", "int32", "int64", "uint64"])
def test_comparisons_with_any_python_number_are_exact(name):
    a = edges(getattr(dtypes, name))
    x = stored(a)
    whole = [True, -1, 128, 256, 2**31, 2**53, 2**63 - 1, 2**63, 2**64 - 1, 2**64, -(10**400)]
    floats = [0.5, -2.5, -0.0, 2.0**24, 2.0**53, 2.0**63, -(2.0**63), 1e30, INF, -INF, NAN]
    for number in whole + floats:
        want = [np.array([compare(i, number) for i in a.tolist()]) for compare in COMPARISONS]
        got = [compare(x, number) for compare in COMPARISONS]
        assert_all_same({(number, i): case for i, case in enumerate(zip(got, want, strict=True))})


def test_powers_by_a_python_number():
    a = edges(dtypes.int16)
    want = {n: wrapped([i**n for i in a.tolist()], dtypes.int16) for n in (0, 1, 2, 3, 5)}
    assert_all_same({n: (stored(a) ** n, right) for n, right in want.items()})
    check(2 ** stored(np.array([0, 10, 31, 32, -1], np.int32)), [1, 1024, -(2**31), 0, 0])
    check(stored(np.array([4], np.int8)) ** -1.0, [0.25])
    with pytest.raises(DTypeError, match="int16 to the negative power -1"):
        stored(a) ** -1


def test_bool():
    a, b = pairs(edges(dtypes.bool), edges(dtypes.bool))
    x, y = stored(a), stored(b)
    results = [x + y, x | y, x.maximum(y), x * y, x & y, x.minimum(y), x ^ y, ~x, -x, x < y]
    wanted = [a | b, a | b, a | b, a & b, a & b, a & b, a ^ b, ~a, ~a, a < b]
    results += [x.abs(), x.sign(), x.relu(), x.floor(), x.ceil(), x.square()]
    wanted += [a] * 6
    assert_all_same(dict(enumerate(zip(results, wanted, strict=True))))
    check(1 - x, 1 - a)
    for refused in (Tensor.sub, Tensor.mod, Tensor.pow, Tensor.lshift, Tensor.idiv):
        with pytest.raises(DTypeError, match="bool"):
            refused(x, y)


@each_dtype
@pytest.mark.parametrize("atol", [0, 1])
def test_isclose_takes_the_exact_gap(dtype, atol):
    numbers = [dtype.min, dtype.min + 1, dtype.max - 2, dtype.max - 1, dtype.max]
    x = Tensor(numbers, dtype=dtype)
    want = [[abs(a - b) <= atol for b in numbers] for a in numbers]
    check(x[:, None].isclose(x, 0, atol), want)
    check(x.isclose(dtype.max, 0, atol), want[-1])
    check(Tensor([100, 89], dtype=dtype).isclose(99, rtol=0.1), [True, False])


def test_isclose_of_uint64_and_a_signed_integer():
    unsigned = Tensor([2**62 + 1, 2**62 + 9, 2**64 - 1, 0], dtype=dtypes.uint64)
    signed = Tensor([2**62, 2**62, -1, -2], dtype=dtypes.int64)
    check(unsigned.isclose(signed, 0, 2), [True, False, False, True])
    check(signed.isclose(unsigned, 0, 2), [True, False, False, True])
