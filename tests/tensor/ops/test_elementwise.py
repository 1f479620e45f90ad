"""Every elementwise method against torch: values, dtypes and gradients, ordinary and extreme."""

import operator

import numpy as np
import pytest
import torch
from edge_values import (
    DTYPE_OF,
    INF,
    NAN,
    NUMPY,
    assert_same,
    cast_by_torch,
    edges,
    from_torch,
    pairs,
    to_torch,
)
from support import against_torch, check, normal, stored
from torch.nn import functional

from weftgrad import Tensor, dtypes
from weftgrad.errors import DTypeError, ShapeError


def alike(names, module):
    return {name: (getattr(Tensor, name), getattr(module, name)) for name in names.split()}


def both(function):
    return function, function


# Each entry is (ours, torch's).
EXACT = alike("neg abs sign square trunc ceil floor round relu", torch)
EXACT |= alike("isnan isinf isfinite logical_not", torch) | alike("relu6 hardtanh", functional)
EXACT |= {
    "clamp": both(lambda x: x.clamp(-1, 2)),
    "clip below": both(lambda x: x.clip(0)),
    "clamp above": both(lambda x: x.clamp(None, 1)),
    "clamp crossed": both(lambda x: x.clamp(2, 1)),
    "hardtanh(0, 3)": (lambda x: x.hardtanh(0, 3), lambda x: functional.hardtanh(x, 0, 3)),
    "isposinf": (lambda x: x.isinf(detect_negative=False), torch.isposinf),
    "isneginf": (lambda x: x.isinf(detect_positive=False), torch.isneginf),
}
SMOOTH = alike("sqrt rsqrt reciprocal exp exp2 expm1 log log2 log10 log1p erf sigmoid", torch)
SMOOTH |= alike("sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh", torch)
SMOOTH |= alike("logsigmoid silu mish softsign hardswish leaky_relu elu celu", functional)
SMOOTH |= {
    "swish": (Tensor.swish, functional.silu),
    "gelu": (Tensor.gelu, lambda x: functional.gelu(x, approximate="tanh")),
    "exact gelu": (lambda x: x.gelu(approximate="none"), functional.gelu),
    "quick_gelu": (Tensor.quick_gelu, lambda x: x * torch.sigmoid(1.702 * x)),
    "softplus": (Tensor.softplus, lambda x: functional.softplus(x, threshold=40)),
    "softplus(3)": (lambda x: x.softplus(beta=3), lambda x: functional.softplus(x, 3, 40)),
    "leaky_relu(2)": (lambda x: x.leaky_relu(neg_slope=2), lambda x: functional.leaky_relu(x, 2)),
    "elu(0.1)": (lambda x: x.elu(alpha=0.1), lambda x: functional.elu(x, 0.1)),
    "celu(3)": (lambda x: x.celu(alpha=3), lambda x: functional.celu(x, 3)),
    "selu": (Tensor.selu, lambda x: 1.0507 * functional.elu(x, 1.67326)),
    "hardsigmoid": (Tensor.hardsigmoid, lambda x: functional.relu6(x + 3) / 6),
    "hardsigmoid(0.25, 0.75)": (
        lambda x: x.hardsigmoid(alpha=0.25, beta=0.75),
        lambda x: functional.hardtanh(0.25 * x + 0.75, 0, 1),
    ),
}
POWERS = {
    f"x ** {n}": both(lambda x, n=n: x**n)
    for n in (0, 1, 2, 3, 4, 5.0, 0.5, -0.5, -1, -2, -3, 0.3, 2.5, INF, -INF, NAN)
}
POWERS |= {f"{n} ** x": both(lambda x, n=n: n**x) for n in (0, 1, 2, -2, 0.5, INF)}
UNARY = EXACT | SMOOTH | POWERS

