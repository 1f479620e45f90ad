"""Cumulative operations, sorting and searching, against torch and NumPy."""

import numpy as np
import pytest
import torch
from support import against_torch, check, close, kernels_for, normal, stored, supported_isas

from weftgrad import Context, GlobalCounters, Tensor, Variable, dtypes

NAN, INF = float("nan"), float("inf")
ALONG = [
    ((), 0),
    ((1,), 0),
    ((7,), -1),
    ((0,), 0),
    ((0, 3), 1),
    ((3, 0), 1),
    ((5, 37), 1),
    ((37, 5), 0),
    ((3, 1, 20), 1),
    ((2, 70, 19), 1),
    ((2, 2100), -1),
]


@pytest.mark.parametrize(("shape", "axis"), ALONG)
@pytest.mark.parametrize("name", ["cumsum", "cumprod", "logcumsumexp"])
def test_cumulative(name, shape, axis):
    x = normal(*shape)
    x = np.asarray(1 + x / 20) if name == "cumprod" else x
    against_torch(lambda t: getattr(t, name)(axis), None, x)


@pytest.mark.parametrize(("shape", "axis"), ALONG)
@pytest.mark.parametrize("name", ["cummax", "cummin"])
@pytest.mark.parametrize("part", [0, 1])
def test_running_extremes_with_ties(name, part, shape, axis):
    against_torch(lambda t: getattr(t, name)(axis)[part], None, np.asarray(normal(*shape).round(1)))


@pytest.mark.parametrize("name", ["cumsum", "cumprod", "logcumsumexp", "cummax", "cummin"])
def test_special_values_run_on(name):
    rows = [[1, NAN, 3, NAN, 0], [-INF, -INF, 1, INF, 2], [-1e3, -2e3, 1e3, 0, 2e3]]
    x = np.array(rows, np.float32)
    for array, axis in (x, 1), (x.T, 0):
        got, want = (getattr(t, name)(axis) for t in (Tensor(array), torch.tensor(array)))
        if name.startswith("cumm"):
            check(got[1], want[1])
            got, want = got[0], want[0]
        check(got, want, rtol=1e-6)


def test_cumprod_has_first_and_second_derivatives_at_zeros():
    x = np.array([[2, 0, 3, 4], [0, 5, 0, 2], [1, 2, 3, 0]], np.float32)
    t, leaf = Tensor(x), torch.tensor(x, requires_grad=True)
    (first,) = t.cumprod(1).sum().gradient(t)
    (want,) = torch.autograd.grad(leaf.cumprod(1).sum(), leaf, create_graph=True)
    check(first, want)
    check(first.square().sum().gradient(t)[0], torch.autograd.grad(want.square().sum(), leaf)[0])


def test_long_sums_do_not_stall():
    x = np.full(3000, 1, np.float32)
    x[0] = 2**24
    check(stored(x).cumsum(), x.astype(np.float64).cumsum().astype(np.float32))
    check(Tensor.ones(5000, 2, dtype="half").cumsum(0)[-1], [5000, 5000])


def test_small_integers_add_up_in_32_bits():
    total = Tensor(np.full(300, 100, np.int8)).cumsum()
    assert total.dtype == dtypes.int32
    check(total, np.arange(1, 301) * 100)
    check(Tensor([True, False, True]).cumsum(), [1, 1, 2])
    check(Tensor([True, False, True]).cumprod(0), [True, False, False])


def test_a_scan_takes_in_its_neighbours_and_can_run_in_place():
    a = normal(4, 3000)
    x = stored(a)
    y = (x * x).cumsum(1) / 2 + x
    assert kernels_for(y) == 1
    close(y, (a * a).cumsum(1) / 2 + a)
    close(x.assign(x.cumsum(1)).realize(), a.cumsum(1))
    close(x.assign(x.flip(0).cumsum(0)).realize(), a.cumsum(1)[::-1].cumsum(0))


