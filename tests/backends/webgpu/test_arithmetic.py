"""Operations, casts and indices in WGSL, against the CPU on the values where they go wrong."""

import numpy as np
import pytest
from edge_values import DTYPE_OF, NUMPY, assert_same, edges, pairs
from kernel_support import parsed
from support import check
from webgpu_support import needs_webgpu, poorest_device, run_on

from weftgrad import Device
from weftgrad.errors import DTypeError
from weftgrad.ir.dtype import BY_NAME, float32, float64, uint64, widened
from weftgrad.ir.expr import TRANSCENDENTAL, UNARY, Op, const
from weftgrad.ir.index import Var
from weftgrad.ir.kernel.statements import Buffer, Kernel, Load, Store

pytestmark = needs_webgpu
INEXACT = TRANSCENDENTAL | {Op.POW, Op.ATAN2, Op.LOGADDEXP}


def on_both(device, formulas, a, b):
    """Yields (label, ours, the CPU's) for formulas(a, b). Results of one dtype share a buffer."""
    dtype, size = DTYPE_OF[a.dtype], len(a)
    task, sources = Var("task", 0, size - 1), [Buffer(name, dtype, size) for name in "ab"]
    results = formulas(*(Load(source, task) for source in sources))
    tables = {
        x.dtype: Buffer(f"{x.dtype.name}s", x.dtype, len(results) * size) for x in results.values()
    }
    body = [Store(tables[x.dtype], i * size + task, x) for i, x in enumerate(results.values())]
    kernel = Kernel("k", (*sources, *tables.values()), (), ((task, size),), (), tuple(body))
    arrays = {t.name: np.zeros((len(results), size), NUMPY[t.dtype]) for t in tables.values()}
    got, want = (run_on(name, kernel, a=a, b=b, **arrays) for name in (device, "CPU"))
    for i, (label, x) in enumerate(results.items()):
        yield str(label), got[tables[x.dtype].name][i], want[tables[x.dtype].name][i]


def operations(a, b, ops):
    results = {}
    for op in ops:
        try:
            results[op] = a.apply(op, None if op in UNARY else b)
        except DTypeError:
            continue
    return results


def exact_operations(a, b):
    ops = [op for op in Op if op not in INEXACT and (op is not Op.THREEFRY or a.dtype is uint64)]
    return operations(a, b, ops) | {"where": a.ne(b).where(a, b)}


def flushed(array):
    """WGSL's arithmetic may take a subnormal for zero."""
    if array.dtype not in (np.float32, np.float64):
        return array
    return np.where(abs(array) < np.finfo(array.dtype).tiny, np.copysign(0, array), array)


def skip_without(dtype):
    if dtype is float64 and not Device["WEBGPU"].target.threads.has_float64:
        pytest.skip("this adapter has no float64")


def normal_pairs(dtype):
    values = edges(dtype)
    return pairs(*[flushed(values)] * 2)


@pytest.mark.slow(keep=5)
@pytest.mark.parametrize("dtype", BY_NAME.values(), ids=BY_NAME)
def test_every_exact_operation(dtype):
    skip_without(dtype)
    for label, got, want in on_both("WEBGPU", exact_operations, *normal_pairs(dtype)):
        assert_same(flushed(got), flushed(want), label)


@pytest.mark.slow(sample=1)
@pytest.mark.parametrize("dtype", [float32, float64], ids=str)
def test_functions_keep_nan_and_infinity(dtype):
    skip_without(dtype)

    def formulas(a, b):
        return operations(a, b, sorted(INEXACT))

    info = np.finfo(NUMPY[dtype])
    for label, got, want in on_both("WEBGPU", formulas, *normal_pairs(dtype)):
        least = info.eps if label == "normal_cdf" else info.tiny  # Its left tail is 1 + erf.
        np.testing.assert_allclose(got, want, 8 * info.eps, least, err_msg=label)