BINARY = alike("add sub mul div pow fmod maximum minimum copysign atan2 logaddexp", torch)
BINARY |= alike("eq ne __lt__ __le__ __gt__ __ge__ isclose", torch.Tensor)
BINARY |= {
    "mod": (Tensor.mod, torch.remainder),
    "floor": both(lambda a, b: a.div(b, rounding_mode="floor")),
    "trunc": both(lambda a, b: a.div(b, rounding_mode="trunc")),
    "lerp near": both(lambda a, b: a.lerp(b, 0.25)),
    "lerp far": both(lambda a, b: a.lerp(b, 1.0)),
    "clamp": both(lambda a, b: a.clamp(b)),
    "where": (lambda a, b: (a > 1).where(a, b), lambda a, b: torch.where(a > 1, a, b)),
    "masked_fill": both(lambda a, b: a.masked_fill(b > 0, -INF)),
    "loosely close": both(lambda a, b: a.isclose(b, rtol=0.4, atol=0.1, equal_nan=True)),
}
OPERATIONS = UNARY | {f"binary {name}": pair for name, pair in BINARY.items()}


def grid(name, values):
    return pairs(values, values) if name.startswith("binary") else (values,)


def slopes_by_torch(function, arrays):
    """The value, the gradient for each input, and each gradient's own for the same input."""
    leaves = [to_torch(array).requires_grad_() for array in arrays]

    def slope(y, x):
        if not y.requires_grad:
            return torch.zeros_like(x)
        found = torch.autograd.grad(y.sum(), x, create_graph=True, materialize_grads=True)
        return found[0] + torch.zeros_like(x)

    y = function(*leaves)
    first = [slope(y, x) for x in leaves]
    return [from_torch(t) for t in (y, *first, *map(slope, first, leaves))]


def slopes(function, arrays):
    leaves = [stored(array) for array in arrays]
    results = [function(*leaves)]
    if results[0].dtype.is_float:
        results += results[0].sum().gradient(*leaves)
        results += [g.sum().gradient(x)[0] for g, x in zip(results[1:], leaves, strict=True)]
    Tensor.realize(*results)
    return [result.numpy() for result in results]


def agrees(got, want, tolerance):
    """To a relative tolerance, and an absolute one for where terms of size 1 cancel."""
    return np.isclose(got, want, rtol=tolerance, atol=tolerance, equal_nan=True)


# torch has its own second derivative on a kink, and it is not always that of one side.
KINKS = {"elu": 0, "celu": 0, "elu(0.1)": 0, "celu(3)": 0, "selu": 0}


