"""Square brackets and masks: reading, writing and their gradients against NumPy."""

import numpy as np
import pytest
import torch
from support import against_torch, check, normal, stored

from weftgrad import Context, GlobalCounters, Tensor, TinyJit, Variable, dtypes

SHAPE = (3, 4, 5)
NUMBERS = np.arange(60).reshape(SHAPE)
ROWS, GRID = np.array([2, 0, -1, 2]), np.array([[1], [-3], [1]], np.int8)
MASK = normal(*SHAPE) > 0
LINE = np.array([True, False, True, True])

KEYS = [
    np.s_[1, -2, 3],
    np.s_[None, ..., ::-2, None],
    np.s_[5:, -9:2],
    np.s_[np.int64(1), np.int8(1) :],
    np.s_[[2, 2, 0]],
    np.s_[[]],
    np.s_[:, [[0], [3]]],
    np.s_[np.array(1)],
    np.s_[..., ROWS],
    np.s_[ROWS, ROWS],
    np.s_[GRID, :, ROWS],
    np.s_[GRID, None, ROWS],
    np.s_[1:, GRID, ROWS],
    np.s_[::-1, (0, 0, 3), 1::2],
    np.s_[1, ROWS],
    np.s_[GRID, ROWS, range(4)],
    np.s_[MASK],
    np.s_[MASK & False],
    np.s_[MASK[..., 0]],
    np.s_[::2, MASK[0], None],
    np.s_[:, LINE, ::-2],
    np.s_[[True, False, True]],
    np.s_[[0, 2, 2], LINE],
    np.s_[[True, False, True], :, GRID],
    np.s_[-1, LINE],
    np.s_[True],
    np.s_[:, False],
]


def with_tensors(key):
    parts = key if isinstance(key, tuple) else (key,)
    return tuple(Tensor(part) if isinstance(part, np.ndarray) else part for part in parts)


@pytest.mark.parametrize("key", KEYS)
def test_reading(key):
    a, sources = normal(*SHAPE), NUMBERS[key]
    x, weights = stored(a), np.asarray(sources % 7 + 1, np.float32)
    picked = x[with_tensors(key)]
    (gradient,) = picked.gradient(x, gradient=Tensor(weights))
    picked.realize(gradient)
    check(picked, a[key])
    check(gradient, np.bincount(sources.ravel(), weights.ravel(), a.size).reshape(SHAPE))


@pytest.mark.parametrize("key", KEYS)
def test_writing(key):
    """Where a place is named twice the last value stays, and only that one gets a gradient."""
    shape = NUMBERS[key].shape
    values = np.arange(1, np.prod(shape) + 1, dtype=np.float32).reshape(shape)
    want = -np.ones(SHAPE, np.float32)
    old, new = stored(want), stored(values)
    x, filled = old.clone(), old.clone()
    x[with_tensors(key)], filled[with_tensors(key)], want[key] = new, 9, values
    by_old, by_new = x.sum().gradient(old, new)
    x.realize(filled, by_old, by_new)
    check(x, want)
    check(filled, np.where(want > 0, 9, -1))
    check(by_old, want < 0)
    check(by_new, np.isin(values, want))


def test_keys_that_torch_reads_otherwise_than_numpy():
    """An int selects first, and so does not count as standing apart from a list."""
    against_torch(lambda x: x[1, :, [0, 2]], None, normal(*SHAPE))
    x = Tensor(NUMBERS)
    check(x[[Tensor([0, 2]), slice(None), 1]], NUMBERS[[0, 2], :, 1])
    check(x[ROWS], NUMBERS[ROWS])


def test_written_values_are_broadcast_and_cast():
    x, want = stored(NUMBERS), NUMBERS.copy()
    for key, value in [
        (np.s_[0], [1, 2, 3, 4, 5]),
        (np.s_[1, ::2], np.full((1, 1, 2, 1), 7.9)),
        (np.s_[:, LINE], np.arange(3).reshape(3, 1, 1)),
        (np.s_[MASK[..., 0]], np.arange(5)),
        (np.s_[[0, 1], 2], True),
    ]:
        x[with_tensors(key)] = Tensor(value) if isinstance(value, np.ndarray) else value
        want[key] = value
        check(x, want)


def test_writing_reads_its_own_target_first():
    x, want = stored(NUMBERS), NUMBERS.copy()
    for a in (x, want):
        a[[2, 0, 1]] = a[:] + 0
        a[[0, 0], 1] += 5
        a[a > 30] *= -1
        a[1].T[[4, 0]] = a[2, :, 0]
    check(x, want)
    order = stored(np.array([1, 2, 3, 0], np.int32))
    order[order] = order
    check(order, [0, 1, 2, 3])


