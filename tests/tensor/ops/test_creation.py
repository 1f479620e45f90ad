"""Constants and ranges against torch and NumPy."""

import numpy as np
import pytest
import torch
from support import check, close

from weftgrad import Tensor, Variable, dtypes

INTS = Tensor([[1, 2, 3]], dtype="int16")


@pytest.mark.parametrize(
    ("make", "want"),
    [
        (lambda: Tensor.zeros(2, 3), np.zeros((2, 3), "float32")),
        (lambda: Tensor.zeros((2, 0), dtype="bool"), np.zeros((2, 0), "bool")),
        (lambda: Tensor.ones(), np.ones((), "float32")),
        (lambda: Tensor.ones([np.int64(2)], dtype=dtypes.uint8, buffer=False), np.ones(2, "uint8")),
        (lambda: Tensor.full((2,), 4), np.full(2, 4, "int32")),
        (lambda: Tensor.full(2, True), np.full(2, True)),
        (lambda: Tensor.full((1,), 2**40), np.full(1, 2**40)),
        (lambda: Tensor.full((2,), 0.1, dtype="float64"), np.full(2, 0.1)),
        (lambda: Tensor.full((), -np.inf), np.full((), -np.inf, "float32")),
        (lambda: Tensor.const(3, dtypes.int8), np.int8(3)),
        (lambda: Tensor.const(dtypes.half, 3), np.float16(3)),
        (lambda: Tensor.const(1.5), np.float32(1.5)),
        (lambda: INTS.zeros_like(), np.zeros((1, 3), "int16")),
        (lambda: INTS.ones_like(dtype="float32"), np.ones((1, 3), "float32")),
        (lambda: INTS.full_like(7.9), np.full((1, 3), 7, "int16")),
        (lambda: INTS.const_like(7), np.full((1, 3), 7, "int16")),
        (lambda: Tensor.eye(3), np.eye(3, dtype="float32")),
        (lambda: Tensor.eye(2, 5, dtype="bool"), np.eye(2, 5, dtype="bool")),
        (lambda: Tensor.eye(0), np.eye(0, dtype="float32")),
        (lambda: Tensor.arange(-128, 128, dtype="int8"), np.arange(-128, 128).astype("int8")),
        (lambda: Tensor.arange(255, -1, -1, dtype="uint8"), np.arange(256)[::-1].astype("uint8")),
        (lambda: Tensor.arange(2**53, 2**53 + 3, dtype="int64"), np.arange(2**53, 2**53 + 3)),
        (lambda: Tensor.arange(3000, dtype="half"), np.arange(3000).astype("float16")),
        (lambda: Tensor.arange(5, 2), np.arange(0, dtype="int32")),
        (lambda: Tensor.arange(np.int64(3)), np.arange(3, dtype="int32")),
        (lambda: Tensor.linspace(5, 10, 4, dtype="int32"), np.array([5, 6, 8, 10], "int32")),
    ],
)
def test_value_and_dtype(make, want):
    got = make().numpy()
    assert got.dtype == want.dtype
    check(got, want)


def test_empty_has_the_shape_and_dtype():
    for made in (Tensor.empty(1, 3, dtype="int16"), INTS.empty_like()):
        assert (made.numpy().shape, made.dtype) == ((1, 3), dtypes.int16)


@pytest.mark.parametrize(
    "ends", [(10,), (5, 10, 3), (10, 5, -3), (11, 5, -3), (5.5, 175.5, 2.5), (1, -1, -0.3), (0.0,)]
)
def test_arange(ends):
    close(Tensor.arange(*ends), torch.arange(*ends))
    assert Tensor.arange(*ends).dtype.is_float == torch.arange(*ends).is_floating_point()


@pytest.mark.parametrize("ends", [(5, 10, 3), (5, 10, 1), (5, 10, 0), (0.1, -7.3, 37), (2, 2, 4)])
def test_linspace(ends):
    got, want = Tensor.linspace(*ends).numpy(), torch.linspace(*ends).numpy()
    close(got, want)
    check(got[-1:], want[-1:])


def test_symbolic_length():
    n = Variable("n", 1, 9).bind(4)
    assert (Tensor.arange(n).sum().item(), Tensor.ones(n, 2).sum().item()) == (6, 8)


def test_options_are_kept():
    x = Tensor.ones(2, device="CPU:1", requires_grad=True)
    assert x.requires_grad
    for made in (x, x.zeros_like(), x.rand_like(), x.randn_like(), Tensor.eye(2, device="CPU:1")):
        assert made.device == "CPU:1"
    assert x.full_like(2, device="CPU").device == "CPU"