@pytest.mark.slow(keep=9)
@pytest.mark.parametrize(("shape", "axis"), [*ALONG, ((64,), 0), ((65,), 0), ((2, 70_001), 1)])
@pytest.mark.parametrize("descending", [False, True])
def test_sort_is_stable(shape, axis, descending):
    x = np.asarray(normal(*shape).round(1))
    for part in range(2):
        against_torch(
            lambda t: t.sort(axis, descending)[part],  # noqa: B023
            lambda t: t.sort(dim=axis, descending=descending, stable=True)[part],  # noqa: B023
            x,
        )


@pytest.mark.parametrize("length", [12, 300])
@pytest.mark.parametrize("name", [t.name for t in dtypes.all if t.fmt])
def test_sort_of_every_dtype_with_its_extremes(name, length):
    rng, dtype = np.random.default_rng(0), getattr(dtypes, name)
    special = (
        [NAN, -NAN, INF, -INF, 0.0, -0.0, -1.5, 1e-7] if dtype.is_float else [dtype.min, dtype.max]
    )
    x = rng.choice(np.array([*special, 0, 1, 1, 7], name), length)
    values, order = stored(x).sort()
    check(order, np.argsort(x, kind="stable"))
    check(values, np.sort(x))


@pytest.mark.parametrize("k", [0, 1, 5, 64, 65, 500])
@pytest.mark.parametrize("largest", [True, False])
def test_topk(k, largest):
    x = normal(500, 3).round(1)
    x[7, 0] = NAN
    values, order = Tensor(x).topk(k, 0, largest)
    want = torch.tensor(x).sort(dim=0, descending=largest, stable=True)
    check(values, want[0][:k])
    check(order, want[1][:k])
    against_torch(lambda t: t.topk(k, 0, largest)[0], None, normal(500, 3))


@pytest.mark.parametrize("k", [-1, 4])
def test_topk_refuses_a_count_that_is_not_there(k):
    with pytest.raises(ValueError, match=rf"top {k} .* \(2, 3\)"):
        Tensor.ones(2, 3).topk(k)


@pytest.mark.parametrize(
    "op", [Tensor.cumsum, Tensor.logcumsumexp, Tensor.argsort, lambda x: x.cummax()[0]]
)
def test_work_grows_linearly(op):
    def work(n):
        x = stored(normal(n))
        GlobalCounters.reset()
        op(x).realize()
        return GlobalCounters.global_ops

    assert 0 < work(40_000) < 11 * work(4_000)


@pytest.mark.parametrize("isa", supported_isas())
@pytest.mark.parametrize("most", [40, 3000])
def test_symbolic_lengths(most, isa):
    a = normal(most, 3)
    x, length = stored(a), Variable("n", 0, most)
    with Context(CPU_ISA=isa):
        for n in (0, 1, 17, most):
            part = x[: length.bind(n)]
            close(part.cumsum(0), a[:n].cumsum(0))
            close(part.T.cumsum(1), a[:n].T.cumsum(1))
            check(part.sort(0)[0], np.sort(a[:n], 0))


@pytest.mark.parametrize("right", [False, True])
@pytest.mark.parametrize(
    ("rows", "wanted"),
    [((0,), (3,)), ((1,), ()), ((8,), (2, 9)), ((1000,), (50,)), ((2, 3, 7), (2, 3, 4))],
)
def test_searchsorted(rows, wanted, right):
    x, values = np.sort(normal(*rows).round(1)), np.asarray(normal(*wanted, seed=1).round(1))
    want = torch.searchsorted(torch.tensor(x), torch.tensor(values), right=right)
    check(Tensor(x).searchsorted(Tensor(values), right), want)


def test_searchsorted_orders_as_sort_does_and_never_narrows():
    x = np.array([-INF, -0.0, 0.0, 2, INF, NAN], np.float32)
    for side in ("left", "right"):
        check(Tensor(x).searchsorted(Tensor(x), side=side), np.searchsorted(x, x, side))
    small = Tensor([1, 50, 100], dtype="int8")
    check(small.searchsorted(300), 3)
    check(small.searchsorted(1.5), 1)
