"""Counting and ranking, where sizes depend on the data or values tie."""

import numpy as np
import pytest
import torch
from operations import whole
from support import against_torch, check, close, normal

from weftgrad import Tensor, TinyJit, vmap
from weftgrad.errors import DTypeError, JitError, ShapeError


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize("dim", [None, 0, -1])
@pytest.mark.parametrize(
    "a", [whole(2, 9, 3), whole(5, 3, 1, 7).astype("f") - 2, whole(3, 1), whole(2, 37) > 0], ids=str
)
def test_unique(a, dim):
    options = {"return_inverse": True, "return_counts": True, "dim": dim}
    for got, want in zip(
        Tensor(a).unique(**options), torch.tensor(a).unique(**options), strict=True
    ):
        check(got, want)


def test_unique_of_nothing_and_of_nan():
    assert Tensor.zeros(0).unique().tolist() == []
    check(Tensor([np.nan, 0.0, np.nan, -0.0]).unique(), [0, np.nan, np.nan])


def test_unique_with_a_size_stays_lazy():
    found = TinyJit(lambda x: x.unique(return_counts=True, size=4, fill_value=-1))
    assert [y.tolist() for y in found(Tensor([5, 3, 5]))] == [[3, 5, -1, -1], [1, 2, 0, 0]]
    assert vmap(lambda x: x.unique(size=1))(Tensor([[2, 1], [7, 7]])).tolist() == [[1], [7]]
    with pytest.raises(JitError, match="pass `size`"):
        TinyJit(Tensor.unique)(Tensor([1]))


def test_bincount():
    numbers = Tensor([3, 0, 3])
    assert numbers.bincount(minlength=2).tolist() == [1, 0, 0, 2]
    assert numbers[:0].bincount(minlength=2).tolist() == [0, 0]
    weights = Tensor([1.0, 2.0, 4.0])
    assert numbers.bincount(weights).tolist() == [2, 0, 0, 5]
    assert numbers.bincount(weights).square().sum().gradient(weights)[0].tolist() == [10, 4, 10]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: (x - 1).bincount().numpy(), IndexError, "index -1"),
        (lambda x: TinyJit(lambda x: x.bincount(minlength=3))(x), IndexError, "index 3"),
        (lambda x: TinyJit(Tensor.bincount)(x), JitError, "pass `minlength`"),
        (lambda x: x.float().bincount(), DTypeError, "integers"),
        (lambda x: x.bincount(x[1:]), ShapeError, "one length"),
        (lambda x: x[:0].median(), ShapeError, "no median"),
        (lambda x: x.quantile(1.5), ShapeError, "from 0 to 1"),
        (lambda x: x.quantile(Tensor([0.5, -1])).numpy(), ShapeError, "from 0 to 1"),
        (lambda x: x.index_add(0, x[:2], x), ShapeError, "source of shape"),
        (lambda x: x.index_add(0, x, x).numpy(), IndexError, "index 3"),
    ],
)
def test_bad_calls(call, error, message):
    with pytest.raises(error, match=message):
        call(Tensor([3, 0, 3]))


def test_ties_and_nan():
    against_torch(lambda x: x.median(), None, np.float32([[2, 1, 2], [2, 5, 0]]))
    a = normal(3, 6)
    a[1, 4] = np.nan
    for got, want in zip(Tensor(a).median(1), torch.tensor(a).median(1), strict=True):
        check(got, want)
    close(Tensor(a).quantile([0, 0.4], axis=1), np.quantile(a, [0, 0.4], 1))
    assert Tensor([4, 1, 3, 2]).median().item() == 2
