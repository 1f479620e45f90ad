"""Each GPU template on random sizes, dtypes and targets, against torch. `make fuzz` runs more."""

import os
import random
from dataclasses import replace

import numpy as np
import pytest
import torch.nn.functional as F  # noqa: N812
from device_programs import Program
from support import check

from weftgrad import Context, Tensor
from weftgrad.backends.emulator import targets

SEEDS = range(int(os.environ.get("FUZZ_PROGRAMS", 150)) // 5)
GPUS = [name for name, target in targets.TARGETS.items() if target.threads]


def _product(rng):
    m, k, n = (rng.choice([1, 2, 7, 16, 24, 33, 64, 130, 200]) for _ in range(3))
    k, batch = rng.choice([k, k, 1030]), rng.choice([(), (), (3,)])
    turned = rng.random() < 0.5, rng.random() < 0.5

    def product(a, b):
        a, b = (x.transpose(-1, -2) if t else x for x, t in zip((a, b), turned, strict=True))
        return a @ b

    left, right = (s[::-1] if t else s for s, t in zip([(m, k), (k, n)], turned, strict=True))
    return product, None, [(*batch, *left), right]


def _convolution(rng):
    groups, taps = rng.choice([1, 1, 2]), rng.randint(1, 3)
    inputs, outputs = (rng.choice([1, 3, 8, 20]) for _ in range(2))
    options = {name: rng.randint(1, 2) for name in ("stride", "dilation")}
    options |= {"padding": rng.randint(0, 2), "groups": groups}
    image = rng.randint(1, 3), groups * inputs, rng.randint(5, 14), rng.randint(5, 14)
    shapes = [image, (groups * outputs, inputs, taps, taps)]
    return lambda *x: Tensor.conv2d(*x, **options), lambda *x: F.conv2d(*x, **options), shapes


def _attention(rng):
    queries, keys = (rng.choice([8, 31, 64, 65, 130]) for _ in range(2))
    depth, width = (rng.choice([1, 8, 20, 64, 72]) for _ in range(2))
    options = {"is_causal": rng.random() < 0.5, "enable_gqa": True}
    shapes = [(rng.choice([1, 2]), queries, depth), (1, keys, depth), (1, keys, width)]
    ours, theirs = Tensor.scaled_dot_product_attention, F.scaled_dot_product_attention
    return lambda *x: ours(*x, **options), lambda *x: theirs(*x, **options), shapes


def _along_an_axis(rng):
    shape = [rng.choice([1, 3, 16, 35]) for _ in range(rng.randint(0, 2))]
    length = rng.choice([2, 17, 33, 256, 1025, 5000, 9000])
    shape.insert(axis := rng.randint(0, len(shape)), min(length, 60_000 // int(np.prod(shape))))
    name = rng.choice(["sum", "softmax", "cumsum", "logcumsumexp", "sort"])
    if name == "sort":
        return lambda x: x.sort(axis)[0], lambda x: x.sort(dim=axis, stable=True)[0], [shape]
    return lambda x: getattr(x, name)(axis), None, [shape]


@pytest.mark.parametrize("seed", SEEDS)
def test_random_sizes(seed, monkeypatch):
    rng = random.Random(seed)
    make = rng.choice([_product, _convolution, _attention, _along_an_axis])
    name, cores = rng.choice(GPUS), rng.choice([2, 20, 132])
    program = Program(*make(rng), dtype=rng.choice(["float32", "float16", "bfloat16"]))
    print(make.__name__, name, cores, program.shapes, program.dtype)
    monkeypatch.setitem(targets.TARGETS, name, replace(targets.TARGETS[name], cores=cores))
    # The thread count does nothing on the emulator but keep these plans apart from others.
    with Context(DEV="EMU", EMU_TARGET=name, NUM_CPU_THREADS=cores):
        results = program.results()
        Tensor.realize(*results)
    for got, want in zip(results, program.expected(), strict=True):
        check(got, want, atol=2 * program.tolerance * max(1, float(np.abs(want).max())))
