"""The emulator's arithmetic, against the CPU back end on the same kernels and exact fractions."""

import math
from fractions import Fraction

import numpy as np
import pytest
from edge_values import NUMPY, assert_same, edges, pairs
from emulation import run_emulated
from kernel_support import run_kernel
from support import supported_isas

from weftgrad import Device, dtypes
from weftgrad.backends import emulator
from weftgrad.backends.emulator.fma import fma
from weftgrad.backends.emulator.targets import TARGETS
from weftgrad.errors import CompilerError, DTypeError
from weftgrad.ir.dtype import bfloat16, float16, float32, uint64, widened
from weftgrad.ir.expr import TRANSCENDENTAL, UNARY, Binary, Fma, IndexValue, Op, Unary, const
from weftgrad.ir.index import Var
from weftgrad.ir.kernel.statements import Buffer, Kernel, Load, Store

POLYNOMIALS = TRANSCENDENTAL | {Op.POW, Op.ATAN2, Op.LOGADDEXP}
CPU_FUSES = supported_isas() != ["sse2"]


def assert_as_on_cpu(build, *inputs):
    """`build` takes the task's number and its element of each input, and gives named results."""
    size, dtype_of = len(inputs[0]), {twin: dtype for dtype, twin in NUMPY.items()}
    task = Var("task", 0, size - 1)
    sources = [Buffer(f"x{i}", dtype_of[x.dtype], size) for i, x in enumerate(inputs)]
    results = build(task, *(Load(source, task) for source in sources))
    outputs = [Buffer(f"y{i}", x.dtype, size) for i, x in enumerate(results.values())]
    body = tuple(Store(y, task, x) for y, x in zip(outputs, results.values(), strict=True))
    kernel = Kernel("k", (*sources, *outputs), (), ((task, size),), (), body)

    def results_of(run, *where):
        arrays = {y.name: np.zeros(size, NUMPY[y.dtype]) for y in outputs}
        run(kernel, *where, **arrays, **{s.name: x for s, x in zip(sources, inputs, strict=True)})
        return arrays.values()

    both = results_of(run_emulated, Device["CPU"].target), results_of(run_kernel)
    for name, got, want in zip(results, *both, strict=True):
        assert_same(got, want, str(name))


@pytest.mark.parametrize("dtype", dtypes.all, ids=lambda dtype: dtype.name)
def test_every_operation(dtype):
    left_out = set() if dtype is uint64 else {Op.THREEFRY}
    if widened(dtype) is not dtype or (dtype.is_float and not CPU_FUSES):
        left_out |= POLYNOMIALS  # Those of narrow floats are float32's, between two casts.

    def build(task, a, b):
        results = {"where": (a < b).where(a, b)}
        for op in Op:
            try:
                node = Unary(op, a) if op in UNARY else Binary(op, a, b)
            except DTypeError:
                continue
            if op not in left_out:
                results[op] = node
        return results

    assert_as_on_cpu(build, *pairs(edges(dtype), edges(dtype)))


@pytest.mark.parametrize("source", dtypes.all, ids=lambda dtype: dtype.name)
def test_every_cast(source):
    values = edges(source)
    if source.is_float and source.bitsize >= 32:
        ends = [2.0**n + step for n in (7, 8, 15, 16, 31, 32, 63, 64) for step in (-1, 0)]
        ends = np.array([*ends, 65520, 1 + 2**-11, 2**-25, 1e10], values.dtype)
        values = np.concatenate([values, ends, -ends])

    def build(task, x):
        results = {dtype: x.cast(dtype) for dtype in dtypes.all}
        twins = [dtype for dtype in dtypes.all if dtype.bitsize == source.bitsize]
        results |= {("bits", dtype): x.bitcast(dtype) for dtype in twins}
        results["index"] = IndexValue((task - 1) * 1000003, source)
        return results | {"max": const(source.max, source), "min": const(source.min, source)}

    assert_as_on_cpu(build, values)


def test_every_float16_widens_as_on_the_cpu():
    every = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    assert_as_on_cpu(lambda task, x: {"wide": x.cast(float32)}, every)


@pytest.mark.skipif(not CPU_FUSES, reason="this processor rounds a multiply-add twice")
@pytest.mark.parametrize("dtype", [dtypes.float32, dtypes.float64], ids=str)
def test_fma_on_edge_values(dtype):
    a, b = pairs(edges(dtype), edges(dtype))
    (a, c), (b, _) = pairs(a, edges(dtype)), pairs(b, edges(dtype))
    assert_as_on_cpu(lambda task, *operands: {"fma": Fma(*operands)}, a, b, c)


def nearest(exact, dtype):
    """Ties go to the even neighbour."""
    info = np.finfo(dtype)
    exponent = max(math.frexp(exact)[1] - 1, info.minexp)
    spacing = Fraction(2) ** (exponent - info.nmant)
    return float(round(exact / spacing) * spacing)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("subnormal", [False, True])
def test_fma_rounds_once(dtype, subnormal):
    rng, info, count = np.random.default_rng(0), np.finfo(dtype), 400
    # (1 + d)(1 - d) times half of c's last place falls just short of a tie.
    d = rng.integers(1, 9, count) * info.eps
    c = (rng.uniform(1, 2, count) * (info.tiny / 4 if subnormal else 1)).astype(dtype)
    a, b = (1 + d) * rng.choice([-(2.0**-21), 2.0**-21], count), (1 - d) * (np.spacing(c) * 2**20)
    if subnormal:
        a, b = a * 2.0**-60, (1 - d) * (np.spacing(c) * 2.0**80)
    x, y = rng.standard_normal((2, count)).astype(dtype)
    a, b, c = (np.concatenate(p).astype(dtype) for p in ((a, x), (b, y), (c, -x * y)))
    exact = [Fraction(x) * Fraction(y) + Fraction(z) for x, y, z in np.stack([a, b, c], 1).tolist()]
    with np.errstate(all="ignore"):
        assert fma(a, b, c).tolist() == [nearest(x, dtype) for x in exact]
        twice = (a.astype(np.float64) * b + c).astype(dtype)
        assert (fma(a, b, c) != twice).sum() > count // 4


@pytest.mark.parametrize(
    ("dtype", "compute"),
    [
        (float32, lambda x: x.apply(Op.EXP)),
        (float16, lambda x: x + x),
        (float16, lambda x: x.fma(x, x)),
        (bfloat16, lambda x: x.cast(float32).cast(bfloat16)),
    ],
)
def test_a_kernel_that_was_not_lowered_is_refused(dtype, compute):
    x = Buffer("x", dtype, 1)
    kernel = Kernel("k", (x,), (), (), (), (Store(x, 0, compute(Load(x, 0))),))
    with pytest.raises(CompilerError, match="should have been expanded"):
        emulator.run_kernel(kernel, TARGETS["sm_80"], [np.zeros(1, NUMPY[dtype])])