@Context(CHECK=0)
def test_unchecked_index_out_of_range_reads_zero_and_writes_nothing():
    a = np.full((2, 3), np.inf, np.float32)
    check(stored(a)[[2, -3, 2**32, -2], 0], [0, 0, 0, np.inf])
    check(stored(a)[[0, 1, 0], [3, -4, 2]], [0, 0, np.inf])  # It must not run into another row.
    check(stored(a)[0, Tensor([2**64 - 1], dtype="uint64")], [0])
    check(stored(a[:0])[[0]], [[0, 0, 0]])
    for key in [np.s_[[2, -3, 2**32]], np.s_[[0, 1], [3, -4]], np.s_[0, [3, -4]], np.s_[1:, [3]]]:
        x = stored(a)
        x[key] = 1
        check(x, a)


def test_bound_variables():
    x, i = stored(NUMBERS), Variable("i", 0, 3).bind(2)
    check(x[i, [1, 0]], NUMBERS[2, [1, 0]])
    check(x[[1], :i].sum(1), NUMBERS[[1], :2].sum(1))
    x[[0], :i] = 0
    check(x[0].sum(1), [0, 0, 60, 85])


def test_positions_beyond_32_bits():
    """Of 2.5 billion elements that are never stored."""
    n = 50_000
    rows, columns = np.random.default_rng(0).integers(0, 100, (2, n), dtype=np.uint8)
    table = stored(rows)[:, None] + stored(columns)
    i, j = np.array([n - 1, 3, 45_000], np.int32), np.array([n - 2, 0, 17], np.int32)
    places, want = Tensor(i.astype(np.int64) * n + j), rows[i] + columns[j]
    check(table[Tensor(i), Tensor(j)], want)
    check(table.flatten()[places], want)
    check(table.flatten().gather(0, places), want)
    check(table.flatten().flip(0)[:3], (rows[-1] + columns[-3:])[::-1])
    check(table.flatten().pad((5, 1))[-3:], [*(rows[-1] + columns[-2:]), 0])
    check(table.T.diagonal(-2)[-3:], rows[-5:-2] + columns[-3:])
    check(table.repeat(2, 1).triu(-n)[-2:, -2:], np.triu(rows[-2:, None] + columns[-2:]))
    check(Tensor.arange(n * n, dtype="int64")[-1], n * n - 1)
    assert table.argmax().dtype is table.nonzero(size=1).dtype is dtypes.int64


def test_work_is_linear_in_the_tensor_and_the_index():
    n = 20_000
    x, index = stored(normal(n)), stored(np.arange(n, dtype=np.int32)[::-1])
    written = x.clone()
    written[index] = x
    before = GlobalCounters.global_ops + GlobalCounters.global_mem
    written.realize(x[index], *x[index].sum().gradient(x), x.masked_select(x > 0, size=n))
    assert GlobalCounters.global_ops + GlobalCounters.global_mem - before < 500 * n


@pytest.mark.parametrize("axes", ["i", ":i", "ii", "i:i", "0i", "0:i"])
def test_writing_a_few_elements_does_not_touch_the_rest(axes):
    x, index = stored(np.zeros((100, 100, 100), np.float32)), Tensor([3, 4])
    before = GlobalCounters.global_mem
    x[tuple({"i": index, ":": slice(None), "0": 0}[axis] for axis in axes)] = 1
    x.realize()
    assert GlobalCounters.global_mem - before < x.nbytes() / 10


@pytest.mark.parametrize(
    ("shape", "mask_shape"),
    [((3, 37), (3, 37)), ((4, 1), (5,)), ((3,), ()), ((), ()), ((0, 2), (2,))],
)
def test_masked_select(shape, mask_shape):
    mask = np.asarray(normal(*mask_shape) > -0.5)
    against_torch(lambda x, m: x.masked_select(m), None, normal(*shape), mask)


@pytest.mark.parametrize("shape", [(41,), (3, 1, 7), (), (2, 0)])
def test_nonzero(shape):
    a = np.random.default_rng(0).choice(np.array([0, -0.0, 0.5, np.nan], np.float32), shape)
    for values in (a, np.zeros_like(a)):
        found = Tensor(values).nonzero()
        assert found.dtype is dtypes.int32
        check(found, torch.tensor(values).nonzero())


def test_a_given_size_cuts_or_fills():
    x = stored(np.array([[0, 5], [6, 7]], np.int32))
    check(x.masked_select(x > 0, size=2), [5, 6])
    check(x.masked_select(x > 5, size=3, fill_value=-1), [6, 7, -1])
    check(x.nonzero(size=1), [[0, 1]])
    check(x.nonzero(size=4, fill_value=-1), [[0, 1], [1, 0], [1, 1], [-1, -1]])
    check(x[:0].nonzero(size=1, fill_value=9), [[9, 9]])


def test_masks_in_a_jitted_function():
    @TinyJit
    def step(x):
        y = x.clone()
        y[y < 0] = 0
        y[x[:, 0] > 0] = x[0]
        return y, x.masked_select(x > 0, size=3), (x > 0).nonzero(size=3)

    for seed in range(5):
        a = normal(4, 6, seed=seed)
        y, selected, places = step(Tensor(a))
        check(y, np.where(a[:, :1] > 0, a[0], np.maximum(a, 0)))
        check(selected, a[a > 0][:3])
        check(places, np.argwhere(a > 0)[:3])
