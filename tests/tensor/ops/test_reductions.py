"""Reductions and softmax against torch: shapes, special values, dtypes and accumulation."""

import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from support import against_torch, check, close, normal, stored

from weftgrad import Context, Tensor, Variable, dtypes

NAN, INF = float("nan"), float("inf")


def norm(p):
    return lambda x, axis, keepdim: torch.linalg.vector_norm(x, p, axis, keepdim)


def quietly(function):
    """Torch warns where a variance has too few elements."""

    def call(*arguments, **options):
        with warnings.catch_warnings(action="ignore"):
            return function(*arguments, **options)

    return call


def product(x, axes, keepdim):
    for axis in sorted((i % max(x.ndim, 1) for i in np.atleast_1d(axes)), reverse=True):
        x = x.prod(int(axis), keepdim)
    return x


# Each takes a tensor, the axes and keepdim.
FOLDS = {
    "sum": (Tensor.sum, torch.sum),
    "prod": (Tensor.prod, product),
    "max": (Tensor.max, torch.amax),
    "min": (Tensor.min, torch.amin),
    "mean": (Tensor.mean, torch.mean),
    "var": (Tensor.var, lambda x, axis, keep: quietly(torch.var)(x, axis, keepdim=keep)),
    "std": (Tensor.std, lambda x, axis, keep: quietly(torch.std)(x, axis, keepdim=keep)),
    "logsumexp": (Tensor.logsumexp, torch.logsumexp),
    "norm": (lambda x, *rest: x.norm(2, *rest), norm(2)),
    "any": (Tensor.any, torch.any),
    "all": (Tensor.all, torch.all),
}

# Each takes a tensor and one axis.
ALONG = {
    name: (lambda x, axis, f=ours: f(x, axis, False), lambda x, axis, f=theirs: f(x, axis, False))
    for name, (ours, theirs) in FOLDS.items()
} | {
    "argmax": (Tensor.argmax, torch.argmax),
    "argmin": (Tensor.argmin, torch.argmin),
    "softmax": (Tensor.softmax, torch.softmax),
    "log_softmax": (Tensor.log_softmax, torch.log_softmax),
    "softmin": (Tensor.softmin, F.softmin),
    "inf_norm": (lambda x, axis: x.norm(INF, axis), lambda x, axis: norm(INF)(x, axis, False)),
    "3_norm": (lambda x, axis: x.norm(3, axis), lambda x, axis: norm(3)(x, axis, False)),
}


def compare(pair, array, *arguments, gradients=True):
    ours, theirs = (lambda x, f=f: f(x, *arguments) for f in pair)
    against_torch(ours, theirs, array, gradients=gradients)


@pytest.mark.parametrize("name", FOLDS)
def test_several_axes(name):
    compare(FOLDS[name], normal(3, 5, 7), (-1, 0), True)
    x = Tensor(normal(3, 5))
    close(FOLDS[name][0](x, None, False), FOLDS[name][1](torch.tensor(normal(3, 5)), (0, 1), False))


@pytest.mark.slow(keep=17)
@pytest.mark.parametrize("name", ALONG)
@pytest.mark.parametrize(("shape", "axis"), [((5, 37), -1), ((6, 19), 0), ((), 0), ((0, 3), 1)])
def test_one_axis(name, shape, axis):
    compare(ALONG[name], normal(*shape), axis, gradients=bool(shape) or name not in ("var", "std"))


@pytest.mark.parametrize("name", [name for name in ALONG if name[-3:] not in ("max", "min")])
def test_an_empty_axis(name):
    if name == "inf_norm":  # Torch refuses.
        check(Tensor.ones(3, 0).norm(INF, 1), [0, 0, 0])
    else:
        compare(ALONG[name], normal(3, 0), 1)


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "softmin", "layernorm", "normalize"])
def test_normalising_an_empty_axis(name):
    check(getattr(Tensor.ones(3, 0), name)(), np.ones((3, 0)))


