"""The float64 functions for devices without a maths library, run on the CPU."""

import math
from dataclasses import replace

import numpy as np
import pytest
from kernel_support import run_kernel
from mpmath import mp
from ulp_support import MOST_ULPS, arguments, specials, ulps

from weftgrad import Device
from weftgrad.codegen.builder import Builder
from weftgrad.codegen.math64 import _PLACES, _TWO_OVER_PI
from weftgrad.codegen.passes import Options, lower
from weftgrad.ir.dtype import BY_NAME
from weftgrad.ir.expr import TRANSCENDENTAL, Binary, Op, Unary
from weftgrad.ir.kernel.statements import Buffer, Load
from weftgrad.ir.node import walk


@pytest.fixture(autouse=True)
def quiet():
    if Device["CPU"].processor.isa not in ("avx2", "avx512", "neon"):
        pytest.skip("these functions need a fused multiply-add")
    with np.errstate(all="ignore"):
        yield


def computed(op, *arrays):
    target = replace(Device["CPU"].target, has_math_library=False)
    b, dtype, count = Builder("function", target), BY_NAME[arrays[0].dtype.name], len(arrays[0])
    inputs = dict(zip("xy", arrays, strict=False))
    with b.loop(0, count) as i:
        x, *others = (Load(Buffer(name, dtype, count), i) for name in inputs)
        b.store(Buffer("out", dtype, count), i, x.apply(op, *others))
    kernel = lower(b.finish(), target, Options(verify=True))
    left = {node.op for node in walk(kernel) if isinstance(node, Unary | Binary)}
    assert not left & (TRANSCENDENTAL | {Op.ATAN2, Op.POW})
    run_kernel(kernel, out=(out := np.empty_like(arrays[0])), **inputs)
    return out


def assert_within(most, op, reference, *arrays):
    error = ulps(computed(op, *arrays), reference(*(x.astype(np.longdouble) for x in arrays)))
    worst = error.argmax()
    assert error[worst] <= most, f"{error[worst]} ulp at {[x[worst] for x in arrays]}"


REFERENCES = {
    Op.SIN: np.sin,
    Op.COS: np.cos,
    Op.TANH: np.tanh,
    Op.ERF: np.vectorize(math.erf),
    Op.ASIN: np.arcsin,
    Op.ACOS: np.arccos,
    Op.ATAN: np.arctan,
}


@pytest.mark.parametrize("op", REFERENCES)
def test_function_of_one_argument(op):
    assert_within(MOST_ULPS, op, REFERENCES[op], arguments(np.float64))


@pytest.mark.parametrize("op", [Op.SIN, Op.COS])
def test_angles_that_nearly_cancel_and_huge_float32_ones(op):
    """The first is the float64 that is nearest to a multiple of pi/2."""
    turns = np.exp2(np.random.default_rng(0).uniform(0, 60, 50_000)).round()
    near = (turns * np.longdouble("1.57079632679489661923132")).astype(np.float64)
    edge = 2.0**30 + 2.0**-22 * np.arange(-9, 9)
    assert_within(
        2, op, REFERENCES[op], np.array([math.ldexp(6381956970095103, 797), *edge, *near])
    )
    assert_within(MOST_ULPS, op, REFERENCES[op], arguments(np.float32))


def test_the_digits_of_two_over_pi():
    with mp.workprec(_PLACES + 99):
        assert int(mp.ldexp(2 / mp.pi, _PLACES)) == _TWO_OVER_PI


@pytest.mark.parametrize(
    ("op", "reference", "most"), [(Op.ATAN2, np.arctan2, MOST_ULPS), (Op.POW, np.power, 1)]
)
def test_function_of_two_arguments(op, reference, most):
    x, rng = arguments(np.float64), np.random.default_rng(1)
    grid = [axis.ravel() for axis in np.meshgrid(*[specials(np.float64)] * 2)]
    shuffled = rng.permutation(x)
    extreme = rng.uniform(-750, 715, len(x)) / np.log(abs(x))  # Powers over the whole range.
    a = np.concatenate([grid[0], x, x, x, abs(x)])
    b = np.concatenate([grid[1], shuffled, np.roll(x, 1), np.round(shuffled), extreme])
    assert_within(most, op, reference, a + -0.0, b + -0.0)  # Adding quiets signalling NaNs.


def test_a_power_that_float64_can_hold_is_exact():
    cases = [(x, n, x**n) for x in range(-99, 100) for n in range(53) if abs(x**n) < 2**53]
    cases += [(x * x, 0.5, x) for x in range(999)] + [(2, n, 2.0**n) for n in range(-1074, 1024)]
    x, y, want = np.array(cases, np.float64).T.copy()
    np.testing.assert_array_equal(computed(Op.POW, x, y), want)