@pytest.mark.slow(keep=31)
@pytest.mark.parametrize("name", OPERATIONS)
def test_values_and_two_derivatives_at_every_extreme(name):
    """Each result is torch's in float32, or where that has lost it, torch's in float64."""
    ours, theirs = OPERATIONS[name]
    sizes = np.array([1e-20, 1e-4, 0.9, 6, 20, 50, 89, 1e4, 1e10, 1e15, 1e20], np.float32)
    arrays = grid(name, np.concatenate([edges(dtypes.float32), sizes, -sizes]))
    got = slopes(ours, arrays)
    narrow = slopes_by_torch(theirs, arrays)
    wide = slopes_by_torch(theirs, [array.astype(np.float64) for array in arrays])
    assert got[0].dtype == narrow[0].dtype
    for i, (mine, want, exact) in enumerate(zip(got, narrow, wide, strict=False)):
        with np.errstate(over="ignore"):
            right = agrees(mine, want, 1e-5) | agrees(mine, exact.astype(mine.dtype), 1e-5)
        if i > 0:  # Any gradient will do where there is none.
            right |= np.isnan(want) | np.isnan(arrays).any(0)
        if i > 0 and name in ("x ** 0.5", "x ** -0.5"):  # torch mixes sqrt's rules with pow's.
            right |= np.signbit(arrays[0]) & np.isin(arrays[0], [0, -INF])
        if i > len(arrays):
            right |= arrays[0] == KINKS.get(name)
        wrong = [(*(a[j] for a in arrays), mine[j], want[j]) for j in np.flatnonzero(~right)]
        assert not wrong, f"result {i}: (inputs, ours, torch's) {np.array(wrong)[:9]}"
    if name not in ("binary maximum", "binary minimum", "binary clamp"):  # Either zero may win.
        zero = (narrow[0] == 0) & (wide[0] == 0) & (got[0] == 0)
        zero &= np.signbit(narrow[0]) == np.signbit(wide[0])
        check(np.signbit(got[0][zero]), np.signbit(narrow[0][zero]))


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("name", ["float64", "float16", "bfloat16", "fp8e4m3", "int16"])
def test_every_operation_in_other_dtypes(name):
    """Other floats round the wide result once. Integers become float32 if the result needs it."""
    dtype = getattr(dtypes, name)
    values = cast_by_torch(np.array([-7, -3, -1, -0.75, 0.25, 0.5, 1, 2, 3, 5, 12]), dtype)
    values = values[values != 0]
    a, b = pairs(values, values)
    tables = (EXACT, SMOOTH, BINARY) if dtype.is_float else (SMOOTH,)
    cases = [
        (key, *table[key], [a, b][: 1 + (table is BINARY)]) for table in tables for key in table
    ]
    tensors = [stored(a), stored(b)]
    results = [ours(*tensors[: len(arrays)]) for _, ours, _, arrays in cases]
    Tensor.realize(*results)
    final = dtype if dtype.is_float else dtypes.float32
    for got, (key, _, theirs, arrays) in zip(results, cases, strict=True):
        want = from_torch(theirs(*(to_torch(array).double() for array in arrays)))
        if want.dtype == bool or key in EXACT:
            assert_same(got, want if want.dtype == bool else cast_by_torch(want, final), key)
            continue
        assert got.dtype is final, key
        step, want = 2.0**-final.mantissa, cast_by_torch(want, final).astype(np.float64)
        tolerance = 8 * step if final.bitsize >= 32 else step
        np.testing.assert_allclose(got.numpy(), want, tolerance, tolerance / 8, err_msg=key)


@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3), (1,), (3, 37)], ids=str)
def test_every_operation_keeps_odd_shapes(shape):
    """One plan for each shape. The values must be those that a long, flat tensor gets."""
    flat = [normal(128), normal(128, seed=1)]
    count = int(np.prod(shape))

    def everything(a, b):
        results = [ours(a) for ours, _ in (EXACT | SMOOTH).values()]
        results += [ours(a, b) for ours, _ in BINARY.values()]
        Tensor.realize(*results)
        return [result.numpy() for result in results]

    got = everything(*(stored(array[:count].reshape(shape)) for array in flat))
    for mine, want in zip(got, everything(*map(stored, flat)), strict=True):
        assert_same(mine, want[:count].reshape(shape))


@pytest.mark.parametrize(
    "shapes", [((), ()), ((), (5,)), ((4, 1, 19), (3, 1)), ((2, 0), (1,)), ((1,), ())], ids=str
)
def test_gradients_are_summed_over_broadcast_axes(shapes):
    names = ["add", "sub", "mul", "div", "pow", "mod", "maximum", "copysign", "atan2", "logaddexp"]
    names += ["floor", "lerp near", "clamp", "where"]
    a, b = (np.array(np.abs(normal(*s, seed=i)) + np.float32(0.5)) for i, s in enumerate(shapes))

    def total(side):
        return lambda x, y: sum(BINARY[name][side](x, y) * i for i, name in enumerate(names, 1))

    against_torch(total(0), total(1), a, b)


def test_three_tensor_operands():
    a, b, c = normal(3, 5), normal(5, seed=1), normal(3, 1, seed=2)
    against_torch(lambda x, y, z: x.lerp(y, z), None, a, b, c)
    against_torch(lambda x, y, z: x.clamp(y, z), None, a, b, c)
    against_torch(Tensor.where, torch.where, a > 0, b, c)
    against_torch(lambda m, y: m.where(y, 2), lambda m, y: torch.where(m != 0, y, 2), a, b[:1])


