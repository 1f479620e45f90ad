"""The generated transcendental functions, in units in the last place, on each instruction set."""

import math

import mpmath
import numpy as np
import pytest
import scipy.special
import torch
from support import check, stored, supported_isas
from ulp_support import MOST_ULPS, arguments, specials, ulps

from weftgrad import Context, Tensor
from weftgrad.codegen.math import EXPAND_MATH
from weftgrad.codegen.special import EXPAND_SPECIAL
from weftgrad.ir.dtype import float32
from weftgrad.ir.expr import TRANSCENDENTAL, Binary, Op, Unary, const
from weftgrad.ir.node import walk
from weftgrad.ir.rewrite import rewrite

WIDER = {np.float32: np.float64, np.float64: np.longdouble}

REFERENCES = {
    "exp": np.exp,
    "exp2": np.exp2,
    "expm1": np.expm1,
    "log": np.log,
    "log2": np.log2,
    "log10": np.log10,
    "log1p": np.log1p,
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "tanh": np.tanh,
    "asinh": np.arcsinh,
    "acosh": np.arccosh,
    "atanh": np.arctanh,
    "erf": np.vectorize(math.erf),
    "softplus": lambda x: np.logaddexp(x, 0),
    "logsigmoid": lambda x: 0 - np.logaddexp(-x, 0),
}
SPECIAL = {"lgamma": mpmath.loggamma, "digamma": mpmath.digamma, "erfinv": mpmath.erfinv}


@pytest.fixture(params=supported_isas(), autouse=True)
def isa(request):
    with Context(CPU_ISA=request.param), np.errstate(all="ignore"):
        yield


def test_every_function_has_a_reference():
    assert TRANSCENDENTAL - REFERENCES.keys() == {
        Op.SIGMOID,
        Op.NORMAL_CDF,
        *SPECIAL,
    }  # Tested below.


def assert_accurate(got, exact, *inputs):
    error = ulps(got.numpy(), exact)
    worst = error.argmax()
    assert error[worst] <= MOST_ULPS, f"{error[worst]} ulp at {[x[worst] for x in inputs]}"


@pytest.mark.slow(keep=44)
@pytest.mark.parametrize("dtype", WIDER)
@pytest.mark.parametrize("name", REFERENCES)
def test_function_of_one_argument(name, dtype):
    x = arguments(dtype)
    assert_accurate(getattr(stored(x), name)(), REFERENCES[name](x.astype(WIDER[dtype])), x)


@pytest.mark.parametrize("dtype", WIDER)
def test_sigmoid_down_to_the_smallest_normal_result(dtype):
    x = arguments(dtype)
    x = x[~(x < math.log(np.finfo(dtype).tiny))]
    assert_accurate(stored(x).sigmoid(), 1 / (1 + np.exp(-x.astype(WIDER[dtype]))), x)


@pytest.mark.parametrize("dtype", WIDER)
def test_exact_gelu_is_as_accurate_as_its_formula_with_erf(dtype):
    """That formula cancels in the left tail, so its error is relative to x and not the result."""
    x = np.concatenate([arguments(dtype), np.linspace(-7, 7, 20_000, dtype=dtype)])
    got, wide = stored(x).gelu(approximate="none").numpy(), x.astype(np.float64)
    exact = wide * scipy.special.ndtr(wide)
    is_near = abs(got - exact) <= 2.5 * np.finfo(dtype).eps * abs(x) + np.finfo(dtype).tiny
    assert (is_near | (got == exact) | (np.isnan(got) & np.isnan(exact))).all()