def with_special_values(length, places):
    """A row for each special value at each place, then rows with two of them and with no other."""
    row = 1 + normal(length) / length
    rows = []
    for value in (NAN, INF, -INF):
        rows += [np.where(np.arange(length) == i, np.float32(value), row) for i in places]
        rows += [np.full_like(row, value), np.array([INF, *row[2:], value], np.float32)]
    return np.stack(rows)


@pytest.mark.parametrize("name", ALONG)
def test_special_values_at_every_position(name):
    rows = with_special_values(37, range(37))
    compare(ALONG[name], rows, 1, gradients=False)
    compare(ALONG[name], rows.T.copy(), 0, gradients=False)


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize("name", ["sum", "max", "min", "argmax", "std", "logsumexp", "softmax"])
def test_special_values_in_a_row_that_is_split_between_threads(name):
    length = 300_007
    with Context(NUM_CPU_THREADS=3):
        for row in with_special_values(length, [0, length // 2, length - 1]):
            want = ALONG[name][1](torch.tensor(row).double(), 0)
            close(ALONG[name][0](Tensor(row), 0), want)


def test_options():
    a = normal(4, 5)
    x, t = stored(a), torch.tensor(a)
    for correction in (0, 2, 5, 7):
        close(x.var(1, correction=correction), quietly(t.var)(1, correction=correction))
    for name in ("var_mean", "std_mean"):
        pair = getattr(x, name)(0, keepdim=True, correction=0)
        close(
            Tensor.stack(pair), torch.stack(getattr(torch, name)(t, 0, keepdim=True, correction=0))
        )
    check(x.argmax(keepdim=True), t.argmax(keepdim=True))
    check(x.argmin(0, keepdim=True), t.argmin(0, keepdim=True))
    close(x.softmax((0, 1)), t.flatten().softmax(0).reshape(4, 5))
    close(x.norm("fro"), t.norm())
    close(x.norm(p=1, dim=0, keepdim=True), t.norm(p=1, dim=0, keepdim=True))
    check(x.sum(()), a)
    assert x.allclose(x + 1e-9).item()
    assert not x.allclose(x + 1e-3).item()


@pytest.mark.parametrize("p", [0, 1, 2, 0.5, 2.5, -1, INF, -INF])
def test_norm_has_a_finite_gradient_at_zero(p):
    a = np.array([[0, 0, 0], [3, 0, -4], [1, -2, 0.5]], np.float32)
    compare((lambda x: x.norm(p, 1), lambda x: norm(p)(x, 1, False)), a, gradients=p != 0)


def test_large_values_neither_overflow_nor_cancel():
    x = stored(np.array([1000, 1001, 1002], np.float32))
    check(x.norm(40), np.linalg.norm(x.numpy().astype(np.float64), 40), rtol=1e-6)
    check(x.logsumexp(), 1002.4076, rtol=1e-6)
    check((x + 1e6).var(), 1)
    check(x[:1].expand(3).std().gradient(x)[0], [0, 0, 0])


def test_ties_and_zeros():
    a = np.array([[2, 0, 2, -1], [0, 0, 3, 3], [-0.0, 0, -0.0, 0]], np.float32)
    for name in ("max", "min", "prod", "argmax", "argmin"):
        compare(ALONG[name], a, 1)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int32", "int64", "uint64"])
def test_integers(dtype):
    kind = getattr(dtypes, dtype)
    values = np.array([kind.min, kind.max, kind.max, 1, 0], dtype)
    a = np.random.default_rng(0).choice(values, (5, 37))
    a[0], a[1] = kind.min, kind.max
    summed = {"bool": "int32", "int8": "int32", "uint8": "uint32"}.get(dtype, dtype)
    wanted = {name: getattr(a, name)(1) for name in ("max", "min", "any", "all")}
    wanted |= {"sum": a.sum(1, summed), "prod": a.prod(1, dtype), "mean": a.mean(1).astype("f")}
    wanted |= {name: getattr(a, name)(1).astype("int32") for name in ("argmax", "argmin")}
    x = stored(a)
    found = [getattr(x, name)(1) for name in wanted]
    Tensor.realize(*found)
    for got, want in zip(found, wanted.values(), strict=True):
        assert got.dtype.name == want.dtype.name
        (close if want.dtype.kind == "f" else check)(got, want)
    assert {x.var().dtype, x.norm().dtype, x.softmax().dtype, x.logsumexp().dtype} == {dtypes.float}


@pytest.mark.parametrize(
    ("dtype", "value", "most"),
    [
        ("uint8", 255, 2**24),
        ("int8", -128, 2**24),
        ("int16", -32768, 2**16),
        ("uint16", 65535, 2**16),
    ],
)
def test_a_sum_is_widened_where_its_count_could_overflow(dtype, value, most):
    x = stored(np.array([value], dtype))
    for count, bits in ((most - 1, 32), (2 * most, 64)):
        row = x.expand(count)
        totals = row.sum(), Tensor.einsum("i->", row)
        assert {(y.dtype.bitsize, y.item()) for y in totals} == {(bits, count * value)}
    assert x.expand(4, most // 2).sum(1).dtype.bitsize == 32


def test_long_sums_of_integers_do_not_wrap():
    picture = stored(np.full((2160, 3840, 3), 200, np.uint8))
    assert picture.sum().item() == picture.sum(2).sum().item() == 2160 * 3840 * 3 * 200
    assert Tensor.arange(100_000).sum().item() == 4_999_950_000
    assert Tensor(True).expand(2**31).sum().dtype is dtypes.int64
    samples = stored(np.full(70_000, 32767, np.int16))
    check(samples.cumsum(), np.arange(1, 70_001) * 32767)
    for n, dtype in ((3, dtypes.int32), (70_000, dtypes.int64)):  # As for the plain number.
        total = samples[: Variable("n", 1, 70_000).bind(n)].sum()
        assert (total.dtype, total.item()) == (dtype, n * 32767)


def test_a_given_dtype():
    x = stored(np.full(4, 2**30, np.int32))
    assert (x.sum(dtype="int64").item(), x[:2].prod(dtype=dtypes.long).item()) == (2**32, 2**60)
    assert x.half().softmax(dtype="float64").dtype is dtypes.float64


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("axis", [0, 1])
def test_narrow_floats_are_rounded_only_once(dtype, axis):
    noise = normal(3, 5000) if axis else normal(5000, 3)
    scales = {"sum": (3, 1), "prod": (1, 0.02), "logsumexp": (3, 1), "softmax": (3, 0.1)}
    names = [*scales, "mean", "var", "std", "norm", "log_softmax"]
    inputs = [Tensor(noise * scales.get(n, (0, 9))[1] + scales.get(n, (40,))[0]) for n in names]
    inputs = [x.cast(dtype).realize() for x in inputs]
    found = [ALONG[name][0](x, axis) for name, x in zip(names, inputs, strict=True)]
    Tensor.realize(*found)
    for name, x, got in zip(names, inputs, found, strict=True):
        assert got.dtype is x.dtype
        want = ALONG[name][1](torch.tensor(x.numpy()).double(), axis)
        check(got, want, rtol=2.0**-x.dtype.mantissa)


def test_a_long_float32_sum_stays_accurate():
    """One running total would stall at 2 ** 24."""
    ones = stored(np.ones(1, np.float32))
    check(ones.expand(2**25 + 64).sum(), 2**25 + 64, rtol=1e-6)
    a = np.full((3_000_000, 2), 0.1, np.float32)
    check(stored(a).mean(), 0.1, rtol=1e-4)
    check(stored(a).mean(0), [0.1, 0.1], rtol=1e-4)