def test_steps_leave_a_gradient_of_zero_rather_than_none():
    for step in (Tensor.sign, Tensor.round, lambda x: x // 0, stored(normal(3)).copysign):
        x = stored(normal(3))
        step(x).sum().backward()
        check(x.grad, np.zeros(3))


def test_gradients_that_torch_loses():
    x = stored(np.array([-INF, INF], np.float32))
    check(x.logaddexp(x.detach()).sum().gradient(x)[0], [0.5, 0.5])
    tiny = stored(np.array([1e-30], np.float32))
    check(tiny.atan2(1e-30).sum().gradient(tiny)[0], [5e29], rtol=1e-6)


ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow"]
LOGIC = ["and", "or", "xor", "lshift", "rshift"]


@pytest.mark.parametrize("name", ARITHMETIC + LOGIC)
def test_operators_reflected_and_in_place(name):
    a, b = np.array([[1, 2, 5], [7, 3, 4]]), np.array([3, 1, 2])
    a, b = (array.astype(np.int32 if name in LOGIC else np.float32) for array in (a, b))
    plain, in_place = getattr(operator, f"__{name}__"), getattr(operator, f"__i{name}__")
    x, y, target = stored(a), stored(b), stored(a)
    row = target[1]
    assert in_place(target, y) is target
    got = [plain(x, y), plain(x, 3), plain(3, x), plain(b, x), target, row]
    want = [plain(a, b), plain(a, 3), plain(3, a), plain(b, a), plain(a, b), plain(a, b)[1]]
    Tensor.realize(*got)
    for mine, right in zip(got, want, strict=True):
        assert mine.dtype is DTYPE_OF[right.dtype]
        check(mine, right, rtol=1e-6)


def test_unary_operators_and_the_reverse_argument():
    x = stored(np.array([3, -2], np.int32))
    assert [t.tolist() for t in (-x, +x, abs(x), ~x)] == [[-3, 2], [3, -2], [3, 2], [-4, 1]]
    check(x.sub(1, reverse=True), [-2, 3])
    check(x.div(7, reverse=True, rounding_mode="floor"), [2, -4])
    check(x.idiv(7, reverse=True), [2, -3])


def test_in_place_operators_keep_the_dtype_and_shape():
    x = stored(np.ones(2, NUMPY[dtypes.half]))
    x += stored(np.full(2, 0.1))
    assert_same(x, np.full(2, 1.1, np.float16))
    with pytest.raises(ShapeError, match=r"\(3, 2\).*\(2,\)"):
        x *= Tensor.ones(3, 2)
    n = stored(np.ones(2, np.int32))
    with pytest.raises(DTypeError, match=r"int32 in place with dtypes\.float32"):
        n /= 2


BAD_CALLS = [
    (lambda x: x + Tensor.ones(2), IndexError, r"\(3,\) and \(2,\)"),
    (lambda x: Tensor.ones(2).where(x, 0), ValueError, r"\(2,\) and \(3,\)"),
    (lambda x: x + "1", TypeError, "str '1'"),
    (lambda x: x < None, TypeError, "NoneType"),
    (lambda x: x * "1", TypeError, "str"),
    (lambda x: x & x, RuntimeError, "float32"),
    (lambda x: x.int() << 1.0, RuntimeError, "float32"),
    (lambda x: ~x, RuntimeError, "float32"),
    (lambda x: x.div(2, rounding_mode="up"), RuntimeError, "'up'"),
    (lambda x: x.clamp(), RuntimeError, "min_ and max_"),
    (lambda x: x.gelu("fast"), RuntimeError, "'fast'"),
    (lambda x: x.celu(0), RuntimeError, "alpha"),
    (lambda x: x.hardtanh(2, 1), ValueError, "2 and 1"),
]


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS)
def test_bad_calls_fail_at_once(call, error, message):
    with pytest.raises(error, match=message):
        call(Tensor.ones(3))


def test_tensors_hash_by_identity_and_differ_from_none():
    x, y = Tensor.ones(3), Tensor.ones(3)
    assert len({x, y, x}) == 2
    assert operator.eq(x, None) is False
