import itertools
import random

import numpy as np
import pytest

from weftgrad.ir.coordinates import flatten, matching_runs, reshape_coordinates, unflatten
from weftgrad.ir.index import Axis, Var, evaluate, prod


def axes_of(shape):
    return tuple(Axis(f"a{i}", size) for i, size in enumerate(shape))


def regrouped(rng, factors):
    """A random shape whose size is the product of `factors`."""
    groups = [[] for _ in range(rng.randrange(1, 5))]
    for factor in factors:
        rng.choice(groups).append(factor)
    return tuple(map(prod, groups))


@pytest.mark.parametrize("symbolic", [False, True])
def test_reshaped_coordinates_match_numpy(symbolic):
    rng, n, m = random.Random(0), Var("n", 1, 3), Var("m", 1, 4)
    pool = [2, 2, 3, n, n + 1, m] if symbolic else [2, 2, 2, 3, 3, 5]
    for _ in range(150):
        factors = rng.sample(pool, rng.randrange(4))
        shape, to = regrouped(rng, factors), regrouped(rng, factors)
        found = reshape_coordinates(axes := axes_of(shape), shape, to)
        sizes = {n: rng.randint(1, 3), m: rng.randint(1, 4)}
        old, new = ([evaluate(size, sizes) for size in s] for s in (shape, to))
        for position, place in enumerate(itertools.product(*map(range, old))):
            values = sizes | dict(zip(axes, place, strict=True))
            assert tuple(evaluate(x, values) for x in found) == np.unravel_index(position, new)


@pytest.mark.parametrize("shape", [(), (7,), (2, 3, 4), (5, 1, 6), (3, Var("n", 1, 9), 4)])
def test_flatten_and_unflatten_cancel_without_a_division(shape):
    axes = tuple(0 if axis.extent == 1 else axis for axis in axes_of(shape))
    assert unflatten(flatten(axes, shape), shape) == axes
    if shape:
        position = Axis("position", prod(shape))
        assert flatten(unflatten(position, shape), shape) is position


def test_a_reshape_mixes_only_the_axes_that_it_must():
    runs = list(matching_runs((2, 3, 1, 4, 6, 5), (6, 8, 3, 5, 1)))
    assert runs == [([0, 1], [0]), ([3, 4], [1, 2]), ([5], [3])]
