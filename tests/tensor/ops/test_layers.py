"""The normalising methods of Tensor against torch."""

import numpy as np
import pytest
import torch.nn.functional as F  # noqa: N812
from support import against_torch, check, normal

from weftgrad import Tensor


@pytest.mark.parametrize(
    "options", [{}, {"p": 1, "dim": 0}, {"p": 3, "dim": -1, "eps": 1.5}, {"p": -1}]
)
def test_normalize(options):
    against_torch(
        lambda x: x.normalize(**options), lambda x: F.normalize(x, **options), normal(3, 4, 5)
    )


def test_normalizing_zeros():
    against_torch(
        lambda x: x.normalize(eps=0.1), lambda x: F.normalize(x, eps=0.1), normal(2, 3) * 0
    )
    check(Tensor.zeros(2, 3, dtype="half").normalize(), np.zeros((2, 3)))


@pytest.mark.parametrize(("axis", "shape"), [(-1, (19,)), ((1, 2), (4, 19))])
def test_layernorm(axis, shape):
    ours, theirs = (lambda x: x.layernorm(axis, 1e-3)), (lambda x: F.layer_norm(x, shape, eps=1e-3))
    against_torch(ours, theirs, normal(3, 4, 19))


@pytest.mark.parametrize(("axis", "shape"), [(1, (3, 1)), (-1, (4,)), ((0, 1), (2, 3, 1))])
def test_batchnorm(axis, shape):
    def reference(x, *given):
        weight, bias, mean, invstd = (part.reshape(shape) for part in given)
        return (x - mean) * invstd * weight + bias

    given = [normal(*shape, seed=seed).squeeze() for seed in range(4)]
    against_torch(lambda x, *rest: x.batchnorm(*rest, axis), reference, normal(2, 3, 4), *given)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_narrow_floats_do_not_overflow_inside(dtype):
    x = Tensor([[49152, -49152]] * 2, dtype=dtype)
    results = (
        x.layernorm(),
        x.normalize(1) * 2,
        x.batchnorm(None, None, -x[0], x[0] * 0 + 2**-14) / 6,
    )
    for result in results:
        assert result.dtype is x.dtype
        check(result, [[1, -1]] * 2)


def test_sequential():
    check(Tensor([1, 2]).sequential([lambda x: x + 1, Tensor.square]), [4, 9])
