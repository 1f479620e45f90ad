"""Depthwise and narrowly grouped convolutions, and their gradients, against torch."""

import pytest
import torch
from support import close, normal, stored, supported_isas
from torch.nn import functional

from weftgrad import Tensor, TinyJit, Variable

MACHINES = [*supported_isas(), "EMU/zen4"]
# The image's shape, the weights', and the options.
CASES = {
    "3 by 3": ((2, 32, 9, 13), (32, 1, 3, 3), {"padding": 1}),
    "ragged channels": ((1, 19, 6, 5), (19, 1, 3, 3), {"padding": 1}),
    "few channels": ((1, 3, 8, 8), (3, 1, 3, 3), {}),
    "many channels": ((1, 300, 3, 4), (300, 1, 3, 3), {"padding": 1}),
    "strided": ((2, 24, 11, 10), (24, 1, 5, 5), {"padding": 2, "stride": 2}),
    "dilated": ((1, 16, 9, 9), (16, 1, 3, 3), {"padding": (2, 1), "dilation": 2}),
    "wider than the image": ((1, 16, 2, 3), (16, 1, 7, 7), {"padding": 3}),
    "multiplied": ((1, 16, 7, 9), (32, 1, 3, 3), {"padding": 1}),
    "groups of two": ((2, 32, 7, 6), (32, 2, 3, 3), {"padding": 1}),
    "long taps in 1-D": ((2, 20, 70), (20, 1, 31), {"padding": 15}),
    "many pixels": ((2, 16, 48, 50), (16, 1, 3, 3), {"padding": 1}),
}


@pytest.mark.slow(keep=2, sample=10)
@pytest.mark.parametrize(
    ("name", "machine"),
    [(x, MACHINES[(i + j) % len(MACHINES)]) for i, x in enumerate(CASES) for j in range(2)],
    indirect=["machine"],
)
def test_values_and_gradients_after_a_pointwise_layer(name, machine, kernels):
    """That layer puts the channels last, as they are within a network."""
    image, weights, options = CASES[name]
    mixing = (image[1], image[1], *[1] * (len(image) - 2))
    arrays = [normal(*image), normal(*mixing) / image[1] ** 0.5, normal(*weights)]
    convolve = functional.conv1d if len(image) == 3 else functional.conv2d
    options |= {"groups": image[1] // weights[1]}
    x, mix, w = theirs = [torch.tensor(x, requires_grad=True) for x in arrays]
    (wanted := convolve(convolve(x, mix), w, **options).tanh()).square().sum().backward()
    x, mix, w = ours = [Tensor(x, requires_grad=True) for x in arrays]
    got = x.conv2d(mix).conv2d(w, **options).tanh()
    Tensor.realize(got, *(gradients := got.square().sum().gradient(*ours)))
    close(got, wanted.detach())
    for gradient, leaf in zip(gradients, theirs, strict=True):
        close(gradient, leaf.grad)
    assert any("depthwise" in name for name in kernels) or image[1] < 4


@pytest.mark.slow
def test_the_length_may_be_symbolic_and_shorter_than_a_tile():
    image, mix, weights = normal(1, 16, 40), normal(16, 16, 1), normal(16, 1, 5)
    options = {"groups": 16, "padding": 2}
    step = TinyJit(lambda x, n: x[..., :n].conv2d(stored(mix)).conv2d(stored(weights), **options))
    for n in 40, 39, 1, 3, 9, 16:
        x = functional.conv1d(torch.tensor(image[..., :n]), torch.tensor(mix))
        got = step(stored(image), Variable("n", 1, 40).bind(n))
        close(got, functional.conv1d(x, torch.tensor(weights), **options))
