"""Variances and norms of data far from zero, and at extreme scales, against torch in float64."""

import statistics

import numpy as np
import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from support import check, normal, stored

from weftgrad import Tensor, nn, vmap


def assert_accurate(ours, theirs, array, tolerance=2e-5):
    """The value and the gradient, each relative to its largest element."""
    x, leaf = stored(array), torch.tensor(array, dtype=torch.float64, requires_grad=True)
    got, want = ours(x), (theirs or ours)(leaf)
    upstream = normal(*want.shape, seed=1)
    (slope,) = got.gradient(x, gradient=Tensor(upstream))
    (right,) = torch.autograd.grad(want, leaf, torch.tensor(upstream).double())
    got.realize(slope)
    for mine, exact in ((got, want.detach()), (slope, right)):
        check(mine.numpy().astype(float), exact, atol=tolerance * exact.abs().max().item())


def readings(*shape):
    return normal(*shape) * np.float32(0.05) + np.float32(20000.7)


FAR_FROM_ZERO = {
    "batch": (nn.BatchNorm(4), lambda x: F.batch_norm(x, None, None, training=True)),
    "layer": (nn.LayerNorm(28), lambda x: F.layer_norm(x, (28,))),
    "channels": (nn.LayerNorm2d(4), lambda x: F.layer_norm(x.movedim(1, 3), (4,)).movedim(3, 1)),
    "whole": (lambda x: x.layernorm(None), lambda x: F.layer_norm(x, x.shape)),
    "group": (nn.GroupNorm(2, 4), lambda x: F.group_norm(x, 2)),
    "instance": (nn.InstanceNorm(4), F.instance_norm),
    "var": (lambda x: x.var((0, 2, 3)), None),
    "std of columns": (lambda x: x.reshape(-1, 4).std(0), None),
}


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64", "uint64"])
def test_integers_far_from_zero(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    rows = [[high - 9, high - 2, high], [low, low + 1, low + 7], [low, 0, high]]
    spread, mean = Tensor(np.array(rows, dtype)).std_mean(1)
    assert spread.tolist() == pytest.approx([statistics.stdev(row) for row in rows], rel=1e-6)
    assert mean.tolist() == pytest.approx([sum(row) / 3 for row in rows], rel=1e-6, abs=1)
    assert np.isnan(Tensor(np.zeros(0, dtype)).var().item())


@pytest.mark.parametrize("name", FAR_FROM_ZERO)
def test_far_from_zero(name):
    with Tensor.train():
        assert_accurate(*FAR_FROM_ZERO[name], readings(64, 4, 28, 28))


@pytest.mark.parametrize("momentum", [0.5, None])
def test_running_statistics_far_from_zero(momentum):
    layer, reference = (
        nn.BatchNorm(3, momentum=momentum),
        torch.nn.BatchNorm1d(3, momentum=momentum),
    )
    for batch in readings(4, 5000, 3):
        reference.double()(torch.tensor(batch).double())
        with Tensor.train():
            layer(stored(batch)).realize()
    check(layer.running_mean, reference.running_mean, rtol=2e-7)
    check(layer.running_var, reference.running_var, rtol=1e-5)


@pytest.mark.parametrize(("shape", "axis"), [((1000, 300), 0), ((3, 30_000), 1), ((99_999, 3), 0)])
def test_equal_values_have_no_spread(shape, axis):
    values = np.resize(np.float32([0.1, 20000.7, -3.3e20]), shape[1 - axis])
    x = stored(np.broadcast_to(np.expand_dims(values, axis), shape))
    std, mean = x.std_mean(axis)
    check(std, np.zeros_like(values))
    check(mean, values)
    check(x.layernorm(axis), np.zeros(shape))


@pytest.mark.parametrize("scale", [1e-35, 1e-25, 1e20, 1e36])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda x: x.std(1), None),
        (lambda x: x.std(0), None),
        (lambda x: x.norm(dim=1), None),
        (lambda x: x.normalize(eps=0), lambda x: F.normalize(x, eps=0)),
    ],
    ids=["std of rows", "std of columns", "norm", "normalize"],
)
def test_extreme_scales(ours, theirs, scale):
    assert_accurate(ours, theirs, (normal(70, 500) + 3) * np.float32(scale))


@pytest.mark.parametrize("scale", [1e-18, 1e18])
def test_a_variance_that_is_only_just_in_range(scale):
    assert_accurate(lambda x: x.var(1), None, normal(2, 5000) * np.float32(scale))


def test_each_row_has_its_own_scale():
    x = normal(3, 64) * np.float32([[1e20], [1e-25], [1]])
    check(stored(x).std(1), torch.tensor(x).std(1), rtol=1e-5)
    check(vmap(Tensor.std)(stored(x)), torch.tensor(x).std(1), rtol=1e-5)
    check(stored(np.float32([3e38, 3e38, -2e38])).std(), 2.886751e38, rtol=1e-5)
    check(stored(np.float64([1e200, 3e200])).std(correction=0), 1e200, rtol=1e-14)


def test_values_that_are_not_finite():
    x = np.float32([[1, np.inf], [-np.inf, 2], [np.nan, 0], [np.inf, -np.inf]])
    var, mean = stored(x).var_mean(1)
    check(var, [np.nan] * 4)
    check(mean, [np.inf, -np.inf, np.nan, np.nan])
    check(stored(x).norm(axis=1), [np.inf, np.inf, np.nan, np.inf])


@pytest.mark.parametrize("shape", [(1000, 8), (1000, 1000), (100_000, 3)])
def test_the_mean_of_a_column_does_not_drift(shape):
    check(stored(np.full(shape, 0.1, "f")).mean(0), np.full(shape[1], 0.1), rtol=2e-6)
