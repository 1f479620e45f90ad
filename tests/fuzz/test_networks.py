"""Random convolutional networks of 8, 16 and 32 bits, with branches, on every dot instruction.

All values are small whole numbers, so every dtype and every order of summing is exact.
"""

import os
import random

import numpy as np
import pytest
import torch
from support import check, supported_isas
from torch.nn import functional

from weftgrad import Tensor, TinyJit, dtypes

SEEDS = int(os.getenv("FUZZ_PROGRAMS", "80")) // 5
MACHINES = ["native", *supported_isas()]
MACHINES += ["soft/sapphire_rapids", "soft/zen4"] * ("sse2" in MACHINES)
NARROWINGS = [
    lambda x: x,
    lambda x: x.cast(dtypes.bfloat16).float(),
    lambda x: x.cast(dtypes.int8).float(),
    lambda x: (x + 100).cast(dtypes.uint8).float() - 100,
]


def small(rng, *shape):
    return np.random.default_rng(rng.getrandbits(32)).integers(-3, 4, shape).astype(np.float32)


def convolution(rng, channels, rank, keeps_size):
    """Gives its output channels, and a function for either library."""
    groups = rng.choice([1, 1, channels, *(n for n in range(2, 9) if channels % n == 0)])
    outputs = groups * rng.choice([1, 1, 2] if groups == channels else [1, 4, 5, 16, 19])
    taps, dilation = rng.choice([1, 1, 3, 3, 5]), rng.choice([1, 1, 1, 2])
    stride = 1 if keeps_size else rng.choice([1, 1, 2])
    options = {"groups": groups, "stride": stride, "dilation": dilation}
    options["padding"] = taps // 2 * dilation
    is_transposed = not keeps_size and rng.random() < 0.15
    sides = (channels, outputs // groups) if is_transposed else (outputs, channels // groups)
    w, narrow = small(rng, *sides, *[taps] * rank), rng.choice(NARROWINGS)
    weight = Tensor(w).realize()

    def layer(x):
        if torch.is_tensor(x):
            convolve = getattr(functional, f"conv{'_transpose' * is_transposed}{rank}d")
            return convolve(x, torch.tensor(w).double(), **options) % 7 - 3
        convolve = Tensor.conv_transpose2d if is_transposed else Tensor.conv2d
        return convolve(narrow(x), narrow(weight), **options) % 7 - 3

    return outputs, layer


def block(rng, channels, rank):
    if rng.random() < 0.6:
        return convolution(rng, channels, rank, keeps_size=False)
    branches = [convolution(rng, channels, rank, True) for _ in range(rng.randrange(1, 4))]
    branches.insert(rng.randrange(len(branches) + 1), (channels, lambda x: x))

    def joined(x):
        parts = [layer(x) for _, layer in branches]
        return torch.cat(parts, 1) if torch.is_tensor(x) else Tensor.cat(*parts, dim=1)

    return sum(count for count, _ in branches), joined


@pytest.mark.slow(keep=1, sample=8)
@pytest.mark.parametrize(
    ("seed", "machine"),
    [(seed, MACHINES[seed % len(MACHINES)]) for seed in range(SEEDS)],
    indirect=["machine"],
)
def test_random_networks(seed, machine):
    rng = random.Random(seed)
    rank, layers = rng.choice([1, 2, 2]), []
    channels = first = rng.choice([1, 3, 8, 16, 18, 32])
    while len(layers) < 3 and channels < 100:
        channels, layer = block(rng, channels, rank)
        layers.append(layer)
    jitted = TinyJit(lambda x: x.sequential(layers))
    shape = [rng.randrange(1, 4), first, *(rng.randrange(1, 20) for _ in range(rank))]
    axis = rng.choice([0, 2, -1])
    for _ in range(3):  # From the second size on, that axis is symbolic.
        wanted = torch.tensor(x := small(rng, *shape)).double()
        for layer in layers:
            wanted = layer(wanted)
        check(jitted(Tensor(x)), wanted.numpy())
        shape[axis] = rng.randrange(1, 20 if axis else 5)
