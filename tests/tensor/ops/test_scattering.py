"""Gather, scatter and one_hot against torch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from support import against_torch, check, normal, stored

from weftgrad import Context, Tensor, dtypes

NAN, INF = float("nan"), float("inf")
REDUCTIONS = ["sum", "prod", "mean", "amax", "amin"]


def indices(shape, size):
    return np.asarray(np.random.default_rng(0).integers(0, max(size, 1), shape))


# The tensor's shape, the axis, and the shape of the index.
LAYOUTS = [
    ((4, 19), 0, (9, 19)),
    ((3, 4, 5), -1, (2, 3, 7)),
    ((), 0, ()),
    ((), -1, (3,)),
    ((4,), 0, ()),
    ((3, 2), 1, (3, 0)),
]


@pytest.mark.parametrize(("shape", "dim", "picked"), LAYOUTS)
def test_gather(shape, dim, picked):
    index = indices(picked, shape[dim] if shape else 1)
    against_torch(lambda x, i: x.gather(dim, i), None, normal(*shape), index)


@pytest.mark.parametrize(("shape", "dim", "picked"), LAYOUTS)
def test_scatter(shape, dim, picked):
    arrays = normal(*shape), indices(picked, shape[dim] if shape else 1)
    larger = normal(*(n + 1 for n in picked))
    against_torch(lambda x, i, v: x.scatter(dim, i, v), None, *arrays, larger, gradients=False)
    against_torch(lambda x, i: x.scatter(dim, i, 2.5), None, *arrays)


@pytest.mark.parametrize("reduce", ["add", "multiply"])
def test_scatter_combines_a_number_once_for_each_index(reduce):
    arrays = normal(4, 5), indices((6, 4), 4)
    for value in (3, INF):
        against_torch(
            lambda x, i, v=value: x.scatter(0, i, v, reduce=reduce), None, *arrays, gradients=False
        )


@pytest.mark.parametrize("include_self", [True, False])
@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_scatter_reduce(reduce, include_self):
    def scatter(x, i, values):
        return x.scatter_reduce(1, i, values, reduce, include_self=include_self)

    x, index, values = normal(3, 7), indices((2, 6), 7), normal(2, 6)
    against_torch(scatter, None, x, index, values)
    against_torch(scatter, None, (x * 4).astype(np.int32), index, (values * 4).astype(np.int32))
    if reduce != "mean":
        against_torch(scatter, None, x > 0, index, values > 0)


@pytest.mark.parametrize("include_self", [True, False])
@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_scatter_reduce_with_nan_and_infinity_in_every_turn(reduce, include_self):
    """Each column has one combination of an old value and three new ones."""
    special = np.array([2, 0, NAN, INF, -INF], np.float32)
    table = np.stack(np.meshgrid(*[special] * 4)).reshape(4, -1)
    against_torch(
        lambda x, i, v: x.scatter_reduce(0, i, v, reduce, include_self=include_self),
        None,
        *(table[[0, 0]], np.zeros((3, 625), np.int64), table[1:]),
        gradients=False,
    )


@pytest.mark.parametrize("reduce", ["prod", "amax", "amin"])
def test_gradient_at_zeros_and_ties(reduce):
    x, values = np.array([2, 0, 3], np.float32), np.array([2, 2, 5, 0, 0, 4], np.float32)
    index = np.array([0, 0, 1, 2, 2, 2])
    against_torch(lambda x, i, v: x.scatter_reduce(0, i, v, reduce), None, x, index, values)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_narrow_floats_accumulate_in_float32(dtype):
    x, ones = Tensor.zeros(1, dtype=dtype), Tensor.ones(4096, dtype=dtype)
    index = stored(np.zeros(4096, np.int32))
    assert x.scatter(0, index, 1, "add").dtype is x.dtype
    check(x.scatter(0, index, 1, "add"), [4096])
    check(x.scatter_reduce(0, index, ones * 64, "mean", include_self=False), [64])
    check(x.gather(0, index).gradient(x, gradient=ones)[0], [4096])


def test_a_mean_of_small_integers_does_not_wrap():
    x, values = Tensor([100], dtype="int8"), Tensor.full((300,), 100, dtype="int8")
    check(x.scatter_reduce(0, Tensor([0] * 300), values, "mean"), [100])


@Context(CHECK=0)
def test_unchecked_negative_and_large_indices_are_out_of_range():
    x, index = stored(np.array([1, 2, INF], np.float32)), Tensor([-1, 3, 2**32, 1, -3])
    values = Tensor([NAN, NAN, NAN, 5, NAN])
    check(x.gather(0, index), [0, 0, 0, 2, 0])
    check(x.gather(0, index).sum().gradient(x)[0], [0, 1, 0])
    check(x.scatter(0, index, values), [1, 5, INF])
    for reduce in REDUCTIONS:
        result = x.scatter_reduce(0, index, values, reduce, include_self=False)
        check(result, [1, 5, INF])
        check(result[1].gradient(values)[0], [0, 0, 0, 1, 0])
    check(index.one_hot(3).sum(1), [0, 0, 0, 1, 0])


@pytest.mark.parametrize("shape", [(), (5,), (2, 3), (0,)])
def test_one_hot(shape):
    labels = indices(shape, 6)
    assert Tensor(labels).one_hot(7).dtype is dtypes.int32
    check(Tensor(labels).one_hot(7), F.one_hot(torch.tensor(labels), 7))


def test_one_hot_has_more_classes_than_its_dtype_holds():
    check(Tensor([44], dtype="uint8").one_hot(400).nonzero(), [[0, 44]])
