"""Each template on random sizes, dtypes and targets, against torch. `make fuzz` runs more."""

import os
import random
from dataclasses import replace

import numpy as np
import pytest
import torch.nn.functional as F  # noqa: N812
from canaries import canaries
from device_programs import Program
from support import check, supported_isas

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


@pytest.mark.slow(keep=6)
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
    _check_against_torch(program, results)


def _check_against_torch(program, results):
    for got, want in zip(results, program.expected(), strict=True):
        check(got, want, atol=2 * program.tolerance * max(1, float(np.abs(want).max())))


# ---- The CPU, at sizes that take several tiles and several threads ----


def _near_a_boundary(rng, most):
    """Just below, at or just above a multiple of what a vector, a tile or a chunk may hold."""
    unit = rng.choice([n for n in (6, 16, 48, 64, 256, 1024, 4096, 32768) if n <= most])
    return unit * rng.randint(1, min(most // unit, 9)) + rng.choice([-1, 0, 1, 1, 2])


def _large_product(rng):
    m, k, n = (_near_a_boundary(rng, most) for most in rng.sample([64, 300, 1100], 3))
    m = rng.choice([m, m, m, 1])
    if rng.random() < 0.5:
        return lambda a, b, c: a @ b.T + c, None, [(m, k), (n, k), (n,)]
    return lambda a, b: a @ b, None, [(m, k), (k, n)]


def _large_convolution(rng):
    inputs, outputs = (_near_a_boundary(rng, 64) for _ in range(2))
    taps, is_transposed = rng.choice([1, 3, 3, 3, 4]), rng.random() < 0.3
    options = {"stride": rng.choice([1, 1, 2, 3]), "dilation": rng.choice([1, 1, 1, 2])}
    options["padding"] = rng.randint(0, 2)
    image = rng.randint(1, 3), inputs, rng.randint(9, 35), rng.randint(9, 35)
    weight = *((inputs, outputs) if is_transposed else (outputs, inputs)), taps, taps
    name = "conv_transpose2d" if is_transposed else "conv2d"
    ours, theirs = getattr(Tensor, name), getattr(F, name)
    return lambda *x: ours(*x, **options), lambda *x: theirs(*x, **options), [image, weight]


def _large_attention(rng):
    queries, keys, depth, width = (_near_a_boundary(rng, most) for most in (300, 300, 64, 64))
    heads, is_causal = rng.randint(1, 3), rng.random() < 0.5
    shapes = [(heads, queries, depth), (heads, keys, depth), (heads, keys, width)]
    ours, theirs = Tensor.scaled_dot_product_attention, F.scaled_dot_product_attention
    return (
        lambda *x: ours(*x, is_causal=is_causal),
        lambda *x: theirs(*x, is_causal=is_causal),
        shapes,
    )


def _large_matrix(rng):
    shape = [_near_a_boundary(rng, rng.choice([64, 2000, 70_000]))]
    shape.insert(axis := rng.randint(0, 1), _near_a_boundary(rng, max(6, 400_000 // shape[0])))

    def standardized(x):
        return (x - x.mean(axis, keepdim=True)) / (x.var(axis, keepdim=True) + 1).sqrt()

    functions = [
        lambda x: x.sum(axis) + (x * x).sum(axis),
        lambda x: x.log_softmax(axis),
        lambda x: x.cumsum(axis),
        lambda x: x.T[1:] - x.T[:-1],
        standardized,
    ]
    return rng.choice(functions), None, [shape]


@pytest.mark.slow(keep=3)
@pytest.mark.parametrize("seed", SEEDS[::2])
def test_sizes_that_cross_tiles_and_threads(seed):
    """The bits must also be the same for any number of threads."""
    rng = random.Random(seed)
    make = rng.choice([_large_product, _large_convolution, _large_attention, _large_matrix])
    program = Program(*make(rng), dtype=rng.choice(["float32", "float32", "float16", "bfloat16"]))
    isa, runs = rng.choice([*supported_isas(), "native"]), []
    print(make.__name__, isa, program.shapes, program.dtype)
    for threads in rng.sample([1, 2, 3, 7], 2):
        with Context(CPU_ISA=isa, NUM_CPU_THREADS=threads), canaries():
            runs.append(program.results())
            Tensor.realize(*runs[-1])
    _check_against_torch(program, runs[0])
    for first, second in zip(*runs, strict=True):
        check(first, second.numpy())