@pytest.mark.slow(keep=3)
@pytest.mark.parametrize("dtype", WIDER)
@pytest.mark.parametrize("name", SPECIAL)
def test_special_function(name, dtype):
    """Where its terms cancel, a result's error is relative to 1. Poles and NaN are as in torch."""
    info, near = np.finfo(dtype), np.logspace(-0.1, -7, 150)
    if name == "erfinv":
        x = np.r_[np.linspace(-0.99, 0.99, 300), near, 1 - np.geomspace(0.1, info.epsneg, 300)]
    else:
        x = np.r_[np.linspace(-12.01, 14, 700), np.logspace(-30, 30, 200), 1 + near, 2 - near]
    x = x.astype(dtype)
    x = x[(x > 0) | (x % 1 != 0)]
    with mpmath.workdps(40):
        exact = np.array([float(mpmath.re(SPECIAL[name](float(v)))) for v in x])
    cancels = (name == "digamma") | ((name == "lgamma") & (x < 0))
    error = abs(getattr(stored(x), name)().numpy() - exact)
    assert (error <= 8 * info.eps * np.maximum(abs(exact), cancels)).all()
    edges = np.array([0, -0.0, 1, -1, 2, -3, -1e30, np.inf, -np.inf, np.nan], dtype)
    want = getattr(torch.tensor(edges), name)().numpy()
    check(getattr(stored(edges), name)(), want, rtol=1e-6)


@pytest.mark.slow(keep=4)
@pytest.mark.parametrize("dtype", WIDER)
@pytest.mark.parametrize(
    ("name", "reference"), [("atan2", np.arctan2), ("pow", np.power), ("hypot", np.hypot)]
)
def test_function_of_two_arguments(name, reference, dtype):
    x, wide = arguments(dtype), WIDER[dtype]
    grid = [axis.ravel() for axis in np.meshgrid(specials(dtype), specials(dtype))]
    shuffled = np.random.default_rng(1).permutation(x)
    a = np.concatenate([grid[0], x, x, x])
    b = np.concatenate([grid[1], shuffled, np.roll(x, 1), np.round(shuffled)])
    a, b = a + np.array(-0.0, dtype), b + np.array(-0.0, dtype)  # Quiets signalling NaNs.
    got = getattr(stored(a), name)(stored(b))
    assert_accurate(got, reference(a.astype(wide), b.astype(wide)), a, b)


@pytest.mark.parametrize("dtype", WIDER)
def test_whole_powers_are_exact(dtype):
    info = np.finfo(dtype)
    twos = np.arange(info.minexp - info.nmant, info.maxexp)
    check(stored(twos.astype(dtype)).exp2(), np.ldexp(dtype(1), twos))
    check(stored(np.ldexp(dtype(1), twos)).log2(), twos)
    tens = np.arange(int(np.log10(info.tiny)), int(np.log10(info.max)) + 1)
    check(stored(np.array([float(f"1e{n}") for n in tens], dtype)).log10(), tens)


# The vectors that Random123 publishes for Threefry-2x32-20: counter, key, result, low word first.
THREEFRY = [
    ((0, 0), (0, 0), (0x6B200159, 0x99BA4EFE)),
    ((0xFFFFFFFF, 0xFFFFFFFF), (0xFFFFFFFF, 0xFFFFFFFF), (0x1CB996FC, 0xBB002BE7)),
    ((0x243F6A88, 0x85A308D3), (0x13198A2E, 0x03707344), (0xC4923A9C, 0x483DF7A0)),
]


def test_threefry_known_answers():
    words = np.array(THREEFRY * 7, np.uint64)
    counter, key, want = (words[..., 0] | words[..., 1] << 32).T
    bits = stored(counter)._value.binary(Op.THREEFRY, stored(key)._value)
    check(Tensor._of(bits, None), want)


def test_float32_functions_expand_to_plain_arithmetic():
    """Only the sine and cosine of huge angles are left for a library, which takes float64."""
    x, binary = const(0.5, float32), {Op.ATAN2, Op.HYPOT, Op.LOGADDEXP, Op.POW}
    calls = [x.apply(op) for op in TRANSCENDENTAL] + [x.apply(op, x) for op in binary]
    nodes = walk(*rewrite(tuple(calls), EXPAND_MATH + EXPAND_SPECIAL))
    left = {(n.op, n.dtype.name) for n in nodes if isinstance(n, Unary | Binary)}
    left = {pair for pair in left if pair[0] in TRANSCENDENTAL | binary}
    assert left == {(Op.SIN, "float64"), (Op.COS, "float64")}