@pytest.mark.parametrize("dtype", [float32, float64], ids=str)
def test_the_drivers_compiler_may_not_simplify_floats(dtype):
    """Each of these is an identity of real numbers, and Mesa would use it."""
    skip_without(dtype)

    def formulas(a, b):
        return {
            "times zero": a * 0.0,
            "plus zero": a + 0.0,
            "minus itself": a - a,
            "over itself": a / a,
            "there and back": a + b - b,
            "constants": a * 1e30 * 1e-30,
            "two roundings": a * b + a,
            "is NaN": a.ne(a),
            "infinity": a < float("inf"),
            "NaN": a + float("nan"),
        }

    for label, got, want in on_both("WEBGPU", formulas, *normal_pairs(dtype)):
        assert_same(flushed(got), flushed(want), label)


def casts_to(targets):
    def formulas(a, b):
        twins = [dtype for dtype in targets if dtype.bitsize == a.dtype.bitsize]
        ends = {end: const(end, a.dtype) for end in (a.dtype.min, a.dtype.max)}
        return {t: a.cast(t) for t in targets} | {(t, "bits"): a.bitcast(t) for t in twins} | ends

    return formulas


def hard_to_cast(dtype):
    values = flushed(edges(dtype))
    if dtype.is_float and widened(dtype) is dtype:
        ends = [2.0**n + step for n in (7, 8, 15, 16, 31, 32, 63, 64) for step in (-1, 0)]
        ends = np.array([*ends, 65520, 1 + 2**-11, 2**-25, 1e10], values.dtype)
        return np.concatenate([values, ends, -ends])
    if dtype.bitsize == 64:  # Just beyond a tie between two floats.
        return np.append(values, np.array([2**60 + 2**36 + 1, 2**60 + 2**7 + 1], values.dtype))
    return values


@pytest.mark.slow(keep=5)
@pytest.mark.parametrize("dtype", BY_NAME.values(), ids=BY_NAME)
def test_every_cast(dtype):
    skip_without(float64)
    values = hard_to_cast(dtype)
    for label, got, want in on_both("WEBGPU", casts_to(BY_NAME.values()), values, values):
        assert_same(flushed(got), flushed(want), label)


# ---- Without 64-bit types ----


@pytest.mark.parametrize("name", ["int64", "uint64"])
def test_wide_integers_as_pairs_of_words(name):
    rng = np.random.default_rng(0)
    randoms = np.frombuffer(rng.bytes(8 * 12), name) >> rng.integers(0, 60, 12).astype(name)
    values = np.concatenate([hard_to_cast(BY_NAME[name]), randoms, np.array([31, 32, 33], name)])
    casts = casts_to([BY_NAME[x] for x in ("int8", "uint32", "float32")])

    def formulas(a, b):
        again = {x: a.cast(BY_NAME[x]).cast(a.dtype) for x in ("int32", "uint32", "float32")}
        return exact_operations(a, b) | casts(a, b) | again

    for label, got, want in on_both(poorest_device(), formulas, *pairs(values, values)):
        assert_same(got, want, label)


INDICES = ["i//n", "i%n", "(3*i - 7)//8", "min(i, n)", "big*n", "(5*big + i)//(2*n + 1)"]
INDICES += ["(big*n)%8589934592", "min(1000*big, i)", "2*half - 2147483000", "i//(-3)", "i%(-n)"]


@pytest.mark.parametrize("device", [lambda: "WEBGPU", poorest_device], ids=["native", "pairs"])
def test_indices_round_down_and_do_not_overflow(device):
    body = [f"out[{k}] = value({text}, int64)" for k, text in enumerate(INDICES)]
    variables = f"big: int[{-(2**40)}, {2**40}], half: int[{2**30}, {2**30 + 99}]"
    heading = f"out: int64[{len(INDICES)}], i: int[-50, 50], n: int[1, 9], {variables}"
    kernel = parsed(heading, "\n".join(body))
    for i, n, big in [(-50, 1, -(2**40)), (50, 9, 2**31 - 1), (-7, 4, 12345), (0, 9, -(2**31))]:
        names = {"i": i, "n": n, "big": big, "half": 2**30 + n}
        out = run_on(device(), kernel, out=np.zeros(len(INDICES), np.int64), **names)["out"]
        check(out, [eval(text, dict(names)) for text in INDICES])
