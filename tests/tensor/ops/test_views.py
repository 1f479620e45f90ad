"""Random chains of views against NumPy: read, reduced, differentiated and written through."""

import math
import random

import numpy as np
import pytest
from support import check, stored, supported_isas

from weftgrad import Context, Tensor


def factored(rng, count):
    shape = []
    for _ in range(rng.randint(0, 3)):
        shape.append(rng.choice([n for n in range(1, count + 1) if count % n == 0] or [2]))
        count //= shape[-1]
    return rng.sample([*shape, count], len(shape) + 1)


# Each step gives the same view of a tensor and of an array.


def reshape(rng, t, a):
    shape = factored(rng, a.size)
    return t.reshape(shape), a.reshape(shape)


def permute(rng, t, a):
    order = rng.sample(range(a.ndim), a.ndim)
    return t.permute(order), a.transpose(order)


def flip(rng, t, a):
    axes = rng.sample(range(a.ndim), rng.randint(1, a.ndim))
    return t.flip(axes), np.flip(a, axes)


def sliced(rng, t, a):
    def part(n):
        step = rng.choice([None, None, 1, 2, 3, -1, -2, -5])
        ends = [rng.choice([None, 0, n // 4, -n - 2]), rng.choice([None, -1, n + 3, n - n // 4])]
        return slice(*(ends[::-1] if step and step < 0 else ends), step)

    key = [part(n) for n in a.shape]
    if a.ndim > 1 and a.shape[0] and rng.random() < 0.3:
        key[0] = rng.randrange(-a.shape[0], a.shape[0])
    return t[tuple(key)], a[tuple(key)]


def shrink(rng, t, a):
    pairs = [(rng.randint(0, n // 3), n - rng.randint(0, n // 3)) for n in a.shape]
    return t.shrink(pairs), a[tuple(slice(*pair) for pair in pairs)]


def diagonal(rng, t, a):
    if a.ndim < 2:
        return t, a
    options = rng.randint(-1, 1), *rng.sample(range(a.ndim), 2)
    return t.diagonal(*options), a.diagonal(*options)


def unfold(rng, t, a, overlapping=True):
    axis = rng.randrange(a.ndim)
    size = rng.randint(min(1, a.shape[axis]), min(4, a.shape[axis]))
    step = rng.randint(1, 3) if overlapping else size + rng.randint(not size, 1)
    windows = np.lib.stride_tricks.sliding_window_view(a, size, axis)
    return t.unfold(axis, size, step), windows[(slice(None),) * axis + (slice(None, None, step),)]


def unfold_apart(rng, t, a):
    return unfold(rng, t, a, overlapping=False)


def expand(rng, t, a):
    axis = rng.randint(0, a.ndim)
    a = np.expand_dims(a, axis)
    shape = [rng.randint(1, 3) if n == 1 else n for n in a.shape]
    return t.unsqueeze(axis).expand(shape), np.broadcast_to(a, shape)


def pad(rng, t, a):
    widths = [(rng.choice([0, 0, 1, 3]), rng.choice([0, 0, 2])) for _ in a.shape]
    value = rng.choice([0, -1, -7])
    return t.pad(widths, value=value), np.pad(a, widths, constant_values=value)


WRITABLE = [reshape, reshape, permute, permute, flip, sliced, shrink, unfold_apart, diagonal]
EVERY = [*WRITABLE, unfold, expand, pad, pad]


def random_chain(seed, steps):
    """A tensor that holds 1, 2, 3, ..., a view of it, and what that view should hold."""
    rng = random.Random(seed)
    shape = [rng.choice([1, 2, 3, 4, 6, 9]) for _ in range(rng.randint(0, 2))]
    shape.append(rng.choice([5, 8, 12, 37]))
    want = np.arange(1, math.prod(shape) + 1, dtype=np.float32).reshape(shape)
    base = view = stored(want)
    for _ in range(rng.randint(2, 7)):
        view, want = (rng.choice(steps) if want.size < 3000 else sliced)(rng, view, want)
        assert view.shape == want.shape
    return rng, base, view, want


@pytest.mark.parametrize("seed", range(50))
def test_reading(seed):
    rng, _, view, want = random_chain(seed, EVERY)
    with Context(CPU_ISA=rng.choice(supported_isas())):
        check(view, want)


@pytest.mark.parametrize("seed", range(1000, 1025))
def test_reducing(seed):
    rng, _, view, want = random_chain(seed, EVERY)
    axes = tuple(rng.sample(range(want.ndim), rng.randint(1, want.ndim)))
    name = rng.choice(["sum", "max", "min"] if want.size else ["sum"])
    check(getattr(view, name)(axes), getattr(want, name)(axes))


@pytest.mark.parametrize("seed", range(2000, 2020))
def test_gradient_goes_back_to_where_each_element_came_from(seed):
    _, base, view, want = random_chain(seed, EVERY)
    weights = np.random.default_rng(seed).integers(1, 9, want.shape).astype(np.float32)
    sources = want[want > 0].astype(int) - 1  # Padding is never positive.
    expected = np.bincount(sources, weights[want > 0], base.numel()).reshape(base.shape)
    check(view.gradient(base, gradient=Tensor(weights))[0], expected)


@pytest.mark.parametrize("seed", range(3000, 3030))
def test_writing(seed):
    rng, base, view, want = random_chain(seed, WRITABLE)
    new, expected = rng.choice([(view * -2, want * -2), (view.flip(-1), want[..., ::-1])])
    before, whole = base + 0, base.numpy()
    view.assign(new)
    after = whole.flatten()
    after[want.astype(int) - 1] = expected
    check(base, after.reshape(base.shape))
    check(view, expected)
    check(before, whole)


def test_views_that_are_kept_do_not_make_each_write_a_copy():
    cache = stored(np.zeros((2, 1000), np.float32))
    keys, values, addresses = cache[0], cache[1], []
    for i in range(6):
        keys[i] = values[i] + 1
        values[i + 1] = keys[i]
        addresses.append(cache.realize()._value.buffer.address)
    check(keys[:6], np.arange(1, 7))
    assert len(set(addresses[1:])) == 1
