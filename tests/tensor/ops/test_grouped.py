"""What a grouped product costs and refuses. `test_table.py` has its values and gradients."""

import numpy as np
import pytest
from support import check, close, kernels_for, normal, stored

from weftgrad import GlobalCounters, Tensor, TinyJit, autocast, dtypes
from weftgrad.errors import DTypeError, ShapeError


def by_numpy(a, b, ends):
    return np.concatenate([part @ w for part, w in zip(np.split(a, ends[:-1]), b, strict=True)])


def test_the_work_follows_the_rows_and_not_the_groups():
    a, b = stored(normal(2048, 32)), stored(normal(64, 32, 64))
    GlobalCounters.reset()
    a.grouped_mm(b, offs=Tensor.arange(1, 65) * 32).realize()
    assert 1 <= GlobalCounters.global_ops / (2 * 2048 * 32 * 64) < 3


def test_an_epilogue_fuses():
    a, b, ends = stored(normal(40, 9)), stored(normal(3, 9, 20)), stored([7, 7, 40])
    plain = kernels_for(a.grouped_mm(b, offs=ends))
    assert kernels_for((a.grouped_mm(b, offs=ends) + 1).gelu()) == plain


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("shape", [(5, 33, 17), (3, 1700, 70), (2, 40, 900)])
def test_one_capture_serves_any_rows_and_any_split(shape):
    b, random = normal(*shape), np.random.default_rng(0)
    weights = stored(b)
    product = TinyJit(lambda a, ends: a.grouped_mm(weights, offs=ends))
    for rows in (50, 21, 300, 1, 7, 1500):
        a, ends = normal(rows, shape[1]), np.sort(random.integers(0, rows + 1, shape[0]))
        ends[-1] = rows
        close(product(Tensor(a), Tensor(ends)), by_numpy(a, b, ends))
    assert product.replays >= 2


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize(
    "machine", ["native", "avx2", "EMU/sapphire_rapids", "EMU/sm_80"], indirect=True
)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "int8", "float64"])
def test_other_dtypes(dtype, machine):
    a, b, ends = (normal(45, 64) * 2).round(), (normal(3, 64, 37) * 2).round(), [20, 21, 45]
    x, w = Tensor(a).cast(dtype).realize(), Tensor(b).cast(dtype).realize()
    wide = "int32" if dtype == "int8" else "float32"
    check(x.grouped_mm(w, offs=Tensor(ends), out_dtype=wide), by_numpy(a, b, ends))
    check(x.grouped_mm(w, offs=Tensor(ends)), Tensor(by_numpy(a, b, ends)).cast(dtype).numpy())
    sums = np.stack([part.T @ part for part in np.split(a, ends[:-1])])
    check(x.T.grouped_mm(x, offs=Tensor(ends)), Tensor(sums).cast(dtype).numpy())


def test_autocast_narrows_it():
    with autocast():
        assert (
            Tensor.ones(4, 2).grouped_mm(Tensor.ones(2, 2, 2), offs=[1, 4]).dtype is dtypes.bfloat16
        )


def test_what_no_group_has_reaches_no_result_or_gradient():
    a, b = Tensor([[1.0, 2.0], [np.nan, np.nan]]), Tensor([[[3.0], [4.0]], [[np.nan], [np.inf]]])
    y = a.grouped_mm(b, offs=Tensor([1, 1]))
    by_a, by_b = y.sum().gradient(a, b)
    assert (y.tolist(), by_a.tolist()) == ([[11], [0]], [[3, 4], [0, 0]])
    assert by_b.tolist() == [[[1], [2]], [[0], [0]]]


@pytest.mark.parametrize("ends", [[3, 2, 6], [2, 4, 7], [-1, 2, 6], [2, 2**40, 6]])
def test_bad_offsets_raise_and_harm_nothing(ends):
    y = stored(normal(6, 4)).grouped_mm(stored(normal(3, 4, 5)), offs=Tensor(ends))
    with pytest.raises(ShapeError, match="offs must not fall"):
        y.realize()
    assert np.isfinite(y.numpy()).all()


@pytest.mark.parametrize(
    ("b", "options", "error", "message"),
    [
        ((3, 5, 2), {"offs": [1, 2, 6]}, ShapeError, "cannot multiply"),
        ((3, 4, 2), {}, ShapeError, "takes offs"),
        ((3, 4, 2), {"offs": [1, 6]}, ShapeError, "do not fit"),
        ((3, 4, 2), {"offs": [1.0, 2.0, 6.0]}, DTypeError, "integers"),
        ((3, 4, 2), {"offs": [1, 2, 6], "bias": Tensor.ones(6, 2)}, ShapeError, "bias"),
    ],
)
def test_bad_calls(b, options, error, message):
    with pytest.raises(error, match=message):
        Tensor.ones(6, 4).grouped_mm(Tensor.ones(b), **options)
