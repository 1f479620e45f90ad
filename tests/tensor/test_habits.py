"""What PyTorch's users type without thinking."""

import inspect

import numpy as np
import pytest
import torch
from support import check, kernels_for, normal

from weftgrad import Tensor, TinyJit, scan, vmap
from weftgrad.errors import JitError, ShapeError

TAKE_AN_AXIS = [
    name
    for name, method in inspect.getmembers(Tensor, inspect.isfunction)
    if name[0] != "_" and "axis" in inspect.signature(method).parameters
]
ONES = Tensor.ones(4)
OTHER_ARGUMENTS = {"batchnorm": (ONES,) * 4, "shard": (("CPU",),), "shard_": (("CPU",),)}


@pytest.mark.slow(keep=5)
@pytest.mark.parametrize("name", TAKE_AN_AXIS)
def test_dim_is_accepted_wherever_axis_is(name):
    def result(**options):
        y = getattr(Tensor(normal(4, 4)), name)(*OTHER_ARGUMENTS.get(name, ()), **options)
        return y[0] if isinstance(y, tuple) else y

    check(result(dim=0), result(axis=0).numpy())


@pytest.mark.parametrize("transform", [lambda f: f, TinyJit, vmap], ids=["plain", "jit", "vmap"])
def test_an_extreme_along_a_dim_is_also_torchs_pair(transform):
    largest, unpacked = transform(lambda x: x.max(dim=-1)), transform(lambda pair: pair[1] * 2)
    for seed in range(4):
        a = normal(2, 5, seed=seed)
        pair = largest(Tensor(a))
        values, indices = pair
        for got in (pair, pair[0], pair.values, values, pair + 0):
            check(got, a.max(-1))
        for got in (pair[1], pair.indices, indices, unpacked(pair) // 2):
            check(got, a.argmax(-1))
    assert Tensor(a).max(axis=1)[0].shape == pair.values[0].shape == ()
    assert not hasattr(Tensor(a), "values")


def test_printing_shows_values(capsys):
    x = Tensor([[1.0, 2.5], [3.0, 4.0]]) * 2
    assert repr(x) == "<Tensor (2, 2) float32 on CPU>" and kernels_for(x) == 1
    print(x, f"{x.sum():.3f} {x[0, :1].int():4d} {x[1].to('CPU:1')}")
    assert capsys.readouterr().out == (
        "Tensor([[2., 5.],\n        [6., 8.]], dtype=float32) "
        "21.000    2 Tensor([6., 8.], dtype=float32, device='CPU:1')\n"
    )
    assert len(str(Tensor.zeros(1000, 1000))) < 500
    with pytest.raises(ShapeError, match="one element"):
        f"{x:.3f}"


def test_printing_a_loss_keeps_its_gradient():
    w = Tensor([3.0])
    loss = (w * w).sum()
    assert f"{loss:.1f}" == "9.0"
    assert loss.backward() is loss and w.grad.tolist() == [6]


def test_where_there_are_no_values_yet():
    shown = []
    scan(lambda carry, _: (shown.append(str(carry)) or carry, None), Tensor([1]), length=2)
    assert shown == ["<Tensor (1,) int32 on CPU>"]
    with pytest.raises(JitError, match="cannot read"):
        TinyJit(lambda x: f"{x:.3f}")(Tensor([1.0]))


@pytest.mark.parametrize("kind", [list, tuple, np.array, Tensor])
def test_a_list_of_index_lists_has_one_for_each_axis(kind):
    a, rows, columns = normal(3, 4), [0, 2, 2], [1, 3, 0]
    x = Tensor(a)
    check(x[[kind(rows), kind(columns)]], torch.tensor(a)[rows, columns])
    check(x[np.array([rows, rows])], a[np.array([rows, rows])])
    x[[kind(rows), kind(columns)]] = 7
    a[rows, columns] = 7
    check(x, a)
