"""Pooling, unpooling and interpolation against torch."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from support import against_torch, check, normal, stored

from weftgrad import Tensor, dtypes

NAN, INF = float("nan"), float("inf")


@pytest.mark.parametrize("seed", range(12))
def test_pooling(seed):
    rng = random.Random(seed)
    size = (rng.choice([1, 2, 3, 5]), rng.choice([2, 3, 4]))
    options = {
        "stride": rng.choice([None, 1, 2, (3, 2)]),
        "padding": tuple(rng.randint(0, n // 2) for n in size),
        "ceil_mode": rng.random() < 0.5,
    }
    if seed % 2:
        name, options["dilation"] = "max_pool2d", rng.choice([1, 2])
    else:
        name, options["count_include_pad"] = "avg_pool2d", seed % 4 == 0
    against_torch(
        lambda x: getattr(x, name)(size, **options),
        lambda x: getattr(F, name)(x, size, **options),
        normal(2, 3, rng.randint(9, 14), rng.randint(9, 40)),
    )


@pytest.mark.parametrize(
    ("shape", "ours", "theirs"),
    [
        ((2, 3, 11), lambda x: x.max_pool2d((3,), 2), lambda x: F.max_pool1d(x, 3, 2)),
        ((2, 4, 5, 6), lambda x: x.avg_pool2d((2, 3, 2)), lambda x: F.avg_pool3d(x, (2, 3, 2))),
        ((0, 2, 4, 4), lambda x: x.max_pool2d(), lambda x: F.max_pool2d(x, 2)),
        ((0, 2, 4, 4), lambda x: x.avg_pool2d(), lambda x: F.avg_pool2d(x, 2)),
        (
            (2, 7, 8),
            lambda x: x.max_pool2d(3, padding=(2, 0, 1, 2)),
            lambda x: F.max_pool2d(F.pad(x, (2, 0, 1, 2), value=-INF), 3),
        ),
    ],
)
def test_other_ranks_and_uneven_padding(shape, ours, theirs):
    against_torch(ours, theirs, normal(*shape))


def test_special_values_at_every_position():
    planes = np.tile(normal(35), (3, 36, 1))
    for plane, value in zip(planes, (NAN, INF, -INF), strict=True):
        plane[np.arange(35), np.arange(35)] = plane[35] = value
    x, t = stored(planes.reshape(3, 36, 5, 7)), torch.tensor(planes.reshape(3, 36, 5, 7))
    options = {"stride": 2, "padding": 1, "ceil_mode": True}
    check(x.avg_pool2d(3, **options), F.avg_pool2d(t, 3, **options), atol=1e-6)
    values, places = x.max_pool2d(3, **options, return_indices=True)
    want, want_places = F.max_pool2d(t, 3, **options, return_indices=True)
    check(values, want)
    want_places[0, 35] = want_places[
        1, 35
    ]  # Of several NaNs we name the first, and torch the last.
    check(places, want_places)


def test_dtypes():
    lowest = stored(np.full((1, 3, 3), -128, np.int8))
    check(lowest.max_pool2d(2, padding=1), np.full((1, 2, 2), -128))
    check(lowest.avg_pool2d(3), [[[-128]]])
    assert (lowest.max_pool2d().dtype, lowest.avg_pool2d().dtype) == (dtypes.int8, dtypes.float32)
    for dtype in (dtypes.float16, dtypes.bfloat16):
        mean = Tensor.full((64, 64), 100, dtype).contiguous().avg_pool2d(64)
        assert (mean.dtype, mean.item()) == (dtype, 100)


@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 2},
        {"kernel_size": (3, 2), "stride": 1, "padding": 1},
        {"kernel_size": 3, "stride": (2, 3), "dilation": 2, "ceil_mode": True},
    ],
)
def test_indices_name_the_first_maximum(options):
    a = normal(2, 3, 8, 9).round()
    values, places = Tensor(a).max_pool2d(**options, return_indices=True)
    want, want_places = F.max_pool2d(torch.tensor(a), **options, return_indices=True)
    assert places.dtype is dtypes.int32
    check(values, want)
    check(places, want_places)


@pytest.mark.parametrize(
    ("options", "size"),
    [({}, None), ({"stride": 3, "padding": 1}, (8, 10)), ({"stride": 2}, (2, 3, 9, 11))],
)
def test_unpooling(options, size):
    def there_and_back(pool, unpool):
        def run(x):
            values, places = pool(x, 2, **options, return_indices=True)
            return unpool(values, places, 2, **options, output_size=size)

        return run

    ours = there_and_back(Tensor.max_pool2d, Tensor.max_unpool2d)
    against_torch(ours, there_and_back(F.max_pool2d, F.max_unpool2d), normal(2, 3, 8, 10))


def test_unpooling_keeps_one_copy_of_a_shared_maximum():
    x = Tensor([[1, INF, 2], [3, 4, 5]])
    values, places = x.max_pool2d(2, 1, return_indices=True)
    check(values.max_unpool2d(places, 2, 1), [[0, INF, 0], [0, 0, 0]])


@pytest.mark.parametrize("mode", ["linear", "corners", "nearest", "nearest-exact"])
@pytest.mark.parametrize(
    ("old", "new"), [((52,), (29,)), ((26, 1), (22, 5)), ((3, 4, 6), (1, 4, 15))]
)
def test_interpolate(old, new, mode):
    options = {"mode": mode} if mode != "corners" else {"mode": "linear", "align_corners": True}
    prefix = ["", "bi", "tri"][len(old) - 1] if options["mode"] == "linear" else ""
    theirs = options | {"mode": prefix + options["mode"]}
    against_torch(
        lambda x: x.interpolate(new, **options),
        lambda x: F.interpolate(x, new, **theirs),
        normal(2, 3, *old),
    )


def test_interpolating_integers_rounds():
    x = Tensor([0, 255, 254], dtype="uint8")
    assert x.interpolate((6,)).dtype is dtypes.uint8
    check(x.interpolate((6,)), [0, 64, 191, 255, 254, 254])
    check(x.interpolate((4,), "nearest"), [0, 0, 255, 254])
